"""Number formats: their ranges, a cast that saturates, and the 16-bit codes of `CompactAdam`."""

import dataclasses
from typing import Any

import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class Format:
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


def dtype_name(dtype: Any) -> str:
    return getattr(dtype, "name", dtype)


def is_16_bit(dtype: Any) -> bool:
    return dtype_name(dtype) in ("float16", "bfloat16")


def is_float(dtype: Any) -> bool:
    return dtype_name(dtype) in ("float16", "bfloat16", "float32", "float64")


def widen(x: tf.Tensor) -> tf.Tensor:
    """Casts 16-bit floats to float32, and leaves the rest."""
    return tf.cast(x, tf.float32) if is_16_bit(x.dtype) else x


def saturate(x: tf.Tensor, dtype: Any) -> tf.Tensor:
    """Casts to a narrower format; what is too large becomes its largest number, not Inf."""
    largest = FORMATS[dtype_name(dtype)].largest
    return tf.cast(tf.clip_by_value(x, -largest, largest), dtype)


# A packed number has 6 exponent bits, for 2**-45 up to 2**17, and a 9-bit mantissa. Its last bit
# is the sign, or a tenth mantissa bit where the number cannot be negative. The bits lie in a
# float16 variable, the one 16-bit type that every device and collective carries, and stay clear
# of float16's Inf and NaN patterns so that no copy can alter them.
_LOWEST_EXPONENT = (127 - 45) << 23
_LARGEST_CODE = 0x7BFF


def pack(x: tf.Tensor, noise: tf.Tensor, *, signed: bool) -> tf.Tensor:
    """Rounds float32 to 16 bits, up or down by `noise` (int32, random in its low 14 bits).

    Rounding to nearest would drop every change below half a step, such as a decay of 0.999.
    """
    bits = tf.bitcast(tf.abs(x), tf.int32) - _LOWEST_EXPONENT
    if signed:
        code = tf.clip_by_value(_right(bits + (noise & 0x3FFF), 14), 0, _LARGEST_CODE)
        last = tf.cast(x < 0, tf.int32)
    else:
        # A divisor that is too small to hold must not become zero.
        least = tf.cast(x > 0, tf.int32)
        wide = tf.clip_by_value(_right(bits + (noise & 0x1FFF), 13), least, 2 * _LARGEST_CODE + 1)
        code, last = _right(wide, 1), wide & 1
    return tf.bitcast(tf.cast(code | _left(last, 15), tf.uint16), tf.float16)


def unpack(packed: tf.Tensor, *, signed: bool) -> tf.Tensor:
    raw = tf.cast(tf.bitcast(packed, tf.uint16), tf.int32)
    code, last = raw & 0x7FFF, _right(raw, 15)
    bits = _left(code, 14) if signed else _left(code, 14) | _left(last, 13)
    size = tf.where(bits > 0, tf.bitcast(bits + _LOWEST_EXPONENT, tf.float32), 0.0)
    return tf.where(last > 0, -size, size) if signed else size


def rounding_noise(shape: tf.TensorShape, seed: tf.Tensor) -> tf.Tensor:
    """A hash of each position and `seed`: the same on every replica, and on resuming."""
    x = tf.range(shape.num_elements()) * 0x2545F491 + tf.cast(seed, tf.int32) * 0x3C6EF35F
    x = (x ^ (_right(x, 16) & 0xFFFF)) * 0x45D9F3B
    x = (x ^ (_right(x, 16) & 0xFFFF)) * 0x45D9F3B
    return tf.reshape(x ^ (_right(x, 16) & 0xFFFF), shape)


_left, _right = tf.bitwise.left_shift, tf.bitwise.right_shift
