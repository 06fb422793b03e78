"""What the step needs of a framework beyond `keras.ops`: tensors, gradients and variables.

A method's body is what most backends do. Variables are Keras's, or on TensorFlow its own. In a
replica's context a variable means that replica's copy, and outside one all its copies.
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


Gradient = Any  # A tensor, or on TensorFlow also `IndexedSlices`.


Gate = Any  # A boolean scalar that says whether a write takes effect. None means that it does.


class AdamRule(NamedTuple):
    """The settings of one update by Keras's Adam."""

    step_size: Tensor  # The learning rate, with the bias correction.
    beta_1: float
    beta_2: float
    epsilon: float


class SGDRule(NamedTuple):
    """The settings of one update by Keras's SGD."""

    rate: Tensor
    momentum: float
    nesterov: bool


class FusedUpdate(NamedTuple):
    """An update of float32 weights. The lists have an entry for each weight."""

    rule: AdamRule | SGDRule
    weights: Sequence[Variable]
    slots: Sequence[Sequence[Variable]]
    grads: Sequence[Tensor]
    factors: Sequence[Tensor]  # Each dense gradient is multiplied by its factor,
    limit: float | None  # and then clamped to this.
    decays: Sequence[Tensor | None]  # The share of each weight that is taken off first.
    only_if: Gate
    may_compile: bool


class Ops(abc.ABC):
    """`kerasmp.backend.backend` is the one of the framework in use."""

    count_dtype = "int64"
    # The size from which `fused_update` would make too large a copy. 0 where there is none.
    fused_below: float = math.inf

    @abc.abstractmethod
    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """`ops.where` without its change of 64-bit dtypes. One side may be a Python number."""

    def clip(self, x: Tensor, low: float, high: float) -> Tensor:
        """`ops.clip`, which on some backends would first send the two numbers to the device."""
        return ops.clip(x, low, high)

    @abc.abstractmethod
    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        """The same bits as another dtype of the same width."""

    def bits_of_half(self, x: Tensor) -> Tensor:
        """Those of finite float16 numbers, as int32 numbers with the same sign."""
        return ops.cast(self.bitcast(x, "int16"), "int32")

    def as_half(self, bits: Tensor) -> Tensor:
        """The reverse of `bits_of_half`."""
        return self.bitcast(ops.cast(bits, "int16"), "float16")

    @abc.abstractmethod
    def vector(self, values: Sequence[Tensor | float]) -> Tensor:
        """Numbers and tensors of any shape and real dtype, joined in one float32 vector."""

    @abc.abstractmethod
    def norms(self, tensors: Sequence[Tensor], factor: float = 1.0) -> Tensor:
        """A float32 vector with the L2 norm of each `tensor * factor`. Squares may overflow."""

    @abc.abstractmethod
    def as_gradient(self, value: Any) -> Gradient:
        """A gradient from whatever the stock wrapper takes for one."""

    def dense(self, grad: Gradient) -> Tensor:
        return self.as_gradient(grad)

    def rows_of(self, grad: Gradient) -> Tensor | None:
        """The indices of a sparse gradient's rows. None for a dense one."""
        return None

    def values_of(self, grad: Gradient) -> Tensor:
        return grad

    def with_values(
        self, grad: Gradient, values: Tensor, shape: tuple[int, ...] | None = None
    ) -> Gradient:
        """`shape` is the variable's, for a sparse gradient that may not know it."""
        return values

    def summed_rows(self, grad: Gradient, *, in_each: bool = False) -> Tensor:
        """`values_of`, with rows of the same index summed. Each sum stands once, among zeros and in
        any order; or `in_each` of the rows that make it up."""
        return grad

    def is_variable(self, value: Any) -> bool:
        return isinstance(value, keras.Variable)

    def state_in(self, module: Any) -> list[Variable]:
        """If it is one of the framework's own modules, its state that is not trained."""
        return []

    @abc.abstractmethod
    def read(self, variable: Variable, rows: Tensor | None = None) -> Tensor:
        """The value, for use at once: a later write may change it."""

    def read_for_gradient(self, variable: keras.Variable) -> Tensor:
        """The value as it is stored, through which a gradient reaches the variable."""
        return scoped_value(variable)

    def snapshot(self, variable: Variable) -> Tensor:
        """The value, which no later write changes."""
        return self.read(variable)

    def copy(self, variable: Variable) -> Tensor:
        """The value, in memory of its own."""
        return self.snapshot(variable)

    @abc.abstractmethod
    def write(self, variable: Variable, value: Tensor, rows: Tensor | None = None) -> None:
        """Sets all of a variable, or the rows at a vector of indices. The dtypes must agree."""

    def add(self, variable: Variable, value: Tensor, rows: Tensor | None = None) -> None:
        """Like `write`. A row that is named twice gets both values."""
        self.write(variable, self.read(variable, rows) + value, rows)

    def to_numpy(self, variable: Variable) -> np.ndarray:
        return ops.convert_to_numpy(self.read(variable))

    def is_across_processes(self, tensor: Tensor) -> bool:
        """Whether each process has only a part of it."""
        return False

    def gathered(self, tensor: Tensor) -> np.ndarray:
        """Its values. If it `is_across_processes`, all of them must ask."""
        return ops.convert_to_numpy(tensor)

    def retype(self, variable: keras.Variable, value: Tensor) -> Callable[[], None]:
        """Gives a variable a value of another dtype. Optimizers still know it as the same one.
        Returns a function that takes this back, and holds the old value as long as it lives."""
        return replace_storage(variable, value, formats.dtype_name(value.dtype))

    def own_copies(self, variable: Variable) -> Sequence[Variable]:
        """If each replica has its own value: those of this process. Otherwise just the variable."""
        return [variable]

    def new_master(self, variable: Variable, value: Tensor) -> keras.Variable:
        """Returns a float32 variable of that value, with the other's name, path and sharding."""
        return float32_twin(variable, value)

    @abc.abstractmethod
    def branch(self, condition: Tensor, function: Callable[[], T], otherwise: T) -> T:
        """`function() if condition else otherwise`, where `function` may write variables."""

    def accelerator_branch(self, condition: Tensor, function: Callable[[], T], otherwise: T) -> T:
        """The same for an accelerator, where the host waits for the condition."""
        return self.branch(condition, function, otherwise)

    def after_writes(self, tensor: Tensor, variables: Sequence[Variable]) -> Tensor:
        """The same values. A compiler will not use them before it has the variables' new ones."""
        return tensor

    def fuses_sparse(self) -> bool:
        """Whether `fused_update` takes a sparse gradient here, for a weight of any size."""
        return False

    def fused_update(self, update: FusedUpdate) -> None:
        """Runs one kernel for each weight. The gradients stay intact."""
        raise NotImplementedError

    @abc.abstractmethod
    def sweep(self, work: Sweep) -> Tensor:
        """Writes its variables in place, and returns its total."""

    def updating(self) -> contextlib.AbstractContextManager[Callable[[Sweep], Any]]:
        """Gives a function like `sweep`, for work that returns nothing and may wait until the end
        of the block. Nothing in the block may read what such work writes."""
        return contextlib.nullcontext(self.sweep)
