"""A diffusion model of digits, with a moving average of its weights. Its step is TensorFlow's."""

import keras
import tensorflow as tf
from keras import layers, ops
from sklearn.datasets import load_digits

import kerasmp

keras.utils.set_random_seed(0)
images = (load_digits().data[:1792] / 8 - 1).astype("float32")


def denoiser():
    noisy = keras.Input((64,))
    level = keras.Input((1,))
    hidden = layers.Dense(128, "swish")(layers.Concatenate()([noisy, level]))
    hidden = hidden + layers.Dense(128, "swish")(layers.LayerNormalization()(hidden))
    return keras.Model([noisy, level], layers.Dense(64)(hidden))


class Diffusion(keras.Model):
    def __init__(self):
        super().__init__()
        self.network = denoiser()
        self.average = denoiser()
        self.average.set_weights(self.network.get_weights())
        self.seeds = keras.random.SeedGenerator(1)
        self.error = keras.metrics.Mean(name="error")

    def train_step(self, clean):
        noise = keras.random.normal(ops.shape(clean), seed=self.seeds)
        angle = keras.random.uniform((ops.shape(clean)[0], 1), 0.1, 1.5, seed=self.seeds)
        noisy = ops.cos(angle) * clean + ops.sin(angle) * noise
        with tf.GradientTape() as tape:
            loss = ops.mean(ops.square(self.network([noisy, angle], training=True) - noise))
        weights = self.network.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        for weight, average in zip(self.network.weights, self.average.weights, strict=True):
            average.assign(0.99 * average + 0.01 * weight)
        self.error.update_state(loss)
        return {"error": self.error.result()}


model = Diffusion()
model.compile(kerasmp.wrap(keras.optimizers.Adam(2e-3), policy="mixed_float16"))
losses = model.fit(images, batch_size=64, epochs=4, shuffle=False).history["error"]
