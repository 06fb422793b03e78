"""What this machine does natively. Only `xla_works` starts TensorFlow's devices."""

import functools
import platform
import warnings
from pathlib import Path

import tensorflow as tf

# Before TensorFlow 2.22, XLA copies each variable that a branch updates, and a step is a branch.
XLA_UPDATES_IN_PLACE = tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 22)


def _cpuinfo(*fields: str) -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return ""
    pairs = (line.partition(":") for line in lines)
    return next((value.strip() for key, _, value in pairs if key.strip() in fields), "")


def cpu_name() -> str:
    return _cpuinfo("model name") or platform.processor() or platform.machine()


def cpu_flags() -> set[str]:
    return set(_cpuinfo("flags", "Features").split())


def gpus() -> list[tuple[str, tuple[int, int] | None]]:
    """The name and the CUDA compute capability of each visible GPU."""
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return [(d.get("device_name", "GPU"), d.get("compute_capability")) for d in details]


def fastest_policy() -> tuple[str, str]:
    """The name of the fastest policy that the hardware does natively, and the reason."""
    if found := gpus():
        name, capability = min(found, key=lambda gpu: gpu[1] or (0, 0))
        if capability is None:
            return "float32", f"{name} does not report which 16-bit formats it does natively."
        if capability >= (8, 0):
            return "mixed_bfloat16", f"{name} has tensor cores for bfloat16."
        if capability >= (7, 0):
            return "mixed_float16", f"{name} has tensor cores for float16, but not for bfloat16."
        return "float32", f"{name} has no tensor cores."
    if native := sorted(cpu_flags() & {"amx_bf16", "avx512_bf16"}):
        return "mixed_bfloat16", f"There is no GPU, and the CPU does bfloat16 ({native[0]})."
    return "float32", "There is no GPU, and the CPU reports no bfloat16 instructions."


@functools.cache
def warn_once_if_float16_is_emulated() -> None:
    if not gpus() and not cpu_flags() & {"amx_fp16", "avx512_fp16"}:
        warnings.warn(
            "This CPU emulates float16, so training will be slow: slower than in float32. "
            'Use a GPU, or `kerasmp.set_global_policy("auto")` for the fastest native format.',
            stacklevel=2,
        )


@functools.cache
def xla_works() -> bool:
    """Some builds and device plug-ins come without the compiler."""
    with tf.init_scope():
        try:
            tf.function(tf.square, jit_compile=True, autograph=False)(tf.ones(()))
        except tf.errors.OpError:
            return False
    return True
