"""Fuses a function of flat tensors with `torch.compile`, once for all their lengths.

`torch.compile` cannot follow all of the Python in `keras.ops`. So the function's ops are first
recorded with the lengths left open, and the recording is compiled.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from kerasmp.backend.torch import private

# The number of programs is limited, so that a loop which keeps changing an option does not compile
# at every step.
_MOST_PROGRAMS = 16
_programs: dict[Hashable, Callable[..., Any]] = {}


def call(function: Callable[..., Any], *args: Any) -> None:
    """Runs `function(*args)` as a compiled program.

    The function must depend on its arguments alone.

    If PyTorch has no compiler for the device, the ops run one by one.
    """
    leaves, structure = private.flatten(args)
    tensors = [leaf.detach() for leaf in leaves if torch.is_tensor(leaf)]
    fixed = [None if torch.is_tensor(leaf) else (leaf,) for leaf in leaves]
    key = function, structure, *fixed, *((t.dtype, t.device) for t in tensors)

    def flat(*tensors: torch.Tensor) -> None:
        given = iter(tensors)
        function(*private.unflatten([f[0] if f else next(given) for f in fixed], structure))

    is_supported = tensors[0].device.type in ("cpu", "cuda")
    if key not in _programs and len(_programs) < _MOST_PROGRAMS and is_supported:
        recorded = make_fx(flat, tracing_mode="symbolic")(*tensors)
        _programs[key] = torch.compile(recorded, dynamic=True)
    try:
        _programs.get(key, flat)(*tensors)
    except private.CompileError:
        # The compiler fails before anything is written, so the function can still be run plainly.
        _programs[key] = flat
        flat(*tensors)


def is_recorded(tensor: torch.Tensor) -> bool:
    """Says whether `call` is recording the ops on this tensor."""
    return isinstance(tensor.numel(), torch.SymInt)
