"""Steps into the call of every layer of a model, for as long as a block lasts."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from kerasmp._internal import formats, keras_private
from kerasmp.backend import backend
from kerasmp.backend.interface import Tensor

# Given a layer's path, its `call` and the arguments, returns the outputs.
Hook = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


@contextlib.contextmanager
def hooked(operations: Mapping[str, keras.Operation], hook: Hook) -> Iterator[None]:
    def stand_in(path: str, call: Callable[..., Any]) -> Callable[..., Any]:
        @backend.as_written
        @functools.wraps(call)
        def hooked_call(*args: Any, **kwargs: Any) -> Any:
            return hook(path, call, args, kwargs)

        return hooked_call

    with contextlib.ExitStack() as stack:
        for path, operation in operations.items():
            stack.enter_context(
                keras_private.patched(operation, call=stand_in(path, operation.call))
            )
        yield


def tensors_in(structure: Any) -> list[Tensor]:
    return list(filter(backend.inspector().is_dense, keras.tree.flatten(structure)))


def floats_in(structure: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(structure) if formats.is_float(tensor.dtype)]


def map_floats(fn: Callable[[Tensor], Tensor], structure: Any) -> Any:
    """Puts `fn(tensor)` in place of each float tensor, keeping what Keras has attached to it."""

    def replace(leaf: Any) -> Any:
        if not floats_in(leaf):
            return leaf
        return keras_private.stand_in(fn(leaf), leaf)

    return keras.tree.map_structure(replace, structure)
