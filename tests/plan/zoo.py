"""Small models of every make, each with a batch to call it on."""

import keras
import numpy as np
from keras import layers, ops

from tests.helpers import strict_add


@keras.saving.register_keras_serializable("tests")
class Block(keras.Layer):
    """Its sum fails unless both sides have one dtype."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.norm, self.drop = layers.LayerNormalization(), layers.Dropout(0.1)
        self.parts = [layers.Dense(8, "relu"), layers.Dense(8)]

    def build(self, shape):
        for layer in (self.norm, *self.parts):
            layer.build(shape)

    def call(self, x):
        return strict_add(x, self.drop(self.parts[1](self.parts[0](self.norm(x)))))


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.head = layers.Dense(3, "softmax")  # Made first, called last.
        self.stem = keras.Sequential([layers.Dense(8), layers.Dense(8, name="named")])
        self.blocks = [Block(), Block()]

    def build(self, shape):
        self.stem.build(shape)
        for layer in (*self.blocks, self.head):
            layer.build((None, 8))

    def call(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def sequential():
    stack = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(3)]
    return keras.Sequential([keras.Input((4,)), *stack, layers.Softmax()]), normal(16, 4)


def subclassed():
    model, x = Subclassed(), normal(16, 4)
    model(x)
    return model, x


def nested_and_shared():
    inner = keras.Sequential([keras.Input((4,)), layers.Dense(8, "tanh"), layers.Dense(8)])
    a, b = keras.Input((4,), name="a"), keras.Input((4,), name="b")
    joined = ops.concatenate([inner(a) * 2, ops.square(inner(b))], -1)
    model = keras.Model({"a": a, "b": b}, ops.softmax(layers.Dense(3)(Block()(joined[:, 4:12]))))
    return model, {"a": normal(16, 4), "b": normal(16, 4)[::-1]}


def recurrent():
    stack = [
        layers.Embedding(20, 8),
        layers.Bidirectional(layers.LSTM(4, return_sequences=True, dropout=0.1)),
        layers.TimeDistributed(layers.Dense(4)),
        layers.GRU(3),
    ]
    model = keras.Sequential([keras.Input((5,), dtype="int32"), *stack])
    return model, np.random.default_rng(0).integers(0, 20, (16, 5))


def attention():
    x = keras.Input((None, 8))
    h = layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x, use_causal_mask=True)
    h = layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x + h))
    return keras.Model(x, layers.Dense(3, "sigmoid")(h)), normal(16, 5, 8)


def preprocessed():
    x, scaler = 1e6 + 1e5 * normal(16, 6, 6, 1), layers.Normalization()
    scaler.adapt(x)
    stack = [scaler, layers.Conv2D(4, 3, activation="relu"), layers.Flatten(), layers.Dense(3)]
    return keras.Sequential([keras.Input((6, 6, 1)), *stack]), x


ALL = [sequential, subclassed, nested_and_shared, recurrent, preprocessed]
ALL += [attention]


def float_ids():
    table = keras.initializers.Constant(np.arange(3000.0)[:, None] % 16)
    stack = [layers.Flatten(name="flat"), layers.Embedding(3000, 1, table), layers.Flatten()]
    return keras.Sequential([keras.Input((1, 1)), *stack]), np.float32([[[2909]]])


def confidently_wrong():
    kernel = keras.initializers.Constant([[10.0, -10.0]])
    head = layers.Dense(2, "softmax", kernel_initializer=kernel, name="head")
    model = keras.Sequential([keras.Input((1,)), head])
    return model, np.ones((1, 1), "float32"), np.array([1])
