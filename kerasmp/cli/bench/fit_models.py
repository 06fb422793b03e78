"""The models of the suite `fits`. Each is a classifier of ten classes, with a batch of inputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers


class Size(NamedTuple):
    """The sizes of the models and their batches."""

    batch: int
    # The steps in an epoch. Only an epoch's end waits for the device.
    steps: int
    width: int
    pixels: int
    blocks: int = 4


# At a CPU's size, an accelerator would mostly wait for the host.
ON_A_CPU = Size(16, 1, 512, 128)
ON_AN_ACCELERATOR = Size(64, 8, 1024, 224)
QUICK = Size(16, 1, 16, 32, 1)

Built = tuple[keras.Model, np.ndarray]


def _transformer(size: Size) -> Built:
    width = size.width
    length = size.width // 4
    tokens = keras.Input((length,), dtype="int32")
    x = layers.Embedding(1000, width)(tokens)
    for _ in range(size.blocks):
        h = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(8, width // 8, dropout=0.1)(h, h)
        h = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x))
        x = x + layers.Dropout(0.1)(layers.Dense(width)(h))
    return _classifier(tokens, layers.GlobalAveragePooling1D()(x)), _tokens(size.batch, length)


def _lstm(size: Size) -> Built:
    width = size.width // 2
    length = size.width // 8
    tokens = keras.Input((length,), dtype="int32")
    x = layers.LSTM(width, return_sequences=True)(layers.Embedding(1000, width)(tokens))
    return _classifier(tokens, layers.LSTM(width)(x)), _tokens(4 * size.batch, length)


def _u_net(size: Size) -> Built:
    def stage(x: Any, width: int) -> Any:
        for _ in range(2):
            x = layers.GroupNormalization(8)(layers.Conv2D(width, 3, padding="same")(x))
            x = layers.Activation("silu")(x)
        return x

    images = keras.Input((size.pixels // 2, size.pixels // 2, 3))
    fine = stage(images, 32)
    coarse = stage(layers.AveragePooling2D(2)(fine), 64)
    x = stage(layers.AveragePooling2D(2)(coarse), 128)
    for earlier in coarse, fine:
        x = stage(layers.Concatenate()([layers.UpSampling2D()(x), earlier]), earlier.shape[-1])
    model = _classifier(images, layers.GlobalAveragePooling2D()(x))
    return model, _images(size.batch, size.pixels // 2)


def _application(name: str, share_of_pixels: float = 1) -> Callable[[Size], Built]:
    def build(size: Size) -> Built:
        pixels = int(size.pixels * share_of_pixels)
        make = getattr(keras.applications, name)
        model = make(weights=None, input_shape=(pixels, pixels, 3), classes=10)
        return model, _images(size.batch, pixels)

    return build


def _classifier(inputs: Any, features: Any) -> keras.Model:
    return keras.Model(inputs, layers.Dense(10, "softmax")(features))


def _tokens(rows: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1000, size=(rows, length), dtype="int32")


def _images(rows: int, pixels: int) -> np.ndarray:
    return np.random.default_rng(0).random((rows, pixels, pixels, 3), "float32")


MODELS = {
    "a transformer": _transformer,
    "ResNet50": _application("ResNet50"),
    "MobileNetV2": _application("MobileNetV2"),
    "a U-Net": _u_net,
    "an LSTM": _lstm,
    "ConvNeXt": _application("ConvNeXtTiny", 0.75),
}
