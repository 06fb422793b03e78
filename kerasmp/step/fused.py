"""Keras's Adam, AdamW and SGD as one kernel for each variable, in place of up to a dozen ops."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasmp import _keras, errors, formats, gradients

Optimizer = keras.optimizers.Optimizer
# Updates one variable by `grad * factor`, or returns False to leave it to Keras's `update_step`.
Kernel = Callable[[Any, gradients.Gradient, tf.Tensor], bool]


def covers(inner: Optimizer, targets: Sequence[Any]) -> bool:
    """False for a subclass, a replaced method, or an option that no kernel has."""
    if type(inner) not in _KERNELS or _keras.has_replaced_methods(inner):
        return False
    if type(inner) is not keras.optimizers.SGD and (
        inner.amsgrad or not all(map(_survives_float32, (inner.beta_1, inner.beta_2)))
    ):
        return False
    return all(
        formats.dtype_name(t.dtype) == "float32"
        and not getattr(t, "overwrite_with_gradient", False)
        for t in targets
    )


def moves_only_given_rows(inner: Optimizer, target: Any) -> bool:
    return (
        type(inner) is keras.optimizers.SGD
        and covers(inner, [target])
        and not (inner.momentum or inner.weight_decay or target.constraint)
    )


def update(
    inner: Optimizer,
    targets: Sequence[Any],
    grads: Sequence[gradients.Gradient],
    factors: Sequence[tf.Tensor],
    limit: float | None,
) -> None:
    """What `inner.apply` does on one replica, but for counting the step."""
    rate = tf.cast(tf.convert_to_tensor(inner.learning_rate), tf.float32)
    kernel = _KERNELS[type(inner)](inner, rate)
    for target, grad, factor in zip(targets, grads, factors, strict=True):
        storage = _keras.local(target)
        grad = gradients.with_values(grad, tf.cast(gradients.values_of(grad), tf.float32))
        if _keras.decays(inner, target):
            _descend(storage, tf.cast(inner.weight_decay, tf.float32) * rate, storage.value())
        if limit:
            grad, factor = gradients.multiply(grad, factor, limit), tf.ones(())
        if not kernel(target, grad, factor):
            inner.update_step(gradients.multiply(grad, factor), storage, rate)
        if target.constraint is not None:
            storage.assign(target.constraint(target), read_value=False)


def _adam(inner: Optimizer, rate: tf.Tensor) -> Kernel:
    step = tf.cast(tf.convert_to_tensor(inner.iterations) + 1, tf.float32)
    beta_1, beta_2 = tf.constant(inner.beta_1, tf.float32), tf.constant(inner.beta_2, tf.float32)
    scalars = {
        "beta1_power": beta_1**step,
        "beta2_power": beta_2**step,
        "lr": rate,
        "beta1": beta_1,
        "beta2": beta_2,
        "epsilon": tf.cast(inner.epsilon, tf.float32),
    }

    def kernel(target: Any, grad: gradients.Gradient, factor: tf.Tensor) -> bool:
        if gradients.is_sparse(grad):
            return False
        var, m, v = (_keras.local(x).handle for x in (target, *_keras.adam_moments(inner, target)))
        tf.raw_ops.ResourceApplyAdam(var=var, m=m, v=v, grad=grad * factor, **scalars)
        return True

    return kernel


def _sgd(inner: Optimizer, rate: tf.Tensor) -> Kernel:
    def kernel(target: Any, grad: gradients.Gradient, factor: tf.Tensor) -> bool:
        if gradients.is_sparse(grad):
            if inner.momentum:
                return False
            change = grad.values * factor * rate
            _keras.scatter(tf.raw_ops.ResourceScatterSub, target, grad.indices, change)
        elif inner.momentum:
            tf.raw_ops.ResourceApplyKerasMomentum(
                var=_keras.local(target).handle,
                accum=_keras.local(inner.momentums[_keras.slot_index(inner, target)]).handle,
                lr=rate * factor,
                grad=grad,
                momentum=tf.cast(inner.momentum, tf.float32),
                use_nesterov=inner.nesterov,
            )
        else:
            _descend(_keras.local(target), rate * factor, grad)
        return True

    return kernel


def _descend(storage: tf.Variable, size: tf.Tensor, direction: tf.Tensor) -> None:
    tf.raw_ops.ResourceApplyGradientDescent(var=storage.handle, alpha=size, delta=direction)


def _survives_float32(beta: Any) -> bool:
    """The kernel takes `1 - beta` in float32 and Keras in float64; near 1 the two part ways."""
    return errors.is_number(beta) and abs(float(np.float32(beta)) - beta) <= 2e-5 * (1 - beta)


_KERNELS: dict[type, Callable[[Optimizer, tf.Tensor], Kernel]] = {
    keras.optimizers.Adam: _adam,
    keras.optimizers.AdamW: _adam,
    keras.optimizers.SGD: _sgd,
}
