"""The dtypes in which a model's weights are stored: to look past them, and to change them."""

import contextlib
from collections.abc import Iterator

import keras
from keras import ops

from kerasmp._internal import formats, validation
from kerasmp._keras import layer_tree
from kerasmp._keras.layers import is_autocast, own_parameters, own_weights
from kerasmp._keras.variables import read_as_float32
from kerasmp.backend import Tensor, Variable, backend, trainer
from kerasmp.optimizers import loss_scale_optimizer
from kerasmp.optimizers.unwrapping import inner_of
from kerasmp.plan import model_optimizers
from kerasmp.step import master_weights, rounding

Dtypes = list[tuple[Variable, str]]


def narrow_weights(layers: layer_tree.Layers) -> list[Variable]:
    """Those that are 16-bit because of their layer's policy, and not by its author's choice."""
    found = {
        id(weight): weight
        for layer in layers.values()
        for weight in own_weights(layer)
        if formats.is_16_bit(weight.dtype)
        if weight.dtype == layer.variable_dtype
        or (weight.dtype == layer.compute_dtype and is_autocast(weight))
    }
    return list(found.values())


def has_narrow_frozen(layers: layer_tree.Layers) -> bool:
    """Whether it has 16-bit weights that `cast_frozen` would keep so."""
    parameters = {id(w) for layer in layers.values() for w in own_parameters(layer)}
    return any(id(w) in parameters and not w.trainable for w in narrow_weights(layers))


@contextlib.contextmanager
def as_float32(
    layers: layer_tree.Layers, *, copied: bool, without_gradients: bool = False
) -> Iterator[None]:
    """Inside, the model has float32 weights. This is for `layer_plan.experimenting`.

    Unless they are `copied`, weights are only cast as they are read. Then none has a gradient, or
    PyTorch would keep each cast for it; `without_gradients` asks for that in a float32 model too.
    """

    def widened(value: Tensor) -> Tensor:
        return ops.cast(ops.stop_gradient(value), "float32")

    with contextlib.ExitStack() as stack:
        narrow = narrow_weights(layers)
        if copied:
            for weight in narrow:
                stack.callback(backend.retype(weight, widened(backend.read(weight))))
        elif narrow or without_gradients:
            own = (w for layer in layers.values() for w in own_weights(layer))
            wide = {id(weight): weight for weight in own if weight.dtype == "float32"}
            for weight in (*narrow, *wide.values()):
                stack.enter_context(read_as_float32(weight, widened))
        yield


def require_fit(layers: layer_tree.Layers, dtypes: Dtypes) -> None:
    limited = {id(weight) for weight, dtype in dtypes if dtype == "float16" != weight.dtype}
    peaks = {
        path: peak
        for path, layer in layers.items()
        for weight in own_weights(layer)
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
    optimizers = model_optimizers.optimizers_of(model)
    built = [o for o in optimizers if inner_of(o).built]
    followers = list(map(_follower, built))
    will_get_masters = any(not inner_of(o).built and _wants_masters(o) for o in optimizers)
    try:
        # Widening takes memory and can be taken back, so it comes first.
        for weight, dtype in sorted(dtypes, key=lambda pair: formats.is_16_bit(pair[1])):
            value = master_weights.precise_value(weight)
            for follower in followers:
                follower.hand_over(weight, value, dtype)
            is_kept = will_get_masters and weight.trainable and formats.is_16_bit(dtype)
            master_weights.keep_precise(weight, ops.stop_gradient(value) if is_kept else None)
            backend.retype(
                weight, value if dtype == "float32" else rounding.to_nearest(value, dtype)
            )
    finally:
        for optimizer, follower in zip(built, followers, strict=True):
            if follower.finish() and isinstance(optimizer, loss_scale_optimizer.WrappedOptimizer):
                loss_scale_optimizer.rebuild(optimizer)


def give_masters(model: keras.Layer) -> None:
    """A stock optimizer that was built on 16-bit weights gets what it needs to be wrapped."""
    for optimizer in model_optimizers.optimizers_of(model):
        if inner_of(optimizer).built:
            _follower(optimizer).finish()


def _wants_masters(optimizer: keras.optimizers.Optimizer) -> bool:
    is_wrapped = isinstance(optimizer, loss_scale_optimizer.WrappedOptimizer)
    return not is_wrapped or loss_scale_optimizer.options_of(optimizer)["master_weights"]


def _follower(optimizer: keras.optimizers.Optimizer) -> master_weights.Retyping:
    inner = inner_of(optimizer)
    return master_weights.Retyping(inner, trainer.replicas_of(inner))


def _peak(weight: Variable) -> float:
    value = backend.read(weight)
    ends = (ops.max(value), ops.min(value)) if all(weight.shape) else ()
    return max((abs(float(end)) for end in ends), default=0.0)
