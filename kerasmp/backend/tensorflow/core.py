"""The interface, in TensorFlow."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, final

import keras
import numpy as np
import tensorflow as tf

from kerasmp._internal import keras_private
from kerasmp.backend import interface
from kerasmp.backend.interface import F, Gradient, T, Tensor, Variable
from kerasmp.backend.replicas import Replicas
from kerasmp.backend.slicing import Sweep
from kerasmp.backend.tensorflow import kernels, private, programs, replicas, sweep
from kerasmp.backend.tensorflow.event_file import TensorFlowEventFile
from kerasmp.backend.tensorflow.feed import TensorFlowFeed
from kerasmp.backend.tensorflow.step_compiler import StepCompiler


@final
class TensorFlowBackend(interface.Backend):
    name = "tensorflow"
    version = tf.__version__
    fused_below = 2**22

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        if not tf.is_tensor(a) and tf.is_tensor(b):
            a = tf.constant(a, b.dtype)
        return tf.where(condition, a, b)

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        return tf.bitcast(x, dtype)

    def vector(self, values: Sequence[Tensor | float]) -> Tensor:
        floats = [tf.cast(value, tf.float32) for value in values]
        if all(value.shape.rank == 0 for value in floats):
            return tf.stack(floats)
        return tf.concat([tf.reshape(value, [-1]) for value in floats], 0)

    def norms(self, tensors: Sequence[Tensor], factor: float = 1.0) -> Tensor:
        return kernels.norms(tensors, factor)

    def log_values(self, vector: Tensor, count: int) -> list[Any]:
        return [private.Element(vector, index) for index in range(count)]

    def as_gradient(self, value: Any) -> Gradient:
        if isinstance(value, tf.IndexedSlices):
            shape = None if value.dense_shape is None else tf.convert_to_tensor(value.dense_shape)
            rows = tf.convert_to_tensor(value.indices, dtype_hint=tf.int32)
            return tf.IndexedSlices(self.as_gradient(value.values), rows, shape)
        value = keras.ops.convert_to_tensor(value, sparse=False)
        return tf.convert_to_tensor(value)

    def dense(self, grad: Gradient) -> Tensor:
        return tf.convert_to_tensor(self.as_gradient(grad))

    def rows_of(self, grad: Gradient) -> Tensor | None:
        return grad.indices if isinstance(grad, tf.IndexedSlices) else None

    def values_of(self, grad: Gradient) -> Tensor:
        return grad.values if isinstance(grad, tf.IndexedSlices) else grad

    def with_values(
        self, grad: Gradient, values: Tensor, shape: tuple[int, ...] | None = None
    ) -> Gradient:
        if isinstance(grad, tf.IndexedSlices):
            dense_shape = grad.dense_shape if shape is None else tf.constant(shape)
            return tf.IndexedSlices(values, grad.indices, dense_shape)
        return values

    def summed_rows(self, grad: Gradient, *, in_each: bool = False) -> Tensor:
        if not isinstance(grad, tf.IndexedSlices):
            return grad
        # Each row's sum goes to one place among its entries. Unlike `tf.unique`, that keeps the
        # shapes static. XLA would make the search a comparison of all indices with all.
        rows, count = grad.indices, tf.size(grad.indices)
        if private.inside_xla():
            by_row = tf.math.unsorted_segment_min(tf.range(count), rows, grad.dense_shape[0])
            first_places = tf.gather(by_row, rows)
        else:
            first_places = tf.searchsorted(tf.sort(rows), rows)
        sums = tf.math.unsorted_segment_sum(grad.values, first_places, count)
        return tf.gather(sums, first_places) if in_each else sums

    def is_variable(self, value: Any) -> bool:
        return isinstance(value, keras.Variable | tf.Variable)

    def state_in(self, module: Any) -> list[Variable]:
        return list(module.non_trainable_variables) if type(module) is tf.Module else []

    def prepare(self, variables: Sequence[Variable]) -> None:
        private.initialize_traced_variables()

    def read(self, variable: Variable, rows: Tensor | None = None) -> Tensor:
        storage = private.local(variable)
        return storage.value() if rows is None else storage.sparse_read(rows)

    def snapshot(self, variable: Variable) -> Tensor:
        storage = private.local(variable)
        if tf.executing_eagerly():  # Callbacks ask after every step, and `value` costs twice this.
            return tf.raw_ops.ReadVariableOp(resource=storage.handle, dtype=storage.dtype)
        return storage.value()

    def copy(self, variable: Variable) -> Tensor:
        return tf.raw_ops.DeepCopy(x=self.read(variable))

    def write(self, variable: Variable, value: Tensor, rows: Tensor | None = None) -> None:
        for copy in private.copies(variable):
            if rows is None:
                copy.assign(value, read_value=False)
            else:  # The scatter methods of `tf.Variable` would read the whole table back.
                tf.raw_ops.ResourceScatterUpdate(resource=copy.handle, indices=rows, updates=value)

    def add(self, variable: Variable, value: Tensor, rows: Tensor | None = None) -> None:
        for copy in private.copies(variable):
            if rows is None:
                copy.assign_add(value, read_value=False)
            else:
                tf.raw_ops.ResourceScatterAdd(resource=copy.handle, indices=rows, updates=value)

    def to_numpy(self, variable: Variable) -> np.ndarray:
        return np.asarray(private.local(variable).numpy())

    def retype(self, variable: keras.Variable, value: Tensor) -> Callable[[], None]:
        twin = private.successor(keras_private.storage(variable), value)
        return keras_private.replace_storage(variable, twin, value.dtype.name)

    def new_master(self, variable: Variable) -> keras.Variable:
        master = super().new_master(variable)
        private.name_like(master, variable)
        return master

    def checkpoint_as(self, owner: Any, name: str, variable: Variable | None) -> None:
        private.checkpoint_as(owner, name, variable)

    def as_written(self, function: F) -> F:
        # AutoGraph would rewrite this package's source inside a `tf.function`, slowly and in vain.
        return tf.autograph.experimental.do_not_convert(function)

    def is_on_cpu(self, variable: Variable) -> bool:
        return programs.is_on_cpu(private.local(variable))

    def branch(self, condition: Tensor, function: Callable[[], T], otherwise: T) -> T:
        return programs.branch(condition, function, otherwise)

    def accelerator_branch(self, condition: Tensor, function: Callable[[], T], otherwise: T) -> T:
        if not private.inside_xla():
            return tf.cond(condition, function, lambda: otherwise)
        # The other arm of a conditional would copy every weight and slot. A loop that runs once
        # or never has no such arm.
        body = lambda *_: (tf.constant(False), function())  # noqa: E731
        return tf.while_loop(lambda is_due, _: is_due, body, (condition, otherwise))[1]

    def fuses_sparse(self) -> bool:
        return private.inside_xla()  # Elsewhere each op would make a copy of the table.

    def fused_update(self, update: interface.FusedUpdate) -> None:
        kernels.update(update)

    def sweep(self, work: Sweep) -> Tensor:
        return sweep.run(work)

    def step_runner(
        self, run: interface.RunStep, jit_compile: bool | str, settings: Callable[[], Any]
    ) -> interface.RunStep:
        return StepCompiler(run, jit_compile, settings)

    def current_trace(self) -> Any:
        return tf.compat.v1.get_default_graph()

    def as_state(self, value: Any) -> Tensor:
        raise ValueError("Keras has no `stateless_apply` on the TensorFlow backend. Use `apply`.")

    def replicas_of(self, optimizer: keras.optimizers.Optimizer) -> Replicas:
        return replicas.of(optimizer)

    def with_variables_made(self, model: keras.Model, run: Callable[[], T], data: Any) -> Any:
        if not (tf.executing_eagerly() or tf.distribute.has_strategy()):
            # Tracing makes them, and runs nothing. Under a strategy, `fit` has made them already.
            return tf.function(functools.partial(run), autograph=False).get_concrete_function()
        if not model.built:
            x = keras.utils.unpack_x_y_sample_weight(data)[0]
            mapping = [(variable, private.local(variable)) for variable in model.variables]
            with contextlib.suppress(NotImplementedError), keras.StatelessScope(mapping):
                keras_private.call(model, x, training=False)
        return run

    def endless(self, batches: Sequence[Any]) -> tf.data.Dataset:
        # At the end of `fit`, tf.data waits for its tuning thread, whose sleeps double in length.
        options = tf.data.Options()
        options.autotune.enabled = False
        parts = map(tf.data.Dataset.from_tensors, batches)
        return functools.reduce(tf.data.Dataset.concatenate, parts).repeat().with_options(options)

    def feed(self, model: keras.Model) -> TensorFlowFeed:
        return TensorFlowFeed(model)

    def accelerators(self) -> list[interface.Accelerator]:
        if private.chosen_device().device_type == "CPU":
            return []
        gpus = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
        return [
            interface.Accelerator(
                gpu.get("device_name", "GPU"), False, gpu.get("compute_capability")
            )
            for gpu in gpus
        ]

    def accelerator_peak_bytes(self) -> int | None:
        return tf.config.experimental.get_memory_info(_current_gpu())["peak"]

    def reset_accelerator_peak(self) -> bool:
        tf.config.experimental.reset_memory_stats(_current_gpu())
        return True

    def event_file(self, folder: str) -> TensorFlowEventFile:
        return TensorFlowEventFile(folder)


def _current_gpu() -> str:
    return f"GPU:{private.chosen_device().device_index or 0}"


BACKEND = TensorFlowBackend()
