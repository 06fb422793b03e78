"""Makes `tf.function`s of code that is written for tracing."""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from kerasmp import hardware

# Calls `fn(*row, *shared)` for each row, in any order.
Map = Callable[..., None]
Rows = Sequence[Sequence[Any]]

_SMALLEST_BATCH, _LARGEST_BATCH = 12, 24
_CHEAP_TO_COPY = 1024  # Elements.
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


def one_by_one(fn: Callable[..., None], rows: Rows, *shared: Any) -> None:
    for row in rows:
        fn(*row, *shared)


def in_one_program(
    always: tf.Tensor | None, fn: Callable[..., None], rows: Rows, *shared: Any
) -> None:
    """`one_by_one` under XLA, with a branch for each row whose first tensor fits a cache."""
    for row in rows:
        _in_branch(always if row[0].shape.num_elements() in _CACHEABLE else None, fn, *row, *shared)


def in_batches(always: tf.Tensor | None, fn: Callable[..., None], rows: Rows, *shared: Any) -> None:
    """`one_by_one`, with rows of the same shapes run up to 24 at a time by one compiled program.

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
            if len(batch) >= max(size, _SMALLEST_BATCH) and _pays(batch[0][0]):
                compiled(_run_batch, always, fn, _columns(batch), *shared)
            else:
                one_by_one(fn, batch, *shared)


def _pays(tensor: tf.Tensor) -> bool:
    return hardware.XLA_UPDATES_IN_PLACE or tensor.shape.num_elements() <= _CHEAP_TO_COPY


def _in_branch(always: tf.Tensor | None, fn: Callable[..., None], *args: Any) -> None:
    """Calls `fn`; in a branch of its own if given `always`, a True that XLA cannot foresee.

    On a CPU, XLA makes a loop for each array that is written, and deals all loops out to its
    threads, so each reads from memory again. Those of one branch run back to back, on one thread.
    """
    if always is None:
        fn(*args)
    else:
        tf.cond(always, lambda: fn(*args), lambda: None)


def _columns(rows: Rows) -> list[Sequence[Any]]:
    """Each argument of a program costs time, so what all rows share is passed once."""
    return [c[:1] if all(cell is c[0] for cell in c) else c for c in zip(*rows, strict=True)]


def _run_batch(
    always: tf.Tensor | None, fn: Callable[..., None], columns: list[Sequence[Any]], *shared: Any
) -> None:
    for index in range(max(map(len, columns))):
        _in_branch(always, fn, *(column[index % len(column)] for column in columns), *shared)


@functools.lru_cache(maxsize=256)
def _compiled(function: Callable[..., Any], _signature: Hashable) -> Callable[..., Any]:
    return graph_of(function, xla=True)


def _signature(structure: Any) -> Hashable:
    return tuple(
        (str(leaf.shape), leaf.dtype) if tf.is_tensor(leaf) else leaf
        for leaf in tf.nest.flatten(structure)
    )
