"""Writes a history's steps for TensorBoard, with that package's own writer on every backend."""

import itertools
import re
import time
from typing import Any, final

from kerasmp.training.logger.history import Columns, rising


@final
class ScalarWriter:
    """Writes steps after the last one that the folder has for this prefix, whichever run wrote it.

    If TensorBoard is given a step that it has seen, it folds the curve back or drops the later
    steps.
    """

    def __init__(self, folder: str, prefix: str) -> None:
        from tensorboard import compat  # It takes a second to load.

        self._files = compat.tf.io.gfile
        self._files.makedirs(folder)
        self._folder = folder
        self._prefix = prefix
        self._writer: Any = None
        self._next_step = 0

    def write(self, columns: Columns) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        if self._writer is None:
            self._next_step = self._steps_so_far()
            self._writer = EventFileWriter(self._folder, max_queue_size=1024)
        tags = {self._prefix + name: c.tolist() for name, c in columns.items() if name != "step"}
        for row, step in enumerate(rising(columns["step"], self._next_step).tolist()):
            values = [{"tag": tag, "simple_value": float(c[row])} for tag, c in tags.items()]
            self._writer.add_event(
                Event(wall_time=time.time(), step=step, summary={"value": values})
            )
            self._next_step = step + 1
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _steps_so_far(self) -> int:
        """Returns the step that follows the last one in the folder, or 0 if there is none."""
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        # Each file continues the files before it, so the newest one with our tag has the last step.
        # A file's name holds its time in seconds.
        matches = (
            re.search(r"tfevents\.(\d+)", name) for name in self._files.listdir(self._folder)
        )
        files = sorted(((int(match[1]), match.string) for match in matches if match), reverse=True)
        tag = self._prefix + "loss_scale"
        for second, alike in itertools.groupby(files, key=lambda file: file[0]):
            events = (
                e
                for _, name in alike
                for e in LegacyEventFileLoader(f"{self._folder}/{name}").Load()
            )
            ours = (e.step for e in events if any(value.tag == tag for value in e.summary.value))
            found = max(ours, default=-1) + 1
            if found:
                # TensorBoard reads files in the order of their names, and names from the same
                # second sort at random. So our file must be from a later second.
                time.sleep(min(max(second + 1 - time.time(), 0), 1))
                return found
        return 0
