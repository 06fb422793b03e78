"""What the rest of the package may ask of a framework, beyond `keras.ops`.

A method's body is what most backends do. Variables are Keras's, or on TensorFlow its own.
"""

import abc
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import keras
import numpy as np
from keras import ops

from kerasmp._internal import formats, keras_private
from kerasmp.backend import event_files
from kerasmp.backend.feeding import Feed
from kerasmp.backend.replicas import Replicas
from kerasmp.backend.slicing import Sweep

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Tensor = Any
Variable = Any
Gradient = Any  # A tensor, or on TensorFlow also `IndexedSlices`.
Gate = Any  # A boolean scalar that says whether a write takes effect. None means that it does.

# Takes the variables' indices, their gradients, and whether those carry the loss scale.
RunStep = Callable[[Sequence[int], list[Gradient], bool], None]
# Takes a function that runs one `train_step` and returns its logs, and that step's batch. Returns
# the logs. Variables hold the old state before that function is called, and the new state after.
StepWrapper = Callable[[Callable[[], Any], Any], Any]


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
    """An update of float32 weights by dense gradients. The lists have an entry for each weight."""

    rule: AdamRule | SGDRule
    weights: Sequence[Variable]
    slots: Sequence[Sequence[Variable]]
    grads: Sequence[Tensor]
    factors: Sequence[Tensor]  # Each gradient is multiplied by its factor,
    limit: float | None  # and then clamped to this.
    decays: Sequence[Tensor | None]  # The share of each weight that is taken off first.
    only_if: Gate
    may_compile: bool


class Accelerator(NamedTuple):
    """A GPU or a TPU, as far as the choice of a policy needs it."""

    name: str
    is_tpu: bool = False
    capability: tuple[int, int] | None = None  # CUDA's.


