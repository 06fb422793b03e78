"""Packs `CompactAdam`'s two moments into one byte each, in blocks with scales of their own.

The second moment is stored as its square root, on a logarithmic scale. That scale runs from the
block's smallest nonzero root to its largest. So a typical block has fine steps, and an outlier only
makes them coarser. A linear scale would round the neighbours of an outlier, and rarely touched
rows, to zero. Their next updates would then be huge.

The first moment is stored as Adam's direction, `m / (root + epsilon)`, on a linear scale. The
direction is of order 1 whatever the gradient is, so it has no outliers.

Both bytes are stored in one float16 number, for the reason that `packing.py` gives.
"""

import math

from keras import ops

from kerasmp.backend import Tensor, backend
from kerasmp.step import rounding

BLOCK = 128
# Each block has three scales: the step of the directions, the smallest root, and the step of the
# roots.
SCALES = 3

# A high byte from 124 to 127, or from -4 to -1, would make the float16 an Inf or a NaN.
_MOST_DIRECTIONS = 123
# The codes of the roots run from 1 to 255. Code 0 stands for zero.
_ROOT_STEPS = 254
# A root that is more powers of two than this below its block's largest becomes zero. For that
# element, Adam starts afresh.
_OCTAVES = 32


def in_blocks(x: Tensor) -> Tensor:
    """Reshapes a tensor to have a last axis of `BLOCK` elements, padding it with zeros."""
    *leading, last = x.shape
    # Splitting only the last axis keeps the sharding of all axes.
    if last % BLOCK == 0:
        return ops.reshape(x, (*leading, last // BLOCK, BLOCK))
    flat = ops.reshape(x, (-1,))
    spare = -flat.shape[0] % BLOCK
    flat = ops.concatenate([flat, ops.zeros((spare,), flat.dtype)]) if spare else flat
    return ops.reshape(flat, (-1, BLOCK))


def out_of_blocks(blocks: Tensor, shape: tuple[int, ...]) -> Tensor:
    size = math.prod(shape)
    return ops.reshape(ops.reshape(blocks, (-1,))[:size] if size % BLOCK else blocks, shape)


def pack(direction: Tensor, root: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the codes and the scales of these blocks, rounded stochastically by int32 `noise`."""
    codes, step = _high_bytes(direction, noise)
    low, bottom, root_step = _low_bytes(root, noise)
    codes += low
    return backend.as_half(codes), ops.concatenate([step, bottom, root_step], -1)


def unpack(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the direction and the root that the codes and scales stand for."""
    step, bottom, root_step = ops.split(ops.reshape(scales, (*codes.shape[:-1], SCALES)), 3, -1)
    word = backend.bits_of_half(codes)
    root_step = ops.cast(root_step, "int32")
    high = ops.right_shift(word, 8)
    # Negative codes were moved down by 4, to avoid the patterns of Inf and NaN.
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
    """Codes each root of a second moment in one byte, on a logarithmic scale for its block.

    It returns the codes, each block's smallest root, and each block's step between two codes.
    """
    # Read as an integer, a float's bits approximate its logarithm. They are linear between two
    # powers of two.
    bits = backend.bitcast(root, "int32")
    top = ops.max(bits, -1, keepdims=True)
    # A zero wraps around to the largest integer here, so it cannot be the minimum.
    below = ops.min((bits - 1) & (2**31 - 1), -1, keepdims=True)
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
