"""Keeps a converted model loadable where Keras rebuilds a layer's children from its code.

Such a layer is saved with its own policy only. On loading, its children either all take that
policy, which loses their float32 exceptions, or none does, and then a sum of the layer's 16-bit
input and a child's float32 result raises. So where the children would not come back as they are,
the layer is saved without a policy: it loads whole under the global one, as its author wrote it.
"""

import random
from typing import Any

import keras

from kerasmp._internal import formats
from kerasmp._internal.keras_private.layers import is_saved_by_config
from kerasmp.tracing import layer_paths


def prepare(layer: keras.Layer) -> None:
    if isinstance(vars(layer).get("get_config"), _ConfigWithoutPolicy):
        del vars(layer)["get_config"]
    rebuilt = layer_paths.children(layer) and not is_saved_by_config(layer)
    if rebuilt and formats.is_16_bit(layer.compute_dtype) and not _comes_back(layer):
        vars(layer)["get_config"] = _ConfigWithoutPolicy(layer)


class _ConfigWithoutPolicy:
    """Stands in for a layer's `get_config`, and leaves out the policy that `convert` set."""

    def __init__(self, layer: keras.Layer) -> None:
        self._layer, self._policy = layer, layer.dtype_policy

    def __call__(self) -> dict[str, Any]:
        config = type(self._layer).get_config(self._layer)
        if self._layer.dtype_policy == self._policy:  # Otherwise the user has set it since.
            config.pop("dtype", None)
        return config


def _comes_back(layer: keras.Layer) -> bool:
    if type(layer).__module__.startswith(("keras.", "keras_hub.")):  # These hand their policy down.
        return set(_policies(layer)) == {layer.dtype_policy.name}
    if isinstance(layer, keras.Model):  # A trial copy could be as large as the model.
        return False
    seeds = random.getstate()  # A new initializer draws its seed from here.
    try:
        return _policies(type(layer).from_config(layer.get_config())) == _policies(layer)
    except Exception:  # Whatever the user's code raises, the layer cannot be rebuilt as it is.
        return False
    finally:
        random.setstate(seeds)


def _policies(layer: keras.Layer) -> list[str]:
    return [part.dtype_policy.name for part in layer_paths.of(layer).values()]
