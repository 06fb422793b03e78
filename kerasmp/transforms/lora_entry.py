"""Saves and loads the weights of a layer with LoRA exactly as they are.

Keras saves one kernel with LoRA's update added, and loads zeros into both factors. That kernel
stays in the file, for a reader without kerasmp or without LoRA. The separate weights go into a
further entry.

For int8 or int4 weights that will not do, since rounding takes most of the update out of the sum.
Once such a layer has learnt something, its entry holds the layer without LoRA, and the factors,
under keys that Keras does not know. The configs around it get a mark that plain Keras cannot load,
and that makes kerasmp install its loader.
"""

import re
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from kerasmp._keras import int4_layouts
from kerasmp._keras.calls import with_descendants
from kerasmp._keras.interception import variant
from kerasmp._keras.layers import has_lora, in_float32, lora_factors, own_weights, set_attribute
from kerasmp._keras.records import attached, record_of
from kerasmp._keras.saving import entry_beside
from kerasmp.backend import backend

_NAME = "_kerasmp_lora"
_UNDER = "needs_kerasmp."
_FACTORS = ("lora_a", "lora_b")
_ALPHA = "lora_alpha"
MARK = "kerasmp>LoraOnQuantizedWeights"


class WholeModel:
    """Marks a store into which a whole model is being saved, and not just a part of one."""


def save(proceed: Callable[..., None], layer: keras.Layer, store: Any) -> None:
    """Saves a layer's weights, with LoRA's factors apart as the module's docstring describes."""
    if not has_lora(layer):
        proceed(layer, store)
        return
    if _would_be_lost(layer):
        under: dict[str, Any] = {}
        proceed(variant(layer, lora_enabled=False), under)
        values = {_UNDER + key: value for key, value in under.items()}
        values |= dict(zip(_FACTORS, map(backend.read, lora_factors(layer)), strict=True))
        for key, value in (values | {_ALPHA: np.float64(layer.lora_alpha)}).items():
            store[key] = value
        return
    # Keras would round the sum to the layer's 16 bits, and so lose most of LoRA's update.
    proceed(layer if layer.quantization_mode else in_float32(layer), store)
    # A part of a model, such as a KerasHub backbone, is saved alone in order to ship it. It needs
    # no entry for resuming.
    entry = entry_beside(store, _NAME)
    if entry is not None and attached(store, WholeModel) is not None:
        for number, weight in enumerate(own_weights(layer)):
            entry[f"{number}.{weight.name}"] = backend.read(weight)
        # Before 3.16, Keras loses a layer's `lora_alpha` when it loads it.
        entry["alpha"] = np.float64(layer.lora_alpha)


def load(proceed: Callable[..., None], layer: keras.Layer, store: Any) -> None:
    """Loads a layer's weights, and restores LoRA's factors if the file has them."""
    if _ALPHA in store.keys():  # noqa: SIM118
        _load_apart(proceed, layer, store)
        return
    proceed(layer, int4_layouts.from_earlier(layer, store))
    entry = entry_beside(store, _NAME) if has_lora(layer) else None
    if entry is None:
        return
    weights = {_on_any_keras(f"{n}.{w.name}"): w for n, w in enumerate(own_weights(layer))}
    saved = {_on_any_keras(key): entry[key] for key in list(entry.keys())}
    alpha = saved.pop("alpha", None)
    if layer.quantization_mode:
        saved = _in_this_layout(layer, saved)
    saved_shapes = {key: tuple(value.shape) for key, value in saved.items()}
    own_shapes = {key: tuple(weight.shape) for key, weight in weights.items()}
    # If the saved factors have another rank, the layer keeps the sum that Keras has loaded.
    if saved_shapes == own_shapes:
        for key, weight in weights.items():
            weight.assign(saved[key].astype(weight.dtype))
        value = float(np.asarray(alpha))
        if value != layer.lora_alpha:
            set_attribute(layer, "lora_alpha", value)


