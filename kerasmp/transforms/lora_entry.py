"""The entry of a layer with LoRA: its weights as they are.

Keras saves one kernel with LoRA's product added, and loads zeros into both factors. That kernel
stays in the file, for a reader without kerasmp or without LoRA.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from kerasmp._keras.layers import in_float32, own_weights, set_attribute
from kerasmp._keras.records import attached
from kerasmp._keras.saving import entry_beside
from kerasmp.backend import backend

_NAME = "_kerasmp_lora"


class WholeModel:
    """Marks a store into which a whole model is saved."""


def save(proceed: Callable[..., None], layer: keras.Layer, store: Any) -> None:
    if not _has_lora(layer):
        return proceed(layer, store)
    # Keras would round the sum to the layer's 16 bits, and lose most of the product.
    proceed(layer if layer.quantization_mode else in_float32(layer), store)
    # A part of the model, such as a KerasHub backbone, is saved alone to be shipped, not resumed.
    entry = entry_beside(store, _NAME)
    if entry is not None and attached(store, WholeModel) is not None:
        for number, weight in enumerate(own_weights(layer)):
            entry[f"{number}.{weight.name}"] = backend.read(weight)
        # Before 3.16, Keras loads a layer without it.
        entry["alpha"] = np.float64(layer.lora_alpha)


def load(proceed: Callable[..., None], layer: keras.Layer, store: Any) -> None:
    proceed(layer, store)
    if not _has_lora(layer) or (entry := entry_beside(store, _NAME)) is None:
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
            set_attribute(layer, "lora_alpha", value)


def _has_lora(layer: keras.Layer) -> bool:
    return bool(getattr(layer, "lora_enabled", False) and own_weights(layer))
