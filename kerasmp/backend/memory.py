"""Measures real peaks of memory: the device's on an accelerator, and the process's on a CPU."""

import gc
from typing import final

import psutil

from kerasmp._internal import resident
from kerasmp.backend import devices


def peak_bytes() -> int | None:
    """Returns the peak of memory so far, or None if it is not known."""
    return devices.accelerator_peak_bytes() if devices.accelerators() else resident.peak_bytes()


def total_bytes() -> int:
    """Returns the memory of the device that training would use."""
    own = devices.accelerator_bytes() if devices.accelerators() else None
    return own or psutil.virtual_memory().total


@final
class MemoryMeter:
    """Measures the peak that each of several runs in one process would have had alone.

    An accelerator counts what is allocated, so whatever earlier runs have left there is simply
    subtracted. On a CPU, earlier runs leave pools of memory that a later run reuses in part. There
    a run's peak is the pages that it touches, plus what the process held unused during the first
    run.

    `idle` is the bytes that wait beside each run, and that a run on its own would not have.
    """

    def __init__(self, idle: int) -> None:
        self._idle = idle
        self._on_cpu = not devices.accelerators()
        self._at_first = None if self._on_cpu else _reset()
        self._left_over = 0
        self._files = 0
        self._base: int | None = None
        self._was_reset = False

    def begin_run(self) -> None:
        """Notes what earlier runs have left behind. Call it before a run creates its variables."""
        if self._at_first is not None:
            self._left_over = (_reset() or 0) - self._at_first

    def begin_peak(self) -> None:
        """Restarts the peak. Call it before the steps that count, once they are compiled."""
        self._was_reset = _reset() is not None
        self._files = resident.file_bytes() if self._was_reset and self._on_cpu else 0

    def peak(self) -> int | None:
        """Returns the run's peak, or None if the peak could not be reset."""
        peak = peak_bytes() if self._was_reset else None
        if peak is None:
            return None
        if not self._on_cpu:
            return peak - self._left_over - self._idle
        apart = resident.unused_bytes() + max(self._files, resident.file_bytes())
        if self._base is None:
            self._base = apart - self._idle
        return self._base + peak - apart


def _reset() -> int | None:
    """Resets the peak, and returns the memory in use, or None if the peak cannot be reset."""
    # Garbage is collected repeatedly, since a framework's finalizers release further objects.
    for _ in range(4):
        if not gc.collect():
            break
    is_reset = devices.reset_accelerator_peak() if devices.accelerators() else resident.reset_peak()
    return peak_bytes() if is_reset else None
