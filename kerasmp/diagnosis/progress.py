"""One line on stderr that says what a long job is doing."""

import sys
import time

QUIET_SECONDS = 3.0


class Progress:
    """`show` writes at once. `tick` counts a run of `stage`, and is quiet in a short job."""

    def __init__(self, job: str) -> None:
        self._job = job
        self.stage = ""
        self._start = self._last = time.monotonic()
        self._runs = 0
        self._width = 0

    def tick(self) -> None:
        self._runs += 1
        now = time.monotonic()
        if now - self._start >= QUIET_SECONDS and (now - self._last >= 0.5 or not self._width):
            self.show(f"{self.stage} (run {self._runs}, {now - self._start:.0f} s)")

    def show(self, text: str) -> None:
        line = f"{self._job}: {text}"
        print(f"\r{line.ljust(self._width)}", end="", file=sys.stderr, flush=True)
        self._last, self._width = time.monotonic(), len(line)

    def close(self) -> None:
        if self._width:
            print(f"\r{' ' * self._width}\r", end="", file=sys.stderr, flush=True)
