"""Small models with planted faults, and what a report says of them."""

import keras
from keras import layers, ops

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
        return x * ops.rsqrt(ops.mean(ops.square(x), -1, keepdims=True) + self.epsilon)


def wrong_backward(transform):
    """The identity, whose gradient is transformed when it is in 16 bits."""

    @ops.custom_gradient
    def identity(x):
        def backward(*args, upstream=None):
            grad = args[0] if upstream is None else upstream
            return transform(grad) if "16" in str(grad.dtype) else grad

        return x * 1, backward

    return layers.Lambda(lambda x: identity(x), lambda shape: shape, name="wrong")
