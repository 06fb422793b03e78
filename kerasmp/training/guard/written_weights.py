"""Finds out whether a step writes weights by itself, as sharpness-aware training does.

Comparing the weights before and after would not tell. Such a step adds something and takes it away
again, which often leaves every bit as it was. The caller must have entered a sandbox, whose
optimizers are idle.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from kerasmp.backend import Variable, backend, inspector, trainer


def are_written(weights: Sequence[Variable], step: Callable[[], Any]) -> bool:
    return _are_replaced(weights, step) if trainer.is_stateless else _spreads_nan(weights, step)


def _are_replaced(weights: Sequence[Variable], step: Callable[[], Any]) -> bool:
    """Traces a stateless step, which returns the same arrays for weights that it left alone."""
    before = list(map(backend.read, weights))
    replaced = list[bool]()

    def traced(_: Any) -> None:
        step()
        replaced.extend(backend.read(w) is not old for w, old in zip(weights, before, strict=True))

    inspector.trace(traced, ())
    return any(replaced)


def _spreads_nan(weights: Sequence[Variable], step: Callable[[], Any]) -> bool:
    """Makes the first element of each weight NaN, runs the step, and looks for further NaNs.

    The gradients are then NaN. With idle optimizers, only the step's own writes can carry them
    into the weights' other elements.
    """
    filled = [weight for weight in weights if all(weight.shape)]
    for weight in filled:
        flat = ops.ravel(backend.read(weight))
        spoilt = ops.concatenate([flat[:1] * math.nan, flat[1:]])
        weight.assign(ops.reshape(ops.stop_gradient(spoilt), weight.shape))
    step()
    return any(bool(ops.any(ops.isnan(ops.ravel(backend.read(w))[1:]))) for w in filled)
