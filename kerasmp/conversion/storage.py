"""The dtypes in which a model's weights are stored: to look past them, and to change them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from kerasmp._internal import formats, keras_private, validation
from kerasmp.backend import backend
from kerasmp.backend.interface import Tensor, Variable
from kerasmp.conversion import layer_paths, wrapping
from kerasmp.optimizers import loss_scale_optimizer
from kerasmp.optimizers.unwrapping import inner_of
from kerasmp.step import master_weights, rounding

Dtypes = list[tuple[Variable, str]]


def narrow_weights(layers: layer_paths.Layers) -> list[Variable]:
    """Those that are 16-bit because of their layer's policy, and not by its author's choice."""
    found = {
        id(weight): weight
        for layer in layers.values()
        for weight in keras_private.own_weights(layer)
        if formats.is_16_bit(weight.dtype) and weight.dtype == layer.compute_dtype
        if weight.dtype == layer.variable_dtype or keras_private.is_autocast(weight)
    }
    return list(found.values())


def has_narrow_frozen(layers: layer_paths.Layers) -> bool:
    """Whether it has 16-bit weights that `cast_frozen` would keep so."""
    parameters = {id(w) for layer in layers.values() for w in keras_private.own_parameters(layer)}
    return any(id(w) in parameters and not w.trainable for w in narrow_weights(layers))


@contextlib.contextmanager
def as_float32(layers: layer_paths.Layers, *, copied: bool, lean: bool = False) -> Iterator[None]:
    """Inside, the model has float32 weights, and mixed policies in place of pure ones.

    Unless they are `copied`, weights are only cast as they are read. Then none has a gradient, or
    PyTorch would keep each cast for it; `lean` asks for that in a float32 model too.
    """

    def restore(layer: keras.Layer, stand_in: Any, pure: Any) -> None:
        if keras_private.policy_attribute(layer) is stand_in:
            keras_private.set_policy(layer, pure)

    def widened(value: Tensor) -> Tensor:
        return ops.cast(ops.stop_gradient(value), "float32")

    with contextlib.ExitStack() as stack:
        narrow = narrow_weights(layers)
        if copied:
            for weight in narrow:
                stack.callback(backend.retype(weight, widened(backend.read(weight))))
        elif narrow or lean:
            own = (w for layer in layers.values() for w in keras_private.own_weights(layer))
            wide = {id(weight): weight for weight in own if weight.dtype == "float32"}
            for weight in (*narrow, *wide.values()):
                stack.enter_context(keras_private.read_as_float32(weight, widened))
        for layer in layers.values():
            if formats.is_16_bit(layer.variable_dtype):
                mixed = keras.DTypePolicy(f"mixed_{layer.compute_dtype}")
                stack.callback(restore, layer, mixed, keras_private.policy_attribute(layer))
                keras_private.set_policy(layer, mixed)
        yield


def require_fit(layers: layer_paths.Layers, dtypes: Dtypes) -> None:
    limited = {id(weight) for weight, dtype in dtypes if dtype == "float16" != weight.dtype}
    peaks = {
        path: peak
        for path, layer in layers.items()
        for weight in keras_private.own_weights(layer)
        if id(weight) in limited and (peak := _peak(weight)) > formats.FLOAT16.largest
    }
    if peaks:
        raise ValueError(
            f"Weights of {validation.listed(peaks)} do not fit float16, whose largest number is "
            f"{formats.FLOAT16.largest:,.0f}. Received: a magnitude of {max(peaks.values()):.6g}. "
            "Name those layers in `keep_float32`, or use bfloat16."
        )


def store(model: keras.Layer, dtypes: Dtypes) -> None:
    """Casts weights in place, one at a time. The model's optimizers keep their state: a weight that
    becomes float32 takes its master's value, and one that becomes 16-bit leaves it to a master."""
    if not dtypes:
        return
    changes = [(weight, dtype) for weight, dtype in dtypes if weight.dtype != dtype]
    built = [o for o in wrapping.optimizers_of(model) if inner_of(o).built]
    followers = list(map(_follower, built))
    for weight, dtype in changes:
        value = backend.read(weight)
        for follower in followers:
            value = follower.hand_over(weight, value, dtype)
        value = formats.to_float32(value)
        backend.retype(weight, rounding.to_nearest(value, dtype) if dtype != "float32" else value)
    for optimizer, follower in zip(built, followers, strict=True):
        if follower.finish() and isinstance(optimizer, loss_scale_optimizer.LossScaleOptimizer):
            loss_scale_optimizer.rebuild(optimizer)


def _follower(optimizer: keras.optimizers.Optimizer) -> master_weights.Retyping:
    inner = inner_of(optimizer)
    return master_weights.Retyping(inner, backend.replicas_of(inner))


def _peak(weight: Variable) -> float:
    value = backend.read(weight)
    ends = (ops.max(value), ops.min(value)) if all(weight.shape) else ()
    return max((abs(float(end)) for end in ends), default=0.0)
