"""Holds Ctrl-C back while something is changed that must not be left half done."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """A Ctrl-C inside the block takes effect at its end. Only the main thread ever gets one."""
    if threading.current_thread() is not threading.main_thread() or not signal.getsignal(
        signal.SIGINT
    ):
        yield
        return
    received = []
    handler = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            signal.raise_signal(signal.SIGINT)
