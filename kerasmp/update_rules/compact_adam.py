"""Adam with half the state."""

import functools
import math
from typing import Any, final

import keras
import tensorflow as tf

from kerasmp import _keras, formats, graphs, hardware
from kerasmp.update_rules import adam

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
    """

    def add_variable_from_reference(
        self, reference_variable: Any, name: str | None = None, initializer: Any = "zeros"
    ) -> keras.Variable:
        if name not in ("momentum", "velocity", "velocity_hat"):
            return super().add_variable_from_reference(reference_variable, name, initializer)
        packed = math.prod(reference_variable.shape) >= _PACKED_FROM_SIZE
        label = _keras.slot_name(reference_variable, f"packed_{name}" if packed else name)
        dtype = "float16" if packed else "float32"
        return self.add_variable(reference_variable.shape, dtype=dtype, name=label)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        slots = _keras.adam_moments(self, variable)
        step = tf.convert_to_tensor(self.iterations) + 1
        rate = tf.cast(learning_rate, tf.float32)
        size = adam.step_size(rate, tf.cast(step, tf.float32), self.beta_1, self.beta_2)
        # Op by op, packing would make some fifty passes over the variable.
        compiles = slots[0].dtype == "float16" and hardware.xla_works()
        update = functools.partial(graphs.compiled, _update) if compiles else _update
        change, values = update(
            tf.cast(tf.convert_to_tensor(gradient), tf.float32),
            [tf.convert_to_tensor(slot) for slot in slots],
            size,
            step * 7919 + _keras.slot_index(self, variable),
            (self.beta_1, self.beta_2, self.epsilon),
        )
        for slot, value in zip(slots, values, strict=True):
            self.assign(slot, value)
        self.assign_sub(variable, change)


def _update(
    grad: tf.Tensor,
    slots: list[tf.Tensor],
    size: tf.Tensor,
    seed: tf.Tensor,
    settings: tuple[float, float, float],
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """What to subtract from the weights, and the new slots: m, v and, with AMSGrad, v's maximum."""
    beta_1, beta_2, epsilon = settings
    packed = slots[0].dtype == tf.float16
    m, *squares = slots
    if packed:
        m = formats.unpack(m, signed=True)
        squares = [tf.square(formats.unpack(root, signed=False)) for root in squares]
    m, v = adam.moments(grad, m, squares[0], beta_1, beta_2)
    squares = [v, *(tf.maximum(peak, v) for peak in squares[1:])]
    change = m * size / (tf.sqrt(squares[-1]) + epsilon)
    if not packed:
        return change, [m, *squares]
    noise = formats.rounding_noise(slots[0].shape, seed)
    other_noise = tf.bitwise.right_shift(noise, 16)
    roots = [formats.pack(tf.sqrt(square), other_noise, signed=False) for square in squares]
    return change, [formats.pack(m, noise, signed=True), *roots]
