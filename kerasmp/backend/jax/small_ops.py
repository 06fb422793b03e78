"""Computes the simplest primitives on small arrays with NumPy.

When primitives run one by one, each is compiled for each shape and dtype, which takes about 50 ms.
A small model's step has hundreds of those. It would take 20 seconds, where this takes 2. As in XLA,
16-bit arithmetic is done in float32 and rounded once.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from kerasmp._internal import formats
from kerasmp.backend.jax.arrays import is_across_processes

_MOST_ELEMENTS = 2**16
_NUMPYS_OWN = {
    **{name: name for name in ("add", "abs", "exp", "log", "log1p", "sqrt", "square", "tanh")},
    **{"add_any": "add", "sub": "subtract", "mul": "multiply", "neg": "negative", "pow": "power"},
    **{"max": "maximum", "min": "minimum", "and": "bitwise_and", "or": "bitwise_or"},
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"},
    **{"ge": "greater_equal", "is_finite": "isfinite"},
}


def _without_parameters(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays, **_: function(*arrays)


def _broadcast(x: Any, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _dot(a: Any, b: Any, *, dimension_numbers: Any, **_: Any) -> Any:
    summed, batched = dimension_numbers
    left = list(range(a.ndim))
    right = list(range(a.ndim, a.ndim + b.ndim))
    for i, j in zip((*summed[0], *batched[0]), (*summed[1], *batched[1]), strict=True):
        right[j] = i
    free = [axis for axis in (*left, *right) if axis not in (*summed[0], *batched[0])]
    return np.einsum(a, left, b, right, [*batched[0], *free], optimize=True)


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    strides = strides or [1 for _ in range(x.ndim)]
    return x[tuple(map(slice, start_indices, limit_indices, strides))]


_RULES: dict[str, Callable[..., Any]] = {
    **{own: _without_parameters(getattr(np, name)) for own, name in _NUMPYS_OWN.items()},
    **dict.fromkeys(("convert_element_type", "copy", "stop_gradient"), lambda x, **_: x),
    # This is right for integers too, since the cast back rounds towards zero as XLA does.
    "div": lambda a, b: a / b,
    "rsqrt": lambda x, **_: 1 / np.sqrt(x),
    "logistic": lambda x, **_: 1 / (1 + np.exp(-x)),
    "integer_pow": lambda x, y: x**y,
    "select_n": lambda which, *cases: np.choose(which, cases),
    "reduce_sum": lambda x, axes, **_: x.sum(tuple(axes)),
    "reduce_max": lambda x, axes, **_: x.max(tuple(axes)),
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        range(x.ndim) if dimensions is None else dimensions
    ).reshape(new_sizes),
    "squeeze": lambda x, dimensions: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot,
    "slice": _slice,
}


def compute(primitive: Any, args: Sequence[Any], params: Any) -> tuple[Any, np.ndarray] | None:
    """Returns the type and the values of a primitive's result, or None if XLA must compute it."""
    if primitive.name == "random_bits":
        return _random_bits(primitive, args[0], params)
    if primitive.name not in _RULES:
        return None
    types = list(map(jax.typeof, args))
    # Two things depend on the device and are left to it: how a long 16-bit sum is rounded, and
    # whether a chosen algorithm exists.
    is_sum = primitive.name == "reduce_sum" and formats.is_16_bit(types[0].dtype)
    is_chosen = not isinstance(params.get("precision"), tuple | None)
    if is_sum or is_chosen or not all(map(_is_small, types)) or any(map(is_across_processes, args)):
        return None
    result = primitive.abstract_eval(*types, **params)[0]
    if not _is_small(result):
        return None
    arrays = [
        np.asarray(arg).astype(t.dtype, copy=False) for arg, t in zip(args, types, strict=True)
    ]
    arrays = [a.astype(np.float32) if formats.is_16_bit(a.dtype) else a for a in arrays]
    with np.errstate(all="ignore"):
        return result, np.asarray(_RULES[primitive.name](*arrays, **params)).astype(result.dtype)


def _random_bits(primitive: Any, key: Any, params: Any) -> tuple[Any, np.ndarray] | None:
    """Returns random bits as the start of a longer vector, which has the same first bits.

    Each new shape would otherwise take a second to compile.
    """
    if key.shape or str(key.dtype) != "key<fry>" or not jax.config.jax_threefry_partitionable:
        return None
    if params.get("num_streams", 1) != 1 or params.get("order") is not None:
        return None
    size = math.prod(params["shape"])
    longer = primitive.bind(
        key, **params | {"shape": (max(_MOST_ELEMENTS, 2 ** size.bit_length()),)}
    )
    bits = np.ravel(longer)[:size].reshape(params["shape"])
    return jax.typeof(bits), bits


def _is_small(array_type: Any) -> bool:
    is_numeric = isinstance(array_type.dtype, np.dtype) and array_type.dtype.itemsize > 0
    return is_numeric and 0 < math.prod(array_type.shape) <= _MOST_ELEMENTS