def refuse_trained_lora(proceed: Callable[..., None], layer: keras.Layer, store: Any) -> None:
    """Explains why a layer without kerasmp's stages cannot load trained LoRA on quantized weights.

    Keras would only complain about the number of variables.
    """
    if _ALPHA in store.keys():  # noqa: SIM118
        raise ValueError(
            f"The file has {layer.name} quantized, with trained LoRA, which Keras alone cannot "
            "load. Build the model inside `kerasmp.quantizing`, or quantize it and compile it with "
            "`kerasmp.wrap`, before `load_weights`."
        )
    proceed(layer, store)


def compare_shapes(layer: keras.Layer, store: Any) -> None:
    """Runs Keras's own `load_own_variables` on any entry, while variables only compare shapes."""
    if _ALPHA in store.keys():  # noqa: SIM118
        _require_same_rank(layer, store)
        store = _under_lora(store)
    type(layer).load_own_variables(layer, int4_layouts.from_earlier(layer, store))


def get_config(proceed: Callable[..., Any], layer: keras.Layer) -> dict[str, Any]:
    config = proceed(layer)
    if "dtype" in config and any(map(_needs_kerasmp, with_descendants([layer]))):
        own = {"dtype": config["dtype"]}
        config["dtype"] = {
            "module": "kerasmp",
            "class_name": MARK.partition(">")[2],
            "registered_name": MARK,
            "config": own,
        }
    return config


def _load_apart(proceed: Callable[..., None], layer: keras.Layer, store: Any) -> None:
    """Loads an entry that has the quantized layer and its LoRA factors separately."""
    rank = _require_same_rank(layer, store)
    alpha = float(np.asarray(store[_ALPHA]))
    # A KerasHub model that `load_model` has rebuilt does not have LoRA enabled yet.
    if not layer.lora_enabled:
        layer.enable_lora(rank, a_initializer="zeros")
    proceed(layer, int4_layouts.from_earlier(layer, _under_lora(store)))
    for key, factor in zip(_FACTORS, lora_factors(layer), strict=True):
        factor.assign(np.asarray(store[key]).astype(factor.dtype))
    if alpha != layer.lora_alpha:
        set_attribute(layer, "lora_alpha", alpha)


def _require_same_rank(layer: keras.Layer, store: Any) -> int:
    rank = store[_FACTORS[1]].shape[0]
    if not layer.quantization_mode or (layer.lora_enabled and layer.lora_rank != rank):
        found = f"the rank {layer.lora_rank}" if layer.quantization_mode else "float weights"
        raise ValueError(
            f"The file has {layer.name} quantized, with LoRA of rank {rank}. Received a layer with "
            f"{found}. Build the model as it was when it was saved."
        )
    return rank


def _under_lora(store: Any) -> dict[str, Any]:
    keys = [key for key in list(store.keys()) if key.startswith(_UNDER)]
    return {key.removeprefix(_UNDER): store[key] for key in keys}


def _needs_kerasmp(layer: keras.Layer) -> bool:
    is_read_as_integers = record_of(layer).is_read_directly and layer.quantization_mode
    return bool(is_read_as_integers) or _would_be_lost(layer)


def _would_be_lost(layer: keras.Layer) -> bool:
    """Says whether the layer has trained LoRA on quantized weights.

    Keras's sum of the two would lose that training.
    """
    if not (layer.quantization_mode and has_lora(layer)):
        return False
    return bool(backend.to_numpy(lora_factors(layer)[1]).any())


def _in_this_layout(layer: keras.Layer, saved: dict[str, Any]) -> dict[str, Any]:
    """Converts any int4 weights in a LoRA entry from an earlier Keras's layout to this one's."""
    keys = [k for name in ("kernel", "kernel_scale") for k in saved if k.partition(".")[2] == name]
    numbered = {str(number): saved[key] for number, key in enumerate(keys)}
    return saved | dict(zip(keys, int4_layouts.from_earlier(layer, numbered).values(), strict=True))


def _on_any_keras(key: str) -> str:
    """Returns a key that is the same before and after Keras 3.16, which renamed the zero points."""
    return re.sub(r"\w*zero\w*", "zero", key)
