"""Declares what a framework offers the fast layers: kernels, a compiler and backward passes.

A method that offers a kernel returns None if the framework has none for those arguments. The fast
layer then computes the result itself.
"""

import abc
import contextlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import keras

from kerasmp._keras.interception import Transform
from kerasmp.backend.interfaces.inspection import Context
from kerasmp.backend.interfaces.ops import Tensor
from kerasmp.backend.interfaces.training import Results, Tensors

# A forward pass takes float tensors, and tensors that get no gradient. It returns its results, and
# the further tensors that its backward pass needs.
Forward = Callable[[Tensors, Tensors], Results]
# A backward pass takes the forward pass's two lists, those further tensors, and the gradients of
# the results. It returns the gradients of the float tensors.
Backward = Callable[[Tensors, Tensors, Tensors, Tensors], Tensors]
# A row function takes tensors that share their first axis, other tensors, and Python values. It
# returns tensors with that first axis, and others. Additional rows of zeros must not change its
# results for the other rows.
RowFunction = Callable[[Tensors, Tensors, Any], Results]


class Normalized(NamedTuple):
    """Holds the outputs of batch normalization in training, and the batch's biased statistics."""

    outputs: Tensor
    mean: Tensor
    variance: Tensor


class LayerKernels(abc.ABC):
    """Offers the kernels.

    `kerasmp.backend.layer_kernels` is the instance for the framework.

    The norms take their channels in the last axis, and `gamma` and `beta` as float32 vectors.

    Attributes:
        always_fuses_attention: Whether `dot_product_attention` has a fused kernel on any device.
        breaks_float16_attention: Whether float16 attention needs `compilable_attention`.
        can_compile: Whether `compiled` ever does more than call its function.
        masked_rnn_starts_with_state: Whether Keras's loop returns the initial state for the masked
            steps at a sequence's start. Otherwise it returns zeros.
    """

    always_fuses_attention = False
    breaks_float16_attention = False
    can_compile = False
    masked_rnn_starts_with_state = False

    @abc.abstractmethod
    def is_compiling(self) -> bool:
        """Says whether a compiler will fuse the ops that are called now."""

    def allows_own_backward(self) -> bool:
        """Says whether `with_short_backward` works here. Forward-mode gradients rule it out."""
        return True

    @abc.abstractmethod
    def with_short_backward(
        self, forward: Forward, backward: Backward, tensors: Tensors, constants: Tensors
    ) -> Tensors:
        """Returns the results of `forward`, whose gradients will come from `backward`.

        Neither function may close over a tensor. Second derivatives are right too, if both are made
        of differentiable ops. Unlike `Training.with_backward`, it leaves the order of the ops to
        the compiler, and `backward` gets what `forward` has kept.
        """

    def would_compile(self, rows: Tensor) -> bool:
        """Says whether `compiled` would make a program for a tensor like this one."""
        return False

    def compiled(
        self, function: RowFunction, rows: Tensors, others: Tensors, settings: Hashable
    ) -> Results:
        """Calls a function that depends on its arguments alone, as one program where that pays."""
        return function(rows, others, settings)

    def batch_norm(
        self, x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float
    ) -> Normalized | None:
        """Normalizes each channel by the batch's statistics."""
        return None

    def frozen_batch_norm(
        self, x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor, epsilon: float
    ) -> Tensor | None:
        """Normalizes each channel by the given statistics."""
        return None

    def group_norm(
        self, x: Tensor, groups: int, gamma: Tensor, beta: Tensor, epsilon: float
    ) -> Tensor | None:
        """Normalizes each group of channels in each sample."""
        return None

    def layer_norm(self, x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor | None:
        """Normalizes each row of a matrix."""
        return None

    def rms_norm(self, x: Tensor, gamma: Tensor, epsilon: float) -> Tensor | None:
        """Divides each row of a matrix by its root mean square."""
        return None

    def lstm(self, x: Tensor, states: Tensors, weights: Tensors) -> Results | None:
        """Runs an LSTM with tanh and sigmoid over `x`, whose first axis is time.

        The weights are those of a Keras cell. It returns a list with all outputs, and the states.
        """
        return None

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, causal: bool, rate: float
    ) -> Tensor | None:
        """Attends with dropout, in the layout of `keras.ops.dot_product_attention`.

        The mask may be None. A query that sees no key gets some finite result.
        """
        return None

    def fuses_attention(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, mask: Tensor
    ) -> bool:
        """Says whether Keras's `dot_product_attention` would give these tensors a fused kernel."""
        return self.always_fuses_attention

    def compilable_attention(self) -> Context:
        """Widens this thread's float16 attention where it would not compile, for one block."""
        return contextlib.nullcontext()

    def zeros_after(self, earlier: Tensor, shape: Any, dtype: Any) -> Tensor:
        """Returns zeros that are not made before `earlier` is.

        XLA would otherwise make the zeros of all layers at the start of the step.
        """
        return keras.ops.zeros(shape, dtype)

    def with_fast_products(self) -> Transform | None:
        """Returns a transform of `train_step` that speeds up its products, if there is one."""
        return None
