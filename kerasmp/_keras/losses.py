"""Finds out how many values Keras averages over in each term of a compiled loss."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from kerasmp._keras import contract
from kerasmp._keras.calls import mask_of
from kerasmp._keras.interception import Stage, has_own, intercepting, variant

_apply_mask = contract.imported("keras.src.losses.loss", "apply_mask")
_MEANS = "sum_over_batch_size", "mean", "mean_with_sample_weight"


class Term(NamedTuple):
    """Describes one term of a loss.

    Attributes:
        count: The number that Keras divides the term's sum by. It is 1 if the term stays a sum.
        size: What that number would be if no value were masked or weighted.
    """

    count: Any
    size: Any


def counting_values(
    model: keras.Model, on_terms: Callable[[list[Term | None]], None]
) -> contextlib.AbstractContextManager[None]:
    """Has the compiled loss report a `Term` for each output to `on_terms`, for one block.

    A None in the list stands for a term whose count is unknown:

    - a loss function that has already taken its own mean,
    - a loss that a layer has added, or
    - whatever the model's own `compute_loss` may add.

    A weight's penalty is not reported, since it is the same for every micro-batch.
    """
    compiled = model._compile_loss
    if compiled is None:
        return contextlib.nullcontext()

    def call(proceed: Any, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        terms: list[Term | None] = []

        def take_losses() -> None:
            vars(twin).update(vars(compiled))
            vars(twin)["_flat_losses"] = [
                flat._replace(loss=functools.partial(_counted, flat.loss, terms.append))
                for flat in compiled._flat_losses or ()
            ]

        def build(*shapes: Any) -> None:
            compiled.build(*shapes)
            take_losses()

        twin = variant(compiled, build=build)
        take_losses()
        loss = proceed(twin, *args, **kwargs)
        penalties = sum(weight.regularizer is not None for weight in model.trainable_weights)
        has_added = len(model.losses) > penalties
        if has_added or has_own(model, "compute_loss"):
            terms.append(None)
        on_terms(terms)
        return loss

    return intercepting(compiled, Stage.COUNT, own_thread=True, call=call)


def _counted(loss: Any, on_term: Callable[[Any], None], y: Any, y_pred: Any, weights: Any) -> Any:
    """Calls one output's loss, and reports its `Term` on the way."""
    if type(loss).__call__ is not keras.Loss.__call__:
        on_term(None)
        return loss(y, y_pred, weights)

    def call(*args: Any) -> Any:
        values = loss.call(*args)
        masks = [mask for mask in (mask_of(y_pred), mask_of(values)) if mask is not None]
        mask = ops.cast(functools.reduce(ops.logical_and, masks), "float32") if masks else None
        on_term(_term(loss.reduction, ops.convert_to_tensor(values), weights, mask))
        return values

    return variant(loss, call=call)(y, y_pred, weights)


def _term(reduction: str | None, values: Any, weights: Any, mask: Any) -> Term | None:
    if not len(values.shape):
        return None
    if reduction not in _MEANS:
        return Term(1, 1)
    size = ops.size(values)
    if reduction == "mean_with_sample_weight" and not (weights is None and mask is None):
        weights = _apply_mask(weights, mask, "float32", reduction)
        return Term(ops.sum(ops.cast(weights, "float32")), size)
    return Term(size if mask is None else ops.sum(mask), size)
