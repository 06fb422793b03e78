"""Adafactor where it saves memory, and Adam where it would not."""

import math
from collections.abc import Callable, Sequence
from typing import Any, final

import keras
from keras import ops

from kerasmp._internal import keras_private, validation
from kerasmp.backend import backend
from kerasmp.step import adam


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

    Raises:
        ValueError: If a decay is not between 0 and 1, or another number is not positive.

    >>> optimizer = HybridAdafactor()
    >>> optimizer.build([keras.Variable("zeros", (1000, 20))])
    >>> [tuple(slot.shape) for slot in optimizer.variables[2:]]
    [(1000,), (20,)]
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
        self.beta_1 = 0.0 if beta_1 == 0 else validation.between("beta_1", beta_1, 0, 1)
        self.beta_2 = validation.between("beta_2", beta_2, 0, 1)
        self.epsilon = validation.positive("epsilon", epsilon)
        self.clip_threshold = validation.positive("clip_threshold", clip_threshold)
        self.adam_epsilon = validation.positive("adam_epsilon", adam_epsilon)
        self._slots: list[list[keras.Variable]] = []

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        super().build(variables)
        for variable in variables:
            shape = tuple(variable.shape)
            shapes = {"momentum": shape, "velocity": shape}
            options = keras_private.layout_of(variable)
            if len(shape) >= 2:  # These are too small to be worth sharding.
                shapes, options = {"rows": (math.prod(shape[:-1]),), "columns": shape[-1:]}, {}
            names = [keras_private.slot_name(variable, name) for name in shapes]
            self._slots.append(
                [
                    self.add_variable(size, dtype="float32", name=name, **options)
                    for name, size in zip(names, shapes.values(), strict=True)
                ]
            )

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        slots = self._slots[keras_private.slot_index(self, variable)]
        rule: Callable[..., Any] = self._factored if len(variable.shape) >= 2 else self._adam
        change, *values = rule(
            ops.cast(backend.dense(gradient), "float32"),
            *map(backend.read, slots),
            ops.cast(learning_rate, "float32"),
            ops.cast(self.iterations + 1, "float32"),
        )
        for slot, value in zip(slots, values, strict=True):
            self.assign(slot, value)
        self.assign_sub(variable, ops.reshape(change, tuple(variable.shape)))

    def _factored(
        self, grad: Any, rows: Any, columns: Any, rate: Any, step: Any
    ) -> tuple[Any, ...]:
        grad = ops.reshape(grad, (rows.shape[0], columns.shape[0]))
        squares = ops.square(grad)
        fresh = (1 - self.beta_2) / -ops.expm1(step * math.log(self.beta_2))
        fresh = ops.minimum(fresh, 1.0)
        rows = (1 - fresh) * rows + fresh * (ops.mean(squares, 1) + self.epsilon)
        columns = (1 - fresh) * columns + fresh * (ops.mean(squares, 0) + self.epsilon)
        # Roots come first: the product of two moments near epsilon would underflow.
        by_row = ops.sqrt(ops.mean(rows)) * ops.rsqrt(rows)
        update = grad * by_row[:, None] * ops.rsqrt(columns)
        excess = ops.maximum(1.0, ops.sqrt(ops.mean(ops.square(update))) / self.clip_threshold)
        return update * (rate / excess), rows, columns

    def _adam(self, grad: Any, m: Any, v: Any, rate: Any, step: Any) -> tuple[Any, ...]:
        m, v = adam.moments(grad, m, v, 1 - self.beta_1, 1 - self.beta_2)
        size = adam.step_size(rate, step, self.beta_1, self.beta_2)
        return m * size / (ops.sqrt(v) + self.adam_epsilon), m, v

    def get_config(self) -> dict[str, Any]:
        own = ("beta_1", "beta_2", "epsilon", "clip_threshold", "adam_epsilon")
        return super().get_config() | {name: getattr(self, name) for name in own}
