"""Looks inside a model while TensorFlow runs or traces it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, final

import keras
import numpy as np
import tensorflow as tf

from kerasmp.backend.inspection import Inspector, OpWatcher
from kerasmp.backend.tensorflow import private


@final
class TensorFlowInspector(Inspector):
    dtype_errors = (TypeError, ValueError, tf.errors.OpError)

    def is_dense(self, value: Any) -> bool:
        return isinstance(value, tf.Tensor)

    def as_tensor(self, value: Any) -> Any:
        if isinstance(value, tf.SparseTensor | tf.RaggedTensor):
            return value
        tensor = tf.convert_to_tensor(value)
        return tf.cast(tensor, tf.float32) if tensor.dtype == tf.float64 else tensor

    def as_numpy(self, tensor: Any) -> np.ndarray:
        return np.asarray(
            tensor if tensor.shape.rank else tensor.numpy()
        )  # A bfloat16 scalar must.

    def tensor_id(self, tensor: Any) -> int:
        return private.tensor_id(tensor)

    def identity(self, tensor: Any) -> Any:
        return tf.identity(tensor)

    def is_dataset(self, value: Any) -> bool:
        return isinstance(value, tf.data.Dataset)

    def dataset_length(self, dataset: Any) -> int | None:
        return int(dataset.cardinality()) if dataset.cardinality() >= 0 else None

    def watching_ops(self, watch: OpWatcher) -> contextlib.AbstractContextManager[None]:
        return private.watching_ops(watch)

    @contextlib.contextmanager
    def harmless(self, model: keras.Layer) -> Iterator[None]:
        # A nested `tf.function` would hide its layers and reuse old traces. TensorFlow has only
        # this one switch against that, for the whole process.
        was_eager = tf.config.functions_run_eagerly()
        mapping = [(variable, private.local(variable)) for variable in model.variables]
        tf.config.run_functions_eagerly(True)
        try:
            with keras.StatelessScope(mapping, collect_losses=True), np.errstate(over="ignore"):
                yield
        finally:
            tf.config.run_functions_eagerly(was_eager)

    def trace(self, function: Callable[[Any], None], inputs: Any) -> None:
        specs = keras.tree.map_structure(_spec, inputs)
        tf.function(lambda x: function(x), autograph=False).get_concrete_function(specs)

    def gradient_tape(self) -> tf.GradientTape:
        return tf.GradientTape()

    def differentiable(self, variable: Any) -> tf.Variable:
        return private.local(variable)

    def with_gradient_hook(self, tensor: Any, hook: Callable[[Any], Any]) -> Any:
        return private.with_gradient_hook(tensor, hook)


def _spec(tensor: keras.KerasTensor) -> tf.TypeSpec:
    if tensor.sparse:
        return tf.SparseTensorSpec(tensor.shape, tensor.dtype)
    if getattr(tensor, "ragged", False):
        return tf.RaggedTensorSpec(tensor.shape, tensor.dtype)
    return tf.TensorSpec(tensor.shape, tensor.dtype)
