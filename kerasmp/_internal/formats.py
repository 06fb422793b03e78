"""Number formats: their ranges, and casts between them."""

import dataclasses
import functools
from typing import Any

import keras


@dataclasses.dataclass(frozen=True)
class Format:
    """The range and the precision of a floating-point dtype."""

    name: str
    largest: float
    smallest_normal: float
    smallest: float
    epsilon: float


FLOAT16 = Format("float16", 65504.0, 2.0**-14, 2.0**-24, 2.0**-10)
# TensorFlow flushes the subnormal numbers of these two to zero.
BFLOAT16 = Format("bfloat16", (2 - 2.0**-7) * 2.0**127, 2.0**-126, 2.0**-126, 2.0**-7)
FLOAT32 = Format("float32", (2 - 2.0**-23) * 2.0**127, 2.0**-126, 2.0**-126, 2.0**-23)
FORMATS = {format.name: format for format in (FLOAT16, BFLOAT16, FLOAT32)}


def of_policy(name: str) -> Format:
    """The format that a policy computes in."""
    return FORMATS[name.removeprefix("mixed_")]


def mixed_policy(name: str) -> str:
    """The policy with float32 weights that computes as this one does."""
    return f"mixed_{name}" if is_16_bit(name) else name


@functools.lru_cache(typed=True)  # NumPy works a name out anew each time.
def dtype_name(dtype: Any) -> str:
    """The name of a dtype of NumPy, Keras or any framework, even one that Keras does not know."""
    return getattr(dtype, "name", None) or str(dtype).removeprefix("torch.")


def is_16_bit(dtype: Any) -> bool:
    return dtype_name(dtype) in ("float16", "bfloat16")


def is_float(dtype: Any) -> bool:
    return dtype_name(dtype) in ("float16", "bfloat16", "float32", "float64")


def to_float32(x: Any) -> Any:
    """Casts 16-bit floats to float32, and leaves the rest."""
    return keras.ops.cast(x, "float32") if is_16_bit(x.dtype) else x
