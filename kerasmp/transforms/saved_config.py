"""Keeps a converted model loadable where Keras rebuilds a layer's children from its code.

Such a layer is saved with its own policy only. On loading, its children either all take that
policy, which loses their float32 exceptions, or none does, and then a sum of the layer's 16-bit
input and a child's float32 result raises. So where the children would not come back as they are,
the layer is saved without a policy: it loads whole under the global one, as its author wrote it.

The same goes for a 16-bit layer whose result kerasmp casts to float32, since Keras alone would not.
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
    if layer.dtype_policy != record_of(layer).unsaved_policy:  # The user has set it since.
        return config
    if layer.quantization_mode:  # Only its policy tells Keras that it is quantized.
        in_float32 = quantized.policy_like(layer.dtype_policy, "float32")
        config["dtype"] = keras.dtype_policies.serialize(in_float32)
    else:
        config.pop("dtype", None)
    return config


def needs_float32_result(layer: keras.Layer) -> bool:
    """Says whether the planner has left it 16-bit only because kerasmp widens its result."""
    record = record_of(layer)
    is_penalised = layer.activity_regularizer is not None and record.result_dtype is not None
    return record.reason is not None and (record.widens_result or is_penalised)


def _comes_back(layer: keras.Layer) -> bool:
    if type(layer).__module__.startswith(("keras.", "keras_hub.")):  # These hand their policy down.
        return set(_policies(layer)) == {layer.dtype_policy.name}
    if isinstance(layer, keras.Model):  # A trial copy could be as large as the model.
        return False
    seeds = random.getstate()  # A new initializer draws its seed from here.
    with contextlib.ExitStack() as stack, attempting():
        stack.callback(random.setstate, seeds)
        return _policies(type(layer).from_config(type(layer).get_config(layer))) == _policies(layer)
    return False


def _policies(layer: keras.Layer) -> list[str]:
    return [part.dtype_policy.name for part in layer_paths(layer).values()]
