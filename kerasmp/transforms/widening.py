"""Casts a layer's result where the code that reads it computes in another dtype.

There are two uses. A large output layer keeps its 16-bit product, while its activation, such as a
vocabulary's softmax, is computed in float32. And any layer can hand its parent's code a result in
the parent's dtype.
"""

from collections.abc import Callable
from typing import Any

import keras

from kerasmp._internal import formats
from kerasmp._keras.interception import variant
from kerasmp._keras.stock_layers import has_stock_call, has_stock_product, is_reverse_call
from kerasmp._keras.variables import without_autocast
from kerasmp._keras.views import precision_of
from kerasmp.backend import Tensor, structures


def is_possible(layer: keras.Layer) -> bool:
    """Says whether a layer is known to end in one product, and perhaps an activation."""
    return has_stock_product(layer) or (has_stock_call(layer) and hasattr(layer, "kernel_size"))


def call(proceed: Callable[..., Any], layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
    precision = precision_of(layer)
    dtype = precision.result_dtype
    if not precision.widens_result:
        result = proceed(layer, *args, **kwargs)
    elif hasattr(layer, "reverse_dtype") and not is_reverse_call(args[1:], kwargs):
        # A tied embedding is also called to look up rows, which are not an output. It must look
        # them up in the float32 table, or else the whole table and its gradient would be cast.
        with without_autocast():
            result = proceed(layer, *args, **kwargs)
    else:
        dtype = "float32"
        result = proceed(_with_only_its_product_narrow(layer), *args, **kwargs)
    if dtype is None:
        return result
    return structures.map_floats(lambda tensor: _cast(tensor, dtype), result)


def _with_only_its_product_narrow(layer: keras.Layer) -> keras.Layer:
    if hasattr(layer, "reverse_dtype"):
        # By default, Keras would multiply by the float32 table. That stays so if the user has set
        # the layer's policy by hand.
        is_planned = precision_of(layer).reason is not None
        return variant(layer, reverse_dtype=layer.compute_dtype) if is_planned else layer
    activation = getattr(layer, "activation", None)
    if activation is None:
        return layer
    return variant(layer, activation=lambda product: activation(formats.to_float32(product)))


def _cast(tensor: Tensor, dtype: str) -> Tensor:
    """Casts a tensor, unless it is float64, which a layer only computes in on purpose."""
    is_ours = formats.dtype_name(tensor.dtype) in formats.FORMATS
    return keras.ops.cast(tensor, dtype) if is_ours else tensor
