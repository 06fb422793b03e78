"""Adam with half the state."""

import math
from typing import Any, final

import keras
from keras import ops

from kerasmp._internal import formats, keras_private
from kerasmp.backend import backend
from kerasmp.backend.interface import Tensor
from kerasmp.optimizers import packing
from kerasmp.step import adam

# Smaller variables, such as biases and norms, are little of the memory and much of the risk.
_PACKED_FROM_SIZE = 8192


@final
@keras.saving.register_keras_serializable("kerasmp")
class CompactAdam(keras.optimizers.Adam):
    """Adam, with its arguments, and both moments in 16 bits for variables from 8,192 elements up.

    The first moment has a 9-bit mantissa. The second is stored as its square root, which needs
    half the range, with a 10-bit one. Both are rounded stochastically, by noise that depends only
    on the step and the position, so a run repeats and resumes exactly. They hold gradients from
    3e-14 to 1e5.

    Args:
        learning_rate: A number or a schedule. This and all other arguments are those of
            `keras.optimizers.Adam`, with its defaults.

    >>> optimizer = CompactAdam(1e-3)
    >>> optimizer.build([keras.Variable("zeros", (128, 64))])
    >>> [slot.dtype for slot in optimizer.variables[2:]]
    ['float16', 'float16']
    """

    def add_variable_from_reference(
        self, reference_variable: Any, name: str | None = None, initializer: Any = "zeros"
    ) -> keras.Variable:
        if name not in ("momentum", "velocity", "velocity_hat"):
            return super().add_variable_from_reference(reference_variable, name, initializer)
        packed = math.prod(reference_variable.shape) >= _PACKED_FROM_SIZE
        label = keras_private.slot_name(reference_variable, f"packed_{name}" if packed else name)
        dtype = "float16" if packed else "float32"
        sharding = keras_private.layout_of(reference_variable)
        return self.add_variable(reference_variable.shape, dtype=dtype, name=label, **sharding)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        slots = keras_private.slots_of(self, variable)
        step = ops.cast(self.iterations + 1, "int32")
        rate = ops.cast(learning_rate, "float32")
        arguments = (
            ops.cast(backend.dense(gradient), "float32"),
            [backend.read(slot) for slot in slots],
            adam.step_size(rate, ops.cast(step, "float32"), self.beta_1, self.beta_2),
            step * 7919 + keras_private.slot_index(self, variable),
            backend.vector([1 - self.beta_1, 1 - self.beta_2, self.epsilon]),
        )
        # Op by op, packing would make some fifty passes over the variable.
        is_packed = slots[0].dtype == "float16"
        change, values = backend.compiled(_update, *arguments) if is_packed else _update(*arguments)
        for slot, value in zip(slots, values, strict=True):
            self.assign(slot, value)
        self.assign_sub(variable, change)


def _update(
    grad: Tensor, slots: list[Tensor], size: Tensor, seed: Tensor, settings: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """What to subtract from the weights, and the new slots: m, v and, with AMSGrad, v's maximum."""
    share_1, share_2, epsilon = ops.unstack(settings, 3)
    packed = formats.is_16_bit(slots[0].dtype)
    m, *squares = slots
    if packed:
        m = packing.unpack(m, signed=True)
        squares = [ops.square(packing.unpack(root, signed=False)) for root in squares]
    m, v = adam.moments(grad, m, squares[0], share_1, share_2)
    squares = [v, *(ops.maximum(peak, v) for peak in squares[1:])]
    change = m * size / (ops.sqrt(squares[-1]) + epsilon)
    if not packed:
        return change, [m, *squares]
    noise = packing.rounding_noise(tuple(m.shape), seed)
    other_noise = ops.right_shift(noise, 16)
    roots = [packing.pack(ops.sqrt(square), other_noise, signed=False) for square in squares]
    return change, [packing.pack(m, noise, signed=True), *roots]
