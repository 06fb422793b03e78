"""Describes the floating-point formats, and tells dtypes apart on every backend."""

import dataclasses
import functools
from typing import Any

import keras


@dataclasses.dataclass(frozen=True)
class Format:
    """Holds the range and the precision of a floating-point dtype."""

    name: str
    largest: float
    smallest_normal: float
    smallest: float
    epsilon: float


FLOAT16 = Format("float16", 65504.0, 2.0**-14, 2.0**-24, 2.0**-10)
# TensorFlow flushes the subnormal numbers of bfloat16 and float32 to zero, so they do not count.
BFLOAT16 = Format("bfloat16", (2 - 2.0**-7) * 2.0**127, 2.0**-126, 2.0**-126, 2.0**-7)
FLOAT32 = Format("float32", (2 - 2.0**-23) * 2.0**127, 2.0**-126, 2.0**-126, 2.0**-23)
FORMATS = {format.name: format for format in (FLOAT16, BFLOAT16, FLOAT32)}


def of_policy(name: str) -> Format:
    """Returns the format that the policy with this name computes in."""
    return FORMATS[name.removeprefix("mixed_")]


def mixed_policy(name: str) -> str:
    """Returns the mixed counterpart of a pure 16-bit policy, and any other name unchanged."""
    return f"mixed_{name}" if is_16_bit(name) else name


@functools.lru_cache(typed=True)
def dtype_name(dtype: Any) -> str:
    """Returns the name of a dtype of NumPy, Keras or any framework, even one that Keras lacks.

    The result is cached, because NumPy works the name out again at each access.
    """
    return getattr(dtype, "name", None) or str(dtype).removeprefix("torch.")


def is_16_bit(dtype: Any) -> bool:
    return dtype_name(dtype) in ("float16", "bfloat16")


def is_float(dtype: Any) -> bool:
    return dtype_name(dtype) in ("float16", "bfloat16", "float32", "float64")


def to_float32(x: Any) -> Any:
    """Casts a 16-bit float tensor to float32, and returns any other tensor unchanged."""
    return keras.ops.cast(x, "float32") if is_16_bit(x.dtype) else x
