"""Writes a history's steps for TensorBoard."""

import zlib
from typing import final

from kerasmp.backend import backend
from kerasmp.callbacks.history import Columns, rising


@final
class ScalarWriter:
    """Goes on after the last step that the folder has for this prefix, whichever run wrote it.

    Given a step that it has seen, TensorBoard folds the curve back or drops what came after it.
    """

    def __init__(self, folder: str, prefix: str) -> None:
        self._file = backend.event_file(folder, f".kerasmp-{zlib.crc32(prefix.encode()):08x}")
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
        # Each file goes on from those before it, and a name starts with its time in seconds.
        by_time: dict[str, list[str]] = {}
        for path in self._file.earlier_files():
            by_time.setdefault(path.rpartition("tfevents.")[2].partition(".")[0], []).append(path)
        for time in sorted(by_time, reverse=True):
            events = (event for path in by_time[time] for event in self._file.events_in(path))
            if found := max((e.step + 1 for e in events if e.HasField("summary")), default=0):
                return found
        return 0
