"""Records how values flow through a model, op by op, and which layer runs each op.

The record comes from one watched call, so it works alike for Functional and subclassed models.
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

# This runs a model without changing it. Its argument makes a context manager, such as a watcher's,
# which it enters around the model's call.
ModelCall = Callable[[Callable[[], Context]], None]


@dataclasses.dataclass(eq=False)
class Node:
    """Stands for one value that depends on the model's inputs or on a product.

    Attributes:
        op: The op that made the value, by TensorFlow's name.
        stack: The layers that were running, outermost first. It is empty for an input of the model.
        inputs: The op's float operands that are nodes themselves.
        dtype: The value's dtype.
        uses_weights: Whether the op read a weight, or a value that was computed from weights alone.
        is_product: Whether the op is a matrix product, a convolution or the like.
    """

    op: str
    stack: tuple[str, ...]
    inputs: list["Node"]
    dtype: str
    uses_weights: bool = False
    is_product: bool = False

    @property
    def is_float(self) -> bool:
        # TensorFlow keeps the floats of a `TensorArray` in a tensor of the dtype "variant".
        return formats.is_float(self.dtype) or self.dtype == "variant"

    @property
    def owner(self) -> str:
        return self.stack[-1] if self.stack else layer_tree.ROOT


class Flow:
    """Holds the ops of one or more calls of a model, in the order in which they ran.

    Attributes:
        nodes: All the values that ops have made.
        outputs: The values that a loss or a `train_step` goes on to compute with.
        entries: For each layer, the stack and the input values of each of its calls.
        losses: The added losses, by the layer that added them.
        multiplications: The multiplications for one sample, by the layer that runs the products.
        given_constants: The layers that were given a float that is not a node, such as a table of
            positions.
        quadratic: The layers that multiply two long sequences with each other, as attention does
            when it is computed whole.
        inputs: The nodes of the model's inputs, each with its index among the input tensors.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.outputs: list[Node] = []
        self.entries: dict[str, list[tuple[tuple[str, ...], list[Node]]]] = defaultdict(list)
        self.losses: dict[str, list[Node]] = defaultdict(list)
        self.multiplications: Counter[str] = Counter()
        self.given_constants: set[str] = set()
        self.quadratic: set[str] = set()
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
    """Yields the `start` nodes and their inputs, going further back wherever `through` is true."""
    pending = list(start)
    seen = set()
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            if through(node):
                pending += node.inputs


def trace(layers: layer_tree.Layers, model_call: ModelCall) -> Flow:
    recorder = _Recorder(layers)
    model_call(recorder.watching)
    return recorder.flow


class _Recorder(calls.Watcher):
    """Builds a `Flow`. It ignores ops outside all layers, such as those of a backward pass."""

    def __init__(self, layers: layer_tree.Layers) -> None:
        super().__init__(layers)
        self.flow = Flow()
        self._known: dict[int, Node] = {}
        self._weights = self.weight_ids()
        self._of_plain_layers: set[Node] = set()
        # This is the size of the batch that the outermost layer was given.
        self._rows = 1

    def on_op(
        self, op: str, inputs: Sequence[Any], outputs: Sequence[Any], multiplications: int
    ) -> None:
        """Adds an op to the flow, if it reads a tensor of the flow or is a product.

        An op that reads only weights and constants is left out, and its result counts as a weight.
        """
        ids = [inspector.tensor_id(value) for value in inputs if inspector.is_dense(value)]
        weighted = op in calls.READS_A_WEIGHT or not self._weights.isdisjoint(ids)
        outputs = list(filter(inspector.is_dense, outputs))
        is_known = any(i in self._known for i in ids)
        is_product = bool(multiplications) and formats.is_float(outputs[0].dtype)
        if not weighted and is_product:
            # An outer product, such as that of positions and frequencies, sums nothing. It gains
            # nothing from 16 bits, so it does not count as a product.
            is_product = is_known and multiplications > elements(outputs[0].shape)
        if not (self.stack and (is_known or is_product)):
            if weighted:
                self._weights.update(map(inspector.tensor_id, outputs))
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
        """Calls a layer, and notes which tensors enter and leave it.

        The outermost call defines the flow's inputs and outputs.
        """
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
        # A layer that returns its input unchanged, as `Dropout` may, has still cast that input. So
        # it gets an identity op, which makes it appear in the flow.
        results = structures.floats_in(outputs)
        if not is_graph(layer) and any(r is t for r in results for t in given):
            outputs = structures.map_floats(inspector.identity, outputs)
        for tensor in structures.floats_in(outputs):
            is_known = inspector.tensor_id(tensor) in self._known
            if not is_known and (is_outermost or _has_opaque_input(args, kwargs)):
                self._add(tensor, Node("Opaque", tuple(self.stack), [], _dtype(tensor), True))
        if is_outermost:
            nodes = self._nodes_of(structures.floats_in(outputs))
            self.flow.outputs += nodes
            if not isinstance(layer, keras.Model):
                self._of_plain_layers.update(nodes)
        return outputs

    def on_loss(self, path: str, loss: Tensor) -> None:
        self.flow.losses[path] += self._nodes_of([loss])

    def _enter(self, tensor: Tensor, place: int) -> None:
        """Notes a tensor that an outermost layer is given.

        Usually that is an input of the model. But a model's own step may pass the result of one
        plain layer straight to the next. That result then turns out not to be an output.
        """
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
    """Says whether the arguments include a sparse or ragged tensor, which is not followed."""
    leaves = keras.tree.flatten((args, kwargs))
    return any(keras.ops.is_tensor(leaf) and not inspector.is_dense(leaf) for leaf in leaves)
