"""A process's real peak of memory, as Linux counts it. Other systems do not tell."""

import contextlib
import ctypes
import mmap
import re
from pathlib import Path


def peak_bytes(process: int | str = "self") -> int | None:
    # Not `getrusage`, whose figure a process inherits from its parent.
    with contextlib.suppress(OSError):
        found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
        if found:
            return int(found[1]) * 1024
    return None


def reset_peak() -> bool:
    """Gives freed memory back to the system, and lowers the peak to what is left. False if not."""
    with contextlib.suppress(OSError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
    with contextlib.suppress(OSError):
        for command in "51":  # The second marks all pages as unused, for `unused_bytes`.
            Path("/proc/self/clear_refs").write_text(command)
        # The CPU would not mark the pages that it still has in its cache. Unmapping empties that.
        mmap.mmap(-1, 2**22, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()
        return True
    return False


def unused_bytes() -> int:
    """Those of the process's own pages that nothing has read or written since `reset_peak`."""
    text = Path("/proc/self/smaps").read_text(errors="replace")
    mappings = re.findall(r"^Referenced: +(\d+) kB\nAnonymous: +(\d+)", text, re.MULTILINE)
    return 1024 * sum(max(int(own) - int(used), 0) for used, own in mappings)


def file_bytes() -> int:
    """Those of libraries and other files, which the system drops from memory at will."""
    found = re.findall(r"RssFile:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * sum(map(int, found))
