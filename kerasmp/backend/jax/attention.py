"""Has 16-bit attention in a recomputed block keep its probabilities, and not its float32 scores.

Without flash attention, as on a T4, those tensors of tokens by tokens are a block's largest. The
forward pass rounds the probabilities to 16 bits anyway, and they are all that the softmax's
gradient needs.
"""

import contextlib
import functools
from typing import Any

import jax

from kerasmp._internal import formats
from kerasmp.backend.jax import private


def narrow_probabilities() -> contextlib.AbstractContextManager[None]:
    def attention(
        proceed: Any, module: Any, /, query: Any, key: Any, *args: Any, **options: Any
    ) -> Any:
        if not formats.is_16_bit(key.dtype):
            return proceed(module, query, key, *args, **options)
        with private.attention_softmax(lambda scores, axis: _softmax(scores, axis, key.dtype)):
            return proceed(module, query, key, *args, **options)

    return private.with_attention(attention)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _softmax(scores: Any, axis: int, dtype: Any) -> Any:
    return jax.nn.softmax(scores, axis).astype(dtype)


def _keeping_result(scores: Any, axis: int, dtype: Any) -> tuple[Any, Any]:
    # XLA would see through the rounding, and go back to the scores.
    result = jax.lax.optimization_barrier(_softmax(scores, axis, dtype))
    return result, result


def _backward(axis: int, _dtype: Any, result: Any, grad: Any) -> tuple[Any]:
    result, grad = result.astype("float32"), grad.astype("float32")
    # Once rounded, the probabilities no longer add up to 1.
    mean = (result * grad).sum(axis, keepdims=True) / result.sum(axis, keepdims=True)
    return (result * (grad - mean),)


_softmax.defvjp(_keeping_result, _backward)
