"""Implements `HybridAdafactor`, which is Adafactor where that saves memory, and else Adam."""

import math
from collections.abc import Sequence
from typing import Any, final

import keras
from keras import ops

from kerasmp._internal import validation
from kerasmp._keras.optimizers import slot_index, slot_name
from kerasmp._keras.variables import layout_of
from kerasmp.backend import Tensor, backend
from kerasmp.step import forms
from kerasmp.step.update import rules
from kerasmp.step.update.sliced import Pass, Piece, SlicedUpdate

# Gradients are clipped to this size, at which billions of their squares still sum in float32. An
# Inf in one row's moment would spoil all rows.
_LARGEST_GRADIENT = 2.0**48


@final
@keras.saving.register_keras_serializable("kerasmp")
class HybridAdafactor(keras.optimizers.Optimizer):
    """Runs factored Adafactor without momentum on variables of rank 2 or more, and Adam on others.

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
        """Creates moments for a matrix's rows and columns, and Adam's for other variables."""
        if self.built:
            return
        super().build(variables)
        for variable in variables:
            shape = tuple(variable.shape)
            shapes = {"momentum": shape, "velocity": shape}
            options = layout_of(variable)
            # A row's or a column's moments are too small to be worth sharding.
            if len(shape) >= 2:
                shapes = {"rows": (math.prod(shape[:-1]),), "columns": shape[-1:]}
                options = {}
            names = [slot_name(variable, name) for name in shapes]
            self._slots.append(
                [
                    self.add_variable(size, dtype="float32", name=name, **options)
                    for name, size in zip(names, shapes.values(), strict=True)
                ]
            )

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        slots = self._slots[slot_index(self, variable)]
        rules.update_step(HybridAdafactor._rule, self, gradient, variable, slots, learning_rate)

    def _rule(self, rate: Tensor, step: Tensor) -> rules.Rule:
        of_adam = rules.AdamSettings.for_step(self, rate, step, self.adam_epsilon)
        fresh = backend.clip((1 - self.beta_2) / -ops.expm1(step * math.log(self.beta_2)), 0, 1)

        def rule(update: SlicedUpdate, variable: Any) -> None:
            slots = self._slots[slot_index(self, variable)]
            if len(variable.shape) < 2:
                update.subtract(Pass(rules.adam_pass, of_adam, slots))
            else:
                self._factored(update, slots[0], slots[1], rate, fresh)

        return rule

    def _factored(
        self, update: SlicedUpdate, rows: Any, columns: Any, rate: Tensor, fresh: Tensor
    ) -> None:
        """Updates a matrix in three passes: for the moments, the update's size and the weight."""
        height = rows.shape[0]
        width = columns.shape[0]
        sums = update.total(Pass(_moments, (fresh, self.epsilon), [rows], unit=width), (width,))
        moved = (1 - fresh) * backend.read(columns) + fresh * (sums / height + self.epsilon)
        forms.write(columns, moved, update.only_if)
        # The roots are taken before the product, since two moments near epsilon would underflow.
        by_row = ops.sqrt(ops.mean(backend.read(rows))) * ops.rsqrt(backend.read(rows))
        by_column = ops.rsqrt(moved)
        squares = update.total(Pass(_sum_of_squares, by_column, inputs=[by_row], unit=width))
        excess = backend.clip(
            ops.sqrt(squares / (height * width)) / self.clip_threshold, 1, math.inf
        )
        update.subtract(Pass(_scaled, by_column, inputs=[by_row * (rate / excess)], unit=width))

    def get_config(self) -> dict[str, Any]:
        own = ("beta_1", "beta_2", "epsilon", "clip_threshold", "adam_epsilon")
        return super().get_config() | {name: getattr(self, name) for name in own}


def _matrix(piece: Piece, rows: Tensor) -> Tensor:
    grad = backend.clip(piece.grad, -_LARGEST_GRADIENT, _LARGEST_GRADIENT)
    return ops.reshape(grad, (rows.shape[0], -1))


def _moments(piece: Piece, settings: tuple[Tensor, float]) -> tuple[Tensor, list[Tensor]]:
    """Returns the sum of the squared gradients in each column, and the rows' new moments."""
    (rows,) = piece.slots
    fresh, epsilon = settings
    squares = ops.square(_matrix(piece, rows))
    return ops.sum(squares, 0), [(1 - fresh) * rows + fresh * (ops.mean(squares, 1) + epsilon)]


def _scaled(piece: Piece, by_column: Tensor) -> tuple[Tensor, list[Tensor]]:
    (by_row,) = piece.inputs
    return _matrix(piece, by_row) * by_row[:, None] * by_column, []


def _sum_of_squares(piece: Piece, by_column: Tensor) -> tuple[Tensor, list[Tensor]]:
    return ops.sum(ops.square(_scaled(piece, by_column)[0])), []


rules.register(HybridAdafactor, HybridAdafactor._rule)  # noqa: SLF001
