"""scikit-learn's handwritten digits: real data that needs no download."""

import numpy as np

from kerasmp._internal import validation

Split = tuple[np.ndarray, np.ndarray]


def load() -> tuple[Split, Split]:
    """1,344 training and 453 test images, as rows of 64 values from 0 to 1, with their labels."""
    datasets = validation.optional_import(
        "sklearn.datasets", extra="demo", feature="`kerasmp demo`"
    )
    x, y = datasets.load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    x, y = (x[order] / 16).astype("float32"), y[order]
    return (x[:1344], y[:1344]), (x[1344:], y[1344:])
