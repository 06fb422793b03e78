"""Small models with all that a second run could get wrong, and a way to compare two runs."""

import keras
import numpy as np
from keras import layers, ops

import kerasmp
from tests.helpers import assert_close, values

VOCABULARY, LENGTH, WIDTH = 50, 7, 8
_draws = np.random.default_rng(0)
TOKENS = _draws.integers(1, VOCABULARY, (12, LENGTH), "int32")
TOKENS[::3, 4:] = 0
NEXT = np.roll(TOKENS, -1, 1)
WEIGHTS = _draws.uniform(0.5, 2, TOKENS.shape).astype("float32")


@keras.saving.register_keras_serializable("tests.memory")
class Block(keras.Layer):
    """It has a mask, a keyword tensor, both kinds of dropout, statistics and an added loss."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True
        self.dense = layers.Dense(WIDTH, "tanh", activity_regularizer=keras.regularizers.L2(0.01))
        self.norm = layers.BatchNormalization()
        self.dropouts = [layers.Dropout(0.3), layers.Dropout(0.2, seed=1)]

    def build(self, shape):
        self.dense.build(shape)
        self.norm.build(shape)

    def call(self, x, shift=None, mask=None):
        h = self.norm(self.dense(x if shift is None else x + shift))
        h = self.dropouts[1](self.dropouts[0](h))
        self.add_loss(ops.mean(ops.square(ops.cast(h, "float32"))) * 0.1)
        return x + (h if mask is None else h * ops.cast(mask[..., None], h.dtype))


def functional(head=None):
    tokens = keras.Input((None,), dtype="int32")
    x = first = layers.Embedding(VOCABULARY, WIDTH, mask_zero=True)(tokens)
    for _ in range(3):
        x = Block()(x, shift=first)
    return keras.Model(tokens, (head or layers.Dense(VOCABULARY))(x))


class Subclassed(keras.Model):
    """Its output has a soft cap with a trained size."""

    def __init__(self):
        super().__init__()
        self.table, self.head = layers.Embedding(VOCABULARY, WIDTH), layers.Dense(VOCABULARY)
        self.blocks = [Block() for _ in range(3)]
        self.cap = self.add_weight((), "ones", "float32", autocast=False)

    def build(self, shape):
        for layer in (self.table, *self.blocks, self.head):
            layer.build((*shape, WIDTH))

    def call(self, tokens):
        x = self.table(tokens)
        for block in self.blocks:
            x = block(x)
        return ops.tanh(ops.cast(self.head(x), "float32")) * ops.exp(self.cap)


def subclassed():
    (model := Subclassed())(TOKENS)
    return model


def flat():
    x = layers.Embedding(VOCABULARY, WIDTH)(tokens := keras.Input((LENGTH,), dtype="int32"))
    for _ in range(4):
        h = layers.BatchNormalization()(layers.Conv1D(WIDTH, 3, padding="same", use_bias=False)(x))
        x = x + layers.Dropout(0.2)(ops.tanh(h))
    return keras.Model(tokens, layers.Dense(VOCABULARY)(x))


def from_logits(**options):
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)


def trained(
    build, *changes, policy="float32", data=(TOKENS, NEXT), optimizer=None, size=5, **options
):
    """The logs and all state after a short `fit`, with those changes made before `compile`."""
    keras.utils.set_random_seed(0)
    with kerasmp.Policy(policy).scope():
        model = build()
        for change in changes:
            assert change(model) is model
        inner = optimizer() if optimizer else keras.optimizers.SGD(0.1)
        wrapped = kerasmp.wrap(inner, loss_scale=4, guard=False)
        model.compile(wrapped, **{"loss": from_logits()} | options)
    keras.utils.set_random_seed(1)
    x, y, *weights = data
    history = model.fit(x, y, size, verbose=0, sample_weight=(weights or [None])[0], shuffle=False)
    return model, [
        *(history.history[key] for key in sorted(history.history)),
        *values(model.variables),
    ]


def assert_same_training(build, *changes, tolerance=2e-5, **options):
    plain, (model, ours) = trained(build, **options)[1], trained(build, *changes, **options)
    assert_close(ours, plain, tolerance)
    return model
