"""What this thread is in the middle of, for code that Keras calls with no word of that."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any, TypeVar

import keras

T = TypeVar("T")


@dataclasses.dataclass
class Scoring:
    """One call of a model whose result goes only to its loss and its metrics.

    Attributes:
        model: That model.
        is_calling: Whether its output layer is to be held back, if it is called now.
        head: That layer's call, once it was held back.
        tail: All that is left to compute of the model's output.
    """

    model: keras.Layer
    is_calling: bool = False
    head: Any = None
    tail: Any = None


# The hook on `fit` sets it for wrapped optimizers.
FITTING = contextvars.ContextVar[keras.Model | None]("fitting", default=None)
SCORING = contextvars.ContextVar[Scoring | None]("scoring", default=None)
# Someone looks at each layer's call, or at the model's outputs. Then nothing is recomputed, or no
# loss is chunked.
WATCHING_LAYERS = contextvars.ContextVar("watching layers", default=False)
WATCHING_OUTPUTS = contextvars.ContextVar("watching outputs", default=False)
# Layers are recomputed for a check of the guard's, so the user need not hear which cannot be.
RECOMPUTING_UNASKED = contextvars.ContextVar("recomputing unasked", default=False)
# The sandbox is running the model to inspect it. It keeps tensors from inside the step, such as the
# gradients, so the step must not be moved into a trace of its own.
READING = contextvars.ContextVar("reading", default=False)
# Long attention runs in blocks.
IN_LINEAR_MEMORY = contextvars.ContextVar("in linear memory", default=False)


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
