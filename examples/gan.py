"""A Wasserstein GAN of digits, with a gradient penalty. Its step is TensorFlow's."""

import keras
import tensorflow as tf
from keras import layers, ops
from sklearn.datasets import load_digits

import kerasmp

keras.utils.set_random_seed(0)
images = (load_digits().data[:1792] / 16).astype("float32")


def network(inputs, outputs):
    hidden = [layers.Dense(96, "silu") for _ in range(2)]
    return keras.Sequential([keras.Input((inputs,)), *hidden, layers.Dense(outputs)])


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator = network(8, 64)
        self.critic = network(64, 1)
        self.seeds = keras.random.SeedGenerator(1)
        self.gap = keras.metrics.Mean(name="distance")

    def compile(self, for_generator, for_critic):
        super().compile()
        self.for_generator = for_generator
        self.for_critic = for_critic

    def penalty(self, real, fake):
        share = keras.random.uniform((ops.shape(real)[0], 1), seed=self.seeds)
        between = real + share * (fake - real)
        with tf.GradientTape() as tape:
            tape.watch(between)
            score = self.critic(between)
        return ops.mean(ops.square(ops.norm(tape.gradient(score, between), axis=1) - 1))

    def train_step(self, real):
        noise = keras.random.normal((ops.shape(real)[0], 8), seed=self.seeds)
        with tf.GradientTape(persistent=True) as tape:
            fake = self.generator(noise)
            distance = ops.mean(self.critic(real)) - ops.mean(self.critic(fake))
            critic_loss = 10 * self.penalty(real, fake) - distance
        for optimizer, loss, part in [
            (self.for_critic, critic_loss, self.critic),
            (self.for_generator, distance, self.generator),
        ]:
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        self.gap.update_state(distance)
        return {"distance": self.gap.result()}


model = Gan()
model.compile(
    for_generator=kerasmp.wrap(keras.optimizers.Adam(1e-4, 0.5), policy="mixed_float16"),
    for_critic=kerasmp.wrap(keras.optimizers.Adam(1e-3, 0.5), policy="mixed_float16"),
)
losses = model.fit(images, batch_size=64, epochs=4, shuffle=False).history["distance"]
