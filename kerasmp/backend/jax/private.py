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
    trace = current_trace()
    while hasattr(trace, "parent_trace") and not hasattr(trace, "frame"):
        trace = trace.parent_trace
    return hasattr(trace, "frame")


def is_alive(tracer: jax.core.Tracer) -> bool:
    """False once the function in which it was made has been traced."""
    return tracer._trace.is_valid()


def keep_state(model: keras.Model, state: Sequence[Any]) -> None:
    """Hands `fit` the state of its last step, as it would take it from `train_function`."""
    model._jax_state = dict(zip(_GROUPS, state, strict=True))
