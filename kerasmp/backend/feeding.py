"""Keeps the batches that `fit` feeds to the train function, so that one can be fed again."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasmp._keras.epochs import TrainingData


class Feed:
    """Holds on to batches, without copying them and without waiting for the device.

    The methods are written for PyTorch, and the other backends override them. `args` always means
    the arguments of one call of the train function.

    On JAX, `fit` takes the values out of the variables and passes them in `args`. The methods that
    speak of restoring the variables put those values back, and do nothing on other backends.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._batches: list[Any] = []

    def making(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context in which to make a train function whose batches are to be kept."""
        return contextlib.nullcontext()

    def keeping(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Returns equivalent arguments, whose batches are kept as the call takes them."""
        self._batches += args[0]
        return args

    def peek(self, args: tuple[Any, ...]) -> tuple[Any, Callable[[], tuple[Any, ...]]]:
        """Returns the call's first batch, and a function that rebuilds the call's arguments.

        That function can be called several times. Until it is, the variables are restored.
        """
        return args[0][0], lambda: args

    def peek_once(self, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
        """Returns the call's first batch, and equivalent arguments for making the call once.

        Unlike `peek`, it leaves the variables alone, and also works for a test function.
        """
        batch, arguments = self.peek(args)
        return batch, arguments()

    def give_back(self, args: tuple[Any, ...]) -> None:
        """Restores the variables after a call of the train or test function was refused."""

    def set_aside(self, args: tuple[Any, ...]) -> Callable[[], tuple[Any, ...]]:
        """Restores the variables, and returns a function that rebuilds the call's arguments."""
        return lambda: args

    def take(self, source: Iterator[Any]) -> list[Any]:
        """Takes from the data's iterator what one call of the train function would take."""
        return list(itertools.islice(source, self._model.steps_per_execution))

    def again(self, source: Iterator[Any], taken: list[Any]) -> Iterator[Any]:
        """Returns an iterator like `source` that yields only the items that were taken from it."""
        return iter(taken)

    def count_in(self, taken: list[Any]) -> int:
        return len(taken)

    @property
    def steps_per_execution(self) -> int:
        return self._model.steps_per_execution

    def first_of(self, taken: list[Any]) -> Any:
        return taken[0]

    def make_repeatable(self, data: TrainingData, seed: int | None) -> int | None:
        """Makes the shuffling of the data repeatable, if it is not already.

        The framework may shuffle with a generator whose state cannot be read. This then has it use
        `seed`, or a new seed, and returns that. Otherwise it returns None.
        """
        return None

    def without_a_step(self, args: tuple[Any, ...], logs: Any) -> Any:
        """Returns what a call would return if it gave these logs and changed nothing."""
        return logs

    def count(self) -> int:
        return len(self._batches)

    def get(self, index: int) -> Any:
        """Returns a kept batch, in the form that `train_on` takes."""
        return self._batches[index]

    def clear(self) -> None:
        self._batches = []

    def whole(self, batch: Any) -> Any:
        """Returns a batch with the parts of this process's replicas joined."""
        return batch

    def release_state(self) -> None:
        """Restores the variables after a call."""

    def train_on(self, function: Callable[..., Any], batch: Any) -> Any:
        """Has a train function take one step between two calls by `fit`, and returns its logs."""
        return function([batch])
