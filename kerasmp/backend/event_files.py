"""TensorBoard's event files."""

import abc
import time
from collections.abc import Iterator, Mapping
from typing import Any, final

from kerasmp._internal import validation


class EventFile(abc.ABC):
    """A new file in a folder, which the first `write` makes."""

    @abc.abstractmethod
    def names_in_folder(self) -> list[str]: ...

    @abc.abstractmethod
    def events_in(self, name: str) -> Iterator[Any]:
        """Another file's `Event` messages, as far as it is whole."""

    @abc.abstractmethod
    def write(self, rows: Mapping[int, Mapping[str, float]]) -> None:
        """Writes and flushes scalars, given by step and then by tag."""

    @abc.abstractmethod
    def close(self) -> None: ...


@final
class TensorBoardEventFile(EventFile):
    """Uses the `tensorboard` package, which needs no TensorFlow."""

    def __init__(self, folder: str) -> None:
        validation.optional_import("tensorboard", extra="tensorboard", feature="`log_dir`")
        from tensorboard.compat.tensorflow_stub.io import gfile

        gfile.makedirs(folder)
        self._gfile = gfile
        self._folder = folder
        self._writer: Any = None

    def names_in_folder(self) -> list[str]:
        return self._gfile.listdir(self._folder)

    def events_in(self, name: str) -> Iterator[Any]:
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        return LegacyEventFileLoader(f"{self._folder}/{name}").Load()

    def write(self, rows: Mapping[int, Mapping[str, float]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        if self._writer is None:
            self._writer = EventFileWriter(self._folder, max_queue_size=1024)
        for step, scalars in rows.items():
            values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
            event = Event(wall_time=time.time(), step=step, summary={"value": values})
            self._writer.add_event(event)
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
