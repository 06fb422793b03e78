"""Finds the layers that would round away what varies in a raw input.

Prices near 1,000 are such an input: bfloat16 has only multiples of 4 there. Pixels are not.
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

# For each of the model's input tensors, by its place: the layers that would round it.
Readers = dict[int, set[str]]

_TOLERANCE = 0.02  # The error of rounding, as a share of a feature's standard deviation.
_FEWEST_VALUES = 8  # With fewer, a feature's values lie close together by chance.
_MOST_VALUES = 2**18  # Of one input.


def readers_of(layers: Layers, flow: Flow) -> Readers:
    """Follows each input through the ops that only arrange it, up to the first that does more."""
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
    """Each position on the last axis is a feature, if the batch has enough values for that."""
    if not values.size:
        return False
    features = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
    if len(features) < _FEWEST_VALUES:
        features = features.reshape(-1, 1)
    stride = max(min(features.size // _MOST_VALUES, len(features) // 64), 1)
    features = features[::stride].astype("float64")
    # The guard deals with values that are missing or too large, and it names them.
    features = np.ma.masked_array(features, ~(np.abs(features) <= format.largest))
    errors = features - features.filled(0).astype(format.name).astype("float64")
    spread = features.std(0)
    is_lost = (spread > 0) & (np.ma.sqrt((errors**2).mean(0)) > _TOLERANCE * spread)
    return bool(is_lost.filled(False).any())
