"""Reads and patches the internals of the attention layers of Keras and KerasHub."""

import contextlib
import sys
from typing import Any

import keras
from keras.layers import GroupQueryAttention, MultiHeadAttention

from kerasmp._internal import formats
from kerasmp._keras import contract
from kerasmp._keras.interception import Stage, Transform, for_this_thread, intercepting
from kerasmp._keras.stock_layers import has_stock_call

# This method of an attention layer takes the projected query, key and value.
COMPUTE = "_compute_attention"

# KerasHub's attention modules call these functions to ask whether the device has a fused kernel.
_QUESTIONS = "fused_attention_op_available", "running_on_gpu", "gpu_supports_fused_attention_op"


def function_module() -> Any:
    """Returns the backend's module whose `dot_product_attention` Keras's ops and layers call."""
    backend = contract.imported("keras.src", "backend")
    return (backend.ops if contract.has("ops") else backend).nn


def around_function(stage: Stage, transform: Transform) -> contextlib.AbstractContextManager[None]:
    """Puts a transform around this thread's `dot_product_attention`, for one block."""
    return intercepting(function_module(), stage, own_thread=True, dot_product_attention=transform)


def spells_out_for_dropout(layer: keras.Layer) -> bool:
    """Says whether the layer is a stock attention layer of Keras with dropout.

    Such a layer does not call `dot_product_attention`. It spells the attention out, which means
    that it computes the scores, the softmax and the weighted sum as separate ops.
    """
    for cls in MultiHeadAttention, GroupQueryAttention:
        if isinstance(layer, cls) and layer.dropout and has_stock_call(layer):
            methods = COMPUTE, "_masked_softmax"
            return all(getattr(type(layer), name) is getattr(cls, name) for name in methods)
    return False


def dropout_layer(layer: keras.Layer) -> keras.layers.Dropout:
    return layer._dropout_layer


def returns_scores(layer: keras.Layer, arguments: dict[str, Any]) -> bool:
    """Says whether the running call must return its attention scores.

    Some layers get that as an argument, and others store it in an attribute before they attend.
    """
    noted = contract.once_made(layer, "_return_attention_scores")
    return bool(arguments.get("return_attention_scores") or noted)


def masked_score(dtype: Any) -> float:
    """Returns what Keras's `Softmax` layer puts in the place of a masked score."""
    return -3e4 if formats.dtype_name(dtype) == "float16" else -1e9


def asks_for_a_kernel(layer: keras.Layer) -> bool:
    """Says whether the layer is a KerasHub layer that asks for a fused kernel before using one."""
    module = _module_of(layer)
    is_from_hub = module is not None and module.__name__.startswith("keras_hub.")
    return is_from_hub and hasattr(module, _QUESTIONS[0])


def spells_out_needlessly(layer: keras.Layer, key: Any) -> bool:
    """Says whether a KerasHub layer would spell out attention that the fused function can do.

    A sliding window decides the cases:

    - Gemma's layers put the window into the mask first, so the fused function is right for them.
    - Qwen's layers apply the window only when they spell the attention out. They must go on doing
      that, unless the window is so large that it hides no key.
    """
    own_question = contract.once_made(layer, "_use_fused_attention_op")
    if (own_question or getattr(_module_of(layer), _QUESTIONS[0]))():
        return False
    window = getattr(layer, "sliding_window_size", None)
    has_window = window and getattr(layer, "use_sliding_window_attention", True)
    if not has_window or _module_of(layer).__name__.startswith("keras_hub.src.models.gemma"):
        return True
    return key.shape[1] is not None and key.shape[1] <= window


def claiming_a_fused_kernel(layer: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """Tells a KerasHub layer, in this thread and for one block, that there is a fused kernel.

    The layer may still avoid the fused function for other reasons, such as a soft cap or dropout.
    """
    module = _module_of(layer)
    asked = [name for name in _QUESTIONS if hasattr(module, name)]
    return for_this_thread(module, **dict.fromkeys(asked, lambda: True))


def _module_of(layer: keras.Layer) -> Any:
    """Returns the module that defines the layer's `_compute_attention`, or None if it has none."""
    method = getattr(type(layer), COMPUTE, None)
    return sys.modules.get(getattr(method, "__module__", ""))
