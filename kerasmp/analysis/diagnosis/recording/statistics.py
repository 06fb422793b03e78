"""Reduces a tensor to what a diagnosis keeps: its peak, a sample, a sketch or a histogram.

A large tensor on an accelerator is reduced there. Any other is read with NumPy, which is quicker.
"""

import dataclasses
import functools
import math
from collections import Counter
from typing import Any

import numpy as np
from keras import ops

from kerasmp._internal.formats import Format
from kerasmp.backend import Tensor, backend, inspector
from kerasmp.backend.slicing import as_on_a_cpu

# A sketch's length is a prime, so that no layer's width lines up with it.
_SKETCH = 4093
_FEW = 2**14
# A histogram is taken in pieces of this many elements, which float32 can still count exactly.
_PIECE = 2**23
_ROW_SAMPLES = 2**16
_KINDS: dict[str, Any] = {"nan": np.isnan, "inf": np.isposinf, "-inf": np.isneginf}
NOT_FINITE = frozenset(_KINDS)


def _is_large_on_accelerator(tensor: Tensor) -> bool:
    return math.prod(tensor.shape) > _FEW and not as_on_a_cpu(inspector.is_on_cpu(tensor))


def _highest(values: Tensor) -> Tensor:
    """Returns the maximum, or NaN if there is one. On some devices `max` alone drops a NaN."""
    return ops.where(ops.any(ops.isnan(values)), math.nan, ops.cast(ops.max(values), "float32"))


def highest(tensor: Tensor) -> float:
    if _is_large_on_accelerator(tensor):
        return float(inspector.reduced(tensor, _highest))
    return float(inspector.as_numpy(tensor).astype(np.float32).max())


def peak(tensor: Tensor) -> float:
    """Returns the tensor's largest magnitude, which is Inf or NaN if it holds one."""
    if _is_large_on_accelerator(tensor):
        return float(inspector.reduced(tensor, lambda x: _highest(ops.abs(x))))
    values = inspector.as_numpy(tensor)
    if not values.size:
        return 0.0
    # NumPy is slow on 16-bit floats, so this compares their bits as integers. Without the sign
    # bit, those have the same order.
    size = values.dtype.itemsize
    bits = values.view(f"i{size}")
    largest = max(int(bits.max()), int(values.view(f"u{size}").max()) - 2 ** (8 * size - 1))
    return float(np.array(largest, f"i{size}").view(values.dtype))


def peak_without(tensor: Tensor, kinds: frozenset[str]) -> tuple[float, frozenset[str]]:
    """Returns the `peak` without these kinds of non-finite values, and the kinds that it found."""
    size = peak(tensor)
    if size < math.inf or not kinds:
        return size, frozenset()
    values, found = without(inspector.as_numpy(tensor), kinds)
    return float(np.abs(values).max()), found


def without(values: np.ndarray, kinds: frozenset[str]) -> tuple[np.ndarray, frozenset[str]]:
    """Returns the values with zeros in place of those kinds, and the kinds that it found."""
    values = values.astype(np.float32, copy=bool(kinds))
    found = set()
    for kind in kinds:
        places = _KINDS[kind](values)
        if places.any():
            values[places] = 0
            found.add(kind)
    return values, frozenset(found)


def sample(tensor: Tensor, most: int) -> np.ndarray:
    """Returns up to `most` values, from the same places in any tensor of this size."""
    if _is_large_on_accelerator(tensor):
        return _columns(tensor, 1, most)[0]
    flat = inspector.as_numpy(tensor).reshape(-1)
    return (flat if flat.size <= most else flat[_places(flat.size, most)]).astype(np.float64)


