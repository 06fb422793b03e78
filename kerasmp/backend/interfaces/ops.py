"""Declares what the step needs of a framework beyond `keras.ops`.

A method that has a body does what most backends need. Variables are Keras's, or on TensorFlow also
TensorFlow's own. In a replica's context, a variable means that replica's copy. Outside of one, it
means all copies.
"""

import abc
import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import keras
import numpy as np
from keras import ops

from kerasmp._internal import formats
from kerasmp._keras.variables import float32_twin, replace_storage, scoped_value
from kerasmp.backend.slicing import Sweep

T = TypeVar("T")


Tensor = Any


Variable = Any


# A gradient is a tensor, or on TensorFlow also an `IndexedSlices`.
Gradient = Any


# A gate is a boolean scalar that says whether a write takes effect. None means that it does.
Gate = Any


class AdamRule(NamedTuple):
    """Holds the settings of one update by Keras's Adam. `step_size` has the bias correction."""

    step_size: Tensor
    beta_1: float
    beta_2: float
    epsilon: float


class SGDRule(NamedTuple):
    """Holds the settings of one update by Keras's SGD."""

    rate: Tensor
    momentum: float
    nesterov: bool


class FusedUpdate(NamedTuple):
    """Describes an update of float32 weights by fused kernels.

    Attributes:
        rule: The settings of the rule.
        weights: The weights. The other sequences have one entry for each.
        slots: Each weight's slots.
        grads: Each weight's gradient.
        factors: The factor by which each dense gradient is multiplied.
        limit: The bound to which the gradients are then clamped.
        decays: The share of each weight that weight decay takes off first.
        only_if: The gate of all writes.
        may_compile: Whether the kernels may be compiled into programs.
    """

    rule: AdamRule | SGDRule
    weights: Sequence[Variable]
    slots: Sequence[Sequence[Variable]]
    grads: Sequence[Tensor]
    factors: Sequence[Tensor]
    limit: float | None
    decays: Sequence[Tensor | None]
    only_if: Gate
    may_compile: bool


