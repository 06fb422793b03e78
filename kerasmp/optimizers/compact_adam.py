"""Adam with a half or a quarter of the state."""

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

# Smaller variables, such as biases and norms, are little of the memory and much of the risk.
_PACKED_FROM_SIZE = 8192
# A block shares its scales, so one Inf or NaN in it would spoil all its elements. Within these
# bounds no product of the 8-bit rule overflows. Adam's own square does from 2**64 on, and its
# direction stays below 8 with the default betas.
_LARGEST_ROOT = 2.0**63
_LARGEST_DIRECTION = 2.0**20


@final
@keras.saving.register_keras_serializable("kerasmp")
class CompactAdam(keras.optimizers.Adam):
    """Adam, with its arguments, and both moments in 16 or 8 bits from 8,192 elements up.

    In 16 bits the first moment has a 9-bit mantissa. The second is stored as its square root, which
    needs half the range, with a 10-bit one. They hold gradients from 3e-14 to 1e5. In 8 bits,
    blocks of 128 elements have scales of their own, and the range is float32's. The moments are
    rounded stochastically, by noise that depends only on the step and the position, so a run
    repeats and resumes exactly.

    Args:
        learning_rate: A number or a schedule. This and all arguments but `bits` are those of
            `keras.optimizers.Adam`, with its defaults.
        bits: 16 or 8, for each moment. The maximum that `amsgrad` keeps has 16 in both cases.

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
        """The bits of each moment."""
        return self._bits

    def add_variable_from_reference(
        self, reference_variable: Any, name: str | None = None, initializer: Any = "zeros"
    ) -> keras.Variable:
        if name not in ("momentum", "velocity", "velocity_hat"):
            return super().add_variable_from_reference(reference_variable, name, initializer)
        shape = tuple(reference_variable.shape)
        dtype = "float32"
        sharding = layout_of(reference_variable)
        if math.prod(shape) >= _PACKED_FROM_SIZE:
            if self._bits == 8 and name == "velocity":  # The first slot has both moments' codes.
                blocks = math.ceil(math.prod(shape) / block_codes.BLOCK)
                name = "block_scales"
                shape = (blocks, block_codes.SCALES)
                sharding = {}
            else:
                name = f"packed_{name}"
                dtype = "float16"
        label = slot_name(reference_variable, name)
        # Past the object's own method, which `master_weights=False` has turn float16 to float32.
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
        else:
            function, unit = (
                (_in_8_bits, block_codes.BLOCK) if optimizer.bits == 8 else (_in_16_bits, 1)
            )
            update.subtract(Pass(function, settings, slots, (), unit, _PACKED_FROM_SIZE))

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
    direction, root = _moved(piece.grad, codes, scales, settings)
    codes, scales = block_codes.pack(direction, root, block_codes.in_blocks(piece.noise()))
    change, root = (block_codes.out_of_blocks(x, shape) for x in (direction, root))
    change *= settings.size
    if peaks:
        peak = ops.maximum(packing.unpack(peaks[0], signed=False), root)
        change *= (root + settings.epsilon) / (peak + settings.epsilon)
        peaks = [_packed_root(peak * peak, piece)]
    return change, [block_codes.out_of_blocks(codes, shape), scales, *peaks]


def _moved(
    grad: Tensor, codes: Tensor, scales: Tensor, settings: AdamSettings
) -> tuple[Tensor, Tensor]:
    """Adam's new direction, and the root of its new second moment."""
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
