"""Looks inside a model while TensorFlow runs or traces it."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, final

import keras
import numpy as np
import tensorflow as tf

from kerasmp._keras.data import as_sparse
from kerasmp._keras.variables import storage_of, stored_in
from kerasmp.backend.interfaces import inspection
from kerasmp.backend.interfaces.inspection import Context, OpWatcher, elements
from kerasmp.backend.tensorflow import liveness, private

# Only this many outputs of these ops hold results. The rest is workspace, which may hold anything.
_RESULTS = {"FusedBatchNorm": 3, "CudnnRNN": 3, "Empty": 0}
_PRODUCTS = re.compile(
    r"((Batch)?MatMul|Einsum|Conv([23]D(BackpropInput)?)?|DepthwiseConv2dNative|CudnnRNN)(V\d)?"
)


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

    def is_on_cpu(self, tensor: Any) -> bool:
        return tf.DeviceSpec.from_string(tensor.device).device_type == "CPU"

    def reduced(self, tensor: Any, function: Callable[[Any], Any]) -> np.ndarray:
        with private.unwatched():
            return self.as_numpy(function(tensor))

    def tensor_id(self, tensor: Any) -> int:
        return private.tensor_id(tensor)

    def identity(self, tensor: Any) -> Any:
        return tf.identity(tensor)

    def with_gradient_hook(self, tensor: Any, hook: Callable[[Any], None]) -> Any:
        return private.with_gradient_hook(tensor, hook)

    def watching_ops(self, watch: OpWatcher) -> Context:
        def on_op(op: str, inputs: Sequence[Any], outputs: Sequence[Any], attrs: Any) -> None:
            results = _RESULTS.get(op.rstrip("V23"), len(outputs))
            inputs = keras.tree.flatten(list(inputs))
            watch(op, inputs, outputs[:results], _multiplications(op, inputs, outputs, attrs))

        return private.watching_ops(on_op)

    def op_by_op(self) -> Context:
        return private.functions_as_python()

    @contextlib.contextmanager
    def keeping(self, variables: Sequence[Any]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for variable in variables:
                own = private.local(variable)
                # Under a strategy, the first replica's copy stands for all.
                if own is not storage_of(variable):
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
        private.passing_trace(function, specs, autograph=False)

    def peak_bytes(
        self, function: Callable[[Any], Any], data: Any, variables: Sequence[Any]
    ) -> int:
        specs = keras.tree.map_structure(lambda t: None if t is None else _spec(t), data)
        with self.keeping(variables):
            traced = private.passing_trace(function, specs, autograph=False)
        return liveness.peak_bytes(traced.graph)

    def compiled(
        self, function: Callable[[Any], Any], variables: Sequence[Any], *, is_brief: bool = False
    ) -> Callable[[Any], Any]:
        def run(data: Any) -> Any:
            # Otherwise a `tf.function` of the user's would keep the trace of this run.
            with self.op_by_op():
                program = private.passing_trace(function, data, jit_compile=True)
            return program(data)

        return run


def _multiplications(op: str, inputs: Sequence[Any], outputs: Sequence[Any], attrs: Any) -> int:
    if not _PRODUCTS.fullmatch(op):
        return 0
    shapes = [tuple(getattr(x, "shape", None) or ()) for x in inputs]
    result = tuple(outputs[0].shape or ())
    if op == "Einsum":
        given = attrs[attrs.index("equation") + 1]
        equation = tf.compat.as_str(given.s if isinstance(given, tf.compat.v1.AttrValue) else given)
        return _of_einsum(equation, shapes[0], result) if len(inputs) == 2 else 0
    if "MatMul" in op:  # Either operand may be transposed.
        return elements(result) * elements(shapes[0][-2:]) // elements(result[-2:-1])
    if op.startswith("CudnnRNN"):
        return elements(shapes[0][:-1]) * elements(shapes[3])
    if op.startswith("Depthwise"):
        return elements(result) * elements(shapes[1][:2])
    # A transposed convolution is the gradient of a plain one, whose result is its third input.
    convolved = shapes[2] if "Backprop" in op else result
    return elements(convolved) * elements(shapes[1][:-1])


def _of_einsum(equation: str, first: tuple[Any, ...], result: tuple[Any, ...]) -> int:
    operands, _, kept = equation.partition("->")
    before, _, after = operands.split(",")[0].partition("...")
    lengths = dict(zip(before, first, strict=False))
    lengths |= dict(zip(after[::-1], first[::-1], strict=False))
    return elements(result) * elements([n for axis, n in lengths.items() if axis not in kept])


def _spec(tensor: keras.KerasTensor) -> tf.TypeSpec:
    if tensor.sparse:
        return tf.SparseTensorSpec(tensor.shape, tensor.dtype)
    if getattr(tensor, "ragged", False):
        return tf.RaggedTensorSpec(tensor.shape, tensor.dtype)
    return tf.TensorSpec(tensor.shape, tensor.dtype)


INSPECTOR = TensorFlowInspector()
