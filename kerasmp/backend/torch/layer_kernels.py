"""Implements `LayerKernels` with PyTorch's kernels."""

import functools
import itertools
from typing import Any, final

import torch
from torch.nn import functional

from kerasmp._internal import cpu
from kerasmp.backend.interfaces.layer_kernels import Backward, Forward, LayerKernels, Normalized
from kerasmp.backend.interfaces.ops import Tensor
from kerasmp.backend.interfaces.training import Results, Tensors
from kerasmp.backend.slicing import as_on_a_cpu
from kerasmp.backend.torch import private

# On a CPU, the group norm takes the variance as a difference of two means. From this ratio of the
# mean to the deviation on, that loses more digits than the rounding of a 16-bit result.
_LARGEST_MEAN = 16


@final
class TorchLayerKernels(LayerKernels):
    always_fuses_attention = True

    def is_compiling(self) -> bool:
        return torch.compiler.is_compiling()

    def allows_own_backward(self) -> bool:
        return not (self.is_compiling() or private.is_under_function_transform())

    def with_short_backward(
        self, forward: Forward, backward: Backward, tensors: Tensors, constants: Tensors
    ) -> Tensors:
        return list(_WithShortBackward.apply(forward, backward, constants, *tensors))

    def batch_norm(
        self, x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float
    ) -> Normalized | None:
        count = x.numel() // x.shape[-1]
        if count < 2 or not _takes_float32_weights(x):
            return None
        # With a momentum of 1, these receive the batch's mean and its unbiased variance.
        mean = torch.zeros_like(gamma)
        variance = torch.zeros_like(gamma)
        outputs = functional.batch_norm(
            _channels_second(x), mean, variance, gamma, beta, True, 1.0, epsilon
        )
        return Normalized(_shaped_like(outputs, x), mean, variance * ((count - 1) / count))

    def frozen_batch_norm(
        self, x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor, epsilon: float
    ) -> Tensor | None:
        if not _takes_float32_weights(x):
            return None
        # The kernel keeps the statistics, and the same layer may update them before the backward
        # pass, as a discriminator's does.
        statistics = mean.detach().clone(), variance.detach().clone()
        outputs = functional.batch_norm(_channels_second(x), *statistics, gamma, beta, eps=epsilon)
        return _shaped_like(outputs, x)

    def group_norm(
        self, x: Tensor, groups: int, gamma: Tensor, beta: Tensor, epsilon: float
    ) -> Tensor | None:
        # CUDA's kernel keeps its statistics in 16 bits, so it is not used.
        if not _is_on_a_cpu(x):
            return None
        images = _channels_second(x)
        outputs, mean, scale = torch.native_group_norm(
            images, gamma, beta, *images.shape[:3], groups, epsilon
        )
        if private.has_values(x) and (mean * scale).abs().max() > _LARGEST_MEAN:
            return None
        return _shaped_like(outputs, x)

    def layer_norm(self, x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor | None:
        if x.dtype is torch.float32 or not _is_on_a_cpu(x):
            return functional.layer_norm(
                x, gamma.shape, gamma.to(x.dtype), beta.to(x.dtype), epsilon
            )

        def forward(tensors: Tensors, _: Tensors) -> Results:
            x, gamma, beta = tensors
            outputs, *statistics = torch.native_layer_norm(x, gamma.shape, gamma, beta, epsilon)
            return [outputs], statistics

        def backward(tensors: Tensors, _: Tensors, statistics: Tensors, grads: Tensors) -> Tensors:
            # Given 16 bits, the CPU's kernel would sum the weights' gradients in 16 bits.
            x, gamma, beta = tensors
            wanted = [True, True, True]
            of_x, *of_weights = torch.ops.aten.native_layer_norm_backward(
                grads[0].float(), x.float(), gamma.shape, *statistics, gamma, beta, wanted
            )
            return [of_x.to(x.dtype), *of_weights]

        return self.with_short_backward(forward, backward, [x.contiguous(), gamma, beta], [])[0]

    def rms_norm(self, x: Tensor, gamma: Tensor, epsilon: float) -> Tensor | None:
        # On a CPU, and before PyTorch 2.9, this function is not a kernel but several float32 ops.
        if _is_on_a_cpu(x) or torch.__version__ < "2.9":
            return None
        return functional.rms_norm(x, gamma.shape, gamma.to(x.dtype), epsilon)

    def lstm(self, x: Tensor, states: Tensors, weights: Tensors) -> Results | None:
        # Without oneDNN, PyTorch would add up the weights' gradients of all steps in 16 bits.
        has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
        if not (x.is_cpu and x.dtype is torch.bfloat16 and has_onednn and has_bfloat16()):
            return None
        kernel, recurrent_kernel, *bias = weights
        parameters = [kernel.T.contiguous(), recurrent_kernel.T.contiguous()]
        if bias:
            parameters += [bias[0], torch.zeros_like(bias[0])]
        outputs, hidden, carry = torch.lstm(
            x.contiguous(),
            [state[None] for state in states],
            parameters,
            has_biases=bool(bias),
            num_layers=1,
            dropout=0.0,
            train=True,
            bidirectional=False,
            batch_first=False,
        )
        return [outputs], [hidden[0], carry[0]]

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, causal: bool, rate: float
    ) -> Tensor | None:
        if mask is not None:  # Some of the kernels give NaN to a query that sees no key.
            mask = mask | ~mask.any(-1, keepdim=True)
        query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
        outputs = functional.scaled_dot_product_attention(query, key, value, mask, rate, causal)
        return outputs.transpose(1, 2)


class _WithShortBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, forward: Forward, backward: Backward, constants: Tensors, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        results, kept = forward(list(tensors), constants)
        context.save_for_backward(*tensors, *constants, *kept)
        context.functions = forward, backward
        context.counts = len(tensors), len(constants), len(kept)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Any, ...]:
        forward, backward = context.functions
        saved = iter(context.saved_tensors)
        tensors, constants, kept = (list(itertools.islice(saved, n)) for n in context.counts)
        # For a second derivative, the kept tensors are computed again so that autograd sees them.
        if torch.is_grad_enabled() and kept:
            _, kept = forward(tensors, constants)
        return None, None, None, *backward(tensors, constants, kept, list(grads))


def _channels_second(x: Tensor) -> Tensor:
    """Returns `x` as images of width 1 with the channels second, keeping its layout in memory.

    A kernel's result then has the layout that Keras's own ops would give. That matters because a
    later dropout draws its mask in the order of memory.
    """
    images = x.reshape(x.shape[0], -1, 1, x.shape[-1]).movedim(-1, 1)
    is_channels_last = x.stride(-1) == 1
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    return images.contiguous(memory_format=layout)


def _shaped_like(images: Tensor, x: Tensor) -> Tensor:
    return images.movedim(1, -1).reshape(x.shape)


@functools.cache
def has_bfloat16() -> bool:
    return bool(cpu.bfloat16_flags())


def _takes_float32_weights(x: Tensor) -> bool:
    """Says whether batch normalization on this device takes float32 weights with 16-bit inputs."""
    return x.is_cpu or x.is_cuda


def _is_on_a_cpu(x: Tensor) -> bool:
    return as_on_a_cpu(x.is_cpu)


LAYER_KERNELS = TorchLayerKernels()
