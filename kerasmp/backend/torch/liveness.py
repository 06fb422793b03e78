"""The most memory that a function holds at one time, from a run on tensors that have none."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch

from kerasmp._keras.variables import storage_of, stored_in
from kerasmp.backend.torch import private


def peak_bytes(function: Callable[[Any], Any], data: Any, variables: Sequence[Any]) -> int:
    """Without the variables and the data."""
    live: dict[int, int] = {}
    peak = total = 0

    def free(key: int) -> None:
        nonlocal total
        total -= live.pop(key)

    def note(tensor: torch.Tensor, counts: bool) -> None:
        nonlocal peak, total
        storage = tensor.untyped_storage()
        key = id(storage)
        if key not in live:
            live[key] = storage.nbytes() * counts
            weakref.finalize(storage, free, key)
            total += live[key]
            peak = max(peak, total)

    def run(op: Any, args: Any, kwargs: Any) -> Any:
        tensors = list(filter(torch.is_tensor, private.flatten((args, kwargs))[0]))
        if tensors and all(map(_is_index, tensors)) and not private.written_by(op, args, kwargs):
            with private.without_modes():
                return op(*args, **kwargs)
        if private.reads_a_number(op):  # Such as a seed.
            return 0
        result = op(*args, **kwargs)
        for tensor in result if isinstance(result, list | tuple) else [result]:
            if isinstance(tensor, torch.Tensor) and tensor.layout is torch.strided:
                note(tensor, counts=True)
        return result

    with contextlib.ExitStack() as stack:
        stack.enter_context(private.faking())
        for variable in variables:
            if isinstance(variable, keras.Variable):
                real = storage_of(variable)
                fake = torch.empty(real.shape, dtype=real.dtype, device=real.device)
                stack.enter_context(stored_in(variable, fake.requires_grad_(real.requires_grad)))
                note(fake, counts=False)
        given = keras.tree.map_structure(
            lambda t: None if t is None else keras.ops.zeros(t.shape, t.dtype), data
        )
        for tensor in filter(torch.is_tensor, keras.tree.flatten(given)):
            note(tensor, counts=False)
        with private.Dispatching(run):
            function(given)
    return peak


def _is_index(tensor: torch.Tensor) -> bool:
    """A few whole numbers from Python, such as a slice's bounds. Shapes depend on their values."""
    is_few = tensor.ndim <= 1 and tensor.numel() <= 8
    return type(tensor) is torch.Tensor and is_few and tensor.dtype in (torch.int32, torch.int64)
