"""Reads and sets which layers and weights train, which a callback may change during `fit`."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import keras

from kerasmp._keras.layer_tree import layer_paths
from kerasmp._keras.layers import own_parameters, set_trainable_alone


class Trainable(NamedTuple):
    """The `trainable` flags of a model's layers, and of the weights created for training."""

    layers: list[bool]
    weights: list[bool]


def flags_of(model: keras.Model) -> Trainable:
    layers = layer_paths(model).values()
    weights = [weight.trainable for layer in layers for weight in own_parameters(layer)]
    return Trainable([layer.trainable for layer in layers], weights)


def set_flags(model: keras.Model, flags: Trainable) -> None:
    layers = layer_paths(model).values()
    weights = [weight for layer in layers for weight in own_parameters(layer)]
    for layer, flag in zip(layers, flags.layers, strict=True):
        set_trainable_alone(layer, flag)
    for weight, flag in zip(weights, flags.weights, strict=True):
        weight.trainable = flag


@contextlib.contextmanager
def with_flags(model: keras.Model, flags: Trainable) -> Iterator[None]:
    before = flags_of(model)
    set_flags(model, flags)
    try:
        yield
    finally:
        set_flags(model, before)
