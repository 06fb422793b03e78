"""One line on stderr that appears only once a job has taken a while."""

import sys
import time

QUIET_SECONDS = 3.0


class Progress:
    """Counts runs, and shows the current `stage`."""

    def __init__(self) -> None:
        self.stage = ""
        self._start = self._last = time.monotonic()
        self._runs = 0
        self._width = 0

    def tick(self) -> None:
        self._runs += 1
        now = time.monotonic()
        if now - self._start >= QUIET_SECONDS and (now - self._last >= 0.5 or not self._width):
            line = f"diagnose: {self.stage} (run {self._runs}, {now - self._start:.0f} s)"
            print(f"\r{line.ljust(self._width)}", end="", file=sys.stderr, flush=True)
            self._last, self._width = now, len(line)

    def close(self) -> None:
        if self._width:
            print(f"\r{' ' * self._width}\r", end="", file=sys.stderr, flush=True)
