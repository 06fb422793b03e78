"""The host's copy of a journal: every step that a logger has followed."""

import csv
import io
import os
import threading
import warnings
from collections.abc import Callable

import numpy as np

from kerasmp import files
from kerasmp.scalers.journal import Journal, Row

Columns = dict[str, np.ndarray]

_DTYPES = {"step": "int64", "loss": "float32", "loss_scale": "float32", "grad_norm": "float32"}
_DTYPES |= {"skipped": "bool"}


class History:
    def __init__(self, on_steps: Callable[[Columns], None]) -> None:
        self.last_scalars: dict[str, float] = {}
        self.steps = self.skipped = 0
        self._on_steps = on_steps
        self._chunks: list[Columns] = []
        self._journal: Journal | None = None
        self._cursor = self._executions = self._due_after = 0
        self._window: dict[str, tuple[float, int]] = {}  # The sum and count of each scalar.
        self._lock = threading.RLock()  # Keras may run batch callbacks on several threads.

    def follow(self, journal: Journal | None) -> None:
        """From its next step on."""
        self._journal = journal
        self._cursor = 0 if journal is None else int(journal.written())
        self._executions = self._due_after = 0

    def is_following(self) -> bool:
        return self._journal is not None

    def fetch_if_due(self) -> None:
        """Call it after each execution. It waits for the device only a few times for each lap."""
        self._executions += 1
        # Recorded scalars are averaged here, and the logs want them as they come.
        if self._journal and (self._executions >= self._due_after or self._journal.has_scalars()):
            self.fetch()

    def fetch(self) -> None:
        """Takes the new steps from the device."""
        with self._lock:
            journal = self._journal
            if journal is None or (stop := int(journal.written())) == self._cursor:
                return
            start, self._cursor = self._cursor, stop
            pace = max(1.0, (stop - start) / max(self._executions, 1))
            self._executions, self._due_after = 0, int(journal.capacity / 8 / pace)
            if (lost := stop - start - journal.capacity) > 0:
                warnings.warn(
                    f"{lost} steps are missing from the history: the device holds only the last "
                    f"{journal.capacity}. In a custom loop, call `on_train_batch_end(step)`.",
                    stacklevel=2,
                )
            rows, scalars = journal.fetch(start + max(lost, 0), stop)
            chunk = {name: getattr(rows, name).astype(dtype) for name, dtype in _DTYPES.items()}
            for name, values in scalars.items():
                means = values if name == "param_norm" else self._window_means(name, values, rows)
                if name in self.last_scalars or not np.isnan(values).all():
                    chunk[name], self.last_scalars[name] = means.astype("float32"), float(means[-1])
            self.steps += len(rows.step)
            self.skipped += int(rows.skipped.sum())
            self._chunks.append(chunk)
            self._on_steps(chunk)

    def columns(self) -> Columns:
        with self._lock:
            self.fetch()
            columns = {name: np.empty(0, dtype) for name, dtype in _DTYPES.items()}
            for name in [*_DTYPES, *self.last_scalars] if self._chunks else ():
                parts = [c[name] if name in c else c["loss"] * np.nan for c in self._chunks]
                columns[name] = np.concatenate(parts)
            self._chunks = [columns]
            return {name: column.copy() for name, column in columns.items()}

    def _window_means(self, name: str, values: np.ndarray, rows: Row) -> np.ndarray:
        """Each step's entry is the mean of its window so far, without the dropped micro-batches."""
        total, count = self._window.get(name, (0.0, 0))
        means = []
        for value, position, skipped in zip(values, rows.position, rows.skipped, strict=True):
            if position == 0:
                total, count = 0.0, 0
            if not (skipped or np.isnan(value)):
                total, count = total + value, count + 1
            means.append(total / count if count else value)
        self._window[name] = total, count
        return np.array(means)


def write_csv(columns: Columns, path: str | os.PathLike[str]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    # A spreadsheet would run a name that starts like a formula.
    writer.writerow(f"'{name}" if name[:1] in "=+-@\t\r" else name for name in columns)
    numbers = [c.astype(int) if c.dtype == bool else c for c in columns.values()]
    writer.writerows(zip(*(column.astype(str) for column in numbers), strict=True))
    with files.replacing(path) as draft:
        draft.write_text(text.getvalue(), encoding="utf-8")
