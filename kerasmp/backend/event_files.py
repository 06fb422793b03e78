"""TensorBoard's event files."""

import abc
import time
from collections.abc import Iterator, Mapping
from typing import Any, final

from kerasmp._internal import validation


class EventFile(abc.ABC):
    """A new file in a folder. Its name ends in a suffix, by which a later run finds it."""

    @abc.abstractmethod
    def earlier_files(self) -> list[str]:
        """The paths of the folder's files with the same suffix, until the first `write`."""

    @abc.abstractmethod
    def events_in(self, path: str) -> Iterator[Any]:
        """A file's `Event` messages, as far as it is whole."""

    @abc.abstractmethod
    def write(self, rows: Mapping[int, Mapping[str, float]]) -> None:
        """Writes and flushes scalars, given by step and then by tag."""

    @abc.abstractmethod
    def close(self) -> None: ...


@final
class TensorBoardEventFile(EventFile):
    """Uses the `tensorboard` package, which needs no TensorFlow."""

    def __init__(self, folder: str, suffix: str) -> None:
        validation.optional_import("tensorboard", extra="tensorboard", feature="`log_dir`")
        from tensorboard.compat.tensorflow_stub.io import gfile

        gfile.makedirs(folder)
        self._gfile = gfile
        self._folder, self._suffix = folder, suffix
        self._writer: Any = None

    def earlier_files(self) -> list[str]:
        names = self._gfile.listdir(self._folder)
        return [f"{self._folder}/{name}" for name in names if name.endswith(self._suffix)]

    def events_in(self, path: str) -> Iterator[Any]:
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        return LegacyEventFileLoader(path).Load()

    def write(self, rows: Mapping[int, Mapping[str, float]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        if self._writer is None:
            self._writer = EventFileWriter(self._folder, 1024, filename_suffix=self._suffix)
        for step, scalars in rows.items():
            values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
            event = Event(wall_time=time.time(), step=step, summary={"value": values})
            self._writer.add_event(event)
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
