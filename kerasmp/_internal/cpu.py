"""Reads the CPU's name and its instruction sets, where the operating system tells them."""

import platform
from pathlib import Path


def name() -> str:
    return _cpuinfo("model name") or platform.processor() or platform.machine()


def flags() -> set[str] | None:
    """Returns the instruction sets of an x86 CPU under Linux, or None on any other machine."""
    return set(_cpuinfo("flags").split()) or None


def bfloat16_flags() -> list[str]:
    """Returns those of the CPU's instruction sets that multiply in bfloat16."""
    return sorted((flags() or set()) & {"amx_bf16", "avx512_bf16"})


def _cpuinfo(field: str) -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return ""
    pairs = (line.partition(":") for line in lines)
    return next((value.strip() for key, _, value in pairs if key.strip() == field), "")
