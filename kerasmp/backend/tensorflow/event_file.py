"""TensorBoard's event files, written by TensorFlow so that they need no other package."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, final

import tensorflow as tf

from kerasmp.backend.event_files import EventFile


@final
class TensorFlowEventFile(EventFile):
    def __init__(self, folder: str, suffix: str) -> None:
        tf.io.gfile.makedirs(folder)
        self._folder, self._suffix = folder, suffix
        self._writer: tf.summary.SummaryWriter | None = None

    def earlier_files(self) -> list[str]:
        names = tf.io.gfile.listdir(self._folder)
        return [f"{self._folder}/{name}" for name in names if name.endswith(self._suffix)]

    def events_in(self, path: str) -> Iterator[Any]:
        with contextlib.suppress(tf.errors.DataLossError):  # A killed process leaves half a record.
            for record in tf.data.TFRecordDataset(path).as_numpy_iterator():
                yield tf.compat.v1.Event.FromString(record)

    def write(self, rows: Mapping[int, Mapping[str, float]]) -> None:
        if self._writer is None:
            self._writer = tf.summary.create_file_writer(self._folder, filename_suffix=self._suffix)
        with self._writer.as_default(), tf.summary.record_if(True):
            for step, scalars in rows.items():
                values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
                summary = tf.compat.v1.Summary(value=values)
                tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step)
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
