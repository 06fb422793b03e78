"""How values flow through a model, op by op, with the layer that runs each op.

One call under watch gives this for any model alike: Functional, subclassed or a mixture.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras

from kerasmp._internal import formats, keras_private
from kerasmp.backend import backend
from kerasmp.backend.interface import Tensor
from kerasmp.conversion import calls, layer_paths


@dataclasses.dataclass(eq=False)
class Node:
    """A value that depends on the model's inputs, and the op that made it."""

    op: str
    stack: tuple[str, ...]  # The layers that were running, outermost first. Empty for an input.
    inputs: list["Node"]  # Only those that are floats and depend on the model's inputs.
    is_float: bool = True
    uses_weights: bool = False

    @property
    def owner(self) -> str:
        return self.stack[-1] if self.stack else layer_paths.ROOT


@dataclasses.dataclass
class Flow:
    """The ops of one call, in the order in which they ran."""

    nodes: list[Node] = dataclasses.field(default_factory=list)
    outputs: list[Node] = dataclasses.field(default_factory=list)
    # For each layer, the stack of each of its calls and the values that the call was given.
    entries: dict[str, list[tuple[tuple[str, ...], list[Node]]]] = dataclasses.field(
        default_factory=dict
    )


def upstream(start: Iterable[Node], through: Callable[[Node], bool]) -> Iterator[Node]:
    """The nodes of `start`, and those reached from them by passing only `through` nodes."""
    pending, seen = list(start), set()
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            if through(node):
                pending += node.inputs


class Probe:
    """Calls a model without changing it: traced, where it has a graph, or else eagerly on `x`."""

    def __init__(self, model: keras.Layer, x: Any) -> None:
        self._model = model
        self._x = x

    def __call__(self, run: Callable[[Any], None]) -> None:
        if any(isinstance(leaf, keras.KerasTensor) for leaf in keras.tree.flatten(self._x)):
            backend.inspector().trace(lambda x: self._run(run, x), self._x)
        else:
            self._run(run, self._x)

    def _run(self, run: Callable[[Any], None], x: Any) -> None:
        with backend.inspector().harmless(self._model):
            run(x)


def trace(model: keras.Layer, layers: layer_paths.Layers, probe: Probe) -> Flow:
    flow, stack = Flow(), list[str]()
    known: dict[int, Node] = {}
    weights: set[int] = set()

    def nodes_of(tensors: Iterable[Any]) -> list[Node]:
        found = (
            known.get(backend.inspector().tensor_id(t))
            for t in tensors
            if backend.inspector().is_dense(t)
        )
        return [node for node in found if node is not None and node.is_float]

    def on_op(op: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        ids = [backend.inspector().tensor_id(tensor) for tensor in calls.tensors_in(list(inputs))]
        weighted = any(i in weights for i in ids) or op in ("ReadVariableOp", "ResourceGather")
        outputs = calls.tensors_in(list(outputs))
        if not any(i in known for i in ids):
            weights.update(map(backend.inspector().tensor_id, outputs if weighted else ()))
            return
        for output in outputs:
            # A TensorArray carries floats in a variant.
            is_float = (
                formats.is_float(output.dtype) or formats.dtype_name(output.dtype) == "variant"
            )
            node = Node(op, tuple(stack), nodes_of(inputs), is_float, weighted)
            known[backend.inspector().tensor_id(output)] = node
            flow.nodes.append(node)

    def on_call(path: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        stack.append(path)
        try:
            given = calls.floats_in((args, kwargs))
            flow.entries.setdefault(path, []).append((tuple(stack), nodes_of(given)))
            outputs = call(*args, **kwargs)
            # A layer that passes its input on, as Dropout does, still casts it: give it an op.
            if not keras_private.is_graph(layers[path]) and any(
                out is tensor for out in calls.floats_in(outputs) for tensor in given
            ):
                outputs = calls.map_floats(backend.inspector().identity, outputs)
            return outputs
        finally:
            stack.pop()

    def run(x: Any) -> None:
        for tensor in calls.tensors_in(x):
            known[backend.inspector().tensor_id(tensor)] = Node(
                "Input", (), [], formats.is_float(tensor.dtype)
            )
        with calls.hooked(layers, on_call), backend.inspector().watching_ops(on_op):
            flow.outputs = nodes_of(calls.floats_in(keras_private.call(model, x, training=False)))

    probe(run)
    return flow


def first_trace(model: keras.Layer, layers: layer_paths.Layers, x: Any) -> tuple[Flow, Probe]:
    """The flow, and the probe that gave it: on `x`, or else on the first blank input that works."""
    if x is not None:
        probe = Probe(model, x)
        return trace(model, layers, probe), probe
    failure = None
    for blank in _blank_inputs(model):
        probe = Probe(model, blank)
        try:
            return trace(model, layers, probe), probe
        except Exception as error:  # The user's layers can raise anything.
            failure = error
    reason = "it cannot be called on zeros" if failure else "it does not know its input's shape"
    raise needs_x(model, reason) from failure


def _blank_inputs(model: keras.Layer) -> Iterator[Any]:
    def zeros(shape: Sequence[int | None], dtype: str = "float32") -> Tensor:
        return keras.ops.zeros([size or 2 for size in shape], dtype)

    if (inputs := keras_private.symbolic_inputs(model)) is not None:
        yield inputs
        yield keras.tree.map_structure(lambda tensor: zeros(tensor.shape, tensor.dtype), inputs)
    elif (shapes := keras_private.build_shape(model)) is not None:
        yield keras.tree.map_shape_structure(zeros, shapes)


def needs_x(model: keras.Layer, reason: str) -> ValueError:
    return ValueError(
        f"`convert` must call {model.name!r} once to find its outputs, and {reason}. "
        "Pass a batch of inputs: `convert(model, policy, x=batch)`."
    )
