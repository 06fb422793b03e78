"""Sums the gradient of an embedding's 16-bit table in float32 where ids repeat.

XLA adds each entry to the 16-bit sum, on a GPU too. That sum stops growing once it is a few hundred
times an entry. So each row's float32 sum goes to one of its entries first, and the other entries
become zeros.

The stage is on the class `Embedding`, for two reasons. When a subclass calls `super().call`, it
then surrounds only the lookup. And it reaches the layers of a custom loop, whose model kerasmp
never sees.
"""

from collections.abc import Sequence
from typing import Any

import jax
import keras
from jax import numpy as jnp

from kerasmp._internal import formats
from kerasmp._keras.interception import Stage, intercept
from kerasmp._keras.quantized import kernel_under_lora
from kerasmp._keras.records import attach, attached


class _SummedTable:
    """Marks a 16-bit table that a wrapped optimizer trains."""


def sum_in_float32(variables: Sequence[keras.Variable]) -> None:
    for variable in variables:
        if variable.name == "embeddings" and formats.is_16_bit(variable.dtype):
            attach(variable, _SummedTable())
            intercept(keras.layers.Embedding, "call", Stage.SUM_LOOKUP, _look_up)


def _look_up(proceed: Any, layer: keras.layers.Embedding, /, inputs: Any) -> Any:
    rows = proceed(layer, inputs)
    table = kernel_under_lora(layer)
    if not isinstance(rows, jax.core.Tracer) or attached(table, _SummedTable) is None:
        return rows
    return _looked_up(rows, jnp.asarray(inputs, "int32"))


def _summed(ids: Any, grad: Any) -> tuple[Any, None]:
    entries = grad.reshape(ids.size, grad.shape[-1]).astype("float32")
    ids = ids.ravel()
    places = jnp.argsort(ids)
    firsts = places[jnp.searchsorted(ids[places], ids, method="scan_unrolled")]
    sums = jax.ops.segment_sum(entries, firsts, ids.size)
    return sums.astype(grad.dtype).reshape(grad.shape), None


_looked_up = jax.custom_vjp(lambda rows, _ids: rows)
_looked_up.defvjp(lambda rows, ids: (rows, ids), _summed)
