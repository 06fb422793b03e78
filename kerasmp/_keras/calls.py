"""Reads the state that Keras keeps around a layer's call, on its tensors and in its graphs."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, final

import keras

from kerasmp._keras import contract, views
from kerasmp._keras.interception import patched

mask_of = contract.imported("keras.src.backend.common.masking", "get_keras_mask")
attach_mask = contract.imported("keras.src.backend.common.masking", "set_keras_mask")
# This is the module and not its tracker, because `clear_session` replaces the tracker.
_STATE = contract.imported("keras.src.backend.common", "global_state")
_MATMUL = contract.imported("keras.src.ops.numpy", "Matmul")
_GET_ITEM = contract.imported("keras.src.ops.numpy", "GetItem")
# A Functional model runs its nodes with this method.
RUN_GRAPH = "_run_through_graph"

# A node is one call of an operation on `KerasTensor`s. It has `arguments` and `outputs`.
Node = Any

_SETTINGS = "autocast_scope", "distribution", "dtype_policy", "flash_attention", "torch_device"


@final
class Surroundings:
    """Captures the context of the running call, so that the call can be repeated elsewhere.

    The context is the autocast policy, the view, the `training` flag and the device. A backward
    pass runs outside of it, and under PyTorch on a GPU even in another thread.

    The object refers to none of the calling layers, because JAX's caches keep it alive for as long
    as the model lives.
    """

    def __init__(self, *, with_policy: bool = True) -> None:
        self._thread = vars(_STATE.GLOBAL_STATE_TRACKER)
        self._saved = {name: self._thread.get(name) for name in _SETTINGS}
        self._view = views.current()
        self._context = copy.copy(self._thread.get("current_call_ctx"))
        if self._context is not None:
            self._context.entry_layer = None
        if not with_policy:
            self._saved["autocast_scope"] = None

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Restores the captured context in the calling thread, for one block."""
        own: dict[str, Any] = self._saved | {
            "current_call_ctx": copy.copy(self._context),
            "name_scope_stack": [],
        }
        own["global_seed_generator"] = self._thread.get("global_seed_generator")
        with patched(_STATE.GLOBAL_STATE_TRACKER, **own), views.entered(self._view):
            yield


@final
class RecordingScope(keras.StatelessScope):
    """Gives variables other values for one block, and collects all writes and added losses.

    Args:
        values: The values to read, by the ids of their variables.

    Attributes:
        written: The variables that were assigned, by their ids.
    """

    def __init__(self, values: Mapping[int, Any]) -> None:
        super().__init__(collect_losses=True)
        self.state_mapping = dict(values)
        self.written: dict[int, keras.Variable] = {}

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        super().add_update(update)
        self.written[id(update[0])] = update[0]

    def take_losses(self, layers: Iterable[keras.Layer]) -> list[keras.Layer | None]:
        """Returns the layer that added each collected loss, and has the layers forget those losses.

        A layer remembers a loss by its id, and Python would soon give that id to another tensor.
        """
        owners = {key: layer for layer in layers for key in layer._loss_ids}
        for loss in self.losses:
            owner = owners.get(id(loss))
            if owner:
                owner._loss_ids.discard(id(loss))
        return [owners.get(id(loss)) for loss in self.losses]


def with_descendants(operations: Iterable[keras.Operation]) -> list[keras.Layer]:
    """Returns the layers among the operations and all layers inside those, each once."""
    layers = (each for each in operations if isinstance(each, keras.Layer))
    return list({id(x): x for layer in layers for x in layer._flatten_layers()}.values())


def nodes_of(graph: Any) -> list[Node]:
    """Returns a Functional model's nodes in the order in which Keras runs them."""
    contract.require("Functional", graph, "`recompute`")
    depths = sorted(graph._nodes_by_depth, reverse=True)
    nodes = (node for depth in depths for node in graph._nodes_by_depth[depth])
    return [node for node in nodes if node.operation and not node.is_input]


def is_matmul(operation: keras.Operation) -> bool:
    return isinstance(operation, _MATMUL)


def last_matmul(graph: Any) -> keras.Operation | None:
    """Returns the graph's last `keras.ops.matmul` with a constant matrix, such as a tied table."""
    for node in reversed(nodes_of(graph)):
        if is_matmul(node.operation) and len(node.input_tensors) == 1:
            _, matrix = node.arguments.args
            if not isinstance(matrix, keras.KerasTensor) and len(matrix.shape) == 2:
                return node.operation
    return None


def picks_rows(node: Node) -> bool:
    """Says whether a node is an indexing that leaves the last axis whole, such as `x[:, 256:]`."""
    if not isinstance(node.operation, _GET_ITEM) or len(node.input_tensors) > 1:
        return False
    x, key = node.arguments.args
    key = key if isinstance(key, tuple) else (key,)
    if not all(each is ... or isinstance(each, int | slice) for each in key):
        return False
    return key[-1] in (..., slice(None)) or (... not in key and len(key) < len(x.shape))


def outputs_of(graph: Any) -> Any:
    return graph._outputs_struct


def take_nodes(output: keras.KerasTensor) -> list[Node]:
    """Returns the nodes that lead to `output` in running order, and unlinks them from Keras.

    Afterwards their layers no longer remember those symbolic calls.
    """
    nodes: dict[int, Node] = {}

    def visit(tensor: keras.KerasTensor) -> None:
        operation, index, _ = contract.once_made(tensor, "_keras_history") or (None, 0, 0)
        if operation is None:
            return
        node = operation._inbound_nodes[index]
        if id(node) not in nodes:
            for source in node.input_tensors:
                visit(source)
            nodes[id(node)] = node

    visit(output)
    for node in nodes.values():
        node.operation._inbound_nodes.remove(node)
        for source in node.input_tensors:
            maker = source._keras_history.operation
            if maker is not None:
                maker._outbound_nodes.remove(node)
    return list(nodes.values())
