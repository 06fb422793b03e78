"""Tracks where `fit` is in its data, and returns to that position in a new process.

No kind of data can be told to jump to a batch. So a resumed run leads Keras's iterator through the
same epochs again, without training. Before each call that may shuffle, the random generators are
set to the states that they had at that call in the first run. The checksum of an epoch's first
batch shows whether the order has come back.

A run that is never resumed gets the same batches as it would without this module.
"""

import collections
import contextlib
import dataclasses
import itertools
import math
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any, final

import keras
import numpy as np

from kerasmp._internal import formats
from kerasmp._keras.data import is_sparse
from kerasmp._keras.epochs import Execution, TrainingData
from kerasmp.backend.feeding import Feed
from kerasmp.training.backup.generators import Generators, States

# Most data gives the same next epoch whether or not the last one was read, but some data does not.
# So past epochs are really read for this many seconds. After that they are only begun and ended.
SECONDS_OF_READING = 20.0


@dataclasses.dataclass
class Epoch:
    """How the iterator went through one epoch.

    Attributes:
        executions: The number of calls of `train_function` that the epoch has served.
        ran_out: The numbers of the executions after which the data was found to be at its end.
        is_finished: Whether the epoch reached its end, rather than being left early.
        checksum: The checksum of the epoch's first batch.
    """

    executions: int = 0
    ran_out: list[int] = dataclasses.field(default_factory=list)
    is_finished: bool = False
    checksum: int | None = None


