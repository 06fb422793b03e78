"""Implements `LayerKernels` for JAX, which needs few kernels since XLA fuses the whole step."""

from typing import Any, final

import jax
import keras

from kerasmp._internal import cpu
from kerasmp._keras import running
from kerasmp._keras.interception import Transform
from kerasmp.backend.interfaces.inspection import Context
from kerasmp.backend.interfaces.layer_kernels import Backward, Forward, LayerKernels
from kerasmp.backend.interfaces.ops import Tensor
from kerasmp.backend.interfaces.training import Tensors
from kerasmp.backend.jax import attention, private, products
from kerasmp.backend.jax.devices import current_device


@final
class JaxLayerKernels(LayerKernels):
    breaks_float16_attention = True
    masked_rnn_starts_with_state = True

    def is_compiling(self) -> bool:
        return True

    def allows_own_backward(self) -> bool:
        return not private.is_in_forward_mode()

    def with_short_backward(
        self, forward: Forward, backward: Backward, tensors: Tensors, constants: Tensors
    ) -> Tensors:
        def first_pass(*given: Tensors) -> Any:
            results, kept = forward(*given)
            return results, (*given, kept)

        def gradients(saved: Any, grads: Tensors) -> tuple[Tensors, None]:
            tensors, constants, kept = saved
            return backward(tensors, constants, kept, grads), None

        function = jax.custom_vjp(lambda tensors, constants: forward(tensors, constants)[0])
        function.defvjp(first_pass, gradients)
        return function(tensors, constants)

    def fuses_attention(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, mask: Tensor
    ) -> bool:
        platform = current_device().platform
        if platform == "cpu" or (platform == "tpu" and isinstance(mask, jax.core.Tracer)):
            return False
        return private.can_use_flash_attention(query, key, value, bias)

    def compilable_attention(self) -> Context:
        return attention.widening_what_cannot_compile()

    def zeros_after(self, earlier: Tensor, shape: Any, dtype: Any) -> Tensor:
        zero, _ = jax.lax.optimization_barrier((jax.numpy.zeros((), dtype), earlier))
        return jax.numpy.broadcast_to(zero, shape)

    def with_fast_products(self) -> Transform | None:
        is_one_cpu = (
            current_device().platform == "cpu" and keras.distribution.distribution() is None
        )
        gains = is_one_cpu and cpu.bfloat16_flags() and products.HAS_KERNEL
        return _with_fast_products if gains else None


def _with_fast_products(proceed: Any, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    def step() -> Any:
        return proceed(model, *args, **kwargs)

    is_compiled = private.is_tracing() and not jax.config.jax_disable_jit
    return products.call(step) if is_compiled and not running.READING.get() else step()


LAYER_KERNELS = JaxLayerKernels()
