"""A small network learns handwritten digits from a larger one. It runs on any backend."""

import keras
from keras import layers, ops
from sklearn.datasets import load_digits

import kerasmp

keras.utils.set_random_seed(0)
images, labels = (part[:1792] for part in load_digits(return_X_y=True))
images = (images / 16).astype("float32")
TEMPERATURE = 4.0


def classifier(width):
    hidden = [layers.Dense(width, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(10)])


class Distiller(keras.Model):
    def __init__(self, teacher, student):
        super().__init__()
        self.teacher = teacher
        self.student = student
        self.teacher.trainable = False

    def call(self, x):
        soft = ops.softmax(self.teacher(x) / TEMPERATURE)
        logits = self.student(x)
        gap = ops.categorical_crossentropy(soft, logits / TEMPERATURE, from_logits=True)
        self.add_loss(ops.mean(gap) * TEMPERATURE)
        return logits


hard = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
teacher = classifier(128)
teacher.compile("adam", hard)
teacher.fit(images, labels, batch_size=64, epochs=4, shuffle=False)

model = Distiller(teacher, classifier(48))
model.compile(kerasmp.wrap(keras.optimizers.Adam(2e-3), policy="mixed_float16"), hard)
losses = model.fit(images, labels, batch_size=64, epochs=4, shuffle=False).history["loss"]
