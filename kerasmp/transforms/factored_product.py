"""Computes the products of layers with LoRA or with int8 or int4 weights, in Keras's place.

LoRA is computed in factors, as `x @ W + (x @ A) @ B`. Keras adds `A @ B` to the kernel first. That
takes a sum and a gradient of the kernel's size, and in 16 bits it rounds small updates away.

A quantized layer computes what a float layer with the dequantized weights would. The weights are
dequantized in float32 for each product, and again in the backward pass, so that nothing keeps them.
Keras also quantizes the inputs of some such layers, which overflows float16 and spoils the gradient
of a tied head.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops
from keras.layers import Dense, EinsumDense, Embedding

from kerasmp._keras import quantized
from kerasmp._keras.calls import Surroundings, attach_mask
from kerasmp._keras.layers import own_statistics
from kerasmp._keras.stock_layers import einsum_axes, is_reverse_call
from kerasmp.backend import Tensor, inspector, trainer
from kerasmp.backend.interfaces.training import Results, Tensors
from kerasmp.transforms import second_run
from kerasmp.transforms.second_run import Weights

# A vocabulary's table is dequantized in parts of this size, since it is far larger than any other
# kernel.
_ELEMENTS_AT_ONCE = 2**25


@trainer.as_written
def call(
    proceed: Callable[..., Any], layer: keras.Layer, /, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    if not inspector.is_dense(inputs):
        return proceed(layer, inputs, *args, **kwargs)
    if isinstance(layer, Embedding):
        is_reverse = hasattr(layer, "tie_weights") and is_reverse_call(args, kwargs)
        return _logits(layer, inputs) if is_reverse else _lookup(layer, inputs)
    if isinstance(layer, EinsumDense) and not _has_factors(layer.equation):
        return proceed(layer, inputs, *args, **kwargs)
    result = _product(layer, inputs)
    if layer.bias is not None:
        result = ops.add(result, layer.bias)
    return result if layer.activation is None else layer.activation(result)


def _has_factors(equation: str) -> bool:
    """Says whether LoRA's factors can be applied one after the other for this einsum equation.

    That needs the kernel's last axis, which the second factor has, to be the result's last axis.
    """
    given, kernel, result = einsum_axes(equation)
    return (
        kernel[-1] == result[-1] and kernel[-1] not in given and set(given) <= set(kernel + result)
    )


def _product(layer: Dense | EinsumDense, x: Tensor) -> Tensor:
    """Multiplies `x` by a layer's kernel, which may be quantized, and adds LoRA's term."""
    dtype = layer.compute_dtype
    given, kernel, result = einsum_axes(getattr(layer, "equation", ",->"))

    def times(x: Tensor, weights: Any) -> Tensor:
        weights = ops.cast(weights, dtype)
        return ops.einsum(layer.equation, x, weights) if kernel else ops.matmul(x, weights)

    def back(grad: Tensor) -> Tensor:
        weights = ops.cast(quantized.float32_kernel(layer), dtype)
        if kernel:
            return ops.einsum(f"{result},{kernel}->{given}", grad, weights)
        return ops.matmul(grad, ops.transpose(weights))

    x = ops.cast(x, dtype)
    if layer.quantization_mode:
        y = _linear(layer, x, lambda x: times(x, quantized.float32_kernel(layer)), back)
    else:
        y = times(x, quantized.kernel_under_lora(layer))
    if not layer.lora_enabled:
        return y
    return _with_lora(layer, y, times(x, layer.lora_kernel_a), layer.lora_kernel_b)


def _lookup(layer: Embedding, tokens: Tensor) -> Tensor:
    """Looks up an embedding's rows, dequantizes only those, and adds LoRA's term."""
    mask = Embedding.compute_mask(layer, tokens)
    tokens = ops.cast(tokens, "int32")
    if layer.quantization_mode:
        with Surroundings(with_policy=False).entered():
            rows = quantized.float32_rows(
                layer, quantized.table_of(layer, reverse=False), ops.ravel(tokens)
            )
        rows = ops.reshape(rows, (*ops.shape(tokens), layer.output_dim))
    else:
        rows = ops.take(quantized.kernel_under_lora(layer), tokens, axis=0)
    rows = ops.cast(rows, layer.compute_dtype)
    if layer.lora_enabled:
        rows = _with_lora(
            layer, rows, ops.take(layer.lora_embeddings_a, tokens, 0), layer.lora_embeddings_b
        )
    if mask is not None:
        attach_mask(rows, mask)
    return rows


def _logits(layer: Embedding, x: Tensor) -> Tensor:
    """Multiplies `x` by a reversed embedding's table, which is dequantized in parts."""
    dtype = layer.reverse_dtype or layer.compute_dtype
    x = ops.cast(x, dtype)
    count = max(_ELEMENTS_AT_ONCE // layer.output_dim, 1)
    parts = [slice(start, start + count) for start in range(0, layer.input_dim, count)]

    def rows(part: slice) -> Tensor:
        return ops.cast(
            quantized.float32_rows(layer, quantized.table_of(layer, reverse=True), part), dtype
        )

    def forward(x: Tensor) -> Tensor:
        return _joined([ops.matmul(x, ops.transpose(rows(part))) for part in parts])

    def back(grad: Tensor) -> Tensor:
        terms = (ops.cast(ops.matmul(grad[..., part], rows(part)), "float32") for part in parts)
        return ops.cast(sum(terms), dtype)

    if layer.quantization_mode:
        y = _linear(layer, x, forward, back)
    elif layer.tie_weights:
        y = ops.matmul(x, ops.transpose(ops.cast(quantized.kernel_under_lora(layer), dtype)))
    else:
        y = ops.matmul(x, ops.cast(layer.reverse_embeddings, dtype))
    if layer.lora_enabled and layer.tie_weights:
        first = ops.matmul(x, ops.transpose(ops.cast(layer.lora_embeddings_b, dtype)))
        y = _with_lora(layer, y, first, ops.transpose(layer.lora_embeddings_a))
    cap = layer.logit_soft_cap
    return y if cap is None else ops.tanh(y / cap) * cap


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else ops.concatenate(parts, -1)


def _with_lora(layer: keras.Layer, y: Tensor, first: Tensor, factor: Any) -> Tensor:
    """Adds LoRA's update to `y`. `first` is the input times the first factor."""
    first = ops.cast(first, y.dtype) * (layer.lora_alpha / layer.lora_rank)
    return y + ops.matmul(first, ops.cast(factor, y.dtype))


def _linear(
    layer: keras.Layer,
    x: Tensor,
    function: Callable[[Tensor], Tensor],
    transposed: Callable[[Tensor], Tensor],
) -> Tensor:
    """Applies a linear function of a quantized layer's weights, keeping only their integers.

    `transposed` is the function's backward pass, which dequantizes the weights again.
    """
    stored: Tensors = []
    weights = Weights(own_statistics(layer), stored, stored)
    # The scales are read in float32, since they may overflow or vanish in float16.
    surroundings = Surroundings(with_policy=False)

    def run(function: Callable[[Tensor], Tensor], tensor: Tensor, stored: Tensors) -> Tensors:
        with surroundings.entered(), weights.scope(stored, stored, {}):
            return [function(tensor)]

    def forward(tensors: Tensors, stored: Tensors) -> Results:
        return run(function, tensors[0], stored), []

    def backward(_: Tensors, stored: Tensors, grads: Tensors) -> Tensors:
        return run(transposed, grads[0], stored)

    if not second_run.is_wanted():
        return forward([x], stored)[0][0]
    return trainer.with_backward(forward, backward, [x], stored, keeps_tensors=False)[0][0]
