"""Learns features of digits without labels, from two noisy views. It runs on any backend."""

import keras
from keras import layers, ops
from sklearn.datasets import load_digits

import kerasmp

keras.utils.set_random_seed(0)
images = (load_digits().data[:1792] / 16).astype("float32")
TEMPERATURE = 0.2


class Contrastive(keras.Model):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1)
        hidden = [layers.Dense(128, "relu") for _ in range(2)]
        self.encoder = keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(16)])

    def call(self, x):
        views = [x + 0.2 * keras.random.normal(ops.shape(x), seed=self.seeds) for _ in range(2)]
        return [ops.normalize(self.encoder(view)) for view in views]

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        similarity = ops.matmul(y_pred[0], ops.transpose(y_pred[1])) / TEMPERATURE
        return -ops.mean(ops.diagonal(ops.log_softmax(similarity)))


model = Contrastive()
model.compile(kerasmp.wrap(keras.optimizers.Adam(2e-3), policy="mixed_float16"))
losses = model.fit(images, batch_size=64, epochs=4, shuffle=False).history["loss"]
