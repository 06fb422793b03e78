"""The number that Keras divides a compiled loss by."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kerasmp._keras import contract
from kerasmp._keras.calls import mask_of
from kerasmp._keras.interception import Stage, intercepting, variant

_apply_mask = contract.imported("keras.src.losses.loss", "apply_mask")
_MEANS = "sum_over_batch_size", "mean", "mean_with_sample_weight"


def counting_values(
    model: keras.Model, on_count: Callable[[Any], None]
) -> contextlib.AbstractContextManager[None]:
    """Inside, each output's loss calls `on_count`: with that number, with 1 if it is a sum, or with
    None if it has taken a mean by itself."""
    if (compiled := model._compile_loss) is None:
        return contextlib.nullcontext()

    def call(proceed: Any, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        def take_losses() -> None:
            vars(twin).update(vars(compiled))
            vars(twin)["_flat_losses"] = [
                flat._replace(loss=functools.partial(_counted, flat.loss, on_count))
                for flat in compiled._flat_losses or ()
            ]

        def build(*shapes: Any) -> None:
            compiled.build(*shapes)
            take_losses()

        twin = variant(compiled, build=build)
        take_losses()
        return proceed(twin, *args, **kwargs)

    return intercepting(compiled, Stage.COUNT, own_thread=True, call=call)


def _counted(loss: Any, on_count: Callable[[Any], None], y: Any, y_pred: Any, weights: Any) -> Any:
    if type(loss).__call__ is not keras.Loss.__call__:
        on_count(None)
        return loss(y, y_pred, weights)

    def call(*args: Any) -> Any:
        values = loss.call(*args)
        masks = [mask for mask in (mask_of(y_pred), mask_of(values)) if mask is not None]
        mask = ops.cast(functools.reduce(ops.logical_and, masks), "float32") if masks else None
        on_count(_divisor(loss.reduction, ops.convert_to_tensor(values), weights, mask))
        return values

    return variant(loss, call=call)(y, y_pred, weights)


def _divisor(reduction: str | None, values: Any, weights: Any, mask: Any) -> Any:
    if not len(values.shape):
        return None
    if reduction not in _MEANS:
        return 1
    if reduction == "mean_with_sample_weight" and not (weights is None and mask is None):
        return ops.sum(ops.cast(_apply_mask(weights, mask, "float32", reduction), "float32"))
    return ops.size(values) if mask is None else ops.sum(mask)
