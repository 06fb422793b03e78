"""Finds the layers that would round away what varies in a raw input.

Prices near 1,000 are such an input, since bfloat16 has only multiples of 4 there. Pixels are not.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from kerasmp._internal import formats
from kerasmp._keras.layer_tree import Layers
from kerasmp._keras.layers import casts_inputs
from kerasmp.backend import inspector, structures
from kerasmp.plan.float32_rules import only_arranges
from kerasmp.sandbox.dataflow import Flow

REASON = "raw input"

# This has the layers that would round each of the model's input tensors, by the tensor's index.
Readers = dict[int, set[str]]

# Rounding may cause an error of this share of a feature's standard deviation.
_TOLERANCE = 0.02
# With fewer values than this, those of one feature may lie close together by chance.
_FEWEST_VALUES = 8
# At most about this many values of one input are looked at.
_MOST_VALUES = 2**18


def readers_of(layers: Layers, flow: Flow) -> Readers:
    """Returns the layers that each input passes, up to the first op that computes with it."""
    places = {node: {place} for node, place in flow.inputs.items()}
    readers: Readers = defaultdict(set)
    for node in flow.nodes:
        found = set[int]().union(*(places.get(source, ()) for source in node.inputs))
        for place in found:
            readers[place].update(path for path in node.stack if casts_inputs(layers[path]))
        if found and only_arranges(node):
            places[node] = found
    return dict(readers)


def at_risk(readers: Readers, x: Any, policy: str) -> set[str]:
    """Returns the layers that first read an input of `x` whose variation the policy would lose."""
    format = formats.of_policy(policy)
    found = set[str]()
    for place, tensor in enumerate(structures.tensors_in(x)):
        is_read = structures.is_float(tensor) and readers.get(place)
        if is_read and _loses_variation(inspector.as_numpy(tensor), format):
            found |= readers[place]
    return found


def _loses_variation(values: np.ndarray, format: formats.Format) -> bool:
    """Says whether rounding to the format loses too much of what varies in any feature.

    Each position on the last axis is a feature. If the batch has too few values for that, the whole
    input counts as one feature.
    """
    if not values.size:
        return False
    features = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
    if len(features) < _FEWEST_VALUES:
        features = features.reshape(-1, 1)
    stride = max(min(features.size // _MOST_VALUES, len(features) // 64), 1)
    features = features[::stride].astype("float64")
    # Values that are missing or too large are left to the guard, which names them.
    features = np.ma.masked_array(features, ~(np.abs(features) <= format.largest))
    errors = features - features.filled(0).astype(format.name).astype("float64")
    spread = features.std(0)
    is_lost = (spread > 0) & (np.ma.sqrt((errors**2).mean(0)) > _TOLERANCE * spread)
    return bool(is_lost.filled(False).any())
