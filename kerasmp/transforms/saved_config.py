"""Keeps a converted model loadable where Keras rebuilds a layer's children from its code.

Such a layer is saved with its own policy only. On loading, its children either all take that
policy, which loses their float32 exceptions, or none does, and then a sum of the layer's 16-bit
input and a child's float32 result raises. So where the children would not come back as they are,
the layer is saved without a policy: it loads whole under the global one, as its author wrote it.
"""

import contextlib
import random
from collections.abc import Callable
from typing import Any

import keras

from kerasmp._internal import formats
from kerasmp._keras import layer_tree
from kerasmp._keras.layer_tree import layer_paths
from kerasmp._keras.layers import is_saved_by_config
from kerasmp._keras.records import record_of
from kerasmp.backend.failures import catching


def policy_to_leave_out(layer: keras.Layer) -> keras.DTypePolicy | None:
    is_rebuilt = layer_tree.children(layer) and not is_saved_by_config(layer)
    is_left_out = is_rebuilt and formats.is_16_bit(layer.compute_dtype) and not _comes_back(layer)
    return layer.dtype_policy if is_left_out else None


def get_config(proceed: Callable[..., Any], layer: keras.Layer) -> dict[str, Any]:
    config = proceed(layer)
    if layer.dtype_policy == record_of(layer).unsaved_policy:  # Or the user has set it since.
        config.pop("dtype", None)
    return config


def _comes_back(layer: keras.Layer) -> bool:
    if type(layer).__module__.startswith(("keras.", "keras_hub.")):  # These hand their policy down.
        return set(_policies(layer)) == {layer.dtype_policy.name}
    if isinstance(layer, keras.Model):  # A trial copy could be as large as the model.
        return False
    seeds = random.getstate()  # A new initializer draws its seed from here.
    with contextlib.ExitStack() as stack, catching():
        stack.callback(random.setstate, seeds)
        return _policies(type(layer).from_config(type(layer).get_config(layer))) == _policies(layer)
    return False


def _policies(layer: keras.Layer) -> list[str]:
    return [part.dtype_policy.name for part in layer_paths(layer).values()]
