"""Implements `recompute`, which chooses the layers that run again in the backward pass.

`transforms/second_run.py` does the running.
"""

import collections
from collections.abc import Callable
from typing import Any, TypeVar

import keras

from kerasmp._internal import validation
from kerasmp._keras import layer_tree
from kerasmp._keras.calls import with_descendants
from kerasmp._keras.layer_tree import layer_paths
from kerasmp._keras.layers import graph_of, own_weights
from kerasmp._keras.stock_layers import is_keras_class
from kerasmp.plan import layer_plan
from kerasmp.plan.layer_plan import LayerPlan, plan_of

M = TypeVar("M", bound=keras.Layer)

# A graph that has more layers with weights than this is cut into segments.
_LARGEST_FLAT_BLOCK = 16


def recompute(model: M, layers: Any = None) -> M:
    """Has layers keep only their inputs in training, and run again in the backward pass.

    A step then needs a fraction of the memory for its activations, and about a third more time.
    The results stay the same, and `predict` and `generate` cost what they did. Keras's own
    `RematScope` works in 16 bits too, once the optimizer is wrapped or the model converted.

    Args:
        model: A built model, compiled or not. It is changed in place.
        layers: A list of layers, names, paths, glob patterns on paths, or classes. With None, it
            finds the model's repeated blocks, or cuts a graph that has none into segments. With
            `()`, it turns recomputation off again.

    Returns:
        The model.

    Raises:
        ValueError: If an entry matches no layer, or if the model is not built or has no blocks.

    >>> stack = [keras.layers.Dense(8, "relu") for _ in range(9)]
    >>> model = recompute(keras.Sequential([keras.Input((8,)), *stack]))
    >>> model.compile("sgd", "mse")
    >>> float(model.train_on_batch(keras.ops.zeros((2, 8)), keras.ops.zeros((2, 8))))
    0.0
    """
    found = layer_paths(layer_tree.require_model(model))
    layer_plan.apply(found, plan_for(found, layers), lasting=True)
    return model


def plan_for(layers: layer_tree.Layers, entries: Any = None) -> LayerPlan:
    model = layers[layer_tree.ROOT]
    if entries is not None:
        paths = layer_tree.matching(layers, entries, "layers")
        ways = {id(layers[path]): "whole" for path in paths}
    elif not model.weights:
        raise ValueError(
            f"`recompute` needs a built model to find its blocks. Received {model.name!r}, which "
            "has no weights yet. Call it on a batch first."
        )
    else:
        ways = _find(model, _is_block) or _find(model, lambda _: True)
        if not ways:
            expected = f"a list of layers, since {model.name!r} has no repeated ones"
            raise validation.invalid("layers", entries, expected)
    return plan_of(layers).changing(
        lambda path, own: own._replace(recomputed=ways.get(id(layers[path]), ""))
    )


def _find(parent: keras.Layer, is_block: Callable[[keras.Layer], bool]) -> dict[int, str]:
    """Returns "whole" or "segments" for each layer to recompute at or below `parent`, by id.

    A child is recomputed whole if it passes `is_block`, and a sibling has the same class. A graph
    is cut into segments if such blocks hold less than two thirds of its layers, unless most of it
    is one backbone.
    """
    parts = [child for child in layer_tree.children(parent) if _size(child)]
    kinds = collections.Counter(map(type, parts))
    blocks = [part for part in parts if kinds[type(part)] > 1 and is_block(part)]
    is_flat = 3 * sum(map(_size, blocks)) < 2 * _size(parent)
    has_backbone = any(_is_block(part) and 2 * _size(part) > _size(parent) for part in parts)
    if graph_of(parent) is not None and is_flat and not has_backbone:
        return {id(parent): "segments"}
    ways: dict[int, str] = {}
    for part in parts:
        inner = _find(part, is_block)
        ways |= {id(part): "whole"} if part in blocks and not _is_stack(part, inner) else inner
    return ways


def _is_stack(layer: keras.Layer, inner: dict[int, str]) -> bool:
    """Says whether a repeated layer is itself a stack of blocks, as an encoder is."""
    blocks = [child for child in layer_tree.children(layer) if id(child) in inner]
    is_stack = 10 * sum(map(_size, blocks)) >= 9 * _size(layer)
    return is_stack or (id(layer) in inner and _size(layer) > _LARGEST_FLAT_BLOCK)


def _is_block(layer: keras.Layer) -> bool:
    """Says whether recomputing the layer can pay. A single stock layer keeps little anyway."""
    return bool(layer_tree.children(layer)) or not is_keras_class(layer)


def _size(layer: keras.Layer) -> int:
    """Returns the number of layers with weights at or below this layer."""
    return sum(bool(own_weights(each)) for each in with_descendants([layer]))
