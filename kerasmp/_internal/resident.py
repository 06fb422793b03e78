"""A process's real peak of memory, as Linux counts it. Other systems do not tell."""

import contextlib
import re
from pathlib import Path


def peak_bytes(process: int | str = "self") -> int | None:
    # Not `getrusage`, whose figure a process inherits from its parent.
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text()):
            return int(found[1]) * 1024
    return None
