"""Steps into a running model: the call of every layer, each op, and each added loss.

`dataflow.py` and a diagnosis's `RangeWatcher` are its two watchers.
"""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras

from kerasmp._internal import formats, running
from kerasmp._internal.keras_private.layers import own_weights, with_attachments, without_remat
from kerasmp._internal.keras_private.variables import storage_of
from kerasmp._internal.patching import patched
from kerasmp.backend import Tensor, inspector, trainer

Operations = Mapping[str, keras.Operation]
# Given a layer's path, its `call` and the arguments, returns the outputs.
Hook = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
READS_A_WEIGHT = "ReadVariableOp", "ResourceGather"


class Watcher(abc.ABC):
    """Is told of all three while `watching`. `stack` has the running layers, outermost first."""

    def __init__(self, operations: Operations) -> None:
        self.stack: list[str] = []
        self._operations = operations

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with hooked(self._operations, self._call, self.on_loss), inspector.watching_ops(self.on_op):
            yield

    @abc.abstractmethod
    def on_op(self, op: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None: ...

    @abc.abstractmethod
    def on_call(self, path: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A `Hook`. The layer is on the stack."""

    def on_loss(self, path: str, loss: Tensor) -> None:  # noqa: B027
        """A layer adds a loss."""

    def weight_ids(self) -> set[int]:
        """The weights that are tensors themselves. Others come from an op in `READS_A_WEIGHT`."""
        layers = [layer for layer in self._operations.values() if isinstance(layer, keras.Layer)]
        weights = [storage_of(w) for x in layers for w in own_weights(x)]
        return set(map(inspector.tensor_id, tensors_in(weights)))

    def _call(self, path: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.stack.append(path)
        try:
            return self.on_call(path, call, args, kwargs)
        finally:
            self.stack.pop()


@contextlib.contextmanager
def hooked(
    operations: Operations, hook: Hook, on_loss: Callable[[str, Tensor], None]
) -> Iterator[None]:
    """Unless only the model itself is hooked, nothing is recomputed meanwhile: that would call
    layers again, or hide their values."""

    def around_call(path: str, call: Callable[..., Any]) -> Callable[..., Any]:
        @trainer.as_written
        @functools.wraps(call)
        def hooked_call(*args: Any, **kwargs: Any) -> Any:
            return hook(path, call, args, kwargs)

        return hooked_call

    def add_loss(path: str, original: Callable[[Any], None], loss: Any) -> None:
        for tensor in floats_in(loss):
            on_loss(path, tensor)
        original(loss)

    with contextlib.ExitStack() as stack:
        stack.enter_context(running.setting(running.WATCHING_LAYERS, len(operations) > 1))
        for path, operation in operations.items():
            work = "quantized_call" if getattr(operation, "quantization_mode", None) else "call"
            methods = {work: around_call(path, getattr(operation, work))}
            if isinstance(operation, keras.Layer):
                methods["add_loss"] = functools.partial(add_loss, path, operation.add_loss)
            if isinstance(operation, keras.Layer) and len(operations) > 1:
                stack.enter_context(without_remat(operation))
            stack.enter_context(patched(operation, **methods))
        yield


def tensors_in(structure: Any) -> list[Tensor]:
    return list(filter(inspector.is_dense, keras.tree.flatten(structure)))


def floats_in(structure: Any) -> list[Tensor]:
    return list(filter(is_float, keras.tree.flatten(structure)))


def is_float(value: Any) -> bool:
    return inspector.is_dense(value) and formats.is_float(value.dtype)


def map_floats(fn: Callable[[Tensor], Tensor], structure: Any) -> Any:
    """Puts `fn(tensor)` in place of each float tensor, keeping what Keras has attached to it."""
    return keras.tree.map_structure(
        lambda leaf: with_attachments(fn(leaf), leaf) if is_float(leaf) else leaf, structure
    )
