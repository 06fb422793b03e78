"""Work on a large variable, a slice at a time, so that its float32 temporaries stay small.

In the functions that a sweep runs, `x *= y` on a temporary is the same as `x = x * y`, but spares
PyTorch an allocation. It must never be applied to an input or to the state.
"""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Tensor = Any


# In elements. A CPU's slices stay in its cache; on an accelerator, starting a kernel costs.
ACCELERATOR_SLICE = 2**25


def as_on_a_cpu(is_cpu: bool) -> bool:
    """Whether work takes its form for a CPU. A switch lets tests run an accelerator's there."""
    return is_cpu and os.environ.get("KERASMP_ACCELERATOR_FORM") != "1"


class Slice(NamedTuple):
    """The same elements of each array of a `Sweep`. They are flat, or have the arrays' shapes."""

    inputs: Sequence[Tensor]
    state: Sequence[Tensor]
    start: Tensor | int  # The place of the first element in the flattened whole.


class Sweep(NamedTuple):
    """One pass over a gradient and the variables that go with it.

    An array has the first input's size, or else the same count of numbers for each `unit` of it.

    Attributes:
        function: Takes a `Slice` and `settings`, and depends on nothing else. Returns the slice's
            new state, and its part of `total`.
        inputs: Arrays to read. They may be sparse.
        shape: The first input's.
        variables: Those to read and write.
        settings: A structure of tensors and of hashable values.
        total: Zeros, in the shape of the sum to be returned.
        unit: How many elements in a row must not be parted.
        jit_compile: As in `wrap`.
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
    """How `size` elements are cut: into `whole` slices of `length`, and a shorter rest."""

    size: int
    unit: int
    length: int
    whole: int

    @classmethod
    def cutting(cls, size: int, unit: int, most: int, row: int = 1) -> "Slices":
        """Slices of about `most` elements. With `row`, they also hold whole rows of that length."""
        step = math.lcm(unit, row)
        most = max(most // step, 1)
        if size <= most * step:
            return cls(size, unit, size, 1)
        # Without a rest, a compiler sees the work once.
        even = (n for n in range(most, most // 2, -1) if size % (n * step) == 0)
        length = next(even, most) * step
        return cls(size, unit, length, size // length)

    @property
    def rest(self) -> int:
        return self.size - self.whole * self.length

    def span(self, array_size: int, start: Any, length: int) -> tuple[Any, int]:
        """Where a slice starts in a flat array of that size, and its length there."""
        if array_size == self.size:
            return start, length
        for_each_unit = array_size // math.ceil(self.size / self.unit)
        return start // self.unit * for_each_unit, math.ceil(length / self.unit) * for_each_unit
