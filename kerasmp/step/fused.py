"""Keras's Adam, AdamW and SGD as one kernel for each variable, in place of up to a dozen ops."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from keras.optimizers import SGD, Adam, AdamW, Optimizer

from kerasmp import _keras, errors, formats, gradients
from kerasmp.graphs import Map


def covers(inner: Optimizer, targets: Sequence[Any]) -> bool:
    """False for a subclass, a replaced method, or an option that no kernel has."""
    if type(inner) not in (Adam, AdamW, SGD) or _keras.has_replaced_methods(inner):
        return False
    if isinstance(inner, Adam) and (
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
        isinstance(inner, SGD)
        and covers(inner, [target])
        and not (inner.momentum or inner.weight_decay or target.constraint)
    )


def update(
    inner: Optimizer,
    targets: Sequence[Any],
    grads: Sequence[gradients.Gradient],
    factors: Sequence[tf.Tensor],
    limit: float | None,
    map_rows: Map,
) -> None:
    """What `inner.apply` does with `grad * factor` on one replica, but for counting the step."""
    rate = tf.cast(tf.convert_to_tensor(inner.learning_rate), tf.float32)
    decay = None if inner.weight_decay is None else tf.cast(inner.weight_decay, tf.float32) * rate
    dense = []
    for target, grad, factor in zip(targets, grads, factors, strict=True):
        grad = gradients.with_values(grad, tf.cast(gradients.values_of(grad), tf.float32))
        storage, own_decay = _keras.local(target), decay if _keras.decays(inner, target) else None
        if not gradients.is_sparse(grad):
            dense.append((storage, _slots(inner, target), grad, factor, own_decay))
            continue
        _decay(storage, own_decay)
        grad = gradients.multiply(grad, factor, limit)
        if isinstance(inner, SGD) and not inner.momentum:
            _keras.scatter(tf.raw_ops.ResourceScatterSub, storage, grad.indices, grad.values * rate)
        else:
            inner.update_step(grad, storage, rate)
    map_rows(_dense_step, dense, limit, *_kernel(inner, rate))
    for target in targets:
        if target.constraint is not None:
            _keras.local(target).assign(target.constraint(target), read_value=False)


def _dense_step(
    weight: tf.Variable,
    slots: list[tf.Variable],
    grad: tf.Tensor,
    factor: tf.Tensor,
    decay: tf.Tensor | None,
    limit: float | None,
    kernel: Callable[..., None],
    settings: dict[str, Any],
) -> None:
    _decay(weight, decay)
    if limit:
        grad, factor = gradients.multiply(grad, factor, limit), 1.0
    kernel(weight.handle, *(slot.handle for slot in slots), grad, factor, **settings)


def _slots(inner: Optimizer, target: Any) -> list[tf.Variable]:
    if isinstance(inner, Adam):
        return list(map(_keras.local, _keras.adam_moments(inner, target)))
    return (
        [_keras.local(inner.momentums[_keras.slot_index(inner, target)])] if inner.momentum else []
    )


def _kernel(inner: Optimizer, rate: tf.Tensor) -> tuple[Callable[..., None], dict[str, Any]]:
    if isinstance(inner, Adam):
        step = tf.cast(tf.convert_to_tensor(inner.iterations) + 1, tf.float32)
        beta_1, beta_2 = (tf.constant(beta, tf.float32) for beta in (inner.beta_1, inner.beta_2))
        return _adam, {
            "beta1_power": beta_1**step,
            "beta2_power": beta_2**step,
            "lr": rate,
            "beta1": beta_1,
            "beta2": beta_2,
            "epsilon": tf.cast(inner.epsilon, tf.float32),
        }
    if inner.momentum:
        momentum = tf.cast(inner.momentum, tf.float32)
        return _momentum, {"rate": rate, "momentum": momentum, "use_nesterov": inner.nesterov}
    return _descent, {"rate": rate}


def _adam(var: Any, m: Any, v: Any, grad: Any, factor: Any, **settings: Any) -> None:
    tf.raw_ops.ResourceApplyAdam(var=var, m=m, v=v, grad=grad * factor, **settings)


def _momentum(var: Any, accum: Any, grad: Any, factor: Any, rate: Any, **settings: Any) -> None:
    step = rate * factor
    tf.raw_ops.ResourceApplyKerasMomentum(var=var, accum=accum, lr=step, grad=grad, **settings)


def _descent(var: Any, grad: Any, factor: Any, rate: Any) -> None:
    tf.raw_ops.ResourceApplyGradientDescent(var=var, alpha=rate * factor, delta=grad)


def _decay(weight: tf.Variable, decay: tf.Tensor | None) -> None:
    if decay is not None:
        _descent(weight.handle, weight.value(), 1.0, decay)


def _survives_float32(beta: Any) -> bool:
    """The kernel takes `1 - beta` in float32 and Keras in float64; near 1 the two part ways."""
    return errors.is_number(beta) and abs(float(np.float32(beta)) - beta) <= 2e-5 * (1 - beta)
