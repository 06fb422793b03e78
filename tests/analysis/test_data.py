"""`diagnose` takes what `fit` takes, reads it once, and says how much of it."""

import keras
import numpy as np
import pytest
import scipy.sparse
from keras import layers

import kerasmp
from tests.analysis.faulty import X, chain, dense, found
from tests.helpers import BACKEND

Y = X[:, :2]


def loud():
    model = chain(dense(100, "loud"), layers.LayerNormalization(), dense(1, "b"))
    model.compile("sgd", "mse", jit_compile=False)
    return model


def planted(row):
    x = X.copy()
    x[row] = 1000
    return x


class Pairs(keras.utils.PyDataset):
    def __init__(self, x):
        super().__init__()
        self.x = x

    def __len__(self):
        return 4

    def __getitem__(self, i):
        return self.x[4 * i : 4 * i + 4], Y[4 * i : 4 * i + 4]


def one_shot(x):
    return (Pairs(x)[i] for i in range(4))


def native(x):
    if BACKEND == "torch":
        import torch

        pairs = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(Y))
        return torch.utils.data.DataLoader(pairs, batch_size=4)
    if BACKEND == "jax":
        return iter(keras.tree.map_structure(keras.ops.array, list(one_shot(x))))
    import tensorflow as tf

    batches, spec = one_shot(x), (tf.TensorSpec((None, 4)), tf.TensorSpec((None, 2)))
    return tf.data.Dataset.from_generator(lambda: batches, output_signature=spec).prefetch(2)


@pytest.mark.parametrize("row", [1, 14])
@pytest.mark.parametrize("source", [None, Pairs, one_shot, native])
def test_a_fault_in_any_batch_of_any_source_is_found_with_its_place(source, row):
    data = (source(planted(row)),) if source else (planted(row), Y)
    report = kerasmp.diagnose(loud(), *data, batch_size=4)
    first = report.findings[0]
    assert (first.layer, first.batch, first.rows) == ("loud", row // 4, (row % 4,))
    assert (report.batches, report.layers["loud"].activations.count) == (4, 64)
    assert report.loss_scale is not None
    assert "max_batches" not in str(report)


def test_it_reads_no_batch_that_it_does_not_examine_and_says_that_it_stopped():
    batches = one_shot(planted(14))
    report = kerasmp.diagnose(loud(), batches, max_batches=3)
    assert (report.ok, report.batches, len(list(batches))) == (True, 3, 1)
    assert "may have more: see `max_batches`" in report.notes[-1]
    assert "it has 4" in kerasmp.diagnose(loud(), Pairs(X), max_batches=1).notes[-1]


def test_rows_are_those_of_the_users_batch_after_bad_ones_are_left_out():
    x, y = planted(9), Y.copy()
    x[2, 0], y[5, 1] = np.nan, np.inf
    report = kerasmp.diagnose(loud(), x, y)
    assert [(f.kind, f.rows) for f in report.findings] == [
        ("bad_input", (2, 5)),
        ("activation_overflow", (9,)),
    ]


def test_sample_weights_reach_the_gradients():
    model = loud()
    peaks = [
        kerasmp.diagnose(model, X, Y, sample_weight=weights).layers["head"].gradients.peak
        for weights in (None, np.full(16, 1024.0))
    ]
    assert peaks[1] == pytest.approx(1024 * peaks[0])
    with pytest.raises(ValueError, match="`sample_weight` must be None"):
        kerasmp.diagnose(loud(), Pairs(X), sample_weight=np.ones(16))


def test_a_sparse_input():
    is_sparse = BACKEND != "torch"
    kerasmp.set_global_policy("mixed_float16")
    model = keras.Sequential([keras.Input((4,), sparse=is_sparse), *loud().layers])
    model.compile("sgd", "mse", jit_compile=False)
    x = scipy.sparse.coo_matrix(np.maximum(planted(11), 0))
    report = kerasmp.diagnose(model, x, Y, batch_size=8)
    assert (found(report)[-1][1], report.findings[-1].batch) == ("loud", 1)
    kerasmp.convert(model, "mixed_float16", keep_float32=report.keep_float32)
    assert [layer.compute_dtype for layer in model.layers[-2:]] == ["float16", "float32"]
    assert np.isfinite(model.predict(x.tocsr(), verbose=0)).all()


def test_text_reaches_a_models_preprocessor_in_batches():
    class Counting(keras.Sequential):
        preprocessor = True

        def preprocess_samples(self, x, y=None, sample_weight=None):
            seen.append(x)
            return np.array([[len(text)] for text in x], "float32"), y

    seen, model = [], Counting([keras.Input((1,)), keras.layers.Dense(1)])
    assert kerasmp.diagnose(model, ["a", "bb", "ccc"], [1.0, 2.0, 3.0], loss="mse", batch_size=2).ok
    assert seen == [["a", "bb"], ["ccc"]]
