"""Packs each of `CompactAdam`'s moments into 16 bits.

A packed number has 6 exponent bits, which cover 2**-45 up to 2**17, and a 9-bit mantissa. The
remaining bit is the sign, or a tenth mantissa bit if the number cannot be negative.

The bits are stored in a float16 variable, since that is the one 16-bit type that every device and
collective supports. They avoid float16's patterns for Inf and NaN, which a copy might alter.
"""

from keras import ops
from keras.ops import left_shift, right_shift

from kerasmp.backend import Tensor, backend

_LOWEST_EXPONENT = (127 - 45) << 23
_LARGEST_CODE = 0x7BFF


def pack(x: Tensor, noise: Tensor, *, signed: bool) -> Tensor:
    """Rounds float32 values to 16 bits stochastically.

    `noise` is int32, with 14 random low bits.
    """
    bits = backend.bitcast(ops.abs(x), "int32") - _LOWEST_EXPONENT
    if signed:
        code = backend.clip(right_shift(bits + (noise & 0x3FFF), 14), 0, _LARGEST_CODE)
        last = ops.cast(x < 0, "int32")
    else:
        wide = backend.clip(right_shift(bits + (noise & 0x1FFF), 13), 0, 2 * _LARGEST_CODE + 1)
        # A divisor that is too small to hold must not become zero.
        wide = ops.maximum(wide, ops.cast(x > 0, "int32"))
        code = right_shift(wide, 1)
        last = wide & 1
    return backend.as_half(code - left_shift(last, 15))


def unpack(packed: Tensor, *, signed: bool) -> Tensor:
    raw = backend.bits_of_half(packed)
    bits = left_shift(raw & 0x7FFF, 14)
    bits = bits if signed else bits | (right_shift(raw, 2) & 0x2000)
    size = backend.where(bits > 0, backend.bitcast(bits + _LOWEST_EXPONENT, "float32"), 0.0)
    return backend.where(raw < 0, -size, size) if signed else size
