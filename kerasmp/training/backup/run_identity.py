"""Tells the backup of this `fit` from that of another one which was given the same folder.

A script without a seed starts from other weights each time, and may split its data otherwise, so a
difference alone proves nothing. A backup therefore also names the fits that had used its folder
before it, such as the earlier folds of a loop. A backup counts as another run's in two cases:

- This `fit` matches one of those earlier fits better than it matches the backup's own.
- Both the weights and the data differ, and either both scripts had a seed or this very process
  began the backup's run.
"""

import collections
import zlib
from pathlib import Path
from typing import Any, NamedTuple, final

import keras

from kerasmp._internal import formats
from kerasmp._keras.variables import global_seed
from kerasmp.backend.errors import attempting
from kerasmp.sandbox import batches
from kerasmp.training.backup.backup_file import checksum
from kerasmp.training.backup.data_position import batch_checksum

_ROWS = 32
# The last weights are used, since fits on one pretrained base differ only in their heads.
_MOST_WEIGHTS = 8


class Start(NamedTuple):
    """How a `fit` began. A checksum is None where it is not known.

    Attributes:
        weights: A checksum of the trainable weights.
        data: A checksum of the first rows of its arrays, before any shuffling.
        is_seeded: Whether the script had called `keras.utils.set_random_seed`.
    """

    weights: int | None
    data: int | None
    is_seeded: bool

    def likeness(self, other: "Start") -> int:
        """Returns how many of the two checksums are known, and the same in both."""
        pairs = (self.weights, other.weights), (self.data, other.data)
        return sum(ours is not None and ours == theirs for ours, theirs in pairs)


# The fits that this process has begun, by their backup folder.
_BEGUN: dict[Path, list[Start]] = collections.defaultdict(list)


@final
class RunIdentity:
    """Notes how one `fit` began, and compares that with a backup's run.

    `given` holds the arguments of `fit` by name.
    """

    def __init__(self, folder: Path, model: keras.Model, given: dict[str, Any]) -> None:
        self._folder = folder
        self._model = model
        self._data = _data_checksum(model, given)
        self._state: dict[str, Any] = {}

    def begin(self) -> None:
        """Notes the start of a run that has no backup to resume from."""
        start = self._start()
        begun = _BEGUN[self._folder]
        earlier = list(map(list, begun))
        self._state = {"start": list(start), "earlier": earlier, "folder": str(self._folder)}
        if start not in begun:
            begun.append(start)

    def adopt(self, state: dict[str, Any] | None) -> bool:
        """Takes over the identity in a backup's `state`, and says whether it is this run's."""
        # An older backup has no identity, and is trusted.
        if not state:
            return True
        self._state = state
        ours = self._start()
        theirs = Start(*state["start"])
        likeness = ours.likeness(theirs)
        # A user claims a backup for another `fit` by renaming its folder. The earlier fits of the
        # old folder then no longer count.
        earlier = state["earlier"] if state["folder"] == str(self._folder) else ()
        if any(ours.likeness(Start(*each)) > likeness for each in earlier):
            return False
        if likeness > 0 or None in (*ours, *theirs):
            return True
        are_both_seeded = ours.is_seeded and theirs.is_seeded
        began_in_this_process = theirs in _BEGUN[self._folder]
        return not (are_both_seeded or began_in_this_process)

    def state(self) -> dict[str, Any]:
        return self._state

    def _start(self) -> Start:
        last = self._model.trainable_weights[-_MOST_WEIGHTS:]
        found = [checksum(weight, formats.dtype_name(weight.dtype)).crc for weight in last]
        weights = zlib.crc32(repr(found).encode()) if found else None
        return Start(weights, self._data, global_seed() is not None)


def _data_checksum(model: keras.Model, given: dict[str, Any]) -> int | None:
    """Returns a checksum of the first rows of the data.

    It returns None for a dataset or a generator, which reading could change.
    """
    if not batches.is_batched(given.get("x")):
        with attempting():  # If the data is at fault, Keras will say so.
            first = batches.Batches(model, given.get("x"), given.get("y"), batch_size=_ROWS, most=1)
            return batch_checksum(first.first.data)
    return None
