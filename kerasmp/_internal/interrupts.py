"""Delays Ctrl-C during a change that must not be left half done."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Delays a Ctrl-C that arrives inside the block until the block ends."""
    # Python delivers signals to the main thread alone.
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not (is_main_thread and signal.getsignal(signal.SIGINT)):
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
