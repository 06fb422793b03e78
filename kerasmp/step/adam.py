"""Keras's Adam as pure functions, for the fused kernels and the optimizers with less state."""

from typing import Any

from keras import ops


def moments(grad: Any, m: Any, v: Any, share_1: Any, share_2: Any) -> tuple[Any, Any]:
    """The moving averages of the gradient and of its square. A share is `1 - beta`."""
    return m + (grad - m) * share_1, v + (grad * grad - v) * share_2


def step_size(learning_rate: Any, step: Any, beta_1: float, beta_2: float) -> Any:
    """The learning rate with the bias correction of the `step`-th update, counted from 1."""
    return learning_rate * ops.sqrt(1 - beta_2**step) / (1 - beta_1**step)
