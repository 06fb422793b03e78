"""Declares how a framework runs a step, and `fit` around it.

A method that has a body does what most backends need.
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


# This takes the variables' indices, their gradients, and whether those carry the loss scale.
RunStep = Callable[[Sequence[int], list[Gradient], bool], None]


# A step wrapper takes a function that runs one `train_step` and returns its logs, and that step's
# batch. It returns the logs. The variables hold the old state before it calls that function, and
# the new state afterwards.
StepWrapper = Callable[[Callable[[], Any], Any], Any]


Tensors = list[Tensor]
Results = tuple[Tensors, Tensors]
# A pure function takes float tensors that get gradients, and other tensors. It returns two such
# lists.
Pure = Callable[[Tensors, Tensors], Results]
# A backward pass takes the same two lists, and the gradients of the float results. It returns the
# gradients of the float tensors.
Backward = Callable[[Tensors, Tensors, Tensors], Tensors]


class Training(abc.ABC):
    """Runs steps and backward passes.

    `kerasmp.backend.trainer` is the instance.

    Attributes:
        is_stateless: Whether a step is a pure function. Of an optimizer's state, only what is in
            `optimizer.variables` then outlasts it.
        is_eager: Whether `fit` runs a step op by op, so that Python can branch on its values.
    """

    is_stateless = False
    is_eager = False

    def log_values(self, vector: Tensor, count: int) -> list[Any]:
        """Returns a vector's first numbers for `logs`.

        Only `float()` of one waits for the device.
        """
        return [_Element(vector, index) for index in range(count)]

    def sum_lookups_in_float32(self, loss: Tensor) -> None:  # noqa: B027
        """Has the backward pass from `loss` sum the gradient of a 16-bit table in float32.

        That matters for rows that were looked up several times. A backend that cannot reach the
        backward graph from the loss does this in `prepare` instead.
        """

    def prepare(self, variables: Sequence[Variable]) -> None:  # noqa: B027
        """Makes sure that variables can be trained and have values, before they get slots."""

    def checkpoint_as(  # noqa: B027
        self, owner: Any, name: str, variable: Variable | None, *, unless_zero: bool = False
    ) -> None:
        """Names a variable in the framework's own checkpoints of `owner`. None frees the name.

        With `unless_zero`, the variable is left out while it is all zeros, and a checkpoint without
        it still counts as complete.
        """

    def as_written(self, function: F) -> F:
        """Keeps AutoGraph or `torch.compile` from rewriting a function."""
        return function

    def step_runner(
        self, run: RunStep, jit_compile: bool | str, settings: Callable[[], Any]
    ) -> RunStep:
        """Returns a faster version of `run`, which may be traced or compiled.

        `settings()` returns a key for the Python values that a trace would freeze, or None if those
        cannot be known.
        """
        return run

    def current_trace(self) -> Any:
        """Returns an object that identifies the function being traced, or eager execution."""
        return None

    def is_usable(self, held: Tensor) -> bool:
        """Says whether a tensor that was kept in Python belongs to the step that is now running."""
        return True

    def require_current(self, scale: Variable) -> None:  # noqa: B027
        """Raises if the running trace would freeze the present value of `scale`."""

    @abc.abstractmethod
    def as_state(self, value: Any) -> Tensor:
        """Converts an argument of `stateless_apply` to a value that the step may overwrite."""

    @abc.abstractmethod
    def replicas_of(self, optimizer: keras.optimizers.Optimizer) -> Replicas: ...

    @abc.abstractmethod
    def may_take_gradients(self) -> bool:
        """Returns False only if it is certain that nothing now running will be differentiated."""

    @abc.abstractmethod
    def recomputed(
        self, function: Pure, tensors: Tensors, constants: Tensors, layers: Sequence[keras.Layer]
    ) -> Results:
        """Calls a function, and keeps only its arguments, so the backward pass calls it again.

        The function may close over further tensors, and may use the framework's own state in
        `layers`.
        """

    @abc.abstractmethod
    def with_backward(
        self,
        forward: Pure,
        backward: Backward,
        tensors: Tensors,
        constants: Tensors,
        keeps_tensors: bool = True,
    ) -> Results:
        """Calls `forward`, and has `backward` compute its gradients from its arguments alone.

        Unless `keeps_tensors` is set, `backward` gets an empty list in place of the float tensors.
        """

    @abc.abstractmethod
    def vjp(
        self, function: Callable[[Tensors], Results], tensors: Tensors, grads: Tensors
    ) -> Results:
        """Returns the gradients of `tensors`, given those of the function's first list of results.

        A gradient may be None. The function's second list is returned as well.
        """

    def outcome_of(self, function: Callable[[], Results]) -> list[Any]:
        """Runs a function, and returns values that are the same each time if it is repeatable."""
        return []

    def scan(self, body: Callable[[Tensors, Any], Results], carry: Tensors, count: Any) -> Results:
        """Runs a loop that calls `body(carry, number)` for each number below `count`.

        The body returns the next carry and further tensors. The result is the last carry, and those
        tensors stacked.
        """
        rows = []
        for number in range(count):
            carry, outputs = body(carry, number)
            rows.append(outputs)
        return carry, [keras.ops.stack(list(column)) for column in zip(*rows, strict=True)]

    @abc.abstractmethod
    def outside_of_trace(self) -> contextlib.AbstractContextManager[Any]:
        """Has ops compute their values for one block, even while a step is being traced."""

    def as_transform(self, wrapper: StepWrapper) -> Transform:
        """Returns a transform of `train_step` that runs the step through `wrapper`."""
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
        """Returns the rest of a step's chain, compiled again if `as_written` turned that off."""
        return step

    @abc.abstractmethod
    def float32_sums_and_draws(self) -> Context:
        """Has sums and random draws of 16-bit values done in float32, for one block inside a view.

        That includes the sums in the backward pass. The random numbers are then those of a float32
        run.
        """

    def traced_apart(self, key: Hashable) -> Context:
        """Has the user's compiled functions keep separate traces for each `key`, for one block."""
        return contextlib.nullcontext()

    def with_variables_made(self, model: keras.Model, run: Callable[[], T], data: Any) -> Any:
        """Creates the variables that the step's first call would create.

        It returns a function that runs the step.
        """
        return run

    def can_wrap_train_step(self) -> bool:
        """Says whether Keras calls the model object's own `train_step`, which stages can wrap."""
        return True

    def generator_states(self) -> dict[str, np.ndarray]:
        """Returns the states of the framework's global generators that Keras's layers draw from."""
        return {}

    def set_generator_states(self, states: dict[str, np.ndarray]) -> None:  # noqa: B027
        """Restores those of any backend's `generator_states` that this backend can use."""

    def release_gradients(self, model: keras.Model) -> None:  # noqa: B027
        """Frees the last step's gradients, if the framework keeps them until the next."""

    def after_train_function(self, model: keras.Model, result: Any, edit: Callable[..., T]) -> Any:
        """Returns the result of a train function, with its logs replaced by `edit(logs)`.

        `edit` may read the optimizers' variables, and may raise.
        """
        return edit(result)

    def on_all_workers(self, model: keras.Model) -> contextlib.AbstractContextManager[Any]:
        """Works around Keras's errors on several workers, for one call of `fit` or `evaluate`."""
        return contextlib.nullcontext()

    def joins_by_dtype(self, model: keras.Model) -> bool:
        """Says whether `rejoin` must be called after a weight has changed its dtype.

        Without that call, the processes would no longer sum that weight's gradient.
        """
        return False

    def rejoin(self, model: keras.Model) -> None:  # noqa: B027
        """Reconnects the processes after weights have changed their dtypes. All must call it."""

    def forget_traces(self, model: keras.Model) -> None:  # noqa: B027
        """Makes sure that a model which has changed in place is really traced again."""

    def endless(self, batches: Sequence[Any]) -> Any:
        """Returns data for `fit` that repeats these batches forever."""
        return (batch for batch in itertools.cycle(batches))

    def feed(self, model: keras.Model) -> Feed:
        return Feed(model)


class _Element:
    """Stands for one number of a vector, which is only read when it is converted to a float."""

    def __init__(self, vector: Tensor, index: int) -> None:
        self._vector = vector
        self._index = index

    def __float__(self) -> float:
        return float(self._vector.tolist()[self._index])
