"""Sums the gradient of an embedding's 16-bit table in float32 where ids repeat.

XLA adds each entry to the 16-bit sum, on a GPU too, and that stops growing once it is some hundred
times an entry. So each row's sum goes to one of its entries first, and zeros to the others.
"""

import gc
from collections.abc import Sequence
from typing import Any

import jax
import keras
from jax import numpy as jnp

from kerasmp._internal import formats
from kerasmp._internal.keras_private.layers import own_weights
from kerasmp._internal.patching import wrap_call


def sum_in_float32(variables: Sequence[keras.Variable]) -> None:
    """Shadows the `call` of each `Embedding` whose 16-bit table is among these variables."""
    tables = {id(v) for v in variables if v.name == "embeddings" and formats.is_16_bit(v.dtype)}
    # A variable does not know its layer, and in a custom loop nothing else does.
    for layer in gc.get_objects() if tables else ():
        is_ours = issubclass(type(layer), keras.layers.Embedding)
        if is_ours and not tables.isdisjoint(map(id, own_weights(layer))):
            wrap_call(layer, _summing_in_float32)


def _summing_in_float32(
    _layer: keras.Layer, call: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    rows = call(inputs, *args, **kwargs)
    # A tied embedding is also called in reverse, for the logits.
    is_lookup = isinstance(rows, jax.core.Tracer) and rows.shape[:-1] == jnp.shape(inputs)
    return _looked_up(rows, jnp.asarray(inputs, "int32")) if is_lookup else rows


def _summed(ids: Any, grad: Any) -> tuple[Any, None]:
    ids, entries = ids.ravel(), grad.reshape(ids.size, grad.shape[-1]).astype("float32")
    places = jnp.argsort(ids)
    firsts = places[jnp.searchsorted(ids[places], ids, method="scan_unrolled")]
    sums = jax.ops.segment_sum(entries, firsts, ids.size)
    return sums.astype(grad.dtype).reshape(grad.shape), None


_looked_up = jax.custom_vjp(lambda rows, _ids: rows)
_looked_up.defvjp(lambda rows, ids: (rows, ids), _summed)
