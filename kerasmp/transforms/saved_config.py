"""Keeps a converted model loadable where Keras rebuilds a layer's children from its code.

Such a layer is saved with its own policy only. On loading, there are two cases. Either all its
children take that policy, which loses their float32 exceptions. Or none does, and then a sum of the
layer's 16-bit input and a child's float32 result raises. So if the children would not come back as
they are, the layer is saved without a policy. It then loads under the global policy, as its author
wrote it.

A 16-bit layer whose result kerasmp casts to float32 is saved without a policy too, since plain
Keras would not make that cast.
"""

import contextlib
import random
from collections.abc import Callable
from typing import Any

import keras

from kerasmp._internal import formats
from kerasmp._keras import layer_tree, quantized
from kerasmp._keras.calls import with_descendants
from kerasmp._keras.layer_tree import layer_paths
from kerasmp._keras.layers import is_saved_by_config
from kerasmp._keras.records import record_of
from kerasmp.backend.errors import attempting


def layers_without_policy(layers: layer_tree.Layers) -> list[keras.Layer]:
    """Returns the layers whose policies must be left out of their configs."""
    found = [layer for layer in layers.values() if needs_float32_result(layer)]
    for parent in layers.values():
        if not is_saved_by_config(parent):
            children = layer_tree.children(parent)
            found += with_descendants(x for x in children if record_of(x).result_dtype == "float32")
            if children and formats.is_16_bit(parent.compute_dtype) and not _comes_back(parent):
                found.append(parent)
    return [layer for layer in found if formats.is_16_bit(layer.compute_dtype)]


def get_config(proceed: Callable[..., Any], layer: keras.Layer) -> dict[str, Any]:
    config = proceed(layer)
    # The user has given the layer another policy since, which is saved as usual.
    if layer.dtype_policy != record_of(layer).unsaved_policy:
        return config
    # The policy cannot be left out, since only that tells Keras that the layer is quantized.
    if layer.quantization_mode:
        in_float32 = quantized.policy_like(layer.dtype_policy, "float32")
        config["dtype"] = keras.dtype_policies.serialize(in_float32)
    else:
        config.pop("dtype", None)
    return config


def needs_float32_result(layer: keras.Layer) -> bool:
    """Says whether the planner has left a layer 16-bit only because kerasmp widens its result."""
    record = record_of(layer)
    is_penalised = layer.activity_regularizer is not None and record.result_dtype is not None
    return record.reason is not None and (record.widens_result or is_penalised)


def _comes_back(layer: keras.Layer) -> bool:
    """Says whether the layer's children would get their present policies back from its config."""
    # The stock layers hand their own policy down to all their children.
    if type(layer).__module__.startswith(("keras.", "keras_hub.")):
        return set(_policies(layer)) == {layer.dtype_policy.name}
    # To rebuild a model for a trial could take as much memory as the model itself.
    if isinstance(layer, keras.Model):
        return False
    # A new initializer draws its seed from `random`, so that state is restored afterwards.
    seeds = random.getstate()
    with contextlib.ExitStack() as stack, attempting():
        stack.callback(random.setstate, seeds)
        return _policies(type(layer).from_config(type(layer).get_config(layer))) == _policies(layer)
    return False


def _policies(layer: keras.Layer) -> list[str]:
    return [part.dtype_policy.name for part in layer_paths(layer).values()]