class Ops(abc.ABC):
    """Works on tensors, gradients and variables. `kerasmp.backend.backend` is the instance."""

    count_dtype = "int64"
    # From this many elements on, `fused_update` would make too large a copy of a gradient. It is 0
    # if the backend has no fused kernels.
    fused_below: float = math.inf

    @abc.abstractmethod
    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """Does what `ops.where` does, but keeps 64-bit dtypes. One side may be a Python number."""

    def clip(self, x: Tensor, low: float, high: float) -> Tensor:
        """Does what `ops.clip` does, without first sending the two bounds to the device."""
        return ops.clip(x, low, high)

    @abc.abstractmethod
    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        """Reads a tensor's bits as another dtype of the same width."""

    def bits_of_half(self, x: Tensor) -> Tensor:
        """Returns the bits of finite float16 numbers, as int32 numbers with the same sign."""
        return ops.cast(self.bitcast(x, "int16"), "int32")

    def as_half(self, bits: Tensor) -> Tensor:
        """Reverses `bits_of_half`."""
        return self.bitcast(ops.cast(bits, "int16"), "float16")

    @abc.abstractmethod
    def vector(self, values: Sequence[Tensor | float]) -> Tensor:
        """Joins numbers, and tensors of any shape and real dtype, into one float32 vector."""

    @abc.abstractmethod
    def norms(self, tensors: Sequence[Tensor], factor: float = 1.0) -> Tensor:
        """Returns the L2 norm of each `tensor * factor` in float32. The squares may overflow."""

    @abc.abstractmethod
    def as_gradient(self, value: Any) -> Gradient:
        """Converts anything that the stock wrapper accepts as a gradient."""

    def dense(self, grad: Gradient) -> Tensor:
        return self.as_gradient(grad)

    def rows_of(self, grad: Gradient) -> Tensor | None:
        """Returns the indices of a sparse gradient's rows, or None for a dense gradient."""
        return None

    def values_of(self, grad: Gradient) -> Tensor:
        return grad

    def with_values(
        self, grad: Gradient, values: Tensor, shape: tuple[int, ...] | None = None
    ) -> Gradient:
        """Returns the gradient with other values. A sparse one may need the variable's `shape`."""
        return values

    def summed_rows(self, grad: Gradient, *, in_each: bool = False) -> Tensor:
        """Returns a gradient's values, with the entries that have the same row index summed.

        Each sum appears once, in any order, and the other entries are zeros. With `in_each`, every
        entry instead holds the sum of its row.
        """
        return grad

    def is_variable(self, value: Any) -> bool:
        return isinstance(value, keras.Variable)

    def state_in(self, module: Any) -> list[Variable]:
        """Returns the untrained state of one of the framework's own modules, and else nothing."""
        return []

    @abc.abstractmethod
    def read(self, variable: Variable, rows: Tensor | None = None) -> Tensor:
        """Returns a variable's value for immediate use. A later write may change that tensor."""

    def read_for_gradient(self, variable: keras.Variable) -> Tensor:
        """Returns a variable's value as it is stored, such that a gradient reaches the variable."""
        return scoped_value(variable)

    def snapshot(self, variable: Variable) -> Tensor:
        """Returns a variable's value as a tensor that no later write changes."""
        return self.read(variable)

    def copy(self, variable: Variable) -> Tensor:
        """Returns a variable's value in memory of its own."""
        return self.snapshot(variable)

    @abc.abstractmethod
    def write(self, variable: Variable, value: Tensor, rows: Tensor | None = None) -> None:
        """Sets all of a variable, or the rows at a vector of indices. The dtypes must agree."""

    def add(self, variable: Variable, value: Tensor, rows: Tensor | None = None) -> None:
        """Adds to a variable, or to some of its rows.

        A row that is named twice gets both values.
        """
        self.write(variable, self.read(variable, rows) + value, rows)

    def to_numpy(self, variable: Variable) -> np.ndarray:
        return ops.convert_to_numpy(self.read(variable))

    def is_across_processes(self, tensor: Tensor) -> bool:
        """Says whether each process has only a part of the tensor."""
        return False

    def gathered(self, tensor: Tensor) -> np.ndarray:
        """Returns a tensor's values. If it `is_across_processes`, all processes must call this."""
        return ops.convert_to_numpy(tensor)

    def retype(self, variable: keras.Variable, value: Tensor) -> Callable[[], None]:
        """Gives a variable a value of another dtype, such that optimizers still recognize it.

        Returns:
            A function that undoes this. It keeps the old value alive.
        """
        return replace_storage(variable, value, formats.dtype_name(value.dtype))

    def own_copies(self, variable: Variable) -> Sequence[Variable]:
        """Returns this process's copies if each replica has its own value.

        Otherwise it returns the variable itself.
        """
        return [variable]

    def new_master(self, variable: Variable, value: Tensor) -> keras.Variable:
        """Returns a float32 variable with that value, and `variable`'s name, path and sharding."""
        return float32_twin(variable, value)

    @abc.abstractmethod
    def branch(self, condition: Tensor, function: Callable[[], T], otherwise: T) -> T:
        """Returns `function() if condition else otherwise`. The function may write variables."""

    def accelerator_branch(self, condition: Tensor, function: Callable[[], T], otherwise: T) -> T:
        """Does what `branch` does on an accelerator, where the host must wait for the condition."""
        return self.branch(condition, function, otherwise)

    def after_writes(self, tensor: Tensor, variables: Sequence[Variable]) -> Tensor:
        """Returns the tensor, but makes a compiler write the variables before it is used."""
        return tensor

    def fuses_sparse(self) -> bool:
        """Says whether `fused_update` takes a sparse gradient here, for a weight of any size."""
        return False

    def fused_update(self, update: FusedUpdate) -> None:
        """Runs one kernel for each weight, and leaves the gradients unchanged."""
        raise NotImplementedError

    @abc.abstractmethod
    def sweep(self, work: Sweep) -> Tensor:
        """Runs a sweep, which writes its variables in place, and returns its total."""

    def updating(self) -> contextlib.AbstractContextManager[Callable[[Sweep], Any]]:
        """Yields a function that runs sweeps which have no total, by the end of the block.

        A sweep may be delayed until then, so nothing in the block may read what one writes.
        """
        return contextlib.nullcontext(self.sweep)
