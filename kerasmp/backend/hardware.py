"""Finds out which 16-bit formats this machine supports natively."""

import functools
import timeit
import warnings

from keras import ops

from kerasmp._internal import cpu
from kerasmp.backend import devices


def fastest_policy() -> tuple[str, str]:
    """Returns the name of the fastest policy that the hardware supports, and the reason."""
    found = devices.accelerators()
    if found:
        name, is_tpu, capability = min(found, key=lambda device: device.capability or (0, 0))
        if is_tpu:
            return "mixed_bfloat16", f"{name} multiplies in bfloat16."
        if capability is None:
            return "float32", f"{name} does not report which 16-bit formats it does natively."
        if capability >= (8, 0):
            return "mixed_bfloat16", f"{name} has tensor cores for bfloat16."
        if capability >= (7, 0):
            return "mixed_float16", f"{name} has tensor cores for float16, but not for bfloat16."
        return "float32", f"{name} has no tensor cores."
    if cpu.flags() is None:
        return "float32", "There is no GPU, and it is unknown which formats this CPU does natively."
    native = cpu.bfloat16_flags()
    if native:
        return "mixed_bfloat16", f"There is no GPU, and the CPU does bfloat16 ({native[0]})."
    return "float32", "There is no GPU, and the CPU reports no bfloat16 instructions."


def has_bfloat16() -> bool:
    return fastest_policy()[0] == "mixed_bfloat16"


def lacks_bfloat16() -> bool:
    """Says whether there is an accelerator that lacks bfloat16.

    A CPU does not count, since a model that is diagnosed there may be meant for any device.
    """
    return bool(devices.accelerators()) and not has_bfloat16()


def slowdown(dtype: str) -> float:
    """Returns how many times longer a small matrix product takes in that dtype than in float32."""

    def seconds(dtype: str) -> float:
        a = ops.ones((128, 256), dtype)
        b = ops.ones((256, 512), dtype)
        return min(timeit.repeat(lambda: float(ops.matmul(a, b)[0, 0]), number=1, repeat=3))

    return seconds(dtype) / seconds("float32")


@functools.cache
def warn_once_if_float16_is_emulated() -> None:
    flags = cpu.flags()
    if flags is not None and not (flags & {"amx_fp16", "avx512_fp16"} or devices.accelerators()):
        warnings.warn(
            "This CPU emulates float16, so training will be slow: slower than in float32. "
            'Use a GPU, or `kerasmp.set_global_policy("auto")` for the fastest native format.',
            stacklevel=2,
        )
