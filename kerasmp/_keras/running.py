"""Tells code what the calling thread is in the middle of, where Keras passes no argument for it."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any, TypeVar

import keras

T = TypeVar("T")


@dataclasses.dataclass
class Scoring:
    """Describes one call of a model whose result goes only to its loss and its metrics.

    `chunk_loss` can then hold the output layer back, and compute it in chunks later.

    Attributes:
        model: The model that is called.
        is_calling: Whether the output layer is to be held back if it is called now.
        head: The call of the output layer, once it has been held back.
        tail: Everything that is left to compute of the model's output.
    """

    model: keras.Layer
    is_calling: bool = False
    head: Any = None
    tail: Any = None


# This is the model whose `fit` is running, if it has a wrapped optimizer.
FITTING = contextvars.ContextVar[keras.Model | None]("fitting", default=None)
SCORING = contextvars.ContextVar[Scoring | None]("scoring", default=None)
# A watcher needs to see each layer's call, so nothing is recomputed.
WATCHING_LAYERS = contextvars.ContextVar("watching layers", default=False)
# A watcher needs the model's whole outputs, so the loss is not chunked.
WATCHING_OUTPUTS = contextvars.ContextVar("watching outputs", default=False)
# The guard has turned recomputation on for a check. The user did not ask for it, and gets no
# warning about layers that cannot be recomputed.
RECOMPUTING_UNASKED = contextvars.ContextVar("recomputing unasked", default=False)
# The sandbox is running the model to inspect it. It keeps tensors from inside the step, such as the
# gradients, so the step must not be moved into a trace of its own.
READING = contextvars.ContextVar("reading", default=False)
# Long attention is computed in blocks.
IN_LINEAR_MEMORY = contextvars.ContextVar("in linear memory", default=False)


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    """Gives a context variable a value for one block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
