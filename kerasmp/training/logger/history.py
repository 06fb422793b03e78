"""The host's copy of a step log: every step that a logger has followed."""

import csv
import io
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any, final

import numpy as np

from kerasmp._internal import files
from kerasmp.step.step_log import SPIKE, Row, StepLog

Columns = dict[str, np.ndarray]

_DTYPES = {"step": "int64", "loss": "float32", "loss_scale": "float32", "grad_norm": "float32"}
_DTYPES |= {"skipped": "bool"}
# These attributes are stored in backups under their names, so they must not be renamed.
_BACKED_UP = "last_scalars", "annotations", "_shift", "_next_step", "_window"


@final
class History:
    """The steps that a logger has collected, as columns on the host.

    The step numbers are the scaler's, except that they never go back. After a recompile, or the
    load of an earlier checkpoint, they continue from the last one.

    Attributes:
        last_scalars: The newest value of each recorded scalar.
        annotations: What the guard has noted. It maps "headroom", "incident" and "cure" to their
            values by step.
    """

    def __init__(self, *, param_norm: bool) -> None:
        self.last_scalars: dict[str, float] = {}
        self.annotations: dict[str, dict[int, float]] = {}
        # The difference between our step numbers and the scaler's.
        self._shift = 0
        self._unwanted = set() if param_norm else {"param_norm"}
        self._chunks: list[Columns] = []
        self._log: StepLog | None = None
        self._on_steps: Callable[[Columns], None] | None = None
        self._cursor = 0
        self._executions = 0
        self._due_after = 0
        self._next_step = 0
        self._window: dict[str, tuple[float, int]] = {}  # The sum and count of each scalar.
        self._lock = threading.RLock()  # Keras may run batch callbacks on several threads.

    def follow(self, log: StepLog, on_steps: Callable[[Columns], None] | None, start: int) -> None:
        """Starts collecting the rows of `log`, beginning with row `start`."""
        self.stop()
        self._log = log
        self._on_steps = on_steps
        self._cursor = start
        self._executions = 0
        self._due_after = 0
        log.readers.add(self)

    def annotate(self, step: int, name: str, value: float) -> None:
        self.fetch()
        self.annotations.setdefault(name, {})[step + self._shift] = value

    def stop(self) -> None:
        """Takes the last steps from the device, and no more after that."""
        try:
            self.fetch()
        finally:
            if self._log:
                self._log.readers.discard(self)
            self._log = None
            self._on_steps = None

    def is_following(self) -> bool:
        return self._log is not None

    def fetch_if_due(self) -> None:
        """Fetches the new steps often enough that the device's log does not overwrite them.

        Call it after each execution. It waits for the device only a few times for each lap of that
        log.
        """
        self._executions += 1
        if self._log is None:
            return
        # Recorded scalars are averaged on the host, and the logs need them after each execution.
        has_scalars = bool(set(self._log.scalar_names()) - self._unwanted)
        if has_scalars or self._executions >= self._due_after:
            self.fetch()

    def fetch(self) -> None:
        """Takes the new steps from the device."""
        with self._lock:
            log = self._log
            if log is None:
                return
            stop = log.written()
            if stop <= self._cursor:
                return
            start = max(self._cursor, stop - log.capacity)
            rows, scalars = log.fetch(start, stop)
            chunk = {name: getattr(rows, name).astype(dtype) for name, dtype in _DTYPES.items()}
            chunk["step"] = rising(chunk["step"], self._next_step)
            self._shift = int(chunk["step"][-1] - rows.step[-1])
            if log.skips_spikes:
                chunk["spike"] = rows.skipped == SPIKE
            for name, values in scalars.items():
                means = values if name == "param_norm" else self._window_means(name, values, rows)
                is_new = name not in self._unwanted and not np.isnan(values).all()
                if is_new or name in self.last_scalars:
                    chunk[name] = means.astype("float32")
                    self.last_scalars[name] = float(means[-1])
            lost = start - self._cursor
            self._cursor = stop
            self._next_step = chunk["step"][-1] + 1
            self._chunks.append(chunk)
            pace = max(1.0, (stop - start + lost) / max(self._executions, 1))
            self._executions = 0
            self._due_after = int(log.capacity / 8 / pace)
            if self._on_steps:
                self._on_steps(chunk)
            if lost:
                warnings.warn(
                    f"{lost} steps are missing from the history: the device holds only the last "
                    f"{log.capacity}. In a custom loop, call `on_train_batch_end(step)`.",
                    stacklevel=2,
                )

    def columns(self) -> Columns:
        with self._lock:
            self.fetch()
            columns = {name: np.empty(0, dtype) for name, dtype in _DTYPES.items()}
            names = [*_DTYPES, *self.last_scalars] if self._chunks else []
            for name in names:
                parts = [c[name] if name in c else c["loss"] * np.nan for c in self._chunks]
                columns[name] = np.concatenate(parts)
            if any("spike" in chunk for chunk in self._chunks):
                parts = [c.get("spike", np.zeros_like(c["skipped"])) for c in self._chunks]
                columns["spike"] = np.concatenate(parts)
            self._chunks = [columns]
            copies = {name: column.copy() for name, column in columns.items()}
            found = self.annotations.get("headroom")
            if found:
                steps = columns["step"].tolist()
                copies["headroom"] = np.array([found.get(s, np.nan) for s in steps], "float32")
            return copies

    def state(self) -> dict[str, Any]:
        """Returns the history in the form that a backup stores."""
        with self._lock:
            columns = {name: c for name, c in self.columns().items() if name != "headroom"}
            return {"columns": columns} | {name: vars(self)[name] for name in _BACKED_UP}

    def resume(self, state: dict[str, Any]) -> None:
        """Replaces the whole history with the one from a backup."""
        with self._lock:
            self._chunks = [state["columns"]]
            vars(self).update({name: state[name] for name in _BACKED_UP})

    def __getstate__(self) -> dict[str, Any]:
        self.fetch()
        return vars(self) | {"_log": None, "_on_steps": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def _window_means(self, name: str, values: np.ndarray, rows: Row) -> np.ndarray:
        """Returns, for each step, the mean of a scalar over its accumulation window so far.

        Micro-batches that were dropped do not count.
        """
        total, count = self._window.get(name, (0.0, 0))
        means = []
        for value, position, skipped in zip(values, rows.position, rows.skipped, strict=True):
            if position == 0:
                total = 0.0
                count = 0
            if not (skipped or np.isnan(value)):
                total += value
                count += 1
            means.append(total / count if count else value)
        self._window[name] = total, count
        return np.array(means)


def rising(steps: np.ndarray, first: int) -> np.ndarray:
    """Raises step numbers as far as needed for them to begin at `first` or later and never go back.

    >>> rising(np.array([0, 1, 9, 2]), first=3).tolist()
    [3, 4, 9, 10]
    """
    places = np.arange(len(steps))
    return np.maximum(np.maximum.accumulate(steps - places), first) + places


def write_csv(columns: Columns, path: str | os.PathLike[str]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    # A spreadsheet would run a name that starts like a formula.
    writer.writerow(f"'{name}" if name[:1] in "=+-@\t\r" else name for name in columns)
    numbers = [c.astype(int) if c.dtype == bool else c for c in columns.values()]
    writer.writerows(zip(*(column.astype(str) for column in numbers), strict=True))
    with files.replacing(path) as draft:
        draft.write_text(text.getvalue(), encoding="utf-8")
