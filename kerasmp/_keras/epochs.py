"""Controls the iterator with which `fit` goes through its training data."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, final

import keras

from kerasmp._keras import contract
from kerasmp._keras.data import ArrayDataAdapter
from kerasmp._keras.interception import Stage, instead, intercept, intercepting, patched

# An execution is one call of the train function. It has the numbers of its first and its last
# batch, and the iterator that supplies them.
Execution = tuple[int, int, Any]


_SOURCES = {"PyDatasetAdapter": "py_dataset", "TorchDataLoaderAdapter": "_dataloader"}


@final
class TrainingData:
    """Wraps the `EpochIterator` of one `fit`.

    The patches that it makes need no undoing, since Keras drops the iterator when `fit` ends.

    Attributes:
        source: The `PyDataset` or `DataLoader` behind the iterator, or None.
        has_steps: Whether `fit` was given `steps_per_epoch`.
        own_epoch: Yields the executions of the next epoch, as Keras would without any patch.
    """

    def __init__(self, iterator: Any) -> None:
        contract.require("EpochIterator", iterator)
        self._iterator = iterator
        self._adapter = iterator.data_adapter
        name = _SOURCES.get(type(self._adapter).__name__)
        self.source = getattr(self._adapter, name) if name else None
        self.has_steps = bool(iterator.steps_per_epoch)
        self.own_epoch: Callable[[], Iterator[Execution]] = iterator._enumerate_iterator

    @property
    def size(self) -> list[int] | None:
        """Returns the number of batches and the rows of a short last batch, or None if unknown."""
        count = self._adapter.num_batches
        rows = (
            self._adapter.partial_batch_size if isinstance(self._adapter, ArrayDataAdapter) else 0
        )
        return None if count is None else [int(count), rows or 0]

    @property
    def spans_epochs(self) -> bool:
        """Says whether an epoch continues with the iterator of the epoch before it."""
        return self.has_steps and self._iterator.steps_per_epoch != self._iterator._num_batches

    @property
    def shuffles_arrays_unseeded(self) -> bool:
        """Says whether this Keras shuffles arrays with a global random generator.

        Later releases derive the order from the number of the epoch instead.
        """
        is_shuffled = isinstance(self._adapter, ArrayDataAdapter) and self._adapter._shuffle
        return is_shuffled and not contract.has("_epoch")

    def replace_epochs(self, epoch: Callable[[], Iterator[Execution]]) -> None:
        intercept(self._iterator, "_enumerate_iterator", Stage.BACKUP, instead(epoch))

    def remake_tf_dataset(self, before_each_pass: Callable[[], None]) -> None:
        """Builds the `tf.data.Dataset` again, and calls `before_each_pass` whenever it restarts."""
        iterator = self._iterator
        # The old dataset is dropped first, because it holds a copy of the arrays.
        iterator._distributed_dataset = None
        dataset = self._adapter.get_tf_dataset()
        dataset = iterator._distribute_strategy.experimental_distribute_dataset(dataset)

        def for_next_pass() -> Any:
            before_each_pass()
            return dataset

        intercept(iterator, "_get_iterator", Stage.RUN, instead(for_next_pass))

    def surround_calls(self, around: Callable[[str], AbstractContextManager[None]]) -> None:
        """Runs each call that begins or ends a pass through the data inside `around(name)`.

        The name is "iter", "on_epoch_begin" or "on_epoch_end".
        """

        def call(name: str, proceed: Callable[[Any], Any], target: Any) -> Any:
            with around(name):
                return iter(proceed(target)) if name == "iter" else proceed(target)

        intercept(self._iterator, "_get_iterator", Stage.BACKUP, functools.partial(call, "iter"))
        for name in ("on_epoch_begin", "on_epoch_end"):
            intercept(self._adapter, name, Stage.BACKUP, functools.partial(call, name))

    def drop_unused_iterator(self) -> None:
        """Drops the iterator that Keras makes at the end of an epoch and then never uses.

        Its prefetching threads could otherwise go on drawing random numbers.
        """
        if not self.has_steps:
            self._iterator._current_iterator = None

    def run_out(self) -> None:
        """Has Keras react as if a step had found the data exhausted."""
        with self._iterator.catch_stop_iteration():
            raise StopIteration


def around_first_read(
    model: keras.Model, around: Callable[[TrainingData], AbstractContextManager[None]]
) -> AbstractContextManager[None]:
    """Has `fit` make its first read of the data, which builds the model, inside `around`."""
    is_first = True

    def build(
        proceed: Any, model: keras.Model, iterator: Any = None, data_batch: Any = None
    ) -> None:
        nonlocal is_first
        context = around(TrainingData(iterator)) if is_first else contextlib.nullcontext()
        is_first = False
        with context:
            proceed(model, iterator=iterator, data_batch=data_batch)

    name = "_maybe_symbolic_build" if contract.has("_maybe_symbolic_build") else "_symbolic_build"
    return intercepting(model, Stage.BACKUP, **{name: build})


def starting_at(model: keras.Model, epoch: int) -> AbstractContextManager[None]:
    """Has `fit` start at that epoch. The block may be entered as late as `on_train_begin`."""
    return patched(model, _initial_epoch=epoch)
