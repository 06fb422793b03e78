"""Adafactor where it saves memory, and Adam where it would not."""

import math
from collections.abc import Callable, Sequence
from typing import Any, final

import keras
import tensorflow as tf

from kerasmp import _keras, errors
from kerasmp.update_rules import adam


@final
@keras.saving.register_keras_serializable("kerasmp")
class HybridAdafactor(keras.optimizers.Optimizer):
    """Factored Adafactor, without momentum, for variables of rank 2 and more; Adam for the rest.

    A variable is read as a matrix whose columns are its last axis. At step t, with
    `d = beta_2 * (1 - beta_2**(t - 1)) / (1 - beta_2**t)`:

        rows    = d * rows    + (1 - d) * mean(grad**2 + epsilon, axis=1)
        columns = d * columns + (1 - d) * mean(grad**2 + epsilon, axis=0)
        update  = grad / sqrt(outer(rows, columns) / mean(rows))
        weight -= learning_rate * update / max(1, rms(update) / clip_threshold)

    Args:
        learning_rate: A number or a schedule.
        beta_1: The decay of the momentum, which only the Adam part has.
        beta_2: The decay of the second moments.
        epsilon: Added to the squared gradients of the factored part.
        clip_threshold: The largest root mean square of a factored update.
        adam_epsilon: The Adam part's epsilon.
        **kwargs: The options of every Keras optimizer, such as `global_clipnorm`.
    """

    def __init__(
        self,
        learning_rate: Any = 5e-4,
        *,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-30,
        clip_threshold: float = 1.0,
        adam_epsilon: float = 1e-7,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.beta_1 = 0.0 if beta_1 == 0 else errors.between("beta_1", beta_1, 0, 1)
        self.beta_2 = errors.between("beta_2", beta_2, 0, 1)
        self.epsilon = errors.positive("epsilon", epsilon)
        self.clip_threshold = errors.positive("clip_threshold", clip_threshold)
        self.adam_epsilon = errors.positive("adam_epsilon", adam_epsilon)

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        super().build(variables)
        self._slots = []
        for variable in variables:
            shape = tuple(variable.shape)
            shapes = {"momentum": shape, "velocity": shape}
            if len(shape) >= 2:
                shapes = {"rows": (math.prod(shape[:-1]),), "columns": shape[-1:]}
            self._slots.append(
                [
                    self.add_variable(size, dtype="float32", name=_keras.slot_name(variable, name))
                    for name, size in shapes.items()
                ]
            )

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        slots = self._slots[_keras.slot_index(self, variable)]
        rule: Callable[..., Any] = self._factored if len(variable.shape) >= 2 else self._adam
        change, *values = rule(
            tf.cast(tf.convert_to_tensor(gradient), tf.float32),
            *map(tf.convert_to_tensor, slots),
            tf.cast(learning_rate, tf.float32),
            tf.cast(self.iterations + 1, tf.float32),
        )
        for slot, value in zip(slots, values, strict=True):
            self.assign(slot, value)
        self.assign_sub(variable, tf.reshape(change, variable.shape))

    def _factored(
        self, grad: Any, rows: Any, columns: Any, rate: Any, step: Any
    ) -> tuple[Any, ...]:
        grad = tf.reshape(grad, (rows.shape[0], columns.shape[0]))
        squares = tf.square(grad)
        fresh = (1 - self.beta_2) / -tf.math.expm1(step * math.log(self.beta_2))
        fresh = tf.minimum(fresh, 1.0)
        rows = (1 - fresh) * rows + fresh * (tf.reduce_mean(squares, 1) + self.epsilon)
        columns = (1 - fresh) * columns + fresh * (tf.reduce_mean(squares, 0) + self.epsilon)
        # Roots come first: the product of two moments near epsilon would underflow.
        by_row = tf.sqrt(tf.reduce_mean(rows)) * tf.math.rsqrt(rows)
        update = grad * by_row[:, None] * tf.math.rsqrt(columns)
        excess = tf.maximum(1.0, tf.sqrt(tf.reduce_mean(tf.square(update))) / self.clip_threshold)
        return update * (rate / excess), rows, columns

    def _adam(self, grad: Any, m: Any, v: Any, rate: Any, step: Any) -> tuple[Any, ...]:
        m, v = adam.moments(grad, m, v, self.beta_1, self.beta_2)
        size = adam.step_size(rate, step, self.beta_1, self.beta_2)
        return m * size / (tf.sqrt(v) + self.adam_epsilon), m, v

    def get_config(self) -> dict[str, Any]:
        own = ("beta_1", "beta_2", "epsilon", "clip_threshold", "adam_epsilon")
        return super().get_config() | {name: getattr(self, name) for name in own}
