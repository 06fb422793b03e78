"""Hooks into a running model, to see each layer's call, each op and each added loss."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras

from kerasmp._keras import running
from kerasmp._keras.interception import Stage, intercepting
from kerasmp._keras.layers import is_under_remat_scope, own_weights
from kerasmp._keras.variables import storage_of
from kerasmp.backend import Tensor, inspector, trainer
from kerasmp.backend.structures import floats_in, tensors_in
from kerasmp.transforms import second_run

Operations = Mapping[str, keras.Operation]
# A hook gets a layer's path, its `call`, and the arguments. It returns the layer's outputs.
Hook = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
READS_A_WEIGHT = "ReadVariableOp", "ResourceGather"


class Watcher(abc.ABC):
    """Receives each layer's call, each op and each added loss while `watching` is active.

    Attributes:
        stack: The paths of the layers that are running, outermost first.
    """

    def __init__(self, operations: Operations) -> None:
        self.stack: list[str] = []
        self._operations = operations

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with hooked(self._operations, self._call, self.on_loss), inspector.watching_ops(self.on_op):
            yield

    @abc.abstractmethod
    def on_op(
        self, op: str, inputs: Sequence[Any], outputs: Sequence[Any], multiplications: int
    ) -> None:
        """Receives one op after it has run. `inspection.OpWatcher` explains the arguments."""

    @abc.abstractmethod
    def on_call(self, path: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs one layer's call and returns its outputs. The layer is already on the stack."""

    def on_loss(self, path: str, loss: Tensor) -> None:  # noqa: B027
        """Receives a loss that the layer with this path has added."""

    def weight_ids(self) -> set[int]:
        """Returns the tensor ids of the weights that ops read directly.

        Other weights, such as TensorFlow's, reach an op through one of the ops in `READS_A_WEIGHT`.
        """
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
    """Sends this thread's calls of the operations through `hook`, for one block.

    Recomputation is off meanwhile, since it would call layers twice or hide their values. The
    exception is when only the model itself is hooked.
    """

    @trainer.as_written
    def call(path: str, proceed: Any, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        return hook(path, functools.partial(proceed, operation), args, kwargs)

    def add_loss(path: str, proceed: Any, layer: keras.Layer, loss: Any) -> None:
        for tensor in floats_in(loss):
            on_loss(path, tensor)
        proceed(layer, loss)

    with contextlib.ExitStack() as stack:
        stack.enter_context(running.setting(running.WATCHING_LAYERS, len(operations) > 1))
        for path, operation in operations.items():
            work = "quantized_call" if getattr(operation, "quantization_mode", None) else "call"
            methods: dict[str, Any] = {work: functools.partial(call, path)}
            if isinstance(operation, keras.Layer):
                methods["add_loss"] = functools.partial(add_loss, path)
            if is_under_remat_scope(operation):
                methods["rematerialized_call"] = second_run.without_remat
            stack.enter_context(intercepting(operation, Stage.WATCH, **methods))
        yield
