"""How values flow through a model, op by op, with the layer that runs each op.

One call under watch gives this for any model alike: Functional, subclassed or a mixture.
"""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras

from kerasmp._internal import formats
from kerasmp._keras import layer_tree
from kerasmp._keras.layers import is_graph
from kerasmp.backend import Tensor, inspector, structures
from kerasmp.backend.interfaces.inspection import Context, elements
from kerasmp.fast_layers.attention_blocks import are_long_scores
from kerasmp.sandbox import calls

# Runs a model without changing it, inside the context manager that its argument makes.
Probe = Callable[[Callable[[], Context]], None]


@dataclasses.dataclass(eq=False)
class Node:
    """A value that depends on the model's inputs or on a product, and the op that made it."""

    op: str
    stack: tuple[str, ...]  # The layers that were running, outermost first. Empty for an input.
    inputs: list["Node"]  # Only those that are floats and depend on the model's inputs.
    dtype: str
    uses_weights: bool = False
    is_product: bool = False

    @property
    def is_float(self) -> bool:
        return formats.is_float(self.dtype) or self.dtype == "variant"  # As in a TensorArray.

    @property
    def owner(self) -> str:
        return self.stack[-1] if self.stack else layer_tree.ROOT


class Flow:
    """The ops of one or more calls, in the order in which they ran."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.outputs: list[Node] = []  # What a loss or a `train_step` is given to compute with.
        # For each layer, the stack of each of its calls and the values that the call was given.
        self.entries: dict[str, list[tuple[tuple[str, ...], list[Node]]]] = defaultdict(list)
        self.losses: dict[str, list[Node]] = defaultdict(list)  # By the layer that adds them.
        # For one sample, by the layer that runs the products.
        self.multiplications: Counter[str] = Counter()
        # The layers that were given a float that is no node, such as a table of positions.
        self.given_constants: set[str] = set()
        # The layers that multiply two long sequences with each other, as whole attention does.
        self.quadratic: set[str] = set()
        # The nodes of the model's inputs, by their place among the tensors that it was given.
        self.inputs: dict[Node, int] = {}

    def extend(self, other: "Flow") -> None:
        self.nodes += other.nodes
        self.outputs += other.outputs
        self.multiplications |= other.multiplications
        self.given_constants |= other.given_constants
        self.quadratic |= other.quadratic
        self.inputs |= other.inputs
        for path, entries in other.entries.items():
            self.entries[path] += entries
        for path, losses in other.losses.items():
            self.losses[path] += losses


def upstream(start: Iterable[Node], through: Callable[[Node], bool]) -> Iterator[Node]:
    """The nodes of `start`, and those reached from them by passing only `through` nodes."""
    pending = list(start)
    seen = set()
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            if through(node):
                pending += node.inputs


def trace(layers: layer_tree.Layers, probe: Probe) -> Flow:
    recorder = _Recorder(layers)
    probe(recorder.watching)
    return recorder.flow


class _Recorder(calls.Watcher):
    """Ops outside all layers, those of a `train_step` or of a backward pass, are left out."""

    def __init__(self, layers: layer_tree.Layers) -> None:
        super().__init__(layers)
        self.flow = Flow()
        self._known: dict[int, Node] = {}
        self._weights = self.weight_ids()
        self._of_plain_layers: set[Node] = set()
        self._rows = 1  # Of the batch that the outermost layer was given.

    def on_op(
        self, op: str, inputs: Sequence[Any], outputs: Sequence[Any], multiplications: int
    ) -> None:
        ids = [inspector.tensor_id(value) for value in inputs if inspector.is_dense(value)]
        weighted = op in calls.READS_A_WEIGHT or not self._weights.isdisjoint(ids)
        outputs = list(filter(inspector.is_dense, outputs))
        is_known = any(i in self._known for i in ids)
        is_product = bool(multiplications) and formats.is_float(outputs[0].dtype)
        if not weighted and is_product:
            # An outer product, as of positions and frequencies, sums nothing and gains nothing.
            is_product = is_known and multiplications > elements(outputs[0].shape)
        if not (self.stack and (is_known or is_product)):
            self._weights.update(map(inspector.tensor_id, outputs if weighted else ()))
            return
        if is_product:
            self.flow.multiplications[self.stack[-1]] += math.ceil(multiplications / self._rows)
        sources = self._nodes_of(inputs)
        if is_product and len(sources) > 1 and are_long_scores(outputs[0].shape):
            self.flow.quadratic.add(self.stack[-1])
        for output in outputs:
            node = Node(op, tuple(self.stack), sources, _dtype(output), weighted, is_product)
            self._add(output, node)

    def on_call(self, path: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        layer = self._operations[path]
        given = structures.tensors_in((args, kwargs))
        is_outermost = len(self.stack) == 1
        if is_outermost and given:
            self._rows = elements(tuple(given[0].shape or ())[:1])
            for place, tensor in enumerate(given):
                self._enter(tensor, place)
        sources = self._nodes_of(given)
        self.flow.entries[path].append((tuple(self.stack), sources))
        if len(sources) < len(structures.floats_in(given)):
            self.flow.given_constants.add(path)
        outputs = call(*args, **kwargs)
        # A layer that passes its input on, as Dropout does, still casts it: give it an op.
        results = structures.floats_in(outputs)
        if not is_graph(layer) and any(r is t for r in results for t in given):
            outputs = structures.map_floats(inspector.identity, outputs)
        for tensor in structures.floats_in(outputs):
            is_known = inspector.tensor_id(tensor) in self._known
            if not is_known and (is_outermost or _has_opaque_input(args, kwargs)):
                self._add(tensor, Node("Opaque", tuple(self.stack), [], _dtype(tensor), True))
        if is_outermost:
            self.flow.outputs += (nodes := self._nodes_of(structures.floats_in(outputs)))
            self._of_plain_layers.update(() if isinstance(layer, keras.Model) else nodes)
        return outputs

    def on_loss(self, path: str, loss: Tensor) -> None:
        self.flow.losses[path] += self._nodes_of([loss])

    def _enter(self, tensor: Tensor, place: int) -> None:
        """Where a step hands one plain layer's result straight to the next, that is no output."""
        node = self._known.get(inspector.tensor_id(tensor))
        if node in self._of_plain_layers:
            self.flow.outputs = [output for output in self.flow.outputs if output is not node]
        else:
            node = Node("Input", (), [], _dtype(tensor))
            self._known[inspector.tensor_id(tensor)] = node
            self.flow.inputs[node] = place

    def _add(self, tensor: Tensor, node: Node) -> None:
        self._known[inspector.tensor_id(tensor)] = node
        self.flow.nodes.append(node)

    def _nodes_of(self, values: Iterable[Any]) -> list[Node]:
        found = (self._known.get(inspector.tensor_id(v)) for v in values if inspector.is_dense(v))
        return [node for node in found if node is not None and node.is_float]


def _dtype(tensor: Tensor) -> str:
    return formats.dtype_name(tensor.dtype)


def _has_opaque_input(args: Any, kwargs: Any) -> bool:
    """Whether a sparse or ragged tensor is among the arguments. Its parts are not followed."""
    leaves = keras.tree.flatten((args, kwargs))
    return any(keras.ops.is_tensor(leaf) and not inspector.is_dense(leaf) for leaf in leaves)
