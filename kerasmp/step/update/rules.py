"""Implements the update rules that can run a slice at a time: Adam's and SGD's.

kerasmp's own optimizers register their rules here too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras import ops
from keras.optimizers import SGD, Adam, AdamW, Optimizer

from kerasmp._internal import formats
from kerasmp._keras.optimizers import has_replaced_methods, public_class, slot_index, slots_of
from kerasmp._keras.variables import scope_mapping
from kerasmp.backend import Gate, Gradient, Tensor, Variable, backend
from kerasmp.step import forms, gradients, rounding
from kerasmp.step.update.sliced import Pass, Piece, SlicedUpdate

# A rule updates one variable. Its second argument is the variable whose slots it uses.
Rule = Callable[[SlicedUpdate, Variable], None]
# This makes a rule from an optimizer, its learning rate, and the update's number counted from 1.
# Both numbers are float32.
MakeRule = Callable[[Any, Tensor, Tensor], Rule]

_RULES: dict[type, MakeRule] = {}


def register(cls: type, make: MakeRule) -> None:
    _RULES[cls] = make


def has_rule(optimizer: Optimizer) -> bool:
    """Says whether kerasmp has the optimizer's rule.

    A subclass or a replaced method may change it.
    """
    is_known = public_class(optimizer) in _RULES
    return is_known and not has_replaced_methods(optimizer)


def rule_of(optimizer: Optimizer, rate: Tensor, step: Tensor) -> Rule:
    return _RULES[public_class(optimizer)](optimizer, rate, ops.cast(step, "float32"))


def require_rule(optimizer: Optimizer) -> None:
    if not has_rule(optimizer):
        raise ValueError(
            f"`master_weights=False` needs one of {', '.join(cls.__name__ for cls in _RULES)}, "
            f"and no subclass or replaced method. Received: {type(optimizer).__name__}. "
            "Choose one of those, or leave `master_weights` at True."
        )


def update_step(
    make: MakeRule,
    optimizer: Optimizer,
    grad: Gradient,
    variable: Variable,
    slots: Sequence[Variable],
    rate: Any,
) -> None:
    """Implements `Optimizer.update_step`, for when Keras's `apply` does the rest."""
    # A rule writes in place, so it gets copies. The values that Keras's `stateless_apply` was given
    # belong to the caller.
    mapping = scope_mapping()
    if mapping:
        mapping.update({id(each): backend.snapshot(each) for each in (variable, *slots)})
    step = optimizer.iterations + 1
    seed = rounding.seed(step, slot_index(optimizer, variable))
    grad = backend.as_gradient(grad)
    if backend.rows_of(grad) is not None:
        grad = gradients.to_float32(grad)
    rule = make(optimizer, ops.cast(rate, "float32"), ops.cast(step, "float32"))
    rule(SlicedUpdate(variable, grad, seed), variable)


def adam_step_size(optimizer: Any, rate: Tensor, step: Tensor) -> Tensor:
    """Returns the learning rate times Adam's bias correction."""
    return rate * ops.sqrt(1 - optimizer.beta_2**step) / (1 - optimizer.beta_1**step)


class AdamSettings(NamedTuple):
    """Holds the numbers of one Adam update. `share_1` and `share_2` are `1 - beta`."""

    size: Tensor
    share_1: Tensor
    share_2: Tensor
    epsilon: Tensor

    @classmethod
    def for_step(cls, optimizer: Any, rate: Tensor, step: Tensor, epsilon: Any) -> "AdamSettings":
        beta_1 = optimizer.beta_1
        beta_2 = optimizer.beta_2
        size = adam_step_size(optimizer, rate, step)
        return cls(*ops.unstack(backend.vector([size, 1 - beta_1, 1 - beta_2, epsilon * 1.0]), 4))


