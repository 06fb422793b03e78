"""Updates one variable in a single pass, a slice at a time.

Each slice of the gradient is widened to float32, and is freed before the next one. The same pass
does the unscaling, the clipping, the weight decay, the rule, and the rounding of a 16-bit weight.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

from keras import ops

from kerasmp._internal import formats
from kerasmp.backend import Gate, Gradient, Tensor, Variable, backend
from kerasmp.backend.slicing import Slice, Sweep
from kerasmp.step import gradients, master_weights, rounding

# From this many elements on, an update waits for the previous large one, so that their temporary
# tensors do not exist at once.
_IN_TURN_FROM = 2**20


class Piece(NamedTuple):
    """Holds what a rule is given of one slice.

    Attributes:
        grad: The gradient in float32, unscaled and clipped.
        inputs: The slices of the pass's further inputs.
        slots: The slices of the slots.
        noise: Returns random int32 values in the gradient's shape.
    """

    grad: Tensor
    inputs: Sequence[Tensor]
    slots: Sequence[Tensor]
    noise: Callable[[], Tensor]


class Pass(NamedTuple):
    """Describes one pass of a rule over a variable.

    `function` takes a `Piece` and `settings`, and returns a result and the new slots. The pass is
    compiled for a variable of at least `compiles_from` elements. `Sweep` explains the other fields.
    """

    function: Callable[[Piece, Any], tuple[Tensor, Sequence[Tensor]]]
    settings: Any
    slots: Sequence[Variable] = ()
    inputs: Sequence[Gradient] = ()
    unit: int = 1
    compiles_from: int = gradients.LARGE


@final
@dataclasses.dataclass(frozen=True)
class SlicedUpdate:
    """Holds one variable and its gradient, for a rule to make its passes over.

    Attributes:
        weight: The model's variable.
        grad: Its gradient.
        seed: The seed of the noise for stochastic rounding.
        master: The variable's float32 master, if it has one.
        factor: The factor by which a dense gradient is multiplied.
        limit: The bound to which the gradient is then clamped.
        decay: The share of the weight that weight decay takes off first.
        only_if: The gate of all writes.
        jit_compile: The argument that `wrap` was given.
        written: The variables that the last large update has written. A step's updates share it.
        run_update: The function from `backend.updating`, if the step has several updates.
    """

    weight: Variable
    grad: Gradient
    seed: Tensor
    master: Variable | None = None
    factor: Tensor | None = None
    limit: float | None = None
    decay: Tensor | None = None
    only_if: Gate = None
    jit_compile: bool | str = "auto"
    written: list[Variable] = dataclasses.field(default_factory=list)
    run_update: Callable[[Sweep], Any] | None = None

    def total(self, rule: Pass, shape: tuple[int, ...] = ()) -> Tensor:
        """Returns the sum of a pass's results, which have that shape. The weight is unchanged."""
        return backend.sweep(self._sweep(_measure, rule, [], ops.zeros(shape, "float32")))

    def subtract(self, rule: Pass) -> None:
        """Subtracts a pass's result from the weight."""
        weights = [self.weight] if self.master is None else [self.weight, self.master]
        (self.run_update or backend.sweep)(self._sweep(_update, rule, weights, 0.0))

    def _sweep(self, function: Any, rule: Pass, weights: list[Variable], total: Any) -> Sweep:
        shape = tuple(self.weight.shape)
        shared = self.seed, self.factor, self.limit, self.decay, self.only_if
        grad = self.grad
        if math.prod(shape) >= _IN_TURN_FROM and backend.rows_of(grad) is None:
            grad = backend.after_writes(grad, self.written)
            self.written[:] = *rule.slots, *weights
        return Sweep(
            function,
            [grad, *rule.inputs],
            shape,
            [*rule.slots, *weights],
            _Settings(rule.function, rule.settings, len(rule.slots), *shared),
            total,
            rule.unit,
            math.prod(shape) >= rule.compiles_from and self.jit_compile,
        )


class _Settings(NamedTuple):
    rule: Callable[[Piece, Any], tuple[Tensor, Sequence[Tensor]]]
    of_rule: Any
    slots: int
    seed: Tensor
    factor: Tensor | None
    limit: float | None
    decay: Tensor | None
    only_if: Gate


def _measure(part: Slice, settings: _Settings) -> tuple[list[Tensor], Tensor]:
    result, slots = settings.rule(_piece(part, settings), settings.of_rule)
    return _gated(slots, part.state, settings.only_if), result


def _update(part: Slice, settings: _Settings) -> tuple[list[Tensor], float]:
    piece = _piece(part, settings)
    change, slots = settings.rule(piece, settings.of_rule)
    weight, *master = part.state[settings.slots :]
    fine = master_weights.refreshed(weight, *master) if master else formats.to_float32(weight)
    dtype = formats.dtype_name(fine.dtype)
    if settings.decay is not None:
        fine = fine - fine * ops.cast(settings.decay, dtype)
    fine = fine - ops.cast(ops.reshape(change, tuple(fine.shape)), dtype)
    if master:
        weights = [rounding.to_nearest(fine, weight.dtype), fine]
    elif formats.is_16_bit(weight.dtype):
        weights = [rounding.to_16_bits(fine, weight.dtype, piece.noise())]
    else:
        weights = [fine]
    return _gated([*slots, *weights], part.state, settings.only_if), 0.0


def _piece(part: Slice, settings: _Settings) -> Piece:
    grad = ops.cast(part.inputs[0], "float32")
    made = list[Tensor]()
    if settings.factor is not None:
        grad = gradients.multiply(grad, settings.factor, settings.limit)

    def noise() -> Tensor:
        if not made:
            places = rounding.places(tuple(grad.shape), part.start)
            made.append(rounding.noise(places, settings.seed))
        return made[0]

    return Piece(grad, part.inputs[1:], part.state[: settings.slots], noise)


def _gated(new: Sequence[Tensor], old: Sequence[Tensor], only_if: Gate) -> list[Tensor]:
    if only_if is None:
        return list(new)
    pairs = zip(new, old, strict=True)
    return [backend.where(only_if, ops.reshape(a, tuple(b.shape)), b) for a, b in pairs]
