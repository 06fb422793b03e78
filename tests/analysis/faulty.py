"""Small models with planted faults, and what a report says of them."""

import keras
from keras import layers, ops

from tests.helpers import BACKEND, with_a_product
from tests.plan import zoo

X = zoo.normal(16, 4)


def chain(*stack):
    return keras.Sequential([keras.Input((4,)), *stack, layers.Dense(2, name="head")])


def dense(size, name, **kwargs):
    return layers.Dense(
        4, kernel_initializer=keras.initializers.Identity(size), name=name, **kwargs
    )


def found(report):
    return [(finding.kind, finding.layer) for finding in report.findings]


class RootMeanSquare(keras.Layer):
    def __init__(self, epsilon=1e-6, **kwargs):
        super().__init__(**kwargs)
        self.epsilon = epsilon

    def call(self, x):
        return with_a_product(x) * ops.rsqrt(
            ops.mean(ops.square(x), -1, keepdims=True) + self.epsilon
        )


def wrong_backward(transform):
    """The identity, whose gradient is transformed when it is in 16 bits."""

    @ops.custom_gradient
    def identity(x):
        def backward(*args, upstream=None):
            grad = args[0] if upstream is None else upstream
            return transform(grad) if "16" in str(grad.dtype) else grad

        return x * 1, backward

    return layers.Lambda(lambda x: identity(with_a_product(x)), lambda shape: shape, name="wrong")


class RefusedByXla(keras.Layer):
    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        x = with_a_product(x)
        if BACKEND == "jax" and x.dtype == "float16":
            import jax

            if not jax.config.jax_disable_jit:  # No such kernel is registered.
                return x + 0 * jax.ffi.ffi_call("absent", jax.ShapeDtypeStruct(x.shape, x.dtype))(
                    jax.lax.stop_gradient(x)
                )
        if BACKEND == "jax":
            return x
        import tensorflow as tf

        if x.dtype == tf.float16:  # XLA has no strings.
            x += 0 * tf.cast(tf.strings.length(tf.as_string(tf.cast(x > 0, tf.int32))), x.dtype)
        return x
