"""Implements `Ops` for TensorFlow."""

from collections.abc import Callable, Sequence
from typing import Any, final

import keras
import numpy as np
import tensorflow as tf

from kerasmp._keras.variables import replace_storage, storage_of
from kerasmp.backend.interfaces.ops import FusedUpdate, Gradient, Ops, T, Tensor, Variable
from kerasmp.backend.slicing import Sweep, as_on_a_cpu
from kerasmp.backend.tensorflow import kernels, private, programs, sweep


@final
class TensorFlowOps(Ops):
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
        # shapes static. Under XLA the place is not found by a search, which XLA would turn into a
        # comparison of all indices with all.
        rows = grad.indices
        count = tf.size(grad.indices)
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

    def read(self, variable: Variable, rows: Tensor | None = None) -> Tensor:
        storage = private.local(variable)
        return storage.value() if rows is None else storage.sparse_read(rows)

    def read_for_gradient(self, variable: keras.Variable) -> Tensor:
        return tf.convert_to_tensor(super().read_for_gradient(variable))

    def snapshot(self, variable: Variable) -> Tensor:
        storage = private.local(variable)
        # Callbacks read variables after every step, and `value` takes twice as long as this op.
        if tf.executing_eagerly():
            return tf.raw_ops.ReadVariableOp(resource=storage.handle, dtype=storage.dtype)
        return storage.value()

    def copy(self, variable: Variable) -> Tensor:
        return tf.raw_ops.DeepCopy(x=self.read(variable))

    def write(self, variable: Variable, value: Tensor, rows: Tensor | None = None) -> None:
        for copy in private.copies(variable):
            if rows is None:
                copy.assign(value, read_value=False)
            else:
                # The scatter methods of `tf.Variable` would read the whole table back, so this uses
                # the raw op.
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
        twin = private.successor(storage_of(variable), value)
        return replace_storage(variable, twin, value.dtype.name)

    def own_copies(self, variable: Variable) -> Sequence[Variable]:
        is_apart = storage_of(variable).synchronization == tf.VariableSynchronization.ON_READ
        return private.copies(variable) if is_apart else [variable]

    def new_master(self, variable: Variable, value: Tensor) -> keras.Variable:
        master = super().new_master(variable, value)
        private.name_like(master, variable)
        return master

    def branch(self, condition: Tensor, function: Callable[[], T], otherwise: T) -> T:
        return programs.branch(condition, function, otherwise)

    def accelerator_branch(self, condition: Tensor, function: Callable[[], T], otherwise: T) -> T:
        if not private.inside_xla():
            return tf.cond(condition, function, lambda: otherwise)

        # The other arm of a conditional would copy every weight and slot. A loop that runs once
        # or never has no such arm.
        def body(*_: Any) -> tuple[Tensor, T]:
            return tf.constant(False), function()

        return tf.while_loop(lambda is_due, _: is_due, body, (condition, otherwise))[1]

    def after_writes(self, tensor: Tensor, variables: Sequence[Variable]) -> Tensor:
        if not (variables and private.inside_xla()) or as_on_a_cpu(
            programs.is_on_cpu(private.local(variables[0]))
        ):
            return tensor
        tensor, *values = private.after_barrier([tensor, *map(self.read, variables)])
        # The variables take the barrier's results. Otherwise XLA would remove them from it.
        for variable, value in zip(variables, values, strict=True):
            self.write(variable, value)
        return tensor

    def fuses_sparse(self) -> bool:
        # Outside XLA, each op would make a copy of the table.
        return private.inside_xla()

    def fused_update(self, update: FusedUpdate) -> None:
        kernels.update(update)

    def sweep(self, work: Sweep) -> Tensor:
        return sweep.run(work)


OPS = TensorFlowOps()
