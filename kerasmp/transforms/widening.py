"""Lets a large output layer keep its 16-bit product, and hand on a float32 result.

Its activation, such as a vocabulary's softmax, is computed after the widening.
"""

from collections.abc import Callable
from typing import Any

import keras

from kerasmp._internal import formats
from kerasmp._keras.interception import variant
from kerasmp._keras.stock_layers import has_stock_call, has_stock_product, is_reverse_call
from kerasmp.backend import structures


def is_possible(layer: keras.Layer) -> bool:
    """Whether it is known to end in one product and perhaps an activation."""
    return has_stock_product(layer) or (has_stock_call(layer) and hasattr(layer, "kernel_size"))


def call(proceed: Callable[..., Any], layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
    # A tied embedding is also called for its rows, which are no output.
    if hasattr(layer, "reverse_dtype") and not is_reverse_call(args[1:], kwargs):
        return proceed(layer, *args, **kwargs)
    if (activation := getattr(layer, "activation", None)) is not None:
        layer = variant(layer, activation=lambda product: activation(formats.to_float32(product)))
    return structures.map_floats(formats.to_float32, proceed(layer, *args, **kwargs))
