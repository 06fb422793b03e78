"""Describes work on a large variable in slices, which keep its float32 temporaries small.

The functions that a sweep runs write `x *= y` on a temporary. That means the same as `x = x * y`,
but saves PyTorch an allocation. It must never be applied to an input or to the state.
"""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Tensor = Any


# This is the number of elements in a slice on an accelerator, where it is costly to start a kernel.
# A CPU's slices are much smaller, so that they stay in its cache.
ACCELERATOR_SLICE = 2**25


def as_on_a_cpu(is_cpu: bool) -> bool:
    """Says whether work takes its form for a CPU.

    Tests can switch to an accelerator's form there.
    """
    return is_cpu and os.environ.get("KERASMP_ACCELERATOR_FORM") != "1"


class Slice(NamedTuple):
    """Holds the same elements of each array of a `Sweep`, either flat or in the arrays' shapes."""

    inputs: Sequence[Tensor]
    state: Sequence[Tensor]
    # This is the index of the slice's first element in the flattened whole.
    start: Tensor | int


class Sweep(NamedTuple):
    """Describes one pass over a gradient and the variables that go with it.

    Each array either has as many elements as the first input, or has a fixed number of elements for
    each `unit` of it.

    Attributes:
        function: Takes a `Slice` and `settings`, and must depend on nothing else. It returns the
            slice's new state, and the slice's part of the total.
        inputs: The arrays to read, which may be sparse.
        shape: The shape of the first input.
        variables: The variables to read and write.
        settings: A structure of tensors and hashable values.
        total: Zeros in the shape of the sum that the sweep returns.
        unit: The number of consecutive elements that must stay in one slice.
        jit_compile: The argument that `wrap` was given.
    """

    function: Callable[[Slice, Any], tuple[Sequence[Tensor], Tensor | float]]
    inputs: Sequence[Any]
    shape: tuple[int, ...]
    variables: Sequence[Any]
    settings: Any
    total: Tensor | float
    unit: int
    jit_compile: bool | str


class Slices(NamedTuple):
    """Says how `size` elements are cut: into `whole` slices of `length`, and a shorter rest."""

    size: int
    unit: int
    length: int
    whole: int

    @classmethod
    def cutting(cls, size: int, unit: int, most: int, row: int = 1) -> "Slices":
        """Cuts into slices of about `most` elements, which hold whole rows of the length `row`."""
        step = math.lcm(unit, row)
        most = max(most // step, 1)
        if size <= most * step:
            return cls(size, unit, size, 1)
        # A length that leaves no rest is preferred, since a compiler then sees the work only once.
        even = (n for n in range(most, most // 2, -1) if size % (n * step) == 0)
        length = next(even, most) * step
        return cls(size, unit, length, size // length)

    @property
    def rest(self) -> int:
        return self.size - self.whole * self.length

    def span(self, array_size: int, start: Any, length: int) -> tuple[Any, int]:
        """Returns a slice's start and length in a flat array of that size."""
        if array_size == self.size:
            return start, length
        for_each_unit = array_size // math.ceil(self.size / self.unit)
        return start // self.unit * for_each_unit, math.ceil(length / self.unit) * for_each_unit
