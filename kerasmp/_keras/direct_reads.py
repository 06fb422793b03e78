"""Finds a layer whose kernel its parent reads, as in `matmul(x, self.dense.kernel)`.

In int8 or int4, Keras would give that parent the codes without their scales.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import keras

from kerasmp._keras.quantized import KERNELS
from kerasmp._keras.variables import callers


def is_read_by_a_parent(layer: keras.Layer) -> bool:
    """While it is being built: by the code of any layer whose `build` or `call` is running."""
    return any(
        functools.reduce(lambda owner, name: getattr(owner, name, None), way, parent) is layer
        for parent in callers()
        for way in _ways_to_kernels(parent.__class__)
    )


@functools.lru_cache(maxsize=256)
def _ways_to_kernels(cls: Any) -> list[list[str]]:
    """The attributes that lead from `self` to each layer whose kernel a method takes whole."""
    own = (
        base
        for base in cls.__mro__
        if issubclass(base, keras.Layer) and not base.__module__.startswith("keras.")
    )
    methods = (
        inspect.unwrap(f) for base in own for f in vars(base).values() if inspect.isfunction(f)
    )
    chains = (chain for method in methods for chain in _attributes_of_self(method))
    return [chain[:-1] for chain in chains if len(chain) > 1 and chain[-1] in KERNELS]


def _attributes_of_self(method: Any) -> Iterator[list[str]]:
    chain: list[str] | None = None
    for op in dis.get_instructions(method):
        if chain is not None and op.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(op.argval)
        elif op.opname != "EXTENDED_ARG":
            if chain:
                yield chain
            # From Python 3.13 on, one instruction may load two names.
            name = op.argval[-1] if isinstance(op.argval, tuple) and op.argval else op.argval
            chain = (
                [] if "LOAD_" in op.opname and "CONST" not in op.opname and name == "self" else None
            )
