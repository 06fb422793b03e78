"""Does the pure arithmetic on gradients. A sparse gradient stays sparse throughout."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from kerasmp._internal import formats
from kerasmp.backend import Gradient, Tensor, backend, stacking, trainer
from kerasmp.backend.slicing import Slice, Sweep
from kerasmp.step.forms import Form

# From this many elements on, it is worth the work to avoid a float32 copy of a tensor.
LARGE = 2**16


def to_float32(grad: Gradient) -> Gradient:
    return backend.with_values(grad, formats.to_float32(backend.values_of(grad)))


def multiply(grad: Gradient, factor: Tensor, limit: float | None = None) -> Gradient:
    """Returns `grad * factor` in at least float32, with each element clamped to `±limit`."""
    values = formats.to_float32(backend.values_of(grad))
    values = values * ops.cast(factor, formats.dtype_name(values.dtype))
    return backend.with_values(grad, backend.clip(values, -limit, limit) if limit else values)


def norms(
    grads: Sequence[Gradient], divisor: Tensor | float, form: Form, jit_compile: bool | str
) -> Tensor:
    """Returns the L2 norm of each `grad / divisor`, which is finite only if all its elements are.

    So one pass also checks the gradients, because an Inf or a NaN survives a sum of squares. If a
    norm is not finite, a second pass over shrunken values tells a bad element from a square that
    has merely overflowed.

    >>> from kerasmp.step.forms import Branching
    >>> grads = [ops.array([6.0, 8.0]), ops.array([2.0**100]), ops.array([float("inf")])]
    >>> found = norms(grads, 2.0, Branching(), "auto")
    >>> [float(n) for n in found] == [5.0, 2.0**99, float("inf")]
    True
    """
    values = [backend.summed_rows(grad) for grad in grads]
    quick = _norms(values, 1.0, jit_compile) / divisor

    def careful() -> Tensor:
        # After this shrinking, the square of the largest float32 is 2**96, so billions of them
        # still sum.
        shrunk = _norms(values, 2.0**-80, jit_compile)
        restored = shrunk / divisor * 2.0**80
        # The norm of finite elements may itself be too large to hold.
        too_large = ops.isfinite(shrunk) & ~ops.isfinite(restored) & (divisor >= 1)
        restored = backend.where(too_large, formats.FLOAT32.largest, restored)
        return backend.where(ops.isfinite(quick), quick, restored)

    return form.unless(all_finite(quick), quick, careful)


def _norms(tensors: Sequence[Tensor], factor: float, jit_compile: bool | str) -> Tensor:
    """Returns the norm of each `tensor * factor`, without a float32 copy of any large tensor."""

    def shortened(tensor: Tensor) -> Tensor:
        """Returns a tensor of at least float32, which has the same norm as `tensor * factor`."""
        if formats.is_16_bit(tensor.dtype) and math.prod(tensor.shape) >= LARGE:
            shape = tuple(tensor.shape)
            work = Sweep(_sum_of_squares, [tensor], shape, [], factor, 0.0, 1, jit_compile)
            return ops.sqrt(backend.sweep(work))
        tensor = formats.to_float32(tensor)
        return tensor if factor == 1 else tensor * factor

    if not any(formats.is_16_bit(tensor.dtype) for tensor in tensors):
        return backend.norms(tensors, factor)

    def one_by_one(some: list[Tensor]) -> Tensor:
        return backend.norms(list(map(shortened, some)))

    def stacked(alike: list[Tensor]) -> Tensor:
        rows = formats.to_float32(ops.reshape(ops.stack(alike), (len(alike), -1))) * factor
        return ops.cast(ops.sqrt(ops.sum(rows * rows, 1)), "float32")

    # In eager mode each cast is an op to start, so small tensors are stacked and cast together.
    if trainer.is_eager:
        return stacking.measure_eagerly(tensors, one_by_one, stacked)
    return one_by_one(list(tensors))


def _sum_of_squares(part: Slice, factor: float) -> tuple[list[Tensor], Tensor]:
    return [], ops.square(backend.norms([formats.to_float32(part.inputs[0])], factor)[0])


def all_finite(x: Tensor) -> Tensor:
    return ops.all(ops.isfinite(x))


def max_abs(grads: Sequence[Gradient]) -> Tensor:
    # Two reductions cost less than one over a full-size copy made by `abs`.
    values = [backend.summed_rows(grad) for grad in grads if 0 not in tuple(grad.shape or ())]
    ends = [end for value in values for end in (ops.max(value), -ops.min(value))]
    return ops.max(backend.vector([*ends, 0.0]))


def global_norm(norms: Tensor) -> Tensor:
    """Returns `sqrt(sum(norms**2))`, even if the squares are too large for float32.

    >>> float(global_norm(ops.array([3.0, 4.0])))
    5.0
    """
    unit = backend.where(ops.max(norms) > 2.0**50, 2.0**80, 1.0)
    return backend.norms([norms / unit])[0] * unit


def clip_factor(norm: Tensor, limit: float) -> Tensor:
    """Returns `min(1, limit / norm)`, which brings a gradient of that norm within the limit.

    >>> [float(factor) for factor in clip_factor(ops.array([0.0, 1.0, 8.0]), 2.0)]
    [1.0, 1.0, 0.25]
    """
    return backend.where(norm > limit, limit / norm, 1.0)


def zero(values: Tensor, limit: Tensor) -> Tensor:
    """Replaces Inf and NaN by 0."""
    return backend.where(ops.isfinite(values), values, 0)


def saturate(values: Tensor, limit: Tensor) -> Tensor:
    """Replaces NaN by 0, and clamps all other values to `±limit`."""
    limit = ops.cast(limit, formats.dtype_name(values.dtype))
    return ops.clip(backend.where(ops.isnan(values), 0, values), -limit, limit)


REPAIRS: dict[str, Callable[[Any, Any], Any] | None] = {
    "skip": None,
    "zero": zero,
    "saturate": saturate,
}
