"""The batches that `fit` feeds to the `train_function`: to keep them, and to feed one again."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasmp._keras.epochs import TrainingData


class Feed:
    """Holds on to batches, with no copy and no wait. A method's body is what serves PyTorch.

    `args` are those of a call of the `train_function`.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._batches: list[Any] = []

    def making(self) -> contextlib.AbstractContextManager[None]:
        """The context in which to make a `train_function` whose batches are to be kept."""
        return contextlib.nullcontext()

    def keeping(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The same arguments, whose batches are kept as the call takes them."""
        self._batches += args[0]
        return args

    def peek(self, args: tuple[Any, ...]) -> tuple[Any, Callable[[], tuple[Any, ...]]]:
        """Their first batch, and a function that makes the same arguments, as often as needed.
        Until that is called, the variables have their values."""
        return args[0][0], lambda: args

    def glance(self, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
        """Their first batch, and the same arguments. It serves a `test_function` too."""
        batch, arguments = self.peek(args)
        return batch, arguments()

    def give_back(self, args: tuple[Any, ...]) -> None:
        """After a call of either function that was refused: gives the variables their values."""

    def set_aside(self, args: tuple[Any, ...]) -> Callable[[], tuple[Any, ...]]:
        """A function that makes the same arguments. Until then the variables have their values."""
        return lambda: args

    def take(self, source: Iterator[Any]) -> list[Any]:
        """From the iterator of `fit`'s data: what one call would take."""
        return list(itertools.islice(source, self._model.steps_per_execution))

    def again(self, source: Iterator[Any], taken: list[Any]) -> Iterator[Any]:
        """An iterator like `source`, with just what was taken from that."""
        return iter(taken)

    def count_in(self, taken: list[Any]) -> int:
        return len(taken)

    @property
    def steps_per_execution(self) -> int:
        return self._model.steps_per_execution

    def first_of(self, taken: list[Any]) -> Any:
        return taken[0]

    def make_repeatable(self, data: TrainingData, seed: int | None) -> int | None:
        """If the framework would shuffle with a generator whose state cannot be read, this gives it
        that seed or a new one instead, and returns it."""
        return None

    def without_a_step(self, args: tuple[Any, ...], logs: Any) -> Any:
        """What a call would return that gave these logs, and changed nothing."""
        return logs

    def count(self) -> int:
        return len(self._batches)

    def get(self, index: int) -> Any:
        """A kept batch, as `train_on` takes it."""
        return self._batches[index]

    def clear(self) -> None:
        self._batches = []

    def whole(self, batch: Any) -> Any:
        """A batch with the parts of this process's replicas joined."""
        return batch

    def release_state(self) -> None:
        """After a call: gives the variables their values, if `fit` holds those."""

    def train_on(self, function: Callable[..., Any], batch: Any) -> Any:
        """Has a `train_function` take one step, between two calls by `fit`. Returns its logs."""
        return function([batch])
