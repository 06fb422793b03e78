"""Compiles GELU, SiLU and similar activations, where a backend runs them as several ops."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import activations, ops

from kerasmp._keras.interception import variant
from kerasmp._keras.stock_layers import is_keras_class
from kerasmp.backend import layer_kernels
from kerasmp.backend.interfaces.training import Tensors
from kerasmp.fast_layers.conditions import is_in_16_bit_step, is_plain
from kerasmp.fast_layers.fusion import fused

_SPELLED_OUT = activations.gelu, activations.silu, activations.mish, activations.hard_silu


def gains(layer: keras.Layer) -> bool:
    """Says whether the layer has an activation that would be faster as one compiled program."""
    is_recurrent = isinstance(layer, keras.layers.RNN) or hasattr(layer, "state_size")
    if not layer_kernels.can_compile or not is_keras_class(layer) or is_recurrent:
        return False
    return getattr(layer, "activation", None) in _SPELLED_OUT


def call(proceed: Callable[..., Any], layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
    if gains(layer) and is_in_16_bit_step(layer):
        layer = variant(layer, activation=functools.partial(_activated, layer.activation))
    return proceed(layer, *args, **kwargs)


def _activated(activation: Callable[[Any], Any], x: Any) -> Any:
    if not is_plain(x):
        return activation(x)
    rows = ops.reshape(x, (-1, x.shape[-1]))
    return ops.reshape(fused(_applied, [rows], [], activation)[0], ops.shape(x))


def _applied(floats: Tensors, _: Tensors, activation: Callable[[Any], Any]) -> Tensors:
    return [activation(floats[0])]
