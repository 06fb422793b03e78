"""Pure arithmetic on lists of gradients. A sparse gradient stays sparse throughout."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from keras import ops

from kerasmp import _keras, formats

Gradient = Any  # tf.Tensor or tf.IndexedSlices

_SMALL = 4096  # Elements.
_FEWEST_IN_A_STACK = 32


def is_sparse(grad: Gradient) -> bool:
    return isinstance(grad, tf.IndexedSlices)


def values_of(grad: Gradient) -> tf.Tensor:
    return grad.values if is_sparse(grad) else grad


def with_values(grad: Gradient, values: tf.Tensor) -> Gradient:
    return tf.IndexedSlices(values, grad.indices, grad.dense_shape) if is_sparse(grad) else values


def widen(grad: Gradient) -> Gradient:
    return with_values(grad, formats.widen(tf.convert_to_tensor(values_of(grad))))


def fitted(grad: Gradient, variable: Any) -> Gradient:
    """`widen`, after checking that the gradient can be that variable's."""
    grad = widen(grad)
    shape = values_of(grad).shape
    shape = tf.TensorShape([None]).concatenate(shape[1:]) if is_sparse(grad) else shape
    if not (shape.is_compatible_with(variable.shape) and formats.is_float(grad.dtype)):
        raise ValueError(
            f"The gradient of {_keras.path_of(variable)} must be floating-point, "
            f"of shape {tuple(variable.shape)}. Received: {grad.dtype.name} of shape {shape}. "
            "Pass gradients and variables in the same order."
        )
    return grad


def multiply(grad: Gradient, factor: tf.Tensor, limit: float | None = None) -> Gradient:
    """`grad * factor`, with each element then clamped to `±limit`."""
    values = values_of(grad)
    values = values * tf.cast(factor, values.dtype)
    return with_values(grad, tf.clip_by_value(values, -limit, limit) if limit else values)


def summed_rows(grad: Gradient) -> tf.Tensor:
    """The values of a gradient, with sparse rows of the same index summed and zeros as padding."""
    if not is_sparse(grad):
        return grad
    # Unlike `tf.unique`, a search among the sorted indices keeps the shapes static, for XLA.
    first_places = tf.searchsorted(tf.sort(grad.indices), grad.indices)
    return tf.math.unsorted_segment_sum(grad.values, first_places, tf.size(grad.indices))


def norms(grads: Sequence[Gradient], divisor: tf.Tensor) -> tf.Tensor:
    """The L2 norm of each `grad / divisor`: finite exactly where all its elements are.

    One pass answers both questions, because an Inf or a NaN survives a sum of squares. Only when
    a sum is not finite does a second pass tell a bad element from a square that overflowed.

    >>> norms([tf.constant([6.0, 8.0]), tf.constant([2.0**100]), tf.constant([float("inf")])],
    ...       divisor=tf.constant(2.0)).numpy().tolist() == [5.0, 2.0**99, float("inf")]
    True
    """
    singles, stacks, order = _stack_small([summed_rows(grad) for grad in grads])
    quick = _norms(singles, stacks) / divisor

    def careful() -> tf.Tensor:
        # Times 2**-80 the square of the largest float32 is 2**96, so billions of them still sum.
        shrunk = _norms(*tf.nest.map_structure(lambda x: x * 2.0**-80, (singles, stacks)))
        restored = shrunk / divisor * 2.0**80
        # The norm of finite elements may itself be too large to hold.
        held = tf.math.is_finite(shrunk) & (divisor >= 1)
        restored = tf.where(held, tf.minimum(restored, formats.FLOAT32.largest), restored)
        return tf.where(tf.math.is_finite(quick), quick, restored)

    found = tf.cond(all_finite(quick), lambda: quick, careful)
    return tf.gather(found, np.argsort(order)) if stacks else found


def _stack_small(values: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], list[tf.Tensor], list[int]]:
    """Stacks small tensors of one shape, since a copy of each costs less than an op for each.

    Returns the other tensors, the stacks with a row for each, and the old positions of them all.
    """
    alike = collections.defaultdict(list)
    for index, value in enumerate(values):
        if 0 < (value.shape.num_elements() or 0) <= _SMALL:
            alike[tuple(value.shape), value.dtype].append(index)
    groups = [group for group in alike.values() if len(group) >= _FEWEST_IN_A_STACK]
    stacked = [index for group in groups for index in group]
    alone = sorted(set(range(len(values))) - set(stacked))
    stacks = [
        tf.reshape(tf.stack([values[i] for i in group]), (len(group), -1)) for group in groups
    ]
    return [values[index] for index in alone], stacks, alone + stacked


def _norms(singles: Sequence[tf.Tensor], stacks: Sequence[tf.Tensor]) -> tf.Tensor:
    halves = [tf.cast(tf.nn.l2_loss(value), tf.float32) for value in singles]
    squares = [2 * tf.stack(halves)] if halves else []
    squares += [tf.cast(tf.reduce_sum(tf.square(stack), 1), tf.float32) for stack in stacks]
    return tf.sqrt(tf.concat(squares, 0))


def all_finite(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(tf.math.is_finite(x))


def max_abs(grads: Sequence[Gradient]) -> tf.Tensor:
    # Two reductions cost less than one over a full-size copy made by `abs`.
    values = [summed_rows(grad) for grad in grads]
    ends = [tf.maximum(tf.reduce_max(value), -tf.reduce_min(value)) for value in values]
    return tf.reduce_max(tf.stack([0.0, *(tf.cast(end, tf.float32) for end in ends)]))


def global_norm(norms: Any) -> Any:
    """`sqrt(sum(norms**2))`, where the squares may exceed float32.

    >>> float(global_norm(ops.array([3.0, 4.0])))
    5.0
    """
    unit = ops.where(ops.max(norms) > 2.0**50, 2.0**80, 1.0)
    return ops.sqrt(ops.sum(ops.square(norms / unit))) * unit


def clip_factor(norm: Any, limit: float) -> Any:
    """`min(1, limit / norm)`: what brings a gradient of that norm within the limit.

    >>> clip_factor(ops.array([0.0, 1.0, 8.0]), 2.0).numpy().tolist()
    [1.0, 1.0, 0.25]
    """
    return limit / ops.maximum(norm, limit)


def zero(values: Any, limit: Any) -> Any:
    """Inf and NaN become 0."""
    return ops.where(ops.isfinite(values), values, ops.zeros_like(values))


def saturate(values: Any, limit: Any) -> Any:
    """NaN becomes 0, and the rest is clamped to `±limit`."""
    limit = ops.cast(limit, values.dtype)
    return ops.clip(ops.where(ops.isnan(values), ops.zeros_like(values), values), -limit, limit)


REPAIRS: dict[str, Callable[[Any, Any], Any] | None] = {
    "skip": None,
    "zero": zero,
    "saturate": saturate,
}
