"""Implements `LayerKernels` with TensorFlow's kernels, and with small XLA programs.

On a CPU, `fit` does not compile the step, since XLA's convolutions are slow there. Each op then
takes its own pass through memory. A program for one layer fuses those, and leaves the products to
TensorFlow's own kernels.
"""

from collections.abc import Hashable
from typing import Any, final

import tensorflow as tf

from kerasmp.backend.interfaces.layer_kernels import (
    Backward,
    Forward,
    LayerKernels,
    Normalized,
    RowFunction,
)
from kerasmp.backend.interfaces.ops import Tensor
from kerasmp.backend.interfaces.training import Results, Tensors
from kerasmp.backend.tensorflow import private, programs
from kerasmp.backend.tensorflow.devices import DEVICES

# A tensor needs this many elements to get a program. One takes a tenth of a second to compile, and
# gains little on fewer.
COMPILED_FROM = 2**14
# An axis of unknown length is assumed to have this many rows.
_USUAL_ROWS = 32


@final
class TensorFlowLayerKernels(LayerKernels):
    can_compile = True

    def is_compiling(self) -> bool:
        return private.inside_xla()

    def with_short_backward(
        self, forward: Forward, backward: Backward, tensors: Tensors, constants: Tensors
    ) -> Tensors:
        with private.unrecorded():
            results, kept = forward(tensors, constants)

        def gradients(*grads: Any) -> Tensors:
            dense = [tf.convert_to_tensor(grad) for grad in grads]
            # For a second derivative, the kept tensors are computed again so that the tape sees
            # them.
            if private.is_recording() and kept:
                return backward(tensors, constants, forward(tensors, constants)[1], dense)
            return backward(tensors, constants, kept, dense)

        return private.recorded_as(results, tensors, gradients)

    def would_compile(self, rows: Tensor) -> bool:
        if tf.executing_eagerly() or private.inside_xla() or DEVICES.accelerators():
            return False
        row = rows.shape[1:].num_elements()
        # With an unknown width, each new shape would be compiled again.
        if row is None:
            return False
        return (rows.shape[0] or _USUAL_ROWS) * row >= COMPILED_FROM and programs.xla_works()

    def compiled(
        self, function: RowFunction, rows: Tensors, others: Tensors, settings: Hashable
    ) -> Results:
        if private.is_recording() or not self.would_compile(rows[0]):
            return function(rows, others, settings)
        if rows[0].shape[0] is not None:
            return programs.compiled(function, rows, others, settings)
        count = tf.shape(rows[0])[0]
        spare = _rounded_up(count) - count
        padded = [programs.with_more_rows(x, spare) for x in rows]
        results, further = programs.compiled(function, padded, others, settings)
        return [result[:count] for result in results], further

    def zeros_after(self, earlier: Tensor, shape: Any, dtype: Any) -> Tensor:
        if private.inside_xla():
            zero, _ = private.after_barrier([tf.zeros((), dtype), earlier])
        else:
            # The zero is computed from `earlier`, since Grappler would otherwise fold it into a
            # constant.
            zero = tf.cast(tf.reduce_sum(tf.reshape(earlier, [-1])[:0]), dtype)
        return tf.fill(shape, zero)

    def batch_norm(
        self, x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float
    ) -> Normalized | None:
        images = _as_images(x)
        outputs, mean, variance = _fused_batch_norm(images, gamma, beta, [], [], epsilon, True)
        count = tf.cast(tf.size(x, tf.int64) // x.shape[-1], tf.float32)
        biased = variance * (tf.maximum(count - 1, 1) / count)
        return Normalized(tf.reshape(outputs, tf.shape(x)), mean, biased)

    def frozen_batch_norm(
        self, x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor, epsilon: float
    ) -> Tensor | None:
        if private.determinism_enabled() and DEVICES.accelerators():
            # With determinism on, the kernel for this op's gradient would raise on a GPU.
            return None
        outputs, _, _ = _fused_batch_norm(
            _as_images(x), gamma, beta, mean, variance, epsilon, False
        )
        return tf.reshape(outputs, tf.shape(x))


def _rounded_up(count: Tensor) -> Tensor:
    """Rounds a count up to three significant bits, so that a few programs serve all counts.

    The usual batch sizes are such numbers already, and then no rows are added or copied.
    """
    units = tf.constant([2**power for power in range(29)])
    unit = tf.reduce_max(tf.where(units * 4 <= count, units, 1))
    return (count + unit - 1) // unit * unit


def _as_images(x: Tensor) -> Tensor:
    if x.shape.rank == 4:
        return x
    return tf.reshape(x, (1, -1, 1, x.shape[-1]))


def _fused_batch_norm(
    x: Tensor, gamma: Tensor, beta: Tensor, mean: Any, variance: Any, epsilon: float, training: bool
) -> Tensors:
    return tf.raw_ops.FusedBatchNormV3(
        x=x,
        scale=gamma,
        offset=beta,
        mean=mean,
        variance=variance,
        epsilon=epsilon,
        is_training=training,
    )[:3]


LAYER_KERNELS = TensorFlowLayerKernels()
