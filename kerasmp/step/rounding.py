"""Rounds stochastically: up or down at random, so that the result is right on average.

Rounding to nearest drops every change of less than half the spacing between two numbers. That would
lose a weight's small update, or a moment's decay by 0.999.
"""

import math

from keras import ops
from keras.ops import right_shift

from kerasmp._internal import formats
from kerasmp.backend import Tensor, backend


def seed(step: Tensor, index: Tensor | int) -> Tensor:
    """Returns the seed for one variable at one step.

    It is the same on replicas and after resuming.
    """
    return ops.cast(step, "int32") * 7919 + index


def seeds(step: Tensor, count: int) -> list[Tensor]:
    """Returns the `seed` of each of that many variables, from a single op."""
    return ops.unstack(seed(step, ops.arange(count, dtype="int32")), count)


def places(shape: tuple[int, ...], start: Tensor | int = 0) -> Tensor:
    """Numbers the elements of that shape, starting from `start`."""
    numbers = ops.arange(math.prod(shape), dtype="int32")
    numbers += start
    return ops.reshape(numbers, shape)


def noise(places: Tensor, seed: Tensor) -> Tensor:
    """Returns 32 random bits for each place, as a hash of the place and the seed."""
    x = places * 0x2545F491
    x += seed * 0x3C6EF35F
    for _ in range(2):
        x ^= right_shift(x, 16)
        x *= 0x45D9F3B
    return x


def fractions(noise: Tensor, bits: int = 16) -> Tensor:
    """Returns the low `bits` of the noise, as numbers from 0 up to but not including 1.

    To add them and take the floor rounds a number stochastically. That only works below
    `2**(24 - bits)`, since for a larger number the sum would itself be rounded.

    >>> [float(n) for n in ops.floor(2.25 + fractions(ops.array([0x4000, 0xC000])))]
    [2.0, 3.0]
    """
    x = ops.cast(noise & (2**bits - 1), "float32")
    x *= 2.0**-bits
    return x


def to_nearest(x: Tensor, dtype: str) -> Tensor:
    """Rounds float32 to the nearest number of a narrower format, saturating in place of Inf."""
    format = formats.FORMATS[formats.dtype_name(dtype)]
    return ops.cast(backend.clip(x, -format.largest, format.largest), format.name)


def to_16_bits(x: Tensor, dtype: str, noise: Tensor) -> Tensor:
    """Rounds float32 stochastically to float16 or bfloat16.

    A number that the format already has is unchanged. One that is too large becomes the largest.
    """
    format = formats.FORMATS[formats.dtype_name(dtype)]
    x = backend.clip(x, -format.largest, format.largest)
    # A bfloat16 is the upper half of a float32.
    if format is formats.BFLOAT16:
        bits = backend.bitcast(x, "int32")
        bits += noise & 0xFFFF
        bits &= -(2**16)
        return ops.cast(backend.bitcast(bits, "float32"), format.name)
    power = backend.bitcast(backend.bitcast(x, "int32") & 0x7F800000, "float32")
    spacing = backend.clip(power * format.epsilon, format.smallest, format.largest)
    x /= spacing
    x += fractions(noise, 13)
    return ops.cast(ops.floor(x) * spacing, format.name)


def whole_to_16_bits(x: Tensor, dtype: str, seed: Tensor) -> Tensor:
    """Rounds a whole variable's value stochastically, with the noise for that seed."""
    return to_16_bits(x, dtype, noise(places(tuple(x.shape)), seed))
