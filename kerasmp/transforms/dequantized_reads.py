"""Gives the dequantized weights to model code that reads a quantized layer's kernel or table.

Tied weights and lists of experts do that, as in `matmul(x, self.encoder.kernel)`. Keras would hand
them the integers without their scales. Outside a call, a loss or a training step, the layer behaves
as it does in Keras.
"""

from typing import Any

import keras
from keras.layers import Dense, EinsumDense, Embedding

from kerasmp._keras import quantized, views
from kerasmp._keras.calls import Surroundings
from kerasmp._keras.interception import Stage, intercept
from kerasmp._keras.layers import with_lora_added
from kerasmp._keras.records import note, record_of
from kerasmp._keras.variables import as_autocast, open_scopes


def install() -> None:
    """Turns this on for every quantized layer whose product kerasmp computes."""
    for cls, name in (Dense, "kernel"), (EinsumDense, "kernel"), (Embedding, "embeddings"):
        intercept(cls, name, Stage.PRODUCT, _read)


def _read(proceed: Any, layer: keras.Layer) -> Any:
    """Gives any code outside a quantized layer the dequantized kernel, in place of the integers."""
    if not (record_of(layer).is_factored and layer.quantization_mode):
        return proceed(layer)
    scopes = open_scopes()
    is_read_by_others = scopes[-1] is not layer if scopes else views.current() is not None
    if not is_read_by_others:
        return proceed(layer)
    # Plain Keras would compute with the integers here, so the saved file must not load without
    # kerasmp.
    note(layer, is_read_directly=True)
    # The scales are read in float32, since they may overflow or vanish in float16.
    with Surroundings(with_policy=False).entered():
        if isinstance(layer, Embedding):
            table = quantized.table_of(layer, reverse=False)
            weights = quantized.float32_rows(layer, table, slice(None))
        else:
            weights = quantized.float32_kernel(layer)
        weights = with_lora_added(layer, weights)
    return as_autocast(weights)
