"""Small models, data and loops that many tests share."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from kerasmp.cli.digits import load as digits  # noqa: F401

ROOT = Path(__file__).parent.parent
SHAPES = [(6, 4), (4,), (3, 2, 2)]
# In Keras 3.12, bare Muon raises on TensorFlow.
HAS_MUON = not keras.__version__.startswith("3.12.")


def make_variables(shapes=SHAPES, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    values = [rng.normal(size=shape).astype("float32") for shape in shapes]
    return [keras.Variable(tf.cast(v, dtype), name=f"w{i}") for i, v in enumerate(values)]


def make_gradients(steps, shapes=SHAPES, seed=1):
    rng = np.random.default_rng(seed)
    return [[tf.constant(rng.normal(size=s), "float32") for s in shapes] for _ in range(steps)]


def times(grad, factor):
    if isinstance(grad, tf.IndexedSlices):
        return tf.IndexedSlices(grad.values * factor, grad.indices, grad.dense_shape)
    return None if grad is None else grad * factor


def feed(optimizer, grads, variables, loss=1.0):
    """One step on true gradients, scaled as backpropagation from `scale_loss` would scale them."""
    optimizer.scale_loss(tf.constant(loss))
    scale = tf.convert_to_tensor(getattr(optimizer, "dynamic_scale", 1.0))
    return optimizer.apply([times(grad, scale) for grad in grads], variables)


def values(variables):
    return [np.array(variable.numpy()) for variable in variables]


def assert_close(actual, expected, tolerance=2e-6):
    for a, e in zip(actual, expected, strict=True):
        a, e = (np.asarray(x.numpy() if hasattr(x, "numpy") else x, "float64") for x in (a, e))
        np.testing.assert_allclose(a, e, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_same(actual, expected):
    assert_close(actual, expected, tolerance=0)


def regression(n=64, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 4)).astype("float32")
    return x, (x @ rng.normal(size=(4, 1)) * 0.3).astype("float32")


def mlp(optimizer=None, *, norm=False, width=8, **compile_options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((4,)),
            keras.layers.Dense(width, name="hidden"),
            *([keras.layers.BatchNormalization(name="norm")] if norm else []),
            keras.layers.Activation("tanh", name="tanh"),
            keras.layers.Dense(1, name="out"),
        ]
    )
    if optimizer is not None:
        model.compile(optimizer, "mse", **compile_options)
    return model


def fit(model, x, y, *callbacks, **options):
    options = {"batch_size": 8, "shuffle": False, "verbose": 0} | options
    return model.fit(x, y, callbacks=list(callbacks), **options).history


def python(*args, cwd=ROOT, timeout=300, **env):
    inherited = {k: v for k, v in os.environ.items() if k != "TF_CPP_MIN_LOG_LEVEL"}
    return subprocess.run(
        [sys.executable, *map(str, args)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=inherited | env,
        timeout=timeout,
    )