class Backend(abc.ABC):
    """The operations. Each framework's folder has a `core.py` that implements them."""

    name: str
    version: str
    count_dtype = "int64"
    # Whether a step is a pure function, so that only `optimizer.variables` outlasts it.
    is_stateless = False
    # The size from which `fused_update` would make too large a copy. 0 where there is none.
    fused_below: float = math.inf
    is_eager = False  # Whether `fit` runs a step op by op, so that Python can branch in it.

    # Tensors

    @abc.abstractmethod
    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """`ops.where` without its change of 64-bit dtypes. One side may be a Python number."""

    def clip(self, x: Tensor, low: float, high: float) -> Tensor:
        """`ops.clip`, which on some backends would first send the two numbers to the device."""
        return ops.clip(x, low, high)

    @abc.abstractmethod
    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        """The same bits as another dtype of the same width."""

    @abc.abstractmethod
    def vector(self, values: Sequence[Tensor | float]) -> Tensor:
        """Numbers and tensors of any shape and real dtype, joined in one float32 vector."""

    @abc.abstractmethod
    def norms(self, tensors: Sequence[Tensor], factor: float = 1.0) -> Tensor:
        """A float32 vector with the L2 norm of each `tensor * factor`. Squares may overflow."""

    def log_values(self, vector: Tensor, count: int) -> list[Any]:
        """The first numbers of a vector, for `logs`. Only `float()` of one waits for the device."""
        return [_Element(vector, index) for index in range(count)]

    # Gradients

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

    def sum_lookups_in_float32(self, loss: Tensor) -> None:  # noqa: B027
        """Before the backward pass from `loss`: the gradients of a 16-bit table's rows that were
        read several times will be summed in float32. Where that graph is out of reach, `prepare`
        sees to it."""

    # Variables. In a replica's context, each means that replica's copy; outside, all copies.

    def is_variable(self, value: Any) -> bool:
        return isinstance(value, keras.Variable)

    def state_in(self, module: Any) -> list[Variable]:
        """If it is one of the framework's own modules, its state that is not trained."""
        return []

    def prepare(self, variables: Sequence[Variable]) -> None:  # noqa: B027
        """Makes sure that these can be trained and have values, before slots are made for them."""

    @abc.abstractmethod
    def read(self, variable: Variable, rows: Tensor | None = None) -> Tensor:
        """The value, for use at once: a later write may change it."""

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

    def retype(self, variable: keras.Variable, value: Tensor) -> Callable[[], None]:
        """Gives a variable a value of another dtype. Optimizers still know it as the same one.
        Returns a function that takes this back, and holds the old value as long as it lives."""
        return keras_private.replace_storage(variable, value, formats.dtype_name(value.dtype))

    def new_master(self, variable: Variable) -> keras.Variable:
        """A float32 copy with the variable's name, path and sharding."""
        return keras_private.float32_twin(variable, self.read(variable))

    def checkpoint_as(self, owner: Any, name: str, variable: Variable | None) -> None:  # noqa: B027
        """Names a variable in the framework's own checkpoints of `owner`. None frees the name."""

    # Running a step

    def as_written(self, function: F) -> F:
        """Keeps the framework's source compiler, if it has one, out of a function."""
        return function

    @abc.abstractmethod
    def is_on_cpu(self, variable: Variable) -> bool: ...

    @abc.abstractmethod
    def branch(self, condition: Tensor, function: Callable[[], T], otherwise: T) -> T:
        """`function() if condition else otherwise`, where `function` may write variables."""

    def accelerator_branch(self, condition: Tensor, function: Callable[[], T], otherwise: T) -> T:
        """The same for an accelerator, where the host waits for the condition."""
        return self.branch(condition, function, otherwise)

    def fuses_sparse(self) -> bool:
        """Whether `fused_update` takes a sparse gradient here, for a weight of any size."""
        return False

    def fused_update(self, update: FusedUpdate) -> None:
        """Runs one kernel for each weight. The gradients stay intact."""
        raise NotImplementedError

    @abc.abstractmethod
    def sweep(self, work: Sweep) -> Tensor:
        """Writes its variables in place, and returns its total."""

    def step_runner(
        self, run: RunStep, jit_compile: bool | str, settings: Callable[[], Any]
    ) -> RunStep:
        """`run`, made fast. `settings()` is a key for the Python values that a trace would freeze,
        or None where they cannot be known."""
        return run

    def current_trace(self) -> Any:
        """Equal for two calls within one traced function, or for two outside of any."""
        return None

    def is_usable(self, held: Tensor) -> bool:
        """Whether a tensor that was kept in Python belongs to the step that is now running."""
        return True

    def require_current(self, scale: Variable) -> None:  # noqa: B027
        """Raises if the running trace would keep today's `scale` for good."""

    @abc.abstractmethod
    def as_state(self, value: Any) -> Tensor:
        """For `stateless_apply`: a variable's value that the step may write without harm."""

    @abc.abstractmethod
    def replicas_of(self, optimizer: keras.optimizers.Optimizer) -> Replicas: ...

    # `fit`

    def wrap_train_step(self, model: keras.Model, step: F, wrapper: StepWrapper) -> Any:
        """A function with the signature of `train_step` that runs `step` through `wrapper`."""
        return self.as_written(lambda data: wrapper(lambda: step(data), data))

    def with_variables_made(self, model: keras.Model, run: Callable[[], T], data: Any) -> Any:
        """For a `StepWrapper`: `run`, once the variables exist that its first call would make."""
        return run

    def before_train_function(
        self, model: keras.Model, args: Any, read: Callable[[], None]
    ) -> None:
        """Calls `read`, which may read the optimizers' variables, given the function's `args`."""
        read()

    def after_train_function(self, model: keras.Model, result: Any, edit: Callable[..., T]) -> Any:
        """The result of a `train_function`, with `edit(logs)` as its logs. `edit` may read the
        optimizers' variables, and may raise."""
        return edit(result)

    def forget_traces(self) -> None:  # noqa: B027
        """After a model has changed in place: so that its new functions are really traced anew."""

    def endless(self, batches: Sequence[Any]) -> Any:
        """Data for `fit` that goes through these batches again and again."""
        return (batch for batch in itertools.cycle(batches))

    def feed(self, model: keras.Model) -> Feed:
        return Feed(model)

    # The machine

    @abc.abstractmethod
    def accelerators(self) -> list[Accelerator]:
        """The GPUs or TPUs that training would use here: none inside `keras.device("cpu")`."""

    @abc.abstractmethod
    def accelerator_peak_bytes(self) -> int | None:
        """The most that has been allocated on the first of `accelerators`, if it keeps count."""

    def reset_accelerator_peak(self) -> bool:
        """False where that cannot be done."""
        return False

    def planned_step_bytes(self, model: keras.Model, batch: Any) -> int | None:
        """What the compiler allocates for a training step, where no peak can be reset."""
        return None

    def event_file(self, folder: str) -> event_files.EventFile:
        return event_files.TensorBoardEventFile(folder)


class _Element:
    """One number of a vector, read from the device only when it is made a float."""

    def __init__(self, vector: Tensor, index: int) -> None:
        self._vector, self._index = vector, index

    def __float__(self) -> float:
        return float(self._vector.tolist()[self._index])
