"""Makes `tf.function`s of code that is written for tracing."""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

# Calls `fn(*row, *shared)` for each row, in any order.
Map = Callable[..., None]

_SMALLEST_BATCH, _LARGEST_BATCH = 12, 48
_CACHEABLE = range(
    2**16, 2**21 + 1
)  # Elements: enough to pay for a branch, few enough for a cache.


def graph_of(function: Callable[..., Any], *, xla: bool) -> Any:
    # TensorFlow counts traces by code object, and would warn of retracing at the fifth optimizer.
    own = functools.partial(function)
    return tf.function(own, jit_compile=xla, autograph=False, reduce_retracing=True)


def compiled(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function that depends on its arguments alone, compiled once for their shapes."""
    return _compiled(function, _signature(args))(*args)


def one_by_one(fn: Callable[..., None], rows: Sequence[Sequence[Any]], *shared: Any) -> None:
    for row in rows:
        fn(*row, *shared)


def in_branches(
    always: tf.Tensor, fn: Callable[..., None], rows: Sequence[Sequence[Any]], *shared: Any
) -> None:
    """`one_by_one` for XLA on a CPU. `always` is true, in a way that the compiler cannot see.

    XLA makes a loop for each array that a row writes, and runs all first loops before the second
    ones, so each reads from memory again. A branch of its own keeps a row's loops together.
    A row's first tensor gives its size.
    """
    for row in rows:
        call = functools.partial(one_by_one, fn, [row], *shared)
        if row[0].shape.num_elements() in _CACHEABLE:
            tf.cond(always, call, lambda: None)
        else:
            call()


def in_batches(fn: Callable[..., None], rows: Sequence[Sequence[Any]], *shared: Any) -> None:
    """`one_by_one`, with rows of the same shapes run up to 48 at a time by one compiled program.

    On small tensors an op costs more to start than to run. One program for all of them would take
    too long to compile, but deep models repeat a few shapes, so a small program serves many times.
    """
    alike = collections.defaultdict(list)
    for row in rows:
        alike[_signature(row)].append(row)
    for group in alike.values():
        size = len(group) // math.ceil(len(group) / _LARGEST_BATCH)
        for start in range(0, len(group), size):
            batch = group[start : start + size]
            if len(batch) >= max(size, _SMALLEST_BATCH):
                compiled(_from_columns, fn, _columns(batch), *shared)
            else:
                one_by_one(fn, batch, *shared)


def _columns(rows: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
    """Each argument of a program costs time, so what all rows share is passed once."""
    return [c[:1] if all(cell is c[0] for cell in c) else c for c in zip(*rows, strict=True)]


def _from_columns(fn: Callable[..., None], columns: list[Sequence[Any]], *shared: Any) -> None:
    for index in range(max(map(len, columns))):
        fn(*(column[index % len(column)] for column in columns), *shared)


@functools.lru_cache(maxsize=256)
def _compiled(function: Callable[..., Any], _signature: Hashable) -> Callable[..., Any]:
    return graph_of(function, xla=True)


def _signature(structure: Any) -> Hashable:
    return tuple(
        (str(leaf.shape), leaf.dtype) if tf.is_tensor(leaf) else leaf
        for leaf in tf.nest.flatten(structure)
    )