def sample_of_rows(tensor: Tensor, rows: int) -> np.ndarray:
    """Returns a sample of each of the batch's rows, as a matrix.

    If the tensor's first axis is not the batch's, the matrix has a single row.
    """
    if _is_large_on_accelerator(tensor) and peak(tensor) < math.inf:
        rows = rows if tensor.shape[0] == rows else 1
        return _columns(tensor, rows, max(_ROW_SAMPLES // rows, 1))
    values = inspector.as_numpy(tensor)
    values = values.reshape(rows if values.shape[:1] == (rows,) else 1, -1)
    most = max(_ROW_SAMPLES // len(values), 1)
    size = values.shape[1]
    found = (values if size <= most else values[:, _places(size, most)]).astype(np.float64)
    # The sample must not miss an Inf or a NaN, so each row that has one gets a NaN.
    if not peak(tensor) < math.inf:
        found[:, 0] = np.where((values < math.inf).all(1), found[:, 0], math.nan)
    return found


def _columns(tensor: Tensor, rows: int, most: int) -> np.ndarray:
    size = math.prod(tensor.shape) // rows
    places = np.arange(size) if size <= most else _places(size, most)
    found = inspector.reduced(tensor, lambda x: ops.take(ops.reshape(x, (rows, size)), places, 1))
    return found.astype(np.float64)


def rows_beyond(values: np.ndarray, limit: float, rows: int) -> tuple[int, ...]:
    """Returns the batch's rows that hold a value above the limit, or one that is not finite."""
    if not values.ndim or len(values) % rows:
        return ()
    sizes = np.abs(values).reshape(rows, -1).max(1)
    return tuple(np.flatnonzero(~(np.isfinite(sizes) & (sizes <= limit))).tolist())


def sketch(tensor: Tensor) -> np.ndarray:
    """Folds a tensor into a short vector, to which each value adds with a fixed random sign.

    The distance between two sketches is that between their tensors, within a few percent.
    """
    rows, rest = divmod(math.prod(tensor.shape), _SKETCH)
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), rows)

    def fold(x: Tensor) -> Tensor:
        table = ops.reshape(ops.pad(ops.ravel(x), [[0, _SKETCH - rest]]), (-1, _SKETCH))
        factors = ops.convert_to_tensor(np.append(signs, 1)[:, None], "float32")
        return ops.sum(ops.cast(table, "float32") * factors, 0)

    if _is_large_on_accelerator(tensor):
        return inspector.reduced(tensor, fold).astype(np.float64)
    flat = inspector.as_numpy(tensor).reshape(-1).astype(np.float32, copy=False)
    if not rows:
        return flat.astype(np.float64)
    folded = (signs @ flat[: rows * _SKETCH].reshape(rows, _SKETCH)).astype(np.float64)
    folded[:rest] += flat[rows * _SKETCH :]
    return folded


@functools.lru_cache(maxsize=64)
def _places(size: int, count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(size, size=count)


def relative_error(found: list[np.ndarray], reference: list[np.ndarray], limit: float) -> float:
    """Returns the largest relative error, by norm, among pairs of arrays.

    A mask's values, at or below `-limit`, do not count.
    """
    if [a.shape for a in found] != [b.shape for b in reference]:
        return math.inf
    worst = 0.0
    for a, b in zip(found, reference, strict=True):
        counted = np.isfinite(b) & ~((b <= -limit) & (a == -np.inf))
        a = a[counted]
        b = b[counted]
        if not np.isfinite(a).all():
            return math.inf
        worst = max(worst, float(np.linalg.norm(a - b) / max(float(np.linalg.norm(b)), 1e-30)))
    return worst


@dataclasses.dataclass
class Distribution:
    """Sums up a layer's values in float32, and holds them against the range of a format.

    Attributes:
        min: The smallest finite value.
        max: The largest finite value.
        histogram: For each exponent e, the number of values with `2**e <= |value| < 2**(e + 1)`.
        overflow: The share of all values that are too large for the format, or not finite.
        underflow: The share of the nonzero values that the format rounds to zero.
    """

    min: float = math.inf
    max: float = -math.inf
    histogram: Counter[int] = dataclasses.field(default_factory=Counter)
    count: int = 0
    too_large: int = 0
    too_small: int = 0

    @property
    def overflow(self) -> float:
        return self.too_large / max(self.count, 1)

    @property
    def underflow(self) -> float:
        return self.too_small / max(self.histogram.total(), 1)

    @property
    def peak(self) -> float:
        return max(self.max, -self.min, 0.0)

    def add(self, tensor: Tensor, format: Format) -> None:
        if _is_large_on_accelerator(tensor):
            for start in range(0, math.prod(tensor.shape), _PIECE):
                self._add_on_accelerator(tensor, slice(start, start + _PIECE), format)
            return
        flat = inspector.as_numpy(tensor).reshape(-1)
        # The tensor is read in pieces, so that the temporary arrays stay small.
        for start in range(0, flat.size, 2**18):
            piece = flat[start : start + 2**18].astype(np.float32, copy=False)
            finite = piece[np.isfinite(piece)]
            sizes = np.abs(finite[finite != 0])
            self.count += piece.size
            self.too_large += piece.size - finite.size + int((sizes > format.largest).sum())
            self.too_small += int((sizes <= format.smallest / 2).sum())
            self.min = min(self.min, float(finite.min(initial=np.inf)))
            self.max = max(self.max, float(finite.max(initial=-np.inf)))
            counts = np.bincount(sizes.view(np.int32) >> 23)
            self.histogram.update({int(e) - 127: int(counts[e]) for e in np.flatnonzero(counts)})

    def _add_on_accelerator(self, tensor: Tensor, part: slice, format: Format) -> None:
        """Adds a part of a tensor to the statistics, and copies only the counts to the host."""

        def measure(x: Tensor) -> Tensor:
            x = ops.cast(ops.ravel(x)[part], "float32")
            is_finite = ops.isfinite(x)
            sizes = ops.abs(x)
            exponents = ops.where(
                is_finite & (x != 0), backend.bitcast(sizes, "int32") // 2**23, 255
            )
            flags = ~(sizes <= format.largest), (x != 0) & (sizes <= format.smallest / 2)
            ends = (
                ops.min(ops.where(is_finite, x, math.inf)),
                ops.max(ops.where(is_finite, x, -math.inf)),
            )
            counts = (ops.sum(ops.cast(flag, "int32")) for flag in flags)
            return backend.vector([*ends, *counts, ops.bincount(exponents, minlength=256)])

        low, high, too_large, too_small, *counts = inspector.reduced(tensor, measure).tolist()
        self.min = min(self.min, low)
        self.max = max(self.max, high)
        self.count += int(sum(counts))
        self.too_large += int(too_large)
        self.too_small += int(too_small)
        self.histogram.update({e - 127: int(n) for e, n in enumerate(counts[:255]) if n})

    def to_dict(self) -> dict[str, Any]:
        has_range = self.min <= self.max
        return {
            "min": self.min if has_range else None,
            "max": self.max if has_range else None,
            "overflow": self.overflow,
            "underflow": self.underflow,
            "histogram": {str(e): n for e, n in sorted(self.histogram.items())},
        }


@dataclasses.dataclass
class LayerStatistics:
    """Holds the distributions of a layer's outputs, and of the unscaled gradients of those."""

    activations: Distribution = dataclasses.field(default_factory=Distribution)
    gradients: Distribution = dataclasses.field(default_factory=Distribution)
