"""Writes a history's steps for TensorBoard."""

import itertools
import re
import time
from typing import final

from kerasmp.backend import backend
from kerasmp.callbacks.history import Columns, rising


@final
class ScalarWriter:
    """Goes on after the last step that the folder has for this prefix, whichever run wrote it.

    Given a step that it has seen, TensorBoard folds the curve back or drops what came after it.
    """

    def __init__(self, folder: str, prefix: str) -> None:
        self._file = backend.event_file(folder)
        self._prefix = prefix
        self._next_step: int | None = None

    def write(self, columns: Columns) -> None:
        first = self._steps_so_far() if self._next_step is None else self._next_step
        steps = rising(columns["step"], first).tolist()
        tags = {self._prefix + name: c.tolist() for name, c in columns.items() if name != "step"}
        rows = (
            dict(zip(tags, map(float, row), strict=True))
            for row in zip(*tags.values(), strict=True)
        )
        self._file.write(dict(zip(steps, rows, strict=True)))
        self._next_step = steps[-1] + 1

    def close(self) -> None:
        self._file.close()

    def _steps_so_far(self) -> int:
        # Each file goes on from those before it, and its name has its time in seconds.
        matches = (re.search(r"tfevents\.(\d+)", name) for name in self._file.names_in_folder())
        files = sorted(((int(match[1]), match.string) for match in matches if match), reverse=True)
        tag = self._prefix + "loss_scale"
        for second, alike in itertools.groupby(files, key=lambda file: file[0]):
            events = (event for _, name in alike for event in self._file.events_in(name))
            ours = (e.step for e in events if any(value.tag == tag for value in e.summary.value))
            if found := max(ours, default=-1) + 1:
                # TensorBoard reads files by name, and names of the same second sort at random.
                time.sleep(min(max(second + 1 - time.time(), 0), 1))
                return found
        return 0
