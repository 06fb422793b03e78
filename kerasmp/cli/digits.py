"""The demo's model, and its data: scikit-learn's handwritten digits, which need no download."""

import keras
import numpy as np

from kerasmp._internal import validation
from kerasmp.policy import Policy
from kerasmp.wrap import wrap

Split = tuple[np.ndarray, np.ndarray]
BATCH = 64


def load() -> tuple[Split, Split]:
    """Returns 1,344 training and 453 test images with their labels.

    An image is a row of 64 values from 0 to 1.
    """
    datasets = validation.optional_import(
        "sklearn.datasets", extra="demo", feature="`kerasmp demo`"
    )
    x, y = datasets.load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    x = (x[order] / 16).astype("float32")
    y = y[order].astype("int32")
    return (x[:1344], y[:1344]), (x[1344:], y[1344:])


def classifier(policy: str, *, is_ours: bool) -> keras.Model:
    """Returns the demo's model, compiled with a wrapped optimizer or with stock Keras's own."""
    # Stock Keras needs the policy while the layers are made. kerasmp takes a float32 model.
    with Policy("float32" if is_ours else policy).scope():
        wide = keras.layers.Dense(128, name="wide")
        norm = keras.layers.LayerNormalization(name="norm")
        rest = keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")
        model = keras.Sequential([keras.Input((64,)), wide, norm, *rest])
        adam = keras.optimizers.Adam(2e-3)
        # Under mixed_float16, `compile` gives a bare optimizer Keras's own loss scaling.
        model.compile(
            wrap(adam, policy=policy) if is_ours else adam,
            "sparse_categorical_crossentropy",
            metrics=["accuracy"],
        )
    return model
