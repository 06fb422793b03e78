"""On small tensors an op costs more to start than to run, so those of one shape go together."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops

_SMALL, _FEWEST_IN_A_STACK = 4096, 32

Measure = Callable[[list[Any]], Any]  # Returns a vector with a number for each tensor.


def measure(tensors: Sequence[Any], one_by_one: Measure, stacked: Measure) -> Any:
    """A number for each tensor, in their order. `stacked` gets lists of many of one shape."""
    alike = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        alike[tuple(tensor.shape or ()), tensor.ndim, tensor.dtype].append(index)
    stacks = [
        group
        for (shape, rank, _), group in alike.items()
        if len(group) >= _FEWEST_IN_A_STACK and None not in (rank, *shape)
        if 0 < math.prod(shape) <= _SMALL
    ]
    if not stacks:
        return one_by_one(list(tensors))
    order = [index for group in stacks for index in group]
    parts = [stacked([tensors[index] for index in group]) for group in stacks]
    if alone := sorted(set(range(len(tensors))).difference(order)):
        parts.append(one_by_one([tensors[index] for index in alone]))
    return ops.take(ops.concatenate(parts), np.argsort(order + alone).astype("int32"))
