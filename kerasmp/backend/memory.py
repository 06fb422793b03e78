"""Real peaks of memory: the device's on an accelerator, and the process's on a CPU."""

import gc
from typing import final

import psutil

from kerasmp._internal import resident
from kerasmp.backend import devices


def peak_bytes() -> int | None:
    """None where it is not known."""
    return devices.accelerator_peak_bytes() if devices.accelerators() else resident.peak_bytes()


def total_bytes() -> int:
    """Of the device that training would use."""
    own = devices.accelerator_bytes() if devices.accelerators() else None
    return own or psutil.virtual_memory().total


@final
class MemoryMeter:
    """For runs that follow each other in one process: the peak that each would have had alone.

    A device counts what is allocated, so what earlier runs have left there is simply taken off. On
    a CPU they leave pools, which a later run uses in part. There a run counts with the pages that
    it touches, on top of what the process held unused during the first.

    `idle` is the bytes of what waits beside a run, and would not be there without the others.
    """

    def __init__(self, idle: int) -> None:
        self._idle = idle
        self._on_cpu = not devices.accelerators()
        self._at_first = None if self._on_cpu else _reset()
        self._left_over = self._files = 0
        self._base: int | None = None
        self._was_reset = False

    def begin_run(self) -> None:
        """Before a run makes its variables."""
        if self._at_first is not None:
            self._left_over = (_reset() or 0) - self._at_first

    def begin_peak(self) -> None:
        """Before the steps that count, once they are compiled."""
        self._was_reset = _reset() is not None
        self._files = resident.file_bytes() if self._was_reset and self._on_cpu else 0

    def peak(self) -> int | None:
        """None where the peak cannot be reset."""
        if not self._was_reset or (peak := peak_bytes()) is None:
            return None
        if not self._on_cpu:
            return peak - self._left_over - self._idle
        apart = resident.unused_bytes() + max(self._files, resident.file_bytes())
        self._base = apart - self._idle if self._base is None else self._base
        return self._base + peak - apart


def _reset() -> int | None:
    """Resets the peak, and returns what is in use. None if it cannot be reset."""
    for _ in range(4):  # A framework's finalizers let go of more.
        if not gc.collect():
            break
    is_reset = devices.reset_accelerator_peak() if devices.accelerators() else resident.reset_peak()
    return peak_bytes() if is_reset else None
