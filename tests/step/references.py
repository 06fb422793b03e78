"""What a step is held against: the bare optimizer, and the rules in NumPy."""

import keras
import numpy as np

import kerasmp
from tests.helpers import (
    assert_close,
    feed,
    gradients_of,
    make_gradients,
    make_variables,
    values,
)

O = keras.optimizers  # noqa: E741


CLIPPING = [{}, {"clipnorm": 2.0}, {"global_clipnorm": 3.0}, {"clipvalue": 0.5}]


def compare(make, steps=None, variables=make_variables, tolerance=2e-6, **options):
    ours, theirs = variables(), variables()
    wrapped, bare = kerasmp.wrap(make(), **options), make()
    start = values(ours)
    for grads in steps or make_gradients(4):
        feed(wrapped, grads, ours)
        bare.apply_gradients(zip(grads, theirs, strict=True))
    assert not np.array_equal(start[0], ours[0].numpy())
    assert_close(ours, theirs, tolerance)
    assert_close(wrapped.inner_optimizer.variables, bare.variables, 2e-5)
    return wrapped


def numpy_adam(weight, grads, rate, amsgrad=False):
    m = v = peak = 0
    for t, g in enumerate(grads, 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        peak = np.maximum(peak, v) if amsgrad else v
        weight = weight - rate * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(peak) + 1e-7)
    return weight


def numpy_adafactor(weight, grads, rate):
    rows = columns = 0
    for t, g in enumerate(grads, 1):
        g = g.reshape(-1, g.shape[-1])
        rows = 0.999 * rows + 0.001 * (g**2 + 1e-30).sum(1)
        columns = 0.999 * columns + 0.001 * (g**2 + 1e-30).sum(0)
        update = g / np.sqrt(np.outer(rows, columns) / rows.sum() / (1 - 0.999**t))
        weight = weight - rate * (update / max(1, np.sqrt(np.mean(update**2)))).reshape(
            weight.shape
        )
    return weight


def descend(optimizer, weight, loss_fn=lambda w: w):
    grads = gradients_of(lambda: optimizer.scale_loss(loss_fn(1.0 * weight)), [weight])
    return optimizer.apply_gradients(zip(grads, [weight], strict=True))
