"""What the guard blames, and what a repeated batch leaves behind."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasmp
from tests.helpers import assert_close, fit, masked_mse, regression


def fragile(policy, *more, loss="mse", **input_options):
    keras.utils.set_random_seed(0)
    with kerasmp.Policy(policy).scope():
        stack = [layers.Dense(4, name="loud"), layers.LayerNormalization(), *more]
        inputs = keras.Input(**{"shape": (4,)} | input_options)
        model = keras.Sequential([inputs, *stack, layers.Dense(1, dtype="float32")])
    model.compile(kerasmp.wrap(keras.optimizers.SGD(0.0), loss_scale=8), loss)
    return model


def test_a_missing_label_that_the_loss_masks_is_not_blamed_and_hides_no_overflow():
    (x, y), guard = regression(32), kerasmp.NumericsGuard(cure=True)
    y[::4], x[10], x[27, 0] = np.nan, 1e6, np.nan
    model = fragile("mixed_float16", layers.Dense(4, dtype="mixed_float16"), loss=masked_mse)
    fit(model, x, y, guard)
    assert [(i.kind, i.rows) for i in guard.incidents] == [("precision", (2,)), ("data", (3,))]
    assert int(model.optimizer.iterations) == 3


class Remembering(keras.Layer):
    """Like a stateful RNN, it keeps something of its last input."""

    def build(self, shape):
        self.last = self.add_weight(shape[1:], "zeros", trainable=False, autocast=False)

    def call(self, x, training=False):
        if training:
            self.last.assign(ops.cast(ops.stop_gradient(x[0]), "float32"))
        return x


@pytest.mark.slow_on("tensorflow")
@pytest.mark.parametrize("row", [8, 16], ids=["an earlier batch", "the last batch"])
def test_after_a_repeated_batch_the_state_is_that_of_the_last_batch(row):
    x, y = regression(24)
    x[row] *= 1e6
    models = [fragile(p, Remembering(dtype=p)) for p in ("float32", "mixed_float16")]
    fit(models[0], x, y)
    fit(models[1], x, y, kerasmp.NumericsGuard(cure=True))
    assert int(models[1].optimizer.iterations) == 3
    assert_close([models[1].layers[2].last], [models[0].layers[2].last], 0.01)


def test_an_incident_is_saved_whatever_the_inputs_are_called(tmp_path):
    x, y = regression(8)
    x[3] = np.nan
    inputs = {name: keras.Input((4,), name=name) for name in ("file", "allow_pickle")}
    model = keras.Model(inputs, layers.Dense(1)(inputs["file"] + inputs["allow_pickle"]))
    model.compile(kerasmp.wrap("sgd"), "mse")
    fit(model, dict.fromkeys(inputs, x), y, kerasmp.NumericsGuard(save_to=tmp_path))
    with np.load(tmp_path / "step_0.npz") as saved:
        np.testing.assert_equal(dict(saved), {"file": x, "allow_pickle": x, "y": y})


def test_a_guard_has_the_cure_of_its_latest_model_only():
    (x, y), guard = regression(8), kerasmp.NumericsGuard(cure=True)
    fit(fragile("mixed_float16", layers.Dense(4, dtype="mixed_float16")), x * 1e6, y, guard)
    assert "loud" in guard.keep_float32
    fit(fragile("float32"), x, y, guard)
    assert guard.keep_float32 == []
