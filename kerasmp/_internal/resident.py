"""A process's real peak of memory, as Linux counts it. Other systems do not tell."""

import contextlib
import ctypes
import re
from pathlib import Path


def peak_bytes(process: int | str = "self") -> int | None:
    # Not `getrusage`, whose figure a process inherits from its parent.
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text()):
            return int(found[1]) * 1024
    return None


def reset_peak() -> bool:
    """Gives freed memory back to the system, and lowers the peak to what is left. False if not."""
    with contextlib.suppress(OSError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
        return True
    return False
