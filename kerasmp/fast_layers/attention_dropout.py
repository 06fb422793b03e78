"""Speeds up `MultiHeadAttention` and `GroupQueryAttention` with dropout.

Keras always spells such attention out. This stage uses the framework's fused kernel if it can.
Otherwise it computes the attention itself, in blocks if the sequence is long.

Either way, the dropout masks differ from those of Keras, which draws a number for each score. Here
each query and each key gets one random odd number. Their product in 32 bits decides whether their
score is dropped. Within a row or a column, those products are independent and uniform. They cost
far less than draws, and the backward pass can compute them again for any block.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kerasmp._keras import attention as stock
from kerasmp._keras import views
from kerasmp.backend import Tensor, layer_kernels
from kerasmp.backend.interfaces.inspection import elements
from kerasmp.backend.interfaces.training import Tensors
from kerasmp.fast_layers import attention_blocks, fusion
from kerasmp.fast_layers.attention_blocks import Operands
from kerasmp.fast_layers.conditions import (
    is_in_16_bit_step,
    is_in_linear_memory,
    is_plain,
    trains_on_a_cpu,
)

# Short attention uses this file's own code from this many scores on. With fewer, most of the time
# goes into starting the ops, and cheaper random numbers would gain nothing.
OWN_FROM = 2**16


def compute_attention(
    proceed: Callable[..., Any], layer: keras.Layer, /, *args: Any, **kwargs: Any
) -> Any:
    """Returns what Keras's method does, with None in the place of the scores."""
    outputs = None
    if layer_kernels.allows_own_backward():
        method = getattr(type(layer), stock.COMPUTE)
        outputs = _attended(layer, inspect.signature(method).bind(layer, *args, **kwargs).arguments)
    return proceed(layer, *args, **kwargs) if outputs is None else (outputs, None)


def _attended(layer: keras.Layer, given: dict[str, Any]) -> Tensor | None:
    """Returns the attention for the method's arguments, or None if Keras should compute it."""
    dropout = stock.dropout_layer(layer)
    rate = dropout.rate if given.get("training") else 0.0
    operands = Operands(given["query"], given["key"], given["value"])
    if rate >= 1 or stock.returns_scores(layer, given) or not _is_usual(operands):
        return None
    is_long = is_in_linear_memory() and attention_blocks.may_be_long(operands.query, operands.key)
    may_be_faster = rate and is_in_16_bit_step(layer) and not _is_trial()
    if not (is_long or may_be_faster):
        return None

    operands = operands._replace(mask=_mask(given.get("attention_mask")))
    is_causal = bool(given.get("use_causal_mask"))
    prefers_own_code = _prefers_own_code(operands)
    # A kernel draws from the framework's own generator, as Keras does for a layer without a seed.
    kernel_may_draw = dropout.seed is None and not _is_trial()
    if not rate or (kernel_may_draw and not prefers_own_code):
        outputs = _by_kernel(operands, is_causal, rate)
        if outputs is not None:
            return outputs
    if not (is_long or prefers_own_code):
        return None

    if rate:
        operands = _with_noise(operands, dropout.seed_generator)
    attend = functools.partial(_attend, rate)
    if is_long:
        return attention_blocks.in_blocks(attend, operands, is_causal)
    return attend(_with_whole_mask(operands, is_causal))


def _is_usual(operands: Operands) -> bool:
    """Says whether the operands are dense tensors with one axis of positions, in one dtype."""
    query, key, value = operands[:3]
    return is_plain(query) and len(query.shape) == 4 and query.dtype == key.dtype == value.dtype


def _is_trial() -> bool:
    """Says whether this run will be compared with a float32 one, and so needs the same masks."""
    view = views.current()
    return view is not None and view.is_trial


def _prefers_own_code(operands: Operands) -> bool:
    """Says whether `_attend` beats the framework's kernel, which a CPU cannot fuse with dropout."""
    scores = elements((*operands.query.shape[:3], operands.key.shape[1]))
    return scores >= OWN_FROM and trains_on_a_cpu()


def _mask(mask: Any) -> Tensor | None:
    """Returns Keras's mask with an axis for the heads."""
    if mask is None:
        return None
    mask = ops.cast(mask, "bool")
    return mask[:, None] if len(mask.shape) == 3 else attention_blocks.with_four_axes(mask)


def _with_whole_mask(operands: Operands, is_causal: bool) -> Operands:
    if not is_causal:
        return operands
    positions = ops.arange(ops.shape(operands.query)[1], dtype="int32")
    return attention_blocks.with_causal_mask(operands, positions)


def _by_kernel(operands: Operands, is_causal: bool, rate: float) -> Tensor | None:
    if operands.mask is not None:
        operands = _with_whole_mask(operands, is_causal)
        is_causal = False
    query, key, value = operands[:3]
    outputs = layer_kernels.attention(query, key, value, operands.mask, is_causal, rate)
    return None if outputs is None else without_empty_rows(outputs, operands.mask)


def without_empty_rows(outputs: Tensor, mask: Tensor | None) -> Tensor:
    """Gives zeros to each query that may see no key, as Keras's `Softmax` layer does."""
    if mask is None:
        return outputs
    sees_a_key = ops.swapaxes(ops.any(mask, -1, keepdims=True), 1, 2)
    return outputs * ops.cast(sees_a_key, outputs.dtype)


def _with_noise(operands: Operands, seeds: keras.random.SeedGenerator) -> Operands:
    def odd_numbers(shape: tuple[Any, ...]) -> Tensor:
        return keras.random.randint(shape, 0, 2**31 - 1, "int32", seeds) * 2 + 1

    batch, queries, heads, _ = ops.shape(operands.query)
    return operands._replace(
        query_noise=odd_numbers((batch, heads, queries, 1)),
        key_noise=odd_numbers((batch, heads, 1, ops.shape(operands.key)[1])),
    )


def _attend(rate: float, operands: Operands) -> Tensor:
    query, key, value = (ops.swapaxes(tensor, 1, 2) for tensor in operands[:3])
    scores = ops.matmul(query * (1 / math.sqrt(query.shape[-1])), ops.swapaxes(key, 2, 3))
    constants = [operands.query_noise, operands.key_noise] if rate else []
    if operands.mask is not None:
        shape = ops.shape(scores)[0], *ops.shape(operands.mask)[1:]
        constants.append(ops.broadcast_to(operands.mask, shape))
    (weights,) = fusion.fused(_weights, [scores], constants, rate)
    outputs = ops.swapaxes(ops.matmul(weights, value), 1, 2)
    return without_empty_rows(outputs * (1 / (1 - rate)), operands.mask)


def _weights(floats: Tensors, constants: Tensors, rate: float) -> Tensors:
    """Returns the softmax of the scores, after dropout.

    The constants are the queries' and the keys' noise if there is dropout, and then any mask.
    """
    (scores,) = floats
    noise_count = 2 if rate else 0
    noise = constants[:noise_count]
    masks = constants[noise_count:]
    for mask in masks:
        scores = ops.where(mask, scores, stock.masked_score(scores.dtype))
    weights = ops.softmax(scores)
    if noise:
        is_kept = noise[0] * noise[1] >= int(rate * 2**32) - 2**31
        weights = weights * ops.cast(is_kept, weights.dtype)
    return [weights]
