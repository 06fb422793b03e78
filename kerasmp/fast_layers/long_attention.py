"""Has a model's long attention run in blocks, where the device has no fused kernel for it.

While the model trains, is evaluated or generates, this thread's `dot_product_attention` is
intercepted. Each block is computed by the framework's own function, so only the order of some sums
changes.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from kerasmp._keras import attention as stock
from kerasmp._keras import running
from kerasmp._keras.interception import Stage
from kerasmp.backend import Tensor, layer_kernels
from kerasmp.fast_layers import attention_blocks
from kerasmp.fast_layers.attention_blocks import Operands, may_be_long, with_four_axes
from kerasmp.fast_layers.attention_dropout import without_empty_rows
from kerasmp.fast_layers.conditions import is_in_linear_memory, is_plain

Proceed = Callable[..., Any]


@contextlib.contextmanager
def in_linear_memory() -> Iterator[None]:
    """Has this thread's long attention run in blocks, for the length of a `with` block."""
    with contextlib.ExitStack() as stack:
        if not running.IN_LINEAR_MEMORY.get():
            stack.enter_context(running.setting(running.IN_LINEAR_MEMORY, True))
            stack.enter_context(layer_kernels.compilable_attention())
            if not layer_kernels.always_fuses_attention:
                stack.enter_context(stock.around_function(Stage.FAST, _in_blocks))
        yield


def take_fused_path(proceed: Proceed, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
    """Has one of KerasHub's layers call `dot_product_attention`, if its sequence is long.

    Those layers ask first whether the device has a fused kernel, and otherwise spell it out.
    """
    if not (layer_kernels.allows_own_backward() and is_in_linear_memory()):
        return proceed(layer, *args, **kwargs)
    query, key = [*args, *kwargs.values()][:2]
    has_heads = all(is_plain(tensor) and tensor.ndim == 4 for tensor in (query, key))
    if not (has_heads and may_be_long(query, key) and stock.spells_out_needlessly(layer, key)):
        return proceed(layer, *args, **kwargs)
    with (
        stock.claiming_a_fused_kernel(layer),
        stock.around_function(Stage.FLASH, _as_if_spelled_out),
    ):
        return proceed(layer, *args, **kwargs)


def _as_if_spelled_out(proceed: Proceed, module: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """Has `dot_product_attention` match a KerasHub layer's own code in two details.

    - A query that may see no key gets zeros. The function would give it the mean of the values.
    - One head of keys can serve several heads of queries. On TensorFlow the function cannot do
      that, so the keys and values are repeated.
    """
    given = _arguments(args, kwargs)
    repeats = given["query"].shape[2] // given["key"].shape[2]
    if repeats > 1:
        given |= {name: ops.repeat(given[name], repeats, 2) for name in ("key", "value")}
    return without_empty_rows(proceed(module, **given), with_four_axes(given.get("mask")))


def _in_blocks(proceed: Proceed, module: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """Runs a call of `dot_product_attention` in blocks of queries, where that saves memory.

    The call passes on to Keras if the sequence is short, if a fused kernel would take it, or if the
    kind of differentiation allows no backward pass of our own.
    """
    options = _arguments(args, kwargs)
    given = {name: options.pop(name, None) for name in ("query", "key", "value", "bias", "mask")}
    tensors = {name: ops.convert_to_tensor(x) for name, x in given.items() if x is not None}
    query, key, value, bias, mask = Operands(**tensors)[:5]
    has_known_axes = all(tensor.ndim is not None for tensor in tensors.values())
    if not (has_known_axes and query.ndim == key.ndim == 4 and may_be_long(query, key)):
        return proceed(module, *args, **kwargs)
    is_fused = options.get("flash_attention")
    if is_fused is None:
        is_fused = layer_kernels.fuses_attention(query, key, value, bias, mask)
    if is_fused or not layer_kernels.allows_own_backward():
        return proceed(module, *args, **kwargs)

    is_causal = bool(options.pop("is_causal", False))
    if bias is not None:
        bias = with_four_axes(bias)
        # The unknown axis may turn out to have length 1, which could not be cut into blocks.
        if bias.shape[2] is None:
            batch, heads, _, keys = ops.shape(bias)
            bias = ops.broadcast_to(bias, (batch, heads, ops.shape(query)[1], keys))
    dtype = keras.backend.result_type(query.dtype, key.dtype, value.dtype)
    query, key, value = (ops.cast(tensor, dtype) for tensor in (query, key, value))
    scale = options.get("scale")
    if ops.is_tensor(scale) or isinstance(scale, keras.Variable):
        # The scale is multiplied into the query. A block may use no tensors but its operands, so a
        # trained scale would otherwise get no gradient.
        query = ops.cast(ops.cast(query, "float32") * ops.cast(scale, "float32"), dtype)
        options["scale"] = 1.0
    operands = Operands(query, key, value, bias, with_four_axes(mask))
    call = functools.partial(proceed, module, **options | {"flash_attention": False})
    return attention_blocks.in_blocks(lambda block: call(*block[:5]), operands, is_causal)


def _arguments(args: Any, kwargs: Any) -> dict[str, Any]:
    """Returns the arguments of `dot_product_attention` by their names."""
    return inspect.signature(ops.dot_product_attention).bind(*args, **kwargs).arguments