def moments(
    grad: Tensor, square: Tensor, m: Tensor, v: Tensor, settings: AdamSettings
) -> tuple[Tensor, Tensor]:
    """Returns the new moving averages of the gradient and of its square."""
    new_m = grad - m
    new_v = square - v
    new_m *= settings.share_1
    new_m += m
    new_v *= settings.share_2
    new_v += v
    return new_m, new_v


def adam_pass(piece: Piece, settings: AdamSettings) -> tuple[Tensor, Sequence[Tensor]]:
    """Applies Keras's Adam to one slice, where `size` is the bias-corrected learning rate.

        m += (1 - beta_1) * (grad - m)
        v += (1 - beta_2) * (grad**2 - v)
        weight -= size * m / (sqrt(v) + epsilon)

    The slots are the two moments, and with AMSGrad the maximum of the second. If the piece has an
    input, that takes the place of the gradient's square.
    """
    grad = piece.grad
    m, v, *peaks = piece.slots
    square = piece.inputs[0] if piece.inputs else grad * grad
    m, v = moments(grad, square, m, v, settings)
    squares = [v, *(ops.maximum(peak, v) for peak in peaks)]
    return m * settings.size / (ops.sqrt(squares[-1]) + settings.epsilon), [m, *squares]


def _adam(optimizer: Adam, rate: Tensor, step: Tensor) -> Rule:
    settings = AdamSettings.for_step(optimizer, rate, step, optimizer.epsilon)

    def rule(update: SlicedUpdate, variable: Variable) -> None:
        squares = []
        # For a sparse gradient, Keras squares the entries before it sums those of a repeated row.
        if backend.rows_of(update.grad) is not None:
            squares = [backend.with_values(update.grad, backend.values_of(update.grad) ** 2)]
        slots = slots_of(optimizer, variable)
        update.subtract(Pass(adam_pass, settings, slots, squares))

    return rule


def _sgd(optimizer: SGD, rate: Tensor, _step: Tensor) -> Rule:
    settings = rate, backend.vector([optimizer.momentum])[0], bool(optimizer.nesterov)
    return lambda update, variable: update.subtract(
        Pass(_sgd_pass, settings, slots_of(optimizer, variable))
    )


def _sgd_pass(piece: Piece, settings: Any) -> tuple[Tensor, Sequence[Tensor]]:
    """Applies Keras's SGD to one slice.

        velocity = momentum * velocity - rate * grad
        weight += velocity

    With Nesterov's momentum, the weight moves by the velocity of one step later instead.
    """
    rate, momentum, nesterov = settings
    descent = piece.grad * rate
    if not piece.slots:
        return descent, []
    velocity = piece.slots[0] * momentum - descent
    change = descent - velocity * momentum if nesterov else -velocity
    return change, [velocity]


def only_descends(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, SGD) and not optimizer.momentum


def moves_only_given_rows(optimizer: Optimizer) -> bool:
    """Says whether the rule leaves the rows alone that a sparse gradient lacks. Most do not."""
    return only_descends(optimizer) and not optimizer.weight_decay


def descend_rows(
    target: Variable, grad: Gradient, rate: Tensor, seed: Tensor, only_if: Gate
) -> None:
    """Applies plain descent to the rows that a sparse gradient has."""
    rows = backend.rows_of(grad)
    if not formats.is_16_bit(target.dtype):
        forms.add(target, -rate * backend.values_of(grad), only_if, rows)
        return
    # A row that is named twice is written twice, with the same value.
    fine = formats.to_float32(backend.read(target, rows))
    fine = fine - rate * backend.summed_rows(grad, in_each=True)
    row = tuple(target.shape[1:])
    ones = (1,) * len(row)
    starts = ops.reshape(ops.cast(rows, "int32") * math.prod(row), (-1, *ones))
    noise = rounding.noise(starts + rounding.places(row), seed)
    forms.write(target, rounding.to_16_bits(fine, target.dtype, noise), only_if, rows)


register(Adam, _adam)
register(AdamW, _adam)
register(SGD, _sgd)
