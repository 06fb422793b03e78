"""Runs a `Sweep` on views of PyTorch's tensors: op by op, or a large update as one program."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import keras
import torch

from kerasmp.backend.slicing import ACCELERATOR_SLICE, Slice, Slices, Sweep
from kerasmp.backend.torch import programs

_CPU_SLICE = 2**19  # More than for XLA, since Python starts each op.
# A model without such a variable would not win back the seconds that compiling takes.
COMPILED_FROM = 2**18
_SHORTEST_COMPILED = 4096  # A single block, or the part of one at the end, would be compiled anew.


def run(sweep: Sweep, state: Sequence[torch.Tensor]) -> torch.Tensor:
    most = _CPU_SLICE if sweep.inputs[0].is_cpu else ACCELERATOR_SLICE
    slices = Slices.cutting(size := math.prod(sweep.shape), sweep.unit, most)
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


def _advance(function: Any, inputs: Any, state: Any, start: Any, settings: Any) -> Any:
    new, part = function(Slice(inputs, state, start), settings)
    for target, value in zip(state, new, strict=True):
        target.copy_(value.reshape(-1))
    return part


def _serves_any_shape(sweep: Sweep) -> bool:
    """Whether it only updates, and is told nothing of the variable's rows and columns."""
    tensors = filter(torch.is_tensor, keras.tree.flatten(sweep.settings))
    only_updates = bool(sweep.variables) and not torch.is_tensor(sweep.total)
    return only_updates and not any(tensor.ndim for tensor in tensors)
