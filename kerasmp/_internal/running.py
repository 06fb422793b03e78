"""Which model this thread is fitting. The hook on `fit` sets it for wrapped optimizers."""

import contextvars

import keras

FITTING = contextvars.ContextVar[keras.Model | None]("fitting", default=None)
