"""TensorBoard's event files, written by TensorFlow so that they need no other package."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, final

import tensorflow as tf

from kerasmp.backend.event_files import EventFile


@final
class TensorFlowEventFile(EventFile):
    def __init__(self, folder: str) -> None:
        tf.io.gfile.makedirs(folder)
        self._folder = folder
        self._writer: tf.summary.SummaryWriter | None = None

    def names_in_folder(self) -> list[str]:
        return tf.io.gfile.listdir(self._folder)

    def events_in(self, name: str) -> Iterator[Any]:
        with contextlib.suppress(tf.errors.DataLossError):  # A killed process leaves half a record.
            for record in tf.data.TFRecordDataset(f"{self._folder}/{name}").as_numpy_iterator():
                yield tf.compat.v1.Event.FromString(record)

    def write(self, rows: Mapping[int, Mapping[str, float]]) -> None:
        if self._writer is None:
            self._writer = tf.summary.create_file_writer(self._folder)
        with self._writer.as_default(), tf.summary.record_if(True):
            for step, scalars in rows.items():
                values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
                summary = tf.compat.v1.Summary(value=values)
                tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step)
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
