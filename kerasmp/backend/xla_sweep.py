"""Runs a `Sweep` as a loop in an XLA program, which writes in place, on TensorFlow and JAX."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras import ops

from kerasmp._internal import formats
from kerasmp.backend.slicing import ACCELERATOR_SLICE, Slice, Slices, Tensor

_CPU_SLICE = 2**17

# A result is the new state and the total.
Result = tuple[list[Tensor], Tensor]


class SparseRows(NamedTuple):
    """Holds a sparse input. Entries with one index add up, and a negative index is ignored."""

    indices: Tensor
    values: Tensor


class Setup(NamedTuple):
    """Holds what is fixed when a sweep is compiled. `Sweep` explains the fields that it shares."""

    function: Callable[[Slice, Any], Any]
    shape: tuple[int, ...]
    unit: int
    on_cpu: bool
    may_slice: bool
    # This says whether the program does nothing but this sweep.
    is_alone: bool
    bitcast: Callable[[Tensor, str], Tensor]


def run(
    setup: Setup, inputs: Sequence[Any], state: Sequence[Tensor], settings: Any, total: Tensor
) -> Result:
    """Runs the sweep. An int16 input stands for the bfloat16 input that has those bits."""
    sweep = _Loop(setup, inputs, settings)
    if setup.is_alone or not (setup.on_cpu and setup.may_slice) or math.prod(setup.shape) < 2**16:
        return sweep.over(state, total)

    # On a CPU, XLA's scheduler starts on all variables at once, and would hold all their
    # temporaries. A loop frees what it holds when it ends, so the sweep goes into a loop that runs
    # exactly once.
    def once(_: Any, *old: Any) -> tuple[Any, ...]:
        return False, *sweep.over(*old)

    start = sweep.opaque_true(), list(state), total
    return ops.while_loop(lambda is_due, *_: is_due, once, start)[1:]


class _Loop:
    def __init__(self, setup: Setup, inputs: Sequence[Any], settings: Any) -> None:
        self._setup = setup
        self._inputs = inputs
        self._settings = settings
        self._row = math.prod(setup.shape[1:]) if isinstance(inputs[0], SparseRows) else 1
        self._slices = Slices.cutting(
            math.prod(setup.shape),
            setup.unit,
            _CPU_SLICE if setup.on_cpu else ACCELERATOR_SLICE,
            row=max(self._row, 1),
        )

    def over(self, state: Sequence[Tensor], total: Tensor) -> Result:
        """Runs the sweep, and returns the new state and the total.

        The function runs on the whole arrays at once if slices would save nothing. Otherwise a loop
        runs it on each whole slice, and one more call handles the shorter rest.
        """
        setup = self._setup
        slices = self._slices
        # XLA fuses elementwise work on float32 without copies, and faster than in a loop.
        dtypes = {
            "rows" if isinstance(x, SparseRows) else x.dtype.name for x in (*self._inputs, *state)
        }
        fuses = setup.unit == 1 and dtypes == {"float32"}
        if slices.length == slices.size or fuses or not setup.may_slice:
            inputs = [
                _dense(x, 0, setup.shape[0]) if isinstance(x, SparseRows) else x
                for x in self._inputs
            ]
            return self._call(inputs, state, 0, total)

        inputs = [x if isinstance(x, SparseRows) else self._flat(x) for x in self._inputs]

        def step(number: Tensor, flat: Any, total: Tensor) -> tuple[Any, ...]:
            return number + 1, *self._advance(
                inputs, flat, total, number * slices.length, slices.length
            )

        start = ops.zeros((), "int32"), list(map(self._flat, state)), total
        _, flat, total = ops.while_loop(lambda number, *_: number < slices.whole, step, start)
        if slices.rest:
            flat, total = self._advance(inputs, flat, total, slices.size - slices.rest, slices.rest)
        pairs = zip(flat, state, strict=True)
        return [_like(new, old, setup.bitcast) for new, old in pairs], total

    def opaque_true(self) -> Tensor:
        """Returns True, computed in a way that no compiler can see through."""
        first = self._inputs[0]
        first = first.values if isinstance(first, SparseRows) else first
        corner = tuple(slice(1) for _ in range(len(first.shape)))
        value = ops.sum(ops.cast(first[corner], "float32"))
        return ~((value > 1) & (value < -1))

    def _advance(
        self, inputs: Sequence[Any], state: list[Tensor], total: Tensor, start: Any, length: int
    ) -> Result:
        """Runs the function on one slice, and writes its new state into the whole arrays."""

        def span(array: Tensor) -> tuple[Any, int]:
            return self._slices.span(array.shape[0], start, length)

        def cut(array: Any) -> Tensor:
            if isinstance(array, SparseRows):
                return ops.reshape(_dense(array, start // self._row, length // self._row), (-1,))
            first, size = span(array)
            return ops.slice(array, [first], [size])

        given = list(map(cut, inputs))
        old = list(map(cut, state))

        def work() -> Result:
            return self._call(given, old, start, total)

        if self._setup.on_cpu and state:
            # A branch makes XLA cut all slices before it writes any. Otherwise it fuses the read of
            # one array with the write of another, and then copies both whole in every turn of the
            # loop.
            new, total = ops.cond(self.opaque_true(), work, lambda: (old, total))
        else:
            new, total = work()
        pairs = zip(state, new, strict=True)
        return [ops.slice_update(whole, [span(whole)[0]], part) for whole, part in pairs], total

    def _call(
        self, inputs: Sequence[Tensor], state: Sequence[Tensor], start: Any, total: Tensor
    ) -> Result:
        bitcast = self._setup.bitcast
        given, old = (
            [bitcast(x, "bfloat16") if formats.dtype_name(x.dtype) == "int16" else x for x in each]
            for each in (inputs, state)
        )
        new, part = self._setup.function(Slice(given, old, start), self._settings)
        return [_like(*pair, bitcast) for pair in zip(new, state, strict=True)], total + part

    def _flat(self, array: Tensor) -> Tensor:
        # On a CPU, XLA would widen a whole bfloat16 array to float32 to cut or write one slice. So
        # the array is handled as its bits.
        as_bits = self._setup.on_cpu and formats.dtype_name(array.dtype) == "bfloat16"
        return ops.reshape(self._setup.bitcast(array, "int16") if as_bits else array, (-1,))


def _like(new: Tensor, old: Tensor, bitcast: Callable[[Tensor, str], Tensor]) -> Tensor:
    new = new if new.dtype == old.dtype else bitcast(new, formats.dtype_name(old.dtype))
    return ops.reshape(new, tuple(old.shape))


def _dense(rows: SparseRows, first: Any, count: int) -> Tensor:
    return ops.segment_sum(rows.values, rows.indices - first, count)
