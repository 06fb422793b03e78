"""Runs a `Sweep` on views of PyTorch's tensors."""

import math
from collections.abc import Sequence

import torch

from kerasmp.backend.slicing import ACCELERATOR_SLICE, Slice, Slices, Sweep

_CPU_SLICE = 2**19  # More than for XLA, since Python starts each op.


def run(sweep: Sweep, state: Sequence[torch.Tensor]) -> torch.Tensor:
    slices = Slices.of(
        math.prod(sweep.shape),
        sweep.unit,
        _CPU_SLICE if sweep.inputs[0].is_cpu else ACCELERATOR_SLICE,
    )
    flat = [x.reshape(-1) for x in sweep.inputs], [x.view(-1) for x in state]
    total = sweep.total
    for start in range(0, slices.size, slices.length or 1):
        length = min(slices.length, slices.size - start)
        inputs, old = (
            [x.narrow(0, *slices.span(len(x), start, length)) for x in each] for each in flat
        )
        new, part = sweep.function(Slice(inputs, old, start), sweep.settings)
        for target, value in zip(old, new, strict=True):
            target.copy_(value.reshape(-1))
        total = total + part
    return total
