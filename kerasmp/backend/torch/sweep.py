"""Runs a `Sweep` on views of PyTorch's tensors: op by op, or a large update as one program."""

import collections
import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import torch

from kerasmp._keras.variables import scoped_values
from kerasmp.backend.interfaces.training import Tensors
from kerasmp.backend.slicing import ACCELERATOR_SLICE, Slice, Slices, Sweep
from kerasmp.backend.torch import private, programs

# Slices are longer than under XLA, since Python has to start each op.
_CPU_SLICE = 2**19
# A model without a variable of this size would not win back the seconds that compiling takes.
COMPILED_FROM = 2**18
# A shorter slice runs op by op. A single block, or a partial one at the end, would be compiled
# separately.
_SHORTEST_COMPILED = 4096
_TOGETHER_BELOW = 2**18  # The updates of variables with fewer elements are joined.
_MOST_TOGETHER = 2**22  # On an accelerator, a joined update stops growing at this many elements.


def run(sweep: Sweep, state: Sequence[torch.Tensor]) -> torch.Tensor:
    most = _CPU_SLICE if sweep.inputs[0].is_cpu else ACCELERATOR_SLICE
    size = math.prod(sweep.shape)
    slices = Slices.cutting(size, sweep.unit, most)
    compiles = size >= COMPILED_FROM and bool(sweep.jit_compile) and _serves_any_shape(sweep)
    whole_units = size - size % sweep.unit if compiles else size
    cuts = sorted({*range(0, size, slices.length or 1), whole_units, size})
    flat = [x.reshape(-1) for x in sweep.inputs], [x.view(-1) for x in state]
    total = sweep.total
    for start, stop in itertools.pairwise(cuts):
        inputs, old = (
            [x.narrow(0, *slices.span(len(x), start, stop - start)) for x in each] for each in flat
        )
        if compiles and stop - start >= _SHORTEST_COMPILED:
            place = torch.full((), start, dtype=torch.int32, device=old[0].device)
            programs.call(_advance, sweep.function, inputs, old, place, sweep.settings)
        else:
            total = total + _advance(sweep.function, inputs, old, start, sweep.settings)
    return total


@contextlib.contextmanager
def together() -> Iterator[Callable[[Sweep], Any]]:
    """Yields a function that runs an update. Small ones wait for the block's end, and run as one.

    To start an op takes longer than to run it on a small tensor, and a GPU cannot hide that.
    """
    waiting: dict[Hashable, list[_Waiting]] = collections.defaultdict(list)

    def add(sweep: Sweep) -> None:
        state = scoped_values(sweep.variables)
        size = math.prod(sweep.shape)
        if not (0 < size < _TOGETHER_BELOW and size % sweep.unit == 0 and _serves_any_shape(sweep)):
            run(sweep, state)
            return
        leaves, structure = private.flatten(sweep.settings)
        arrays = [*sweep.inputs, *state]
        # Updates can be joined if they differ only in their arrays and in tensors of one number.
        fixed = tuple(None if torch.is_tensor(leaf) else (leaf,) for leaf in leaves)
        kinds = tuple((array.dtype, array.device) for array in arrays)
        key = sweep.function, sweep.unit, structure, fixed, kinds
        waiting[key].append(_Waiting(sweep, arrays, leaves))

    yield add
    for alike in waiting.values():
        most = _CPU_SLICE if alike[0].arrays[0].is_cpu else _MOST_TOGETHER
        batch: list[_Waiting] = []
        size = 0
        for update in sorted(alike, key=_shapes):
            batch.append(update)
            size += math.prod(update.sweep.shape)
            if size >= most:
                _run_as_one(batch)
                batch = []
                size = 0
        if batch:
            _run_as_one(batch)


class _Waiting(NamedTuple):
    """Holds a small update that waits, with its inputs and state, and its settings' leaves."""

    sweep: Sweep
    arrays: Tensors
    leaves: list[Any]


def _shapes(update: _Waiting) -> list[tuple[int, ...]]:
    return [tuple(array.shape) for array in update.arrays]


def _run_as_one(updates: list[_Waiting]) -> None:
    """Runs several updates as one, on flat arrays that join theirs.

    Arrays of one shape are stacked, which takes one op for all of them. So the updates must be
    sorted by their shapes.
    """
    first = updates[0]
    groups = [list(group) for _, group in itertools.groupby(updates, _shapes)]
    # A column has one of the arrays, such as the gradient, of all updates, in their groups.
    columns = [
        [[update.arrays[index] for update in group] for group in groups]
        for index in range(len(first.arrays))
    ]
    joined = [torch.cat([torch.stack(alike).view(-1) for alike in column]) for column in columns]
    count = len(first.sweep.inputs)
    part = Slice(joined[:count], joined[count:], _starts(groups, joined[0].device))
    new, _ = first.sweep.function(part, _joined_settings(groups))
    for column, values in zip(columns[count:], new, strict=True):
        _write_back(column, values)


def _joined_settings(groups: list[list[_Waiting]]) -> Any:
    """Returns settings in which each element has the values of its own update."""

    def join(leaves: Sequence[Any]) -> Any:
        is_shared = not torch.is_tensor(leaves[0]) or all(leaf is leaves[0] for leaf in leaves)
        return leaves[0] if is_shared else _for_each_element(torch.stack(list(leaves)), groups)

    all_leaves = (update.leaves for group in groups for update in group)
    structure = private.flatten(groups[0][0].sweep.settings)[1]
    return private.unflatten(list(map(join, zip(*all_leaves, strict=True))), structure)


def _starts(groups: list[list[_Waiting]], device: torch.device) -> torch.Tensor:
    """Returns a `start` for each element, with which each variable's elements count from 0."""
    sizes = torch.cat(
        [torch.full((len(g),), math.prod(g[0].sweep.shape), device=device) for g in groups]
    )
    return _for_each_element((sizes - sizes.cumsum(0)).int(), groups)


def _for_each_element(numbers: torch.Tensor, groups: list[list[_Waiting]]) -> torch.Tensor:
    """Repeats each update's number as often as that update has elements."""
    parts = zip(numbers.split(list(map(len, groups))), groups, strict=True)
    sized = ((part, math.prod(group[0].sweep.shape)) for part, group in parts)
    return torch.cat([part[:, None].expand(-1, size).reshape(-1) for part, size in sized])


def _write_back(column: list[Tensors], values: torch.Tensor) -> None:
    """Copies the joined new values of one column into the arrays that they belong to."""
    parts = values.reshape(-1).split([len(alike) * alike[0].numel() for alike in column])
    for alike, part in zip(column, parts, strict=True):
        private.foreach_copy_(alike, part.view(len(alike), *alike[0].shape).unbind())


def _advance(function: Any, inputs: Any, state: Any, start: Any, settings: Any) -> Any:
    new, part = function(Slice(inputs, state, start), settings)
    for target, value in zip(state, new, strict=True):
        target.copy_(value.reshape(-1))
    return part


def _serves_any_shape(sweep: Sweep) -> bool:
    """Says whether a sweep has no total, and no settings that depend on the variable's shape."""
    tensors = filter(torch.is_tensor, keras.tree.flatten(sweep.settings))
    only_updates = bool(sweep.variables) and not torch.is_tensor(sweep.total)
    return only_updates and not any(tensor.ndim for tensor in tensors)
