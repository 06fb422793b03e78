"""Decides how much of a batch a check runs at once, so that it fits wherever the step does.

A float32 run that goes op by op needs more memory for each row than the step does. So a large batch
is cut into quarters. If it has too few rows for that, the model's blocks are recomputed. If memory
runs out all the same, the pieces are halved, and finally the gradients are left out.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import keras
import numpy as np

from kerasmp._keras.layers import symbolic_inputs
from kerasmp._keras.records import attached_or_new
from kerasmp.backend.errors import is_out_of_memory
from kerasmp.sandbox import batches
from kerasmp.sandbox.batches import Batch
from kerasmp.training.run import model_record

T = TypeVar("T")

# With fewer weights than this, and fewer bytes in a batch, memory is no concern.
_SMALL = 2**20
_PIECES = 4


class Portions(NamedTuple):
    """Describes one way to cut a batch.

    Attributes:
        pieces: The pieces for a run that takes gradients.
        forward_pieces: The pieces for a forward pass, which keeps no activations and may be larger.
        with_gradients: Whether there is room for gradients at all.
        recomputes: Whether a run that takes gradients should recompute the model's blocks.
    """

    pieces: list[Batch]
    forward_pieces: list[Batch]
    with_gradients: bool
    recomputes: bool


@dataclasses.dataclass
class _Shortage:
    """Remembers the limits at which a compiled model's checks stopped running out of memory."""

    most_rows: int | None = None
    with_gradients: bool = True


def within_memory(model: keras.Model, batch: Batch, attempt: Callable[[Portions], T]) -> T:
    """Calls `attempt` with ever smaller portions until one fits. Later calls start from that."""
    compilation = model_record(model).compilation
    shortage = attached_or_new(compilation, _Shortage)
    while True:
        portions = _portions(model, batch, shortage)
        try:
            return attempt(portions)
        except Exception as error:
            if not (is_out_of_memory(error) and shortage.with_gradients):
                raise
        rows = portions.pieces[0].size
        if rows > 1 and _can_be_cut(model, batch):
            shortage.most_rows = rows // 2
        else:
            shortage.with_gradients = False


def is_small(model: keras.Model, batch: Batch) -> bool:
    """Says whether a check can take the whole batch without any concern for memory."""
    return _size(model, batch) < _SMALL


def is_quick(model: keras.Model, batch: Batch) -> bool:
    """Says whether a check of the gradients adds little to the time before the first step."""
    return _size(model, batch) < _SMALL // 4


def _size(model: keras.Model, batch: Batch) -> int:
    weights = sum(math.prod(weight.shape) for weight in model.weights)
    return max(weights, batches.bytes_in(batch.data))


def _portions(model: keras.Model, batch: Batch, shortage: _Shortage) -> Portions:
    needed = 1
    count = 1
    is_large = not is_small(model, batch)
    if _can_be_cut(model, batch):
        needed = math.ceil(batch.size / (shortage.most_rows or batch.size))
        # A piece has at least two rows if it can. A single row has no batch statistics, and some
        # kernels fail on it although the real step works.
        count = max(needed, min(_PIECES, batch.size // 2) if is_large else 1)
    recomputes = is_large and count < _PIECES
    return Portions(_cut(batch, count), _cut(batch, needed), shortage.with_gradients, recomputes)


def _can_be_cut(model: keras.Model, batch: Batch) -> bool:
    inputs = keras.tree.flatten(symbolic_inputs(model))
    has_fixed_size = any(tensor is not None and tensor.shape[0] for tensor in inputs)
    return batch.has_rows and not has_fixed_size


def _cut(batch: Batch, count: int) -> list[Batch]:
    if count == 1:
        return [batch]
    return list(map(batch.rows, np.array_split(np.arange(batch.size), count)))
