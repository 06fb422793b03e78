"""Stochastic rounding: up or down at random, so that the result is right on average.

Rounding to nearest drops every change below half a step: a weight's small update, or a moment's
decay by 0.999.
"""

import math

from keras import ops
from keras.ops import right_shift

from kerasmp._internal import formats
from kerasmp.backend import backend
from kerasmp.backend.interface import Tensor


def seed(step: Tensor, index: int) -> Tensor:
    """For the `index`-th variable's noise at a step. It is the same on replicas and on resuming."""
    return ops.cast(step, "int32") * 7919 + index


def places(shape: tuple[int, ...], start: Tensor | int = 0) -> Tensor:
    """Numbers the elements of that shape, from `start`."""
    return ops.reshape(ops.arange(math.prod(shape), dtype="int32") + start, shape)


def noise(places: Tensor, seed: Tensor) -> Tensor:
    """32 random bits for each place: a hash of it and the seed."""
    x = places * 0x2545F491 + seed * 0x3C6EF35F
    x = (x ^ (right_shift(x, 16) & 0xFFFF)) * 0x45D9F3B
    x = (x ^ (right_shift(x, 16) & 0xFFFF)) * 0x45D9F3B
    return x ^ (right_shift(x, 16) & 0xFFFF)


def to_integer(x: Tensor, noise: Tensor, bits: int = 16) -> Tensor:
    """Rounds float32 to a whole number, by the low `bits` of the noise. `x` must be below
    `2**(24 - bits)`, or adding the noise would itself round.

    >>> [float(n) for n in to_integer(ops.array([2.25, 2.25]), ops.array([0x4000, 0xC000]))]
    [2.0, 3.0]
    """
    return ops.floor(x + ops.cast(noise & (2**bits - 1), "float32") * 2.0**-bits)


def to_16_bits(x: Tensor, dtype: str, noise: Tensor) -> Tensor:
    """Rounds float32 to float16 or bfloat16. A number of that format stays as it is, and one that
    is too large becomes the largest."""
    format = formats.FORMATS[formats.dtype_name(dtype)]
    x = backend.clip(x, -format.largest, format.largest)
    power = backend.bitcast(backend.bitcast(x, "int32") & 0x7F800000, "float32")
    spacing = backend.clip(power * format.epsilon, format.smallest, format.largest)
    lost_bits = round(math.log2(format.epsilon / formats.FLOAT32.epsilon))
    return ops.cast(to_integer(x / spacing, noise, lost_bits) * spacing, format.name)


def whole_to_16_bits(x: Tensor, dtype: str, seed: Tensor) -> Tensor:
    """`to_16_bits` for a whole variable."""
    return to_16_bits(x, dtype, noise(places(tuple(x.shape)), seed))
