"""Reads a process's real peak of memory from Linux. Other systems do not report it."""

import contextlib
import ctypes
import mmap
import re
from pathlib import Path


def peak_bytes(process: int | str = "self") -> int | None:
    """Returns the most memory that the process has held, or None if the system does not tell."""
    # `getrusage` will not do, because a process inherits that figure from its parent.
    with contextlib.suppress(OSError):
        found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
        if found:
            return int(found[1]) * 1024
    return None


def reset_peak() -> bool:
    """Returns freed memory to the system and restarts the peak from the memory now in use.

    Returns:
        Whether the system allowed that.
    """
    with contextlib.suppress(OSError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
    with contextlib.suppress(OSError):
        clear_refs = Path("/proc/self/clear_refs")
        clear_refs.write_text("5")  # This resets the peak.
        clear_refs.write_text("1")  # This marks all pages as unused, for `unused_bytes`.
        # The CPU does not mark a page as used again while it has the page's address cached. To map
        # and unmap some memory empties that cache.
        mmap.mmap(-1, 2**22, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()
        return True
    return False


def unused_bytes() -> int:
    """Returns how much of the process's own memory has not been touched since `reset_peak`."""
    text = Path("/proc/self/smaps").read_text(errors="replace")
    mappings = re.findall(r"^Referenced: +(\d+) kB\nAnonymous: +(\d+)", text, re.MULTILINE)
    return 1024 * sum(max(int(own) - int(used), 0) for used, own in mappings)


def file_bytes() -> int:
    """Returns how much resident memory holds libraries and other files, which Linux can drop."""
    found = re.findall(r"RssFile:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * sum(map(int, found))
