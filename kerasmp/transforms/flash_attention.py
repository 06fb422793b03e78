"""Lets an attention layer that was made with `flash_attention=True` run in float32.

The flash kernels take only 16 bits, and such a layer raises if they cannot run. But the layer is
float32 in validation, in the guard's reference run, and after a cure.
"""

from collections.abc import Callable
from typing import Any

import keras

from kerasmp._internal import formats
from kerasmp._keras.layers import without_flash_attention


def call(proceed: Callable[..., Any], layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
    if not formats.is_16_bit(layer.compute_dtype):
        layer = without_flash_attention(layer)
    return proceed(layer, *args, **kwargs)
