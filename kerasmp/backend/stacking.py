"""Measures many small tensors of one shape as a stack, since starting an op costs the most."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops

_SMALL = 4096
_FEWEST_IN_A_STACK = 32
# `measure_eagerly` puts at most this many elements into one stack.
_MOST_IN_A_STACK = 2**19

# Such a function returns a vector with one number for each tensor.
Measure = Callable[[list[Any]], Any]


def measure(tensors: Sequence[Any], one_by_one: Measure, stacked: Measure) -> Any:
    """Returns a number for each tensor, in order. `stacked` is given many tensors of one shape."""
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
    alone = sorted(set(range(len(tensors))).difference(order))
    if alone:
        parts.append(one_by_one([tensors[index] for index in alone]))
    return ops.take(ops.concatenate(parts), np.argsort(order + alone).astype("int32"))


def measure_eagerly(tensors: Sequence[Any], one_by_one: Measure, stacked: Measure) -> Any:
    """Does what `measure` does for eager execution, where even a small stack pays.

    It bounds the size of a stack, and copies nothing from the host to put the numbers in order.
    """
    alike = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        alike[tuple(tensor.shape), tensor.dtype].append(index)
    numbers: dict[int, Any] = {}

    def take(indices: list[int], function: Measure) -> None:
        found = ops.unstack(function([tensors[index] for index in indices]))
        numbers.update(zip(indices, found, strict=True))

    for (shape, _), group in alike.items():
        size = math.prod(shape)
        count = _MOST_IN_A_STACK // size if size else 0
        if count > 2 and len(group) > 2:
            for start in range(0, len(group), count):
                take(group[start : start + count], stacked)
    alone = [index for index in range(len(tensors)) if index not in numbers]
    if alone:
        take(alone, one_by_one)
    return ops.stack([numbers[index] for index in range(len(tensors))])
