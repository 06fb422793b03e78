"""Every use of a private name of JAX, or of Keras's JAX trainer."""

from collections.abc import Sequence
from typing import Any

import jax
import keras
from jax._src import core

_GROUPS = (
    "trainable_variables",
    "non_trainable_variables",
    "optimizer_variables",
    "metrics_variables",
)


def current_trace() -> Any:
    return core.trace_ctx.trace


def is_tracing() -> bool:
    """Whether ops are being recorded, as under `jit` or `scan`. Plain `grad` runs them."""
    return hasattr(_traces_of_this_function()[-1], "frame")


def is_of_this_function(tracer: jax.core.Tracer) -> bool:
    return any(tracer._trace is trace for trace in _traces_of_this_function())


def _traces_of_this_function() -> list[Any]:
    """The current trace and those around it, up to the first that records or runs the ops."""
    traces = [current_trace()]
    while hasattr(traces[-1], "parent_trace") and not hasattr(traces[-1], "frame"):
        traces.append(traces[-1].parent_trace)
    return traces


def keep_state(model: keras.Model, state: Sequence[Any]) -> None:
    """Hands `fit` the state of its last step, as it would take it from `train_function`."""
    model._jax_state = dict(zip(_GROUPS, state, strict=True))
