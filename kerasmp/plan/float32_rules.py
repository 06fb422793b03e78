"""Decides which layers stay in float32 even if 16 bits would pay there, and why."""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping

import keras

from kerasmp._keras import layer_tree
from kerasmp._keras.layer_tree import layer_paths
from kerasmp._keras.layers import casts_inputs, is_graph, own_weights
from kerasmp.sandbox.dataflow import Flow, Node, upstream
from kerasmp.transforms import widening

# This says why each float32 layer is float32, by its path.
Reasons = dict[str, str]
# This is the reason given for a layer that the user or a cure has kept in float32.
KEPT = "kept"

_PROBABILITY_OPS = {"Softmax", "LogSoftmax", "Sigmoid"}
ARRANGING_OPS = {
    *("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "Transpose", "ConcatV2", "Pack"),
    *("StridedSlice", "Unpack", "Split", "Mean", "Sum", "Max", "AddV2", "AddN", "BroadcastTo"),
    *("ResizeBilinear", "ResizeNearestNeighbor"),
}
_TO_INTEGER_OPS = {"Cast", "Bucketize"}
# These layers call the layers inside them directly, so all of those share one dtype.
ONE_PIECE = (keras.layers.RNN, keras.layers.Bidirectional, keras.layers.Wrapper)
# An output layer is large if it has at least this share of the weights or of a sample's
# multiplications, and at least this number of them. For a smaller one, float32 costs nothing that
# could be measured.
_SHARE_OF_WEIGHTS = 0.1
_MANY_WEIGHTS = 2**20
_SHARE_OF_PRODUCTS = 0.04
_MANY_PRODUCTS = 2**26


def float32_layers(
    layers: layer_tree.Layers, flow: Flow, kept: Mapping[str, str], widened: Container[str]
) -> Reasons:
    """Returns the layers that must be float32, with their reasons.

    Args:
        layers: The model's layers.
        flow: The model's flow in float32.
        kept: The layers that the caller has chosen, with its reasons.
        widened: The layers whose outputs are float32 under any policy.
    """
    reasons = dict(sorted(kept.items()))
    for reason, found in [
        ("preprocessing", preprocessing(layers)),
        ("ids", id_carriers(layers, flow)),
        ("output", [path for path in output_layers(layers, flow) if path not in widened]),
    ]:
        for path in found:
            reasons.setdefault(path, reason)
    while True:
        more = _companions(layers, flow, reasons)
        if not more:
            return reasons
        reasons |= more


def output_reasons(layers: layer_tree.Layers, flow: Flow, tied: Container[str]) -> Reasons:
    """Returns only those of the `float32_layers` that are needed for float32 outputs."""
    reasons = {path: "output" for path in output_layers(layers, flow) if path not in tied}
    return reasons | _companions(layers, flow, reasons)


def large_outputs(layers: layer_tree.Layers, flow: Flow) -> set[str]:
    """Returns the output layers that keep a 16-bit product, and widen its result to float32."""
    weights = Counter(
        {path: sum(math.prod(w.shape) for w in own_weights(x)) for path, x in layers.items()}
    )
    products = flow.multiplications

    def is_large(path: str) -> bool:
        has_many_weights = weights[path] >= _MANY_WEIGHTS
        if has_many_weights and weights[path] >= _SHARE_OF_WEIGHTS * weights.total():
            return True
        is_vocabulary = isinstance(layers[path], keras.layers.Embedding)
        is_wide = has_many_weights or is_vocabulary or products[path] >= _MANY_PRODUCTS
        return is_wide and products[path] > _SHARE_OF_PRODUCTS * products.total()

    outputs = output_layers(layers, flow)
    return {path for path in outputs if widening.is_possible(layers[path]) and is_large(path)}


def preprocessing(layers: layer_tree.Layers) -> list[str]:
    inside: set[int] = set()
    for layer in layers.values():
        if any(
            "preprocess" in c.__module__ and c.__module__.startswith("keras")
            for c in type(layer).__mro__
        ):
            inside.update(map(id, layer_paths(layer).values()))
    return [path for path, layer in layers.items() if id(layer) in inside]


def id_carriers(layers: layer_tree.Layers, flow: Flow) -> list[str]:
    """Returns the layers through which a float input travels before it is read as an integer."""
    found: set[str] = set()
    for cast in flow.nodes:
        if cast.op in _TO_INTEGER_OPS and not cast.is_float:
            way = list(upstream(cast.inputs, lambda node: not node.uses_weights))
            if any(node.op == "Input" for node in way):
                found.update(
                    p for node in [cast, *way] if not node.uses_weights for p in node.stack
                )
    return [path for path, layer in layers.items() if path in found and casts_inputs(layer)]


def first_clash(flow: Flow, path: str, is_narrow: Callable[[str], bool]) -> set[str]:
    """Returns the children whose 16-bit results a float32 layer first mixes with float32 values."""
    # For each value that the layer's own ops make, this has the children that make it 16-bit. The
    # set is empty if the value is float32.
    causes: dict[Node, set[str]] = {}

    def cause(node: Node) -> set[str]:
        if path not in node.stack[:-1]:
            return causes.get(node, set())
        inside = node.stack[node.stack.index(path) + 1 :]
        return set(filter(is_narrow, inside)) if is_narrow(node.owner) else set()

    for node in flow.nodes:
        if node.stack and node.owner == path:
            operands = [cause(source) for source in node.inputs]
            causes[node] = set().union(*operands)
            if causes[node] and (node.uses_weights or not all(operands)):
                return causes[node]
    return set()


def final_probabilities(flow: Flow) -> list[Node]:
    """Returns the nodes from each final softmax or sigmoid up to the output.

    A softmax or sigmoid is final if only ops that rearrange its result come after it.
    """
    found = []
    for output in flow.outputs:
        way = list(upstream([output], only_arranges))
        if any(map(_gives_probabilities, way)):
            found += [node for node in way if only_arranges(node) or _gives_probabilities(node)]
    return found


def output_layers(layers: layer_tree.Layers, flow: Flow) -> list[str]:
    """Returns the layers that make the outputs, and all layers from a final softmax on.

    A final sigmoid counts as a softmax does.
    """
    return makers(layers, [*flow.outputs, *final_probabilities(flow)])


def makers(layers: layer_tree.Layers, values: Iterable[Node]) -> list[str]:
    """Returns the layers to make float32, so that these values come out in float32."""
    last = list(values)
    found: set[str] = set()
    while last:
        end = last.pop()
        if end.stack:
            found.add(end.owner)
            # A parent's own op has the dtype of the children's results that it reads.
            way = list(upstream([end], lambda node: node.stack == end.stack))  # noqa: B023
            last += [n for n in way if end.owner in n.stack[:-1] and n.owner not in found]
    # The ops of a graph itself take the dtype of their inputs, whatever the graph's policy is.
    return [path for path in found if not is_graph(layers[path])]


def _gives_probabilities(node: Node) -> bool:
    # JAX has no op for a softmax or a log-softmax. They end in `exp(x) / sum` and `x - log(sum)`.
    operands = [source.op for source in node.inputs]
    is_quotient = node.op == "RealDiv" and operands[:1] == ["Exp"] and len(operands) == 2
    is_difference = node.op == "Sub" and operands == ["Sub", "Log"]
    return node.op in _PROBABILITY_OPS or is_quotient or is_difference


def only_arranges(node: Node) -> bool:
    """Says whether an op only moves, adds up or scales values, without any weights."""
    scales = node.op in ("Mul", "RealDiv") and len(node.inputs) == 1
    return not node.uses_weights and (node.op in ARRANGING_OPS or scales)


def _companions(layers: layer_tree.Layers, flow: Flow, reasons: Reasons) -> Reasons:
    """Returns the further layers that must be float32 because those in `reasons` are.

    For example, a 16-bit parent would round the input of its float32 child.
    """
    more: Reasons = {}
    path_of = {id(layer): path for path, layer in layers.items()}
    for layer in layers.values():
        if isinstance(layer, ONE_PIECE):
            piece = [path_of[id(part)] for part in layer_paths(layer).values()]
            found = [reasons[path] for path in piece if path in reasons]
            if found:
                more |= dict.fromkeys(piece, found[0])

    # A parent casts its input to its own dtype before a float32 child sees it.
    for path, reason in reasons.items():
        if reason == "output":
            continue
        for stack, given in flow.entries.get(path, ()):
            for node in upstream(given, lambda node: bool(node.stack) and node.owner in stack):  # noqa: B023
                if not node.stack or (node.owner in reasons and node.owner not in stack):
                    crossed = [p for p in stack if p not in node.stack]
                    more |= {p: "passes float32 on" for p in crossed if casts_inputs(layers[p])}
    return {path: reason for path, reason in more.items() if path not in reasons}
