"""A `Sweep` as part of an XLA program, on TensorFlow and JAX. XLA makes its loop write in place."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras import ops

from kerasmp._internal import formats
from kerasmp.backend.slicing import ACCELERATOR_SLICE, Slice, Slices, Tensor

_CPU_SLICE = 2**17

Result = tuple[list[Tensor], Tensor]  # The state, and the total.


class SparseRows(NamedTuple):
    """A sparse input. Entries of one index add up, and a negative index stands for no row."""

    indices: Tensor
    values: Tensor


class Setup(NamedTuple):
    """What is fixed when a sweep is compiled. The fields that `Sweep` has mean the same."""

    function: Callable[[Slice, Any], Any]
    shape: tuple[int, ...]
    unit: int
    on_cpu: bool
    may_slice: bool
    is_alone: bool  # Whether the program does nothing else.
    bitcast: Callable[[Tensor, str], Tensor]


def run(
    setup: Setup, inputs: Sequence[Any], state: Sequence[Tensor], settings: Any, total: Tensor
) -> Result:
    """An int16 input stands for the bfloat16 one with those bits."""
    sweep = _Loop(setup, inputs, settings)
    if setup.is_alone or not (setup.on_cpu and setup.may_slice) or math.prod(setup.shape) < 2**16:
        return sweep.over(state, total)
    # A CPU's scheduler starts on all variables at once, and would hold all their temporaries. What
    # a loop holds is freed when it ends, so this one runs exactly once.
    once = lambda _, *old: (False, *sweep.over(*old))  # noqa: E731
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
        """True, though no compiler can tell."""
        first = self._inputs[0]
        first = first.values if isinstance(first, SparseRows) else first
        value = ops.sum(ops.cast(first[(slice(1),) * len(first.shape)], "float32"))
        return ~((value > 1) & (value < -1))

    def _advance(
        self, inputs: Sequence[Any], state: list[Tensor], total: Tensor, start: Any, length: int
    ) -> Result:
        def span(array: Tensor) -> tuple[Any, int]:
            return self._slices.span(array.shape[0], start, length)

        def cut(array: Any) -> Tensor:
            if isinstance(array, SparseRows):
                return ops.reshape(_dense(array, start // self._row, length // self._row), (-1,))
            first, size = span(array)
            return ops.slice(array, [first], [size])

        given = list(map(cut, inputs))
        old = list(map(cut, state))
        work = lambda: self._call(given, old, start, total)  # noqa: E731
        if self._setup.on_cpu and state:
            # A branch makes XLA cut all slices before it writes any. Otherwise it fuses reading one
            # array with writing another, and then copies them whole at every turn of the loop.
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
        # On a CPU, XLA would make all of a bfloat16 array float32 to cut or write one slice.
        as_bits = self._setup.on_cpu and formats.dtype_name(array.dtype) == "bfloat16"
        return ops.reshape(self._setup.bitcast(array, "int16") if as_bits else array, (-1,))


def _like(new: Tensor, old: Tensor, bitcast: Callable[[Tensor, str], Tensor]) -> Tensor:
    new = new if new.dtype == old.dtype else bitcast(new, formats.dtype_name(old.dtype))
    return ops.reshape(new, tuple(old.shape))


def _dense(rows: SparseRows, first: Any, count: int) -> Tensor:
    return ops.segment_sum(rows.values, rows.indices - first, count)