@final
class DataPosition:
    """Tracks the position in the training data, and can return to a saved one.

    Create it before the model is built on the data, since that read may already shuffle.

    Attributes:
        shapes: The shapes of a batch, as `KerasTensor`s.
        after_execution: Is called after each execution, once the callbacks have been told of it.
        around_empty_call: Returns the context for the first execution of a resumed epoch. That
            execution has no batches, and stands for the last one before the backup. Without it,
            `fit` would have no logs if nothing were left of the epoch.
    """

    def __init__(self, data: TrainingData, feed: Feed, saved: dict[str, Any] | None) -> None:
        self.shapes: Any = None
        self.after_execution: Callable[[], None] = lambda: None
        self.around_empty_call: Callable[[], Any] = contextlib.nullcontext
        self._latest = 0, 0
        self._data = data
        self._feed = feed
        self._saved = saved or {}
        self._generators = Generators(data.source)
        self._at_start = self._generators.states()
        self._epochs: list[Epoch] = []
        # The generators' states before each call that drew from them. The key is the epoch, the
        # name of the call, and the number of that call within the epoch.
        self._draws: dict[tuple[int, str, int], States] = dict(self._saved.get("draws", {}))
        self._asked: collections.Counter[tuple[int, str]] = collections.Counter()
        self._is_asking = False
        self._is_advancing = False
        self._has_other_end = False
        self._to_resume: tuple[Epoch, Callable[[str], None]] | None = None
        # When Keras first needs the validation data, it reads some batches and keeps them. These
        # are the generators' states before that read.
        self._for_validation: States | None = self._saved.get("for_validation")
        self._before_validation: States | None = None
        self._has_validated = False
        self._seed = feed.make_repeatable(data, self._saved.get("seed"))
        data.surround_calls(self._asking)

    def follow_epochs(self) -> None:
        """Starts to track the epochs. Call it once the model has been built on the data."""
        self._data.replace_epochs(self._epoch)

    def before_validation_is_made(self) -> None:
        """Prepares the generators for Keras's first read of the validation data.

        Call it after an epoch's steps. In a resumed run, that read then draws the same numbers as
        it did in the first run.
        """
        if not self._has_validated:
            self._before_validation = self._generators.states()
            self._generators.set(self._for_validation or {})

    def after_validation_was_made(self, *, is_made: bool) -> None:
        """Notes what the first read of the validation data drew.

        A resumed run undoes those draws instead.

        `is_made` is False if the epoch has ended without a validation.
        """
        before = self._before_validation
        self._before_validation = None
        self._has_validated |= is_made
        if before is not None and self._for_validation is not None:
            self._generators.set(
                {name: before[name] for name in self._for_validation.keys() & before.keys()}
            )
        elif before is not None and is_made:
            self._for_validation = {
                name: before[name] for name in self._generators.moved_since(before)
            }

    def is_cut_short(self) -> bool:
        return bool(self._epochs) and not (self._epochs[-1].is_finished or self._epochs[-1].ran_out)

    def state(self) -> dict[str, Any]:
        # Only with such data can an epoch depend on what was drawn in an earlier epoch.
        is_cumulative = isinstance(self._data.source, keras.utils.PyDataset) or self._data.has_steps
        first = 0 if is_cumulative else len(self._epochs)
        self._draws = {key: states for key, states in self._draws.items() if key[0] >= first}
        return {
            "epochs": list(map(dataclasses.asdict, self._epochs)),
            "draws": self._draws,
            "generators": self._saved.get("generators", {})
            | self._generators.moved_since(self._at_start),
            "seed": self._seed,
            "size": self._data.size,
            "for_validation": self._for_validation,
            "shapes": self.shapes,
        }

    def resume(self, *, in_epoch: bool, may_hurry: bool, on_arrival: Callable[[str], None]) -> None:
        """Returns to the saved position.

        The past epochs are repeated now. If the backup was written within an epoch, the last part
        of the way waits until `fit` has begun that epoch.

        Args:
            in_epoch: Whether the backup was written in the middle of an epoch.
            may_hurry: Whether to stop reading past epochs after `SECONDS_OF_READING`. Processes
                that read together must not, since each has its own clock.
            on_arrival: Is called with what has changed in the data: "size", "order" or "".
        """
        *past, last = (Epoch(**epoch) for epoch in self._saved["epochs"])
        deadline = time.monotonic() + SECONDS_OF_READING if may_hurry else math.inf
        for epoch in past:
            for _ in self._repeat(epoch, lambda: time.monotonic() < deadline, notes_first=False):
                pass
        if in_epoch:
            self._to_resume = last, on_arrival
            return
        for _ in self._repeat(last, lambda: time.monotonic() < deadline, notes_first=True):
            pass
        self._generators.set(self._saved["generators"])
        on_arrival(self._change_since(last))

    def _change_since(self, saved: Epoch) -> str:
        if self._has_other_end or self._saved.get("size", self._data.size) != self._data.size:
            return "size"
        return "" if self._epochs[-1].checksum == saved.checksum else "order"

    def _epoch(self) -> Iterator[Execution]:
        """Yields the executions of the next epoch.

        In a resumed epoch, it starts at the saved one.
        """
        if self._to_resume is None:
            executions = self._executions(notes_first=True)
        else:
            saved, on_arrival = self._to_resume
            self._to_resume = None
            before = self._generators.states()
            executions = self._executions(notes_first=True)
            self._skip(executions, saved, lambda: True)
            # A generator that the data draws from is already right, and may be some batches ahead
            # of its saved state. Only the other generators are restored.
            moved = self._generators.moved_since(before)
            self._generators.set(
                {k: v for k, v in self._saved["generators"].items() if k not in moved}
            )
            on_arrival(self._change_since(saved))
            with self.around_empty_call():
                yield *self._latest, itertools.repeat(None)
        for execution in executions:
            yield execution
            self.after_execution()

    def _repeat(
        self, saved: Epoch, reads: Callable[[], bool], *, notes_first: bool
    ) -> Iterator[Execution]:
        """Passes through a past epoch. The caller must exhaust the result, which ends the epoch."""
        executions = self._executions(notes_first=notes_first or reads())
        self._skip(executions, saved, reads)
        return itertools.islice(executions, int(saved.is_finished))

    def _skip(
        self, executions: Iterator[Execution], saved: Epoch, reads: Callable[[], bool]
    ) -> None:
        """Passes over the executions that the saved epoch had.

        Their batches are really read only while `reads()` is true, or if the data runs on from one
        epoch to the next.
        """
        is_read = True
        for number, (_, _, source) in enumerate(itertools.islice(executions, saved.executions), 1):
            is_read = is_read and (self._data.spans_epochs or reads())
            if is_read:
                count = self._feed.count_in(self._feed.take(source))
                # Data that cannot tell its size shows it by where it ends.
                is_short = count < self._feed.steps_per_execution
                is_early = not count or (is_short and number < saved.executions - 1)
                if number in saved.ran_out:
                    end_has_moved = not is_short
                else:
                    end_has_moved = is_early
                if end_has_moved and self._data.size is None:
                    self._has_other_end = True
            if number in saved.ran_out:
                self._data.run_out()

    def _executions(self, *, notes_first: bool) -> Iterator[Execution]:
        """Yields Keras's own executions for one epoch, and counts them.

        With `notes_first`, the first execution's batches are taken in advance, to note their
        checksum and shapes.
        """
        epoch = Epoch()
        self._epochs.append(epoch)
        self._data.drop_unused_iterator()
        own = self._data.own_epoch()
        with self._asking("first"):
            execution = self._advance(own)
            items = self._feed.take(execution[2]) if execution and notes_first else None
            if execution and items:
                batch = self._feed.whole(self._feed.first_of(items))
                epoch.checksum = batch_checksum(batch)
                self.shapes = _shapes(batch)
                execution = (*execution[:2], self._feed.again(execution[2], items))
        while execution:
            epoch.executions += 1
            self._latest = execution[:2]
            yield execution
            execution = self._advance(own)
        epoch.is_finished = True

    def _advance(self, own: Iterator[Execution]) -> Execution | None:
        self._is_advancing = True
        execution = next(own, None)
        self._is_advancing = False
        return execution

    @contextlib.contextmanager
    def _asking(self, what: str) -> Iterator[None]:
        """Surrounds a call in which the data may shuffle itself.

        It notes the states of the generators that the call draws from. In a resumed run, it first
        sets them to the states that were noted then.
        """
        if self._is_asking:
            yield
            return
        if what == "on_epoch_end" and self._epochs and not self._is_advancing:
            self._epochs[-1].ran_out.append(self._epochs[-1].executions)
        self._asked[len(self._epochs), what] += 1
        key = len(self._epochs), what, self._asked[len(self._epochs), what]
        self._generators.set(self._draws.get(key, {}))
        before = self._generators.states()
        self._is_asking = True
        try:
            yield
        finally:
            self._is_asking = False
        moved = self._generators.moved_since(before)
        if moved:
            self._draws[key] = {name: before[name] for name in moved}


def batch_checksum(batch: Any) -> int:
    crc = 0
    for leaf in keras.tree.flatten(batch):
        if leaf is not None and not is_sparse(leaf):
            array = np.asarray(keras.ops.convert_to_numpy(leaf))
            is_text = array.dtype == object
            crc = zlib.crc32(repr(array.tolist()).encode() if is_text else array.tobytes(), crc)
    return crc


def _shapes(batch: Any) -> Any:
    def symbolic(leaf: Any) -> Any:
        if not hasattr(leaf, "dtype"):
            return None
        return keras.KerasTensor(tuple(leaf.shape), formats.dtype_name(leaf.dtype))

    return keras.tree.map_structure(symbolic, batch)
