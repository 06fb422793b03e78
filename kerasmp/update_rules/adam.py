"""Keras's Adam as pure functions, for the optimizers that store its moments their own way."""

from typing import Any

from keras import ops


def moments(grad: Any, m: Any, v: Any, beta_1: float, beta_2: float) -> tuple[Any, Any]:
    """The moving averages of the gradient and of its square."""
    return m + (grad - m) * (1 - beta_1), v + (grad * grad - v) * (1 - beta_2)


def step_size(learning_rate: Any, step: Any, beta_1: float, beta_2: float) -> Any:
    """The learning rate with the bias correction of the `step`-th update, counted from 1."""
    return learning_rate * ops.sqrt(1 - beta_2**step) / (1 - beta_1**step)
