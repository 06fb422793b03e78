"""The iterator with which `fit` goes through its training data, and its first epoch."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, final

import keras

from kerasmp._keras import contract
from kerasmp._keras.data import ArrayDataAdapter
from kerasmp._keras.interception import Stage, instead, intercept, intercepting, patched

# The numbers of its first and its last batch, and the iterator to take them from.
Execution = tuple[int, int, Any]


_SOURCES = {"PyDatasetAdapter": "py_dataset", "TorchDataLoaderAdapter": "_dataloader"}


@final
class TrainingData:
    """The `EpochIterator` of one `fit`. What is changed on it ends with it.

    Attributes:
        source: The `PyDataset` or `DataLoader` behind it, if there is one.
        has_steps: Whether `fit` was given `steps_per_epoch`.
        own_epoch: Keras's own executions of the next epoch.
    """

    def __init__(self, iterator: Any) -> None:
        contract.require("EpochIterator", iterator)
        self._iterator = iterator
        self._adapter = iterator.data_adapter
        name = _SOURCES.get(type(self._adapter).__name__)
        self.source = name and getattr(self._adapter, name)
        self.has_steps = bool(iterator.steps_per_epoch)
        self.own_epoch: Callable[[], Iterator[Execution]] = iterator._enumerate_iterator

    @property
    def size(self) -> list[int] | None:
        """Its batches, and the rows of a short last one, if it can tell."""
        count = self._adapter.num_batches
        rows = (
            self._adapter.partial_batch_size if isinstance(self._adapter, ArrayDataAdapter) else 0
        )
        return None if count is None else [int(count), rows or 0]

    @property
    def spans_epochs(self) -> bool:
        """Whether an epoch goes on with the iterator of the one before."""
        return self.has_steps and self._iterator.steps_per_epoch != self._iterator._num_batches

    @property
    def shuffles_arrays_unseeded(self) -> bool:
        """Later versions of Keras take the order of arrays from the number of the epoch."""
        is_shuffled = isinstance(self._adapter, ArrayDataAdapter) and self._adapter._shuffle
        return is_shuffled and not contract.has("_epoch")

    def replace_epochs(self, epoch: Callable[[], Iterator[Execution]]) -> None:
        intercept(self._iterator, "_enumerate_iterator", Stage.BACKUP, instead(epoch))

    def remake_tf_dataset(self, before_each_pass: Callable[[], None]) -> None:
        iterator = self._iterator
        iterator._distributed_dataset = None  # It has a copy of the arrays.
        dataset = self._adapter.get_tf_dataset()
        dataset = iterator._distribute_strategy.experimental_distribute_dataset(dataset)

        def for_next_pass() -> Any:
            before_each_pass()
            return dataset

        intercept(iterator, "_get_iterator", Stage.RUN, instead(for_next_pass))

    def surround_calls(self, around: Callable[[str], AbstractContextManager[None]]) -> None:
        """Each call that begins or ends a pass through the data runs inside `around(its name)`."""

        def call(name: str, proceed: Callable[[Any], Any], target: Any) -> Any:
            with around(name):
                return iter(proceed(target)) if name == "iter" else proceed(target)

        intercept(self._iterator, "_get_iterator", Stage.BACKUP, functools.partial(call, "iter"))
        for name in ("on_epoch_begin", "on_epoch_end"):
            intercept(self._adapter, name, Stage.BACKUP, functools.partial(call, name))

    def drop_unused_iterator(self) -> None:
        """Keras makes one at each epoch's end, only to replace it. Its threads may still draw."""
        if not self.has_steps:
            self._iterator._current_iterator = None

    def run_out(self) -> None:
        """As if a step had found the data at its end."""
        with self._iterator.catch_stop_iteration():
            raise StopIteration


def around_first_read(
    model: keras.Model, around: Callable[[TrainingData], AbstractContextManager[None]]
) -> AbstractContextManager[None]:
    """For a `fit`, which first reads its data to build the model: that runs inside `around`."""
    waiting = [around]

    def build(
        proceed: Any, model: keras.Model, iterator: Any = None, data_batch: Any = None
    ) -> None:
        with waiting.pop()(TrainingData(iterator)) if waiting else contextlib.nullcontext():
            proceed(model, iterator=iterator, data_batch=data_batch)

    name = "_maybe_symbolic_build" if contract.has("_maybe_symbolic_build") else "_symbolic_build"
    return intercepting(model, Stage.BACKUP, **{name: build})


def starting_at(model: keras.Model, epoch: int) -> AbstractContextManager[None]:
    """It may be entered as late as `on_train_begin`."""
    return patched(model, _initial_epoch=epoch)
