"""Two changes to `jax.nn.dot_product_attention` in 16 bits: to compile it, and to save memory.

JAX asks XLA for an algorithm of float16 products that a GPU has only for matrices, and a CPU not in
JAX 0.10. One query, as in each step of `generate`, is a vector. Those programs get float32's.

Without flash attention, as on a T4, the tensors of tokens by tokens are a block's largest. The
forward pass rounds the probabilities to 16 bits anyway, and they are all that the softmax's
gradient needs. So a recomputed block keeps them, and not its float32 scores.
"""

import contextlib
import functools
from typing import Any

import jax

from kerasmp._internal import formats
from kerasmp._keras.interception import Stage
from kerasmp.backend.jax import private
from kerasmp.backend.slicing import as_on_a_cpu


def widening_what_cannot_compile() -> contextlib.AbstractContextManager[None]:
    return private.with_attention(Stage.WIDEN_ATTENTION, _widened)


def _widened(
    proceed: Any, module: Any, /, query: Any, key: Any, value: Any, *args: Any, **options: Any
) -> Any:
    is_affected = query.dtype == "float16" and options.get("implementation") != "cudnn"
    if not (is_affected and private.is_tracing()):
        return proceed(module, query, key, value, *args, **options)
    is_vector = 1 in (query.shape[-3], key.shape[-3])
    if not (is_vector or as_on_a_cpu(jax.default_backend() == "cpu")):
        return proceed(module, query, key, value, *args, **options)
    wide = (each.astype("float32") for each in (query, key, value))
    return proceed(module, *wide, *args, **options).astype("float16")


def narrow_probabilities() -> contextlib.AbstractContextManager[None]:
    def attention(
        proceed: Any, module: Any, /, query: Any, key: Any, *args: Any, **options: Any
    ) -> Any:
        if not formats.is_16_bit(key.dtype):
            return proceed(module, query, key, *args, **options)
        with private.attention_softmax(lambda scores, axis: _softmax(scores, axis, key.dtype)):
            return proceed(module, query, key, *args, **options)

    return private.with_attention(Stage.RECOMPUTE, attention)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _softmax(scores: Any, axis: int, dtype: Any) -> Any:
    return jax.nn.softmax(scores, axis).astype(dtype)


def _keeping_result(scores: Any, axis: int, dtype: Any) -> tuple[Any, Any]:
    # XLA would see through the rounding, and go back to the scores.
    result = jax.lax.optimization_barrier(_softmax(scores, axis, dtype))
    return result, result


def _backward(axis: int, _dtype: Any, result: Any, grad: Any) -> tuple[Any]:
    result = result.astype("float32")
    grad = grad.astype("float32")
    # Once rounded, the probabilities no longer add up to 1.
    mean = (result * grad).sum(axis, keepdims=True) / result.sum(axis, keepdims=True)
    return (result * (grad - mean),)


_softmax.defvjp(_keeping_result, _backward)
