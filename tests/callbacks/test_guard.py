import keras
import numpy as np
import pytest

import kerasmp
from tests.helpers import assert_same, digits, fit, mlp, regression


@pytest.mark.parametrize(
    "mode", [{}, {"run_eagerly": True}, {"jit_compile": True}, {"steps_per_execution": 4}], ids=str
)
@pytest.mark.parametrize("spoiled", ["x", "y"])
def test_a_run_with_bad_batches_equals_the_run_without_them(mode, spoiled):
    data = dict(zip("xy", regression(), strict=True))
    data[spoiled][[0, 43, 63], 0] = np.inf  # The first batch, one within, and the last.
    models, logs = [], []
    for keep in (np.arange(64), np.r_[8:40, 48:56]):
        models.append(mlp(kerasmp.wrap("adam"), norm=True, metrics=["mae"], **mode))
        callbacks = kerasmp.LossScaleLogger(), kerasmp.NumericsGuard()
        logs.append(fit(models[-1], data["x"][keep], data["y"][keep], *callbacks, epochs=2))
    assert_same(models[0].weights, models[1].weights)
    assert (logs[0]["loss"], logs[0]["mae"]) == (logs[1]["loss"], logs[1]["mae"])
    assert logs[0]["skipped_steps"] == [3, 6]


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_bad_first_batch_leaves_an_unbuilt_models_statistics_as_new(run_eagerly):
    model = keras.Sequential([keras.layers.BatchNormalization()])
    model.compile(kerasmp.wrap("sgd"), "mse", run_eagerly=run_eagerly)
    fit(model, np.full((8, 1), np.inf), np.ones((8, 1)), kerasmp.NumericsGuard())
    assert_same(model.non_trainable_weights, [[0], [1]])


def test_the_batch_logs_stay_finite_so_terminate_on_nan_lets_the_run_go_on():
    x, y = regression()
    x[20, 0] = np.nan
    model = mlp(kerasmp.wrap("sgd"))
    fit(model, x, y, keras.callbacks.TerminateOnNaN(), kerasmp.NumericsGuard())
    assert int(model.optimizer.scaler.steps) == 8


def test_the_digits_are_learnt_through_an_inf_in_one_batch_of_20():
    (x, y), test = digits()
    dirty = x.copy()
    dirty[16 * 19 :: 16 * 20, 5] = np.inf
    kerasmp.set_global_policy("mixed_float16")
    accuracies = []
    for inputs in (x, dirty):
        keras.utils.set_random_seed(0)
        layers = keras.layers
        hidden = [layers.Dense(64), layers.BatchNormalization(), layers.ReLU()]
        model = keras.Sequential([*hidden, layers.Dense(10, "softmax", dtype="float32")])
        loss = "sparse_categorical_crossentropy"
        model.compile(kerasmp.wrap("adam"), loss, metrics=["accuracy"], steps_per_execution=21)
        logs = fit(model, inputs, y, kerasmp.NumericsGuard(), batch_size=16, epochs=20)
        assert np.isfinite(logs["loss"]).all()
        accuracies.append(model.evaluate(*test, verbose=0)[1])
    print(accuracies)
    assert int(model.optimizer.scaler.skipped_steps) >= 80
    assert accuracies[1] == pytest.approx(accuracies[0], abs=0.015)
    assert accuracies[0] > 0.95


class Norm(keras.regularizers.Regularizer):
    """It has no derivative at 0."""

    def __call__(self, x):
        return keras.ops.sqrt(keras.ops.sum(x**2))


@pytest.mark.parametrize("cause", ["weights", "loss", "gradients"])
def test_a_stuck_run_stops_and_names_the_cause(cause):
    x, y = regression(512)
    model = mlp(kerasmp.wrap("sgd"))
    if cause == "weights":
        model.layers[-1].bias.assign([np.nan])
    elif cause == "loss":
        y[:] = np.nan
    else:
        model.layers[0].bias.regularizer = Norm()
    with pytest.raises(kerasmp.NonFiniteError) as caught:
        fit(model, x, y, kerasmp.NumericsGuard())
    names, words = {
        "weights": ([model.layers[-1].bias.path], "weights are not finite"),
        "loss": ([weight.path for weight in model.weights], "loss is not finite"),
        "gradients": ([model.layers[0].bias.path], "at any scale, down to"),
    }[cause]
    assert (caught.value.cause, list(caught.value.variables)) == (cause, names)
    assert words in str(caught.value)
    assert names[0] in str(caught.value)
    assert int(model.optimizer.scaler.steps) == 50
