"""Decides where 16 bits pay, and where a result must be cast for the code that reads it.

Products gain from 16 bits. Other arithmetic gains little and risks much. So a layer is 16-bit only
if it runs a product itself, or if it is a Keras layer that loses nothing more once its inputs are
16-bit, such as an activation. `torch.autocast` divides the work in the same way.
"""

from collections.abc import Container, Iterator

import keras

from kerasmp._keras import layer_tree
from kerasmp._keras.layer_tree import Layers
from kerasmp._keras.layers import casts_inputs, is_graph, is_saved_by_config
from kerasmp._keras.stock_layers import loses_nothing_in_16_bits
from kerasmp._keras.views import NO_GAIN
from kerasmp.plan.float32_rules import ARRANGING_OPS, ONE_PIECE
from kerasmp.plan.layer_plan import LayerPlan
from kerasmp.sandbox.dataflow import Flow, Node, upstream

# Besides products, these `keras.ops` nodes of a graph may compute on 16-bit values.
_FOLLOWING_OPS = ARRANGING_OPS - {"Mean", "Sum"}


def choose(
    layers: Layers, flow: Flow, float32: Container[str], extra_narrow: Container[str]
) -> set[str]:
    """Returns the paths of the 16-bit layers.

    Args:
        layers: The model's layers.
        flow: The model's flow in float32.
        float32: Layers that must stay float32, whatever they compute.
        extra_narrow: Layers that are to be 16-bit although they may run no product.
    """
    chosen = _with_products(layers, flow)
    # A plain graph casts nothing, so its policy changes no number. It gets the 16-bit policy
    # because that tells Keras that the model needs a loss scale.
    chosen |= {
        path for path, layer in layers.items() if path in extra_narrow or is_saved_by_config(layer)
    }
    # A follower is a harmless layer, which is 16-bit only if all its inputs are.
    followers = {
        path
        for path, layer in layers.items()
        if path not in chosen and path not in float32 and path not in flow.given_constants
        if loses_nothing_in_16_bits(layer) and flow.entries.get(path)
    }
    chosen = {path for path in chosen if path not in float32}
    # A follower that is called in several places drops out if any call gives it float32. That can
    # make the followers after its other calls drop out too, so this repeats until none does.
    while True:
        narrow_values = _narrow_values(layers, flow, chosen, followers)
        remaining = {
            path
            for path in followers
            if all(given and narrow_values.issuperset(given) for _, given in flow.entries[path])
        }
        if remaining == followers:
            return chosen | followers
        followers = remaining


def with_result_casts(layers: Layers, flow: Flow, plan: LayerPlan) -> LayerPlan:
    """Returns the plan with a cast wherever a layer's result meets code in another dtype.

    Keras casts a layer's arguments, but not what its children return. Without the cast, float32
    code would compute on 16-bit values, or raise where it mixes them with its own.
    """
    narrow = set(filter(plan.is_narrow, layers))
    narrow_values = _narrow_values(layers, flow, narrow, set())
    dtypes: dict[str, str] = {}
    for reader, value, child in _results_that_are_read(layers, flow):
        if is_graph(layers[reader]) or reader not in narrow:
            if value in narrow_values:
                dtypes[child] = "float32"
        elif plan.settings[value.owner].reason == NO_GAIN:
            # A result that is float32 for any other reason may not fit 16 bits.
            dtypes.setdefault(child, plan.compute_dtype(reader))
    return plan.changing(lambda path, own: own._replace(result_dtype=dtypes.get(path)))


def _with_products(layers: Layers, flow: Flow) -> set[str]:
    """Returns the layers that run a product, and those that call such a layer directly."""
    found = {node.owner for node in flow.nodes if node.is_product}
    path_of = {id(layer): path for path, layer in layers.items()}
    for path, layer in reversed(layers.items()):  # Children come before their parents.
        if isinstance(layer, (*ONE_PIECE, keras.layers.StackedRNNCells)):
            parts = [path_of[id(child)] for child in layer_tree.children(layer)]
            if path in found:  # A fused kernel has done the cell's work.
                found.update(parts)
            elif not found.isdisjoint(parts):
                found.add(path)
    return found


def _narrow_values(layers: Layers, flow: Flow, chosen: set[str], followers: set[str]) -> set[Node]:
    """Returns the values that are 16-bit. A follower's values are so only if its inputs were."""
    narrow: set[Node] = set()
    float32_followers = set[str]()
    for node in flow.nodes:
        follows = narrow.issuperset(node.inputs)
        if is_graph(layers[node.owner]):
            is_narrow = follows and bool(node.inputs) and _may_follow(node)
        elif node.owner in followers:
            if not follows:
                float32_followers.add(node.owner)
            is_narrow = node.owner not in float32_followers
        else:
            is_narrow = node.owner in chosen
        if is_narrow:
            narrow.add(node)
    return narrow


def _may_follow(node: Node) -> bool:
    return node.is_product or node.op in _FOLLOWING_OPS


def _results_that_are_read(layers: Layers, flow: Flow) -> Iterator[tuple[str, Node, str]]:
    """Yields each place where a layer's own code reads a value that Keras has not cast for it.

    Yields:
        The path of the reading layer, the value, and the path of the outermost layer that returned
        the value on its way there.
    """
    for node in flow.nodes:
        values = node.inputs
        if is_graph(layers[node.owner]):
            if _may_follow(node):
                continue
            values = list(upstream(values, lambda x: x.stack == node.stack and _may_follow(x)))  # noqa: B023
        for value in values:
            left = [path for path in value.stack if path not in node.stack]
            entered = (layers[path] for path in node.stack if path not in value.stack)
            if left and not any(casts_inputs(layer) or is_graph(layer) for layer in entered):
                yield node.owner, value, left[0]
