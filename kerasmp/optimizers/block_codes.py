"""The 8-bit codes of `CompactAdam`: a byte for each moment, in blocks with scales of their own.

The second moment is stored as its root, on a logarithmic scale from the block's smallest root that
is not zero to its largest. So a usual block has fine steps, and an outlier only makes them
coarser. The first moment is stored as Adam's direction, `m / (root + epsilon)`, on a
linear scale. That is of order 1 whatever the gradient, so it has no outliers. A linear code for
the root would round an outlier's neighbours and rarely touched rows to zero, and so blow them up.

Both bytes lie in one float16 number, for the reason that `packing` gives.
"""

import math

from keras import ops

from kerasmp.backend import Tensor, backend
from kerasmp.step import rounding

BLOCK = 128
SCALES = 3  # For each block: the direction's step, the smallest root, and the step of the roots.

_MOST_DIRECTIONS = 123  # A high byte from 124 to 127, or from -4 to -1, would be an Inf or a NaN.
_ROOT_STEPS = 254  # Between the codes 1 and 255. Code 0 is zero.
_OCTAVES = 32  # A root further below its block's largest is zero: a fresh start for Adam.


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
    codes, step = _high_bytes(direction, noise)
    low, bottom, root_step = _low_bytes(root, noise)
    codes += low
    return backend.as_half(codes), ops.concatenate([step, bottom, root_step], -1)


def unpack(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The direction and the root."""
    step, bottom, root_step = ops.split(ops.reshape(scales, (*codes.shape[:-1], SCALES)), 3, -1)
    word = backend.bits_of_half(codes)
    root_step = ops.cast(root_step, "int32")
    high = ops.right_shift(word, 8)
    high += ops.right_shift(word, 15) & 4
    direction = ops.cast(high, "float32")
    direction *= step

    bits = word & 255
    is_positive = backend.clip(bits, 0, 1)
    bits *= root_step
    bits += backend.bitcast(bottom, "int32") - root_step
    bits *= is_positive
    return direction, backend.bitcast(bits, "float32")


def _high_bytes(direction: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    step = ops.max(ops.abs(direction), -1, keepdims=True) / _MOST_DIRECTIONS
    high = direction * (1 / backend.clip(step, 1e-30, math.inf))
    high += rounding.fractions(noise)
    high = ops.cast(backend.clip(ops.floor(high), -_MOST_DIRECTIONS, _MOST_DIRECTIONS), "int32")
    high -= ops.right_shift(high, 15) & 4
    high *= 256
    return high, step


def _low_bytes(root: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # A float's bits are its logarithm, as a straight line in each octave.
    bits = backend.bitcast(root, "int32")
    top = ops.max(bits, -1, keepdims=True)
    below = ops.min((bits - 1) & (2**31 - 1), -1, keepdims=True)  # A zero wraps around.
    bottom = ops.minimum(below, top - 1) + 1
    bottom = ops.maximum(bottom, top - _OCTAVES * 2**23)
    root_step = ops.cast((top - bottom) // _ROOT_STEPS + 1, "float32")
    low = ops.cast(bits - bottom, "float32")
    low *= 1 / root_step
    low += rounding.fractions(ops.right_shift(noise, 16))
    low += 1
    return (
        ops.cast(backend.clip(low, 0, 255), "int32"),
        backend.bitcast(bottom, "float32"),
        root_step,
    )
