"""Calls the step of `fit` without `tf.function`'s search for the right trace.

In a small model, that search takes a fifth of the step, which is more than the guard adds.
"""

from collections.abc import Callable
from typing import Any, final

import keras
import tensorflow as tf

from kerasmp.backend.tensorflow import private


@final
class DirectStep:
    """Reuses the step's trace while the batches keep their structure, shapes and dtypes.

    Any other call, such as one with sparse tensors, goes to the `tf.function` itself.
    """

    def __init__(self, step: Callable[[Any], Any]) -> None:
        self._step: Any = step
        self._form: Any = None
        self._traced: Any = None

    def __call__(self, batch: Any) -> Any:
        tensors = [leaf for leaf in tf.nest.flatten(batch) if leaf is not None]
        is_traced = hasattr(self._step, "get_concrete_function") and tf.executing_eagerly()
        is_plain = all(isinstance(tensor, tf.Tensor) for tensor in tensors)
        if not (is_traced and is_plain) or tf.config.functions_run_eagerly():
            return self._step(batch)
        form = keras.tree.map_structure(_kind, batch)
        if form != self._form:
            # The first call with a new form is a normal one, since it may have to create variables.
            result = self._step(batch)
            self._form = form
            self._traced = None
            return result
        self._traced = self._traced or self._step.get_concrete_function(batch)
        return private.call_flat(self._traced, tensors)


def _kind(leaf: tf.Tensor | None) -> Any:
    return None if leaf is None else (leaf.shape.as_list(), leaf.dtype.as_datatype_enum)
