"""The 8-bit codes of `CompactAdam`: a byte for each moment, in blocks with scales of their own.

The second moment is stored as its root, on a logarithmic scale from the block's smallest root that
is not zero to its largest. So a usual block has fine steps, and an outlier makes them coarser but
rounds nothing to zero. The first moment is stored as Adam's direction, `m / (root + epsilon)`, on a
linear scale. That is of order 1 whatever the gradient, so it has no outliers.

Both bytes lie in one float16 number, for the reason that `packing` gives.
"""

import math

from keras import ops

from kerasmp.backend import backend
from kerasmp.backend.interface import Tensor
from kerasmp.step import rounding

BLOCK = 128
SCALES = 3  # For each block: the direction's step, the smallest root, and the step of the roots.

_MOST_DIRECTIONS = 123  # A high byte from 124 to 127, or from -4 to -1, would be an Inf or a NaN.
_ROOT_STEPS = 254  # Between the codes 1 and 255. Code 0 is zero.
_WIDEST_RANGE = 2.0**32  # A root further below its block's largest is raised, which is safe.


def in_blocks(x: Tensor) -> Tensor:
    """With a last axis of `BLOCK` elements, and zeros to fill the last block."""
    *leading, last = x.shape
    if last % BLOCK == 0:  # This keeps the sharding of each axis.
        return ops.reshape(x, (*leading, last // BLOCK, BLOCK))
    flat = ops.reshape(x, (-1,))
    spare = -flat.shape[0] % BLOCK
    flat = ops.concatenate([flat, ops.zeros((spare,), flat.dtype)]) if spare else flat
    return ops.reshape(flat, (-1, BLOCK))


def out_of_blocks(blocks: Tensor, shape: tuple[int, ...]) -> Tensor:
    size = math.prod(shape)
    return ops.reshape(ops.reshape(blocks, (-1,))[:size] if size % BLOCK else blocks, shape)


def pack(direction: Tensor, root: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and the scales of these blocks, rounded stochastically by int32 `noise`."""
    step = ops.max(ops.abs(direction), -1, keepdims=True) / _MOST_DIRECTIONS
    high = direction * (1 / backend.clip(step, 1e-30, math.inf))
    high = backend.clip(rounding.to_integer(high, noise), -_MOST_DIRECTIONS, _MOST_DIRECTIONS)

    is_positive = ops.sign(root)
    largest = ops.max(root, -1, keepdims=True)
    smallest = ops.min(root + (1 - is_positive) * largest, -1, keepdims=True)
    smallest = ops.maximum(smallest, largest / _WIDEST_RANGE)
    root_step = backend.clip(_above(largest, smallest) / _ROOT_STEPS, 1, math.inf)
    low = backend.clip(_above(root, smallest) * (1 / root_step), 0, _ROOT_STEPS)
    low = (rounding.to_integer(low, ops.right_shift(noise, 16)) + 1) * is_positive

    word = (high + 4 * backend.clip(high, -1, 0)) * 256 + low
    codes = backend.bitcast(ops.cast(word, "int16"), "float16")
    return codes, ops.concatenate([step, smallest, root_step], -1)


def unpack(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The direction and the root."""
    step, smallest, root_step = ops.split(ops.reshape(scales, (*codes.shape[:-1], SCALES)), 3, -1)
    word = ops.cast(backend.bitcast(codes, "int16"), "float32")
    high = ops.floor(word * 2.0**-8)
    low = word - high * 256
    is_positive = backend.clip(low, 0, 1)
    bits = backend.bitcast(smallest, "int32") + ops.cast((low - is_positive) * root_step, "int32")
    root = backend.bitcast(bits, "float32") * is_positive
    return (high - 4 * backend.clip(high, -1, 0)) * step, root


def _above(x: Tensor, base: Tensor) -> Tensor:
    """About `2**23 * log2(x / base)`: a float's bits are its logarithm, linear in each octave."""
    return ops.cast(backend.bitcast(x, "int32") - backend.bitcast(base, "int32"), "float32")
