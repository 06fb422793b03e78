"""Changes the dtypes in which a model's weights are stored, for good or for one block."""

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
    """Returns the weights that are 16-bit because of a policy, and not by the layer's choice."""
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
    """Says whether the layers have frozen 16-bit weights, such as `cast_frozen` makes."""
    parameters = {id(w) for layer in layers.values() for w in own_parameters(layer)}
    return any(id(w) in parameters and not w.trainable for w in narrow_weights(layers))


@contextlib.contextmanager
def as_float32(
    layers: layer_tree.Layers, *, copied: bool, without_gradients: bool = False
) -> Iterator[None]:
    """Has the model see float32 weights for one block.

    `layer_plan.experimenting` uses this.

    Args:
        layers: The model's layers.
        copied: Whether 16-bit weights get float32 copies. Otherwise they are cast at each read. No
            weight has a gradient then, because PyTorch would keep each cast for it.
        without_gradients: Whether gradients are stopped even if the model has no 16-bit weight.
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
    peaks = {}
    for path, layer in layers.items():
        for weight in own_weights(layer):
            peak = _peak(weight) if id(weight) in limited else 0.0
            if peak > formats.FLOAT16.largest:
                peaks[path] = peak
    if peaks:
        raise ValueError(
            f"Weights of {validation.listed(peaks)} do not fit float16, whose largest number is "
            f"{formats.FLOAT16.largest:,.0f}. Received: a magnitude of {max(peaks.values()):.6g}. "
            "Name those layers in `keep_float32`, or use bfloat16."
        )


def store(model: keras.Layer, dtypes: Dtypes) -> None:
    """Casts weights in place, one at a time, while the model's optimizers keep their state.

    A weight that becomes float32 takes its master's value. One that becomes 16-bit leaves its
    precise value to a master.
    """
    if not dtypes:
        return
    optimizers = model_optimizers.optimizers_of(model)
    built = [o for o in optimizers if inner_of(o).built]
    followers = list(map(_follower, built))
    will_get_masters = any(not inner_of(o).built and _wants_masters(o) for o in optimizers)
    try:
        # Widening comes first, since it may run out of memory and can still be undone exactly.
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
            if follower.finish() and isinstance(optimizer, loss_scale_optimizer.LossScaleOptimizer):
                loss_scale_optimizer.rebuild(optimizer)


def give_masters(model: keras.Layer) -> None:
    """Gives masters to each built optimizer, which a stock one needs before it can be wrapped."""
    for optimizer in model_optimizers.optimizers_of(model):
        if inner_of(optimizer).built:
            _follower(optimizer).finish()


def _wants_masters(optimizer: keras.optimizers.Optimizer) -> bool:
    is_wrapped = isinstance(optimizer, loss_scale_optimizer.LossScaleOptimizer)
    return not is_wrapped or loss_scale_optimizer.options_of(optimizer)["master_weights"]


def _follower(optimizer: keras.optimizers.Optimizer) -> master_weights.Retyping:
    inner = inner_of(optimizer)
    return master_weights.Retyping(inner, trainer.replicas_of(inner))


def _peak(weight: Variable) -> float:
    value = backend.read(weight)
    ends = (ops.max(value), ops.min(value)) if all(weight.shape) else ()
    return max((abs(float(end)) for end in ends), default=0.0)
