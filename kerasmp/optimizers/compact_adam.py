"""Implements `CompactAdam`, which is Adam with a half or a quarter of the state."""

import math
from collections.abc import Sequence
from typing import Any, final

import keras
from keras import ops

from kerasmp._internal import formats, validation
from kerasmp._keras.optimizers import slot_name, slots_of
from kerasmp._keras.variables import layout_of
from kerasmp.backend import Tensor, backend
from kerasmp.optimizers import block_codes, packing
from kerasmp.step.update import rules
from kerasmp.step.update.rules import AdamSettings
from kerasmp.step.update.sliced import Pass, Piece, SlicedUpdate

# Smaller variables, such as biases and norms, keep float32 moments. They take little memory, and
# are the most sensitive to rounding.
_PACKED_FROM_SIZE = 8192
# The elements of a block share their scales, so one Inf or NaN would spoil them all. Within these
# bounds, no product in the 8-bit rule overflows. They hardly restrict Adam: its own square
# overflows from 2**64 on, and its direction stays below 8 with the default betas.
_LARGEST_ROOT = 2.0**63
_LARGEST_DIRECTION = 2.0**20


@final
@keras.saving.register_keras_serializable("kerasmp")
class CompactAdam(keras.optimizers.Adam):
    """Runs Adam with both moments in 16 or 8 bits, for variables of 8,192 elements or more.

    In 16 bits, the first moment has a 9-bit mantissa. The second is stored as its square root,
    which needs half the range, and has a 10-bit mantissa. Together they hold gradients from 3e-14
    to 1e5. In 8 bits, each block of 128 elements has scales of its own, and the range is that of
    float32.

    The moments are rounded stochastically. The noise depends only on the step and the element's
    position, so a run repeats and resumes exactly.

    Args:
        learning_rate: A number or a schedule. This and all arguments but `bits` are those of
            `keras.optimizers.Adam`, with its defaults.
        bits: The bits of each moment, 16 or 8. The maximum that `amsgrad` keeps always has 16.

    Raises:
        ValueError: If `bits` is another number.

    >>> optimizer = CompactAdam(1e-3, bits=8)
    >>> optimizer.build([keras.Variable("zeros", (128, 128))])
    >>> round(sum(slot.numpy().nbytes for slot in optimizer.variables) / 128**2, 1)
    2.1
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        weight_decay: float | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        bits: int = 16,
        **kwargs: Any,
    ) -> None:
        if bits not in (8, 16):
            raise validation.invalid("bits", bits, "16 or 8")
        super().__init__(
            learning_rate,
            beta_1,
            beta_2,
            epsilon,
            amsgrad,
            weight_decay,
            clipnorm,
            clipvalue,
            global_clipnorm,
            use_ema,
            ema_momentum,
            ema_overwrite_frequency,
            loss_scale_factor,
            gradient_accumulation_steps,
            name,
            **kwargs,
        )
        self._bits = int(bits)

    @property
    def bits(self) -> int:
        """Returns the number of bits in each moment."""
        return self._bits

    def add_variable_from_reference(
        self, reference_variable: Any, name: str | None = None, initializer: Any = "zeros"
    ) -> keras.Variable:
        """Creates a slot, which for a large variable's moments is a packed one."""
        if name not in ("momentum", "velocity", "velocity_hat"):
            return super().add_variable_from_reference(reference_variable, name, initializer)
        shape = tuple(reference_variable.shape)
        dtype = "float32"
        sharding = layout_of(reference_variable)
        if math.prod(shape) >= _PACKED_FROM_SIZE:
            # The momentum slot has the codes of both moments, so this slot holds the blocks'
            # scales.
            if self._bits == 8 and name == "velocity":
                blocks = math.ceil(math.prod(shape) / block_codes.BLOCK)
                name = "block_scales"
                shape = (blocks, block_codes.SCALES)
                sharding = {}
            else:
                name = f"packed_{name}"
                dtype = "float16"
        label = slot_name(reference_variable, name)
        # This bypasses the object's own `add_variable`, which `master_weights=False` patches to
        # turn float16 slots into float32 ones.
        return super().add_variable(shape, dtype=dtype, name=label, **sharding)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        slots = slots_of(self, variable)
        rules.update_step(_rule, self, gradient, variable, slots, learning_rate)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"bits": self._bits}


def _rule(optimizer: CompactAdam, rate: Tensor, step: Tensor) -> rules.Rule:
    # With an epsilon of 0, an element that has had no gradient yet would be 0 / 0.
    epsilon = optimizer.epsilon + formats.FLOAT32.smallest_normal
    settings = AdamSettings.for_step(optimizer, rate, step, epsilon)

    def rule(update: SlicedUpdate, variable: Any) -> None:
        slots = slots_of(optimizer, variable)
        if slots[0].dtype == "float32":
            update.subtract(Pass(rules.adam_pass, settings, slots))
        elif optimizer.bits == 8:
            unit = block_codes.BLOCK
            update.subtract(Pass(_in_8_bits, settings, slots, (), unit, _PACKED_FROM_SIZE))
        else:
            update.subtract(Pass(_in_16_bits, settings, slots, (), 1, _PACKED_FROM_SIZE))

    return rule


def _in_16_bits(piece: Piece, settings: AdamSettings) -> tuple[Tensor, Sequence[Tensor]]:
    m, *roots = piece.slots
    slots = [packing.unpack(m, signed=True), *map(_unpacked_square, roots)]
    change, (m, *squares) = rules.adam_pass(piece._replace(slots=slots), settings)
    roots = [_packed_root(square, piece) for square in squares]
    return change, [packing.pack(m, piece.noise(), signed=True), *roots]


def _in_8_bits(piece: Piece, settings: AdamSettings) -> tuple[Tensor, Sequence[Tensor]]:
    codes, scales, *peaks = piece.slots
    shape = tuple(codes.shape)
    direction, root = _next_direction(piece.grad, codes, scales, settings)
    codes, scales = block_codes.pack(direction, root, block_codes.in_blocks(piece.noise()))
    change, root = (block_codes.out_of_blocks(x, shape) for x in (direction, root))
    change *= settings.size
    if peaks:
        peak = ops.maximum(packing.unpack(peaks[0], signed=False), root)
        change *= (root + settings.epsilon) / (peak + settings.epsilon)
        peaks = [_packed_root(peak * peak, piece)]
    return change, [block_codes.out_of_blocks(codes, shape), scales, *peaks]


def _next_direction(
    grad: Tensor, codes: Tensor, scales: Tensor, settings: AdamSettings
) -> tuple[Tensor, Tensor]:
    """Returns Adam's new direction, and the square root of its new second moment."""
    grad = backend.clip(block_codes.in_blocks(grad), -_LARGEST_ROOT, _LARGEST_ROOT)
    m, v = block_codes.unpack(block_codes.in_blocks(codes), scales)
    m *= v + settings.epsilon
    v *= v
    m, v = rules.moments(grad, grad * grad, m, v, settings)
    root = backend.clip(ops.sqrt(v), 0, _LARGEST_ROOT)
    m /= root + settings.epsilon
    return backend.clip(m, -_LARGEST_DIRECTION, _LARGEST_DIRECTION), root


def _unpacked_square(root: Tensor) -> Tensor:
    return ops.square(packing.unpack(root, signed=False))


def _packed_root(square: Tensor, piece: Piece) -> Tensor:
    return packing.pack(ops.sqrt(square), ops.right_shift(piece.noise(), 16), signed=False)


rules.register(CompactAdam, _rule)
