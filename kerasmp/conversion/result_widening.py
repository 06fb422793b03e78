"""Lets a large output layer keep its 16-bit product, and hand on a float32 result.

Its activation, such as a vocabulary's softmax, is computed after the widening.
"""

import weakref
from collections.abc import Callable
from typing import Any

import keras

from kerasmp._internal import formats
from kerasmp._internal.patching import patched, wrap_call
from kerasmp._internal.stock_layers import has_stock_call, has_stock_product, is_reverse_call
from kerasmp.tracing import calls

_ON: "weakref.WeakSet[keras.Layer]" = weakref.WeakSet()


def is_on(layer: keras.Layer) -> bool:
    return layer in _ON


def turn(layer: keras.Layer, on: bool) -> None:
    if on:
        wrap_call(layer, _widening)
    (_ON.add if on else _ON.discard)(layer)


def is_possible(layer: keras.Layer) -> bool:
    """Whether it is known to end in one product and perhaps an activation."""
    return has_stock_product(layer) or (has_stock_call(layer) and hasattr(layer, "kernel_size"))


def _widening(layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # A tied embedding is also called for its rows, which are no output.
    is_lookup = hasattr(layer, "reverse_dtype") and not is_reverse_call(args[1:], kwargs)
    if is_lookup or not is_on(layer):
        return call(*args, **kwargs)
    if (activation := getattr(layer, "activation", None)) is None:
        return calls.map_floats(formats.to_float32, call(*args, **kwargs))
    with patched(layer, activation=lambda product: activation(formats.to_float32(product))):
        return call(*args, **kwargs)
