"""How a framework runs a step, and `fit` around it. The optimizer and the callbacks use this.

A method's body is what most backends do.
"""

import abc
import contextlib
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import keras
import numpy as np

from kerasmp._keras.interception import Transform
from kerasmp.backend.feeding import Feed
from kerasmp.backend.interfaces.inspection import Context
from kerasmp.backend.interfaces.ops import Gradient, T, Tensor, Variable
from kerasmp.backend.replicas import Replicas

F = TypeVar("F", bound=Callable[..., Any])


# Takes the variables' indices, their gradients, and whether those carry the loss scale.
RunStep = Callable[[Sequence[int], list[Gradient], bool], None]


# Takes a function that runs one `train_step` and returns its logs, and that step's batch. Returns
# the logs. Variables hold the old state before that function is called, and the new state after.
StepWrapper = Callable[[Callable[[], Any], Any], Any]


Tensors = list[Tensor]
Results = tuple[Tensors, Tensors]
# Takes float tensors that get gradients, and others. Returns such two lists.
Pure = Callable[[Tensors, Tensors], Results]
# Takes the same two lists, and the gradients of the float results. Returns the first list's.
Backward = Callable[[Tensors, Tensors, Tensors], Tensors]


class Training(abc.ABC):
    """`kerasmp.backend.trainer` is the one of the framework in use."""

    # Whether a step is a pure function, so that only `optimizer.variables` outlasts it.
    is_stateless = False
    is_eager = False  # Whether `fit` runs a step op by op, so that Python can branch in it.

    def log_values(self, vector: Tensor, count: int) -> list[Any]:
        """The first numbers of a vector, for `logs`. Only `float()` of one waits for the device."""
        return [_Element(vector, index) for index in range(count)]

    def sum_lookups_in_float32(self, loss: Tensor) -> None:  # noqa: B027
        """Before the backward pass from `loss`: the gradients of a 16-bit table's rows that were
        read several times will be summed in float32. Where that graph is out of reach, `prepare`
        sees to it."""

    def prepare(self, variables: Sequence[Variable]) -> None:  # noqa: B027
        """Makes sure that these can be trained and have values, before slots are made for them."""

    def checkpoint_as(  # noqa: B027
        self, owner: Any, name: str, variable: Variable | None, *, unless_zero: bool = False
    ) -> None:
        """Names a variable in the framework's own checkpoints of `owner`. None frees the name.

        With `unless_zero`, zeros are left out, and a checkpoint without it counts as whole.
        """

    def as_written(self, function: F) -> F:
        """Keeps the framework's source compiler, if it has one, out of a function."""
        return function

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

    @abc.abstractmethod
    def may_take_gradients(self) -> bool:
        """False if it is certain that nothing which runs now will be differentiated."""

    @abc.abstractmethod
    def recomputed(
        self, function: Pure, tensors: Tensors, constants: Tensors, layers: Sequence[keras.Layer]
    ) -> Results:
        """Calls it, and keeps only its arguments: the backward pass calls it again. It may close
        over further tensors, and use the framework's own state in those layers."""

    @abc.abstractmethod
    def with_backward(
        self,
        forward: Pure,
        backward: Backward,
        tensors: Tensors,
        constants: Tensors,
        keeps_tensors: bool = True,
    ) -> Results:
        """Calls `forward`, and keeps only its arguments, for `backward`. Unless it `keeps_tensors`,
        that gets an empty list in their place."""

    @abc.abstractmethod
    def vjp(
        self, function: Callable[[Tensors], Results], tensors: Tensors, grads: Tensors
    ) -> Results:
        """The gradients of `tensors`, from those of the function's first list; one may be None.
        And its second list."""

    def outcome_of(self, function: Callable[[], Results]) -> list[Any]:
        """Arrays and text that are the same each time if `recomputed` can repeat the function."""
        return []

    def scan(self, body: Callable[[Tensors, Any], Results], carry: Tensors, count: Any) -> Results:
        """Calls `body(carry, number)` for one number after the other. It returns the next carry and
        further tensors. The result is the last carry, and those tensors stacked."""
        rows = []
        for number in range(count):
            carry, outputs = body(carry, number)
            rows.append(outputs)
        return carry, [keras.ops.stack(list(column)) for column in zip(*rows, strict=True)]

    @abc.abstractmethod
    def outside_of_trace(self) -> contextlib.AbstractContextManager[Any]:
        """Inside, ops compute their values, even while a step is being traced."""

    def as_transform(self, wrapper: StepWrapper) -> Transform:
        """A transform of `train_step` that runs the step through `wrapper`."""
        return self.as_written(
            lambda proceed, model, data: wrapper(
                lambda: self._as_compiled(proceed, model)(model, data), data
            )
        )

    def around_step(self, context: Callable[[keras.Model], Context]) -> Transform:
        """Returns a transform of `train_step` that runs the step inside `context(model)`."""

        def transform(proceed: Any, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
            with context(model):
                return self._as_compiled(proceed, model)(model, *args, **kwargs)

        return self.as_written(transform)

    def _as_compiled(self, step: F, model: keras.Model) -> F:
        """Returns the rest of a step's chain, for a transform that is `as_written`."""
        return step

    @abc.abstractmethod
    def float32_sums_and_draws(self) -> Context:
        """Inside a view: sums of 16-bit values are taken in float32, in the backward pass too.
        Random numbers are drawn in float32, so they are those of a float32 run."""

    def traced_apart(self, key: Hashable) -> Context:
        """Inside, a function that the user has compiled shares its traces only with blocks that
        have the same key."""
        return contextlib.nullcontext()

    def with_variables_made(self, model: keras.Model, run: Callable[[], T], data: Any) -> Any:
        """For a `StepWrapper`: `run`, once the variables exist that its first call would make."""
        return run

    def can_wrap_train_step(self) -> bool:
        return True

    def generator_states(self) -> dict[str, np.ndarray]:
        """Of the framework's own generators, by device, if Keras's layers draw from them."""
        return {}

    def set_generator_states(self, states: dict[str, np.ndarray]) -> None:  # noqa: B027
        """Takes what it can use of any backend's `generator_states`."""

    def release_gradients(self, model: keras.Model) -> None:  # noqa: B027
        """Frees the last step's gradients, if the framework keeps them until the next."""

    def after_train_function(self, model: keras.Model, result: Any, edit: Callable[..., T]) -> Any:
        """The result of a `train_function`, with `edit(logs)` as its logs. `edit` may read the
        optimizers' variables, and may raise."""
        return edit(result)

    def on_all_workers(self, model: keras.Model) -> contextlib.AbstractContextManager[Any]:
        """Around `fit`, `evaluate` and the like: mends what Keras gets wrong on several workers."""
        return contextlib.nullcontext()

    def joins_by_dtype(self, model: keras.Model) -> bool:
        """Whether the sum of the processes' gradients loses a weight that changes its dtype."""
        return False

    def rejoin(self, model: keras.Model) -> None:  # noqa: B027
        """On all processes of such a model, after weights have changed their dtypes."""

    def forget_traces(self, model: keras.Model) -> None:  # noqa: B027
        """After a model has changed in place: so that its new functions are really traced anew."""

    def endless(self, batches: Sequence[Any]) -> Any:
        """Data for `fit` that goes through these batches again and again."""
        return (batch for batch in itertools.cycle(batches))

    def feed(self, model: keras.Model) -> Feed:
        return Feed(model)


class _Element:
    """One number of a vector, read from the device only when it is made a float."""

    def __init__(self, vector: Tensor, index: int) -> None:
        self._vector = vector
        self._index = index

    def __float__(self) -> float:
        return float(self._vector.tolist()[self._index])
