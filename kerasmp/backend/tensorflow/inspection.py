"""Looks inside a model while TensorFlow runs or traces it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, final

import keras
import numpy as np
import tensorflow as tf

from kerasmp._keras.data import as_sparse
from kerasmp._keras.variables import storage_of, stored_in
from kerasmp.backend.interfaces import inspection
from kerasmp.backend.interfaces.inspection import Context, OpWatcher
from kerasmp.backend.tensorflow import liveness, private

# The outputs that hold results. The others are reserved space, which may hold anything.
_RESULTS = {"FusedBatchNorm": 3, "CudnnRNN": 3, "Empty": 0}


@final
class TensorFlowInspector(inspection.Inspector):
    def is_dense(self, value: Any) -> bool:
        return isinstance(value, tf.Tensor)

    def has_values(self, tensor: Any) -> bool:
        return not tf.is_symbolic_tensor(tensor)

    def as_tensor(self, value: Any) -> Any:
        value = as_sparse(value, "tf")
        if not isinstance(value, tf.Tensor | tf.SparseTensor | tf.RaggedTensor):
            value = tf.convert_to_tensor(np.asarray(value))
        return tf.cast(value, tf.float32) if value.dtype == tf.float64 else value

    def as_numpy(self, tensor: Any) -> np.ndarray:
        # A bfloat16 scalar cannot be read without `numpy`.
        return np.asarray(tensor if tensor.shape.rank else tensor.numpy())

    def tensor_id(self, tensor: Any) -> int:
        return private.tensor_id(tensor)

    def identity(self, tensor: Any) -> Any:
        return tf.identity(tensor)

    def with_gradient_hook(self, tensor: Any, hook: Callable[[Any], None]) -> Any:
        return private.with_gradient_hook(tensor, hook)

    def watching_ops(self, watch: OpWatcher) -> Context:
        def on_op(op: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            results = _RESULTS.get(op.rstrip("V23"), len(outputs))
            watch(op, keras.tree.flatten(list(inputs)), outputs[:results])

        return private.watching_ops(on_op)

    @contextlib.contextmanager
    def op_by_op(self) -> Iterator[None]:
        # TensorFlow has only this one switch, for the whole process.
        was_eager = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(True)
        try:
            yield
        finally:
            tf.config.run_functions_eagerly(was_eager)

    @contextlib.contextmanager
    def keeping(self, variables: Sequence[Any]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for variable in variables:
                own = private.local(variable)
                if own is not storage_of(variable):  # One replica stands for all.
                    stack.enter_context(stored_in(variable, own))
                # The value shares the variable's memory until one of them is written.
                stack.callback(own.assign, own.value(), read_value=False)
            yield

    @contextlib.contextmanager
    def drawing(self, seed: int) -> Iterator[None]:
        with private.stateless_draws(seed), private.float32_draws():
            yield

    @contextlib.contextmanager
    def exact_float32(self) -> Iterator[None]:
        was_on = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(was_on)

    def trace(self, function: Callable[[Any], None], inputs: Any) -> None:
        specs = keras.tree.map_structure(_spec, inputs)
        tf.function(lambda x: function(x), autograph=False).get_concrete_function(specs)

    def peak_bytes(
        self, function: Callable[[Any], Any], data: Any, variables: Sequence[Any]
    ) -> int:
        specs = keras.tree.map_structure(lambda t: None if t is None else _spec(t), data)
        with self.keeping(variables):
            traced = tf.function(lambda x: function(x), autograph=False).get_concrete_function(
                specs
            )
        return liveness.peak_bytes(traced.graph)

    def run_compiled(
        self, function: Callable[[Any], Any], data: Any, variables: Sequence[Any]
    ) -> Any:
        with self.op_by_op():  # A `tf.function` of the user's would keep this run's trace.
            compiled = tf.function(lambda data: function(data), jit_compile=True)
            program = compiled.get_concrete_function(data)
        return program(data)


def _spec(tensor: keras.KerasTensor) -> tf.TypeSpec:
    if tensor.sparse:
        return tf.SparseTensorSpec(tensor.shape, tensor.dtype)
    if getattr(tensor, "ragged", False):
        return tf.RaggedTensorSpec(tensor.shape, tensor.dtype)
    return tf.TensorSpec(tensor.shape, tensor.dtype)


INSPECTOR = TensorFlowInspector()
