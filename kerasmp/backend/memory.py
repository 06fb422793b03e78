"""Real peaks of memory: the device's on an accelerator, and the process's on a CPU."""

import gc
from typing import final

from kerasmp._internal import resident
from kerasmp.backend import backend


def peak_bytes() -> int | None:
    """None where it is not known."""
    return backend.accelerator_peak_bytes() if backend.accelerators() else resident.peak_bytes()


@final
class MemoryMeter:
    """For runs that follow each other in one process: the peak that each would have had alone.

    `idle` is the bytes of what waits beside a run, and would not be there without the others.
    """

    def __init__(self, idle: int) -> None:
        self._idle = idle
        self._at_first = _now()
        self._left_over = 0
        self._old_peak: int | None = None

    def begin_run(self) -> None:
        """What earlier runs have left behind, such as compiled programs, will not count."""
        now = _now()
        self._left_over = now - self._at_first if now and self._at_first else 0

    def begin_peak(self) -> None:
        self._old_peak = None if _now() else peak_bytes()

    def peak(self) -> int | None:
        """None if it is not known, as when an earlier peak cannot be reset and was higher."""
        peak = peak_bytes()
        return (
            None if peak is None or peak == self._old_peak else peak - self._left_over - self._idle
        )


def _now() -> int | None:
    """Resets the peak, and returns what is in use. None if it cannot be reset."""
    gc.collect()
    is_reset = backend.reset_accelerator_peak() if backend.accelerators() else resident.reset_peak()
    return peak_bytes() if is_reset else None
