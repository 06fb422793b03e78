"""Changes `jax.nn.dot_product_attention` in 16 bits, to compile it and to save memory.

For float16 products, JAX asks XLA for an algorithm that is not always there. A GPU has it only for
matrices, and a single query, as in each step of `generate`, is a vector. A CPU does not have it at
all in JAX 0.10. In those cases the attention is computed in float32.

Without flash attention, as on a T4, a block's largest tensors are those of tokens by tokens. The
forward pass rounds the probabilities to 16 bits anyway, and the softmax's gradient needs nothing
else. So a recomputed block keeps those probabilities, and not its float32 scores.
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
    # Without the barrier, XLA would skip the rounding and keep the scores after all.
    result = jax.lax.optimization_barrier(_softmax(scores, axis, dtype))
    return result, result


def _backward(axis: int, _dtype: Any, result: Any, grad: Any) -> tuple[Any]:
    result = result.astype("float32")
    grad = grad.astype("float32")
    # Once rounded, the probabilities no longer add up to 1.
    mean = (result * grad).sum(axis, keepdims=True) / result.sum(axis, keepdims=True)
    return (result * (grad - mean),)


_softmax.defvjp(_keeping_result, _backward)
