"""Works out a function's peak of memory, by running it on fake tensors that have none."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch

from kerasmp._keras.variables import storage_of, stored_in
from kerasmp.backend.torch import private


def peak_bytes(function: Callable[[Any], Any], data: Any, variables: Sequence[Any]) -> int:
    """Returns the function's peak of memory, without the variables and the data."""
    live: dict[int, int] = {}
    peak = 0
    total = 0

    def free(key: int) -> None:
        nonlocal total
        total -= live.pop(key)

    def note(tensor: torch.Tensor, counts: bool) -> None:
        nonlocal peak, total
        storage = tensor.untyped_storage()
        key = id(storage)
        if key not in live:
            live[key] = storage.nbytes() if counts else 0
            weakref.finalize(storage, free, key)
            total += live[key]
            peak = max(peak, total)

    def run(op: Any, args: Any, kwargs: Any) -> Any:
        tensors = list(filter(torch.is_tensor, private.flatten((args, kwargs))[0]))
        if tensors and all(map(_is_index, tensors)) and not private.written_by(op, args, kwargs):
            with private.without_modes():
                return op(*args, **kwargs)
        # A fake tensor has no value to read, so any number, such as a seed, is 0.
        if private.reads_a_number(op):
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
    """Says whether a tensor holds a few integers from Python, such as the bounds of a slice.

    Shapes depend on their values, so they must stay real.
    """
    is_few = tensor.ndim <= 1 and tensor.numel() <= 8
    return type(tensor) is torch.Tensor and is_few and tensor.dtype in (torch.int32, torch.int64)
