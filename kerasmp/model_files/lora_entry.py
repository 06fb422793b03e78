"""The entry of a layer with LoRA: its weights as they are.

Keras saves one kernel with LoRA's product added, and loads zeros into both factors. That kernel
stays in the file, for a reader without kerasmp or without LoRA.
"""

import functools
import weakref
from typing import Any

import keras
import numpy as np

from kerasmp._internal.keras_private.layers import own_weights
from kerasmp._internal.keras_private.saving import entry_beside
from kerasmp.backend import backend
from kerasmp.conversion import layer_plan
from kerasmp.tracing import layer_paths

_NAME = "_kerasmp_lora"
# A part of the model, such as a KerasHub backbone, is saved alone to be shipped, not resumed.
_WHOLE_MODELS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def attach(layers: layer_paths.Layers, store: Any = None) -> None:
    """From now on these layers save an exact sum; and in `store`, also their own weights."""
    if store is not None:
        _WHOLE_MODELS[id(store)] = store
    for layer in layers.values():
        if getattr(layer, "lora_enabled", False) and own_weights(layer):
            vars(layer)["save_own_variables"] = functools.partial(_save, layer)
            vars(layer)["load_own_variables"] = functools.partial(_load, layer)


def _save(layer: keras.Layer, store: Any) -> None:
    if layer.quantization_mode:
        type(layer).save_own_variables(layer, store)
    else:  # Keras would round the sum to the layer's 16 bits, and lose most of the product.
        alone = layer_paths.of(layer)
        with layer_plan.experimenting(alone, copied=True) as own:
            layer_plan.apply(alone, own.float32())
            type(layer).save_own_variables(layer, store)
    if id(store) in _WHOLE_MODELS and (entry := entry_beside(store, _NAME)) is not None:
        for number, weight in enumerate(own_weights(layer)):
            entry[f"{number}.{weight.name}"] = backend.read(weight)
        # Before 3.16, Keras loads a layer without it.
        entry["alpha"] = np.float64(layer.lora_alpha)


def _load(layer: keras.Layer, store: Any) -> None:
    type(layer).load_own_variables(layer, store)
    if (entry := entry_beside(store, _NAME)) is None:
        return
    weights = {f"{number}.{w.name}": w for number, w in enumerate(own_weights(layer))}
    saved = {key: entry[key] for key in list(entry.keys())}
    alpha = saved.pop("alpha", None)
    # With another rank, the layer goes on from the sum.
    if {k: tuple(v.shape) for k, v in saved.items()} == {
        k: tuple(w.shape) for k, w in weights.items()
    }:
        for key, weight in weights.items():
            weight.assign(saved[key].astype(weight.dtype))
        if (value := float(np.asarray(alpha))) != layer.lora_alpha:
            layer.lora_alpha = value
