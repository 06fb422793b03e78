"""A variational autoencoder of handwritten digits. It runs on any backend."""

import keras
from keras import layers, ops
from sklearn.datasets import load_digits

import kerasmp

keras.utils.set_random_seed(0)
images = (load_digits().data[:1792] / 16).astype("float32")


class Sampling(keras.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, mean, log_variance):
        divergence = ops.square(mean) + ops.exp(log_variance) - log_variance - 1
        self.add_loss(0.5 * ops.mean(ops.sum(divergence, -1)))
        noise = keras.random.normal(ops.shape(mean), seed=self.seeds)
        return mean + ops.exp(log_variance / 2) * noise


def reconstruction(pixels, logits):
    return ops.sum(ops.binary_crossentropy(pixels, logits, from_logits=True), -1)


pixels = keras.Input((64,))
hidden = layers.Dense(128, "relu")(layers.Dense(128, "relu")(pixels))
code = Sampling()(layers.Dense(4)(hidden), layers.Dense(4)(hidden))
hidden = layers.Dense(128, "relu")(layers.Dense(128, "relu")(code))
model = keras.Model(pixels, layers.Dense(64)(hidden))

model.compile(kerasmp.wrap(keras.optimizers.Adam(2e-3), policy="mixed_float16"), reconstruction)
losses = model.fit(images, images, batch_size=64, epochs=4, shuffle=False).history["loss"]
