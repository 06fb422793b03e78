"""The iterator with which `fit` goes through its training data, and its first epoch.

`BackupAndRestore` leads it back to the batch at which a run was cut off.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, final

import keras
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

from kerasmp._internal.patching import patched

# The numbers of its first and its last batch, and the iterator to take them from.
Execution = tuple[int, int, Any]


@final
class TrainingData:
    """The `EpochIterator` of one `fit`. What is changed on it ends with it.

    Attributes:
        source: The `PyDataset` or `DataLoader` behind it, if there is one.
        has_steps: Whether `fit` was given `steps_per_epoch`.
        own_epoch: Keras's own executions of the next epoch.
    """

    def __init__(self, iterator: Any) -> None:
        self._iterator, self._adapter = iterator, iterator.data_adapter
        self.source = vars(self._adapter).get("py_dataset", vars(self._adapter).get("_dataloader"))
        self.has_steps = bool(iterator.steps_per_epoch)
        self.own_epoch: Callable[[], Iterator[Execution]] = iterator._enumerate_iterator

    @property
    def spans_epochs(self) -> bool:
        """Whether an epoch goes on with the iterator of the one before."""
        return self.has_steps and self._iterator.steps_per_epoch != self._iterator._num_batches

    @property
    def shuffles_arrays_unseeded(self) -> bool:
        """Later versions of Keras take the order of arrays from the number of the epoch."""
        is_shuffled = isinstance(self._adapter, ArrayDataAdapter) and self._adapter._shuffle
        return is_shuffled and not hasattr(self._adapter, "_epoch")

    def replace_epochs(self, epoch: Callable[[], Iterator[Execution]]) -> None:
        self._iterator._enumerate_iterator = epoch

    def remake_tf_dataset(self, before_each_pass: Callable[[], None]) -> None:
        iterator = self._iterator
        iterator._distributed_dataset = None  # It has a copy of the arrays.
        dataset = self._adapter.get_tf_dataset()
        dataset = iterator._distribute_strategy.experimental_distribute_dataset(dataset)

        def for_next_pass() -> Any:
            before_each_pass()
            return dataset

        iterator._get_iterator = for_next_pass

    def surround_calls(self, around: Callable[[str], AbstractContextManager[None]]) -> None:
        """Each call that begins or ends a pass through the data runs inside `around(its name)`."""

        def call(name: str, own: Callable[[], Any]) -> Any:
            with around(name):
                return own()

        get, adapter = self._iterator._get_iterator, self._adapter
        self._iterator._get_iterator = functools.partial(call, "iter", lambda: iter(get()))
        for name in ("on_epoch_begin", "on_epoch_end"):
            setattr(adapter, name, functools.partial(call, name, getattr(adapter, name)))

    def drop_unused_iterator(self) -> None:
        """Keras makes one at each epoch's end, only to replace it. Its threads may still draw."""
        if not self.has_steps:
            self._iterator._current_iterator = None

    def run_out(self) -> None:
        """As if a step had found the data at its end."""
        with self._iterator.catch_stop_iteration():
            raise StopIteration


def meeting_data(
    model: keras.Model, meeting: Callable[[TrainingData], AbstractContextManager[None]]
) -> AbstractContextManager[None]:
    """Around a `fit`, whose first use of its data is to build the model: that runs in `meeting`."""
    name = "_maybe_symbolic_build" if hasattr(model, "_maybe_symbolic_build") else "_symbolic_build"
    build, waiting = getattr(model, name), [meeting]

    def meet_and_build(iterator: Any = None, data_batch: Any = None) -> None:
        with waiting.pop()(TrainingData(iterator)) if waiting else contextlib.nullcontext():
            build(iterator=iterator, data_batch=data_batch)

    return patched(model, **{name: meet_and_build})


def starting_at(model: keras.Model, epoch: int) -> AbstractContextManager[None]:
    """It may be entered as late as `on_train_begin`."""
    return patched(model, _initial_epoch=epoch)
