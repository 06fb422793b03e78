import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasmp
from tests.helpers import (
    MODES,
    assert_close,
    assert_same,
    digits,
    fit,
    in_executions_of,
    mlp,
    regression,
)


@pytest.mark.parametrize(("mode", "spoiled"), [({}, "y"), *((m, "x") for m in MODES)], ids=str)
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


@pytest.mark.slow_on("tensorflow", "jax", "torch")
def test_the_digits_are_learnt_through_an_inf_in_one_batch_of_20():
    (x, y), test = digits()
    dirty = x.copy()
    dirty[16 * 19 :: 16 * 20, 5] = np.inf
    kerasmp.set_global_policy("mixed_float16")
    accuracies = []
    for inputs in (x, dirty):
        keras.utils.set_random_seed(0)
        hidden = [layers.Dense(64), layers.BatchNormalization(), layers.ReLU()]
        model = keras.Sequential([*hidden, layers.Dense(10, "softmax", dtype="float32")])
        loss = "sparse_categorical_crossentropy"
        model.compile(kerasmp.wrap("adam"), loss, metrics=["accuracy"], **in_executions_of(21))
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


def test_the_accelerator_form_undoes_the_same_batches(selecting):
    test_a_run_with_bad_batches_equals_the_run_without_them(MODES[-1], "x")


def test_a_stuck_run_leaves_a_model_that_can_go_on():
    (x, y), model = regression(), mlp(kerasmp.wrap("adam"))
    start = model.get_weights()
    with pytest.raises(kerasmp.NonFiniteError):
        fit(model, x, y * np.nan, kerasmp.NumericsGuard(3), kerasmp.LossScaleLogger())
    assert_same(model.weights, start)
    assert list(fit(model, x, y)) == ["loss"]
    assert (int(model.optimizer.scaler.steps), int(model.optimizer.iterations)) == (11, 8)


def mean_of_large(y, _):
    """0 / 0 on a batch with no large target."""
    large = ops.cast(y > 100, "float32")
    return ops.sum(large * y) / ops.sum(large)


@pytest.mark.parametrize("mode", [{"run_eagerly": True}, in_executions_of(4)], ids=str)
def test_a_bad_metric_costs_only_that_metric_and_warns_once(mode):
    x, y = regression()
    y[[12, 33]] = [[200], [400]]
    options = {"norm": True, "metrics": ["mae", mean_of_large], **mode}
    guarded, plain = (mlp(kerasmp.wrap("adam", guard=on), **options) for on in (True, False))
    with pytest.warns(UserWarning, match="The metric 'mean_of_large'") as caught:
        logs = fit(guarded, x, y, kerasmp.NumericsGuard(), epochs=2)
    expected = fit(plain, x, y, epochs=2)
    assert sum("The metric" in str(warning.message) for warning in caught) == 1
    assert_close(guarded.weights, plain.weights)
    assert_close([logs["loss"], logs["mae"]], [expected["loss"], expected["mae"]])
    assert logs["mean_of_large"] == [300, 300]


@pytest.mark.backends("tensorflow", "torch")  # On JAX, `fit` drops what Keras does not list.
@pytest.mark.parametrize("trainable", [True, False])
@pytest.mark.slow_on("tensorflow")
def test_a_stateful_rnn_goes_on_from_the_state_before_a_bad_batch(trainable):
    x, y = regression()
    x[21, 0], models = np.nan, []
    for keep in (np.arange(64), np.r_[0:16, 24:64]):
        keras.utils.set_random_seed(0)
        rnn = layers.LSTM(5, stateful=True, trainable=trainable)
        models.append(keras.Sequential([keras.Input((4, 1), batch_size=8), rnn, layers.Dense(1)]))
        models[-1].compile(kerasmp.wrap("sgd"), "mse")
        fit(models[-1], x[keep, :, None], y[keep], kerasmp.NumericsGuard())
    assert_same(*([*model.weights, *model.layers[0].states] for model in models))


class Box:
    def __init__(self, contents):
        self.contents = contents


def in_closure(variable):
    return lambda: variable


GLOBAL = {}
HIDING_PLACES = {
    "object": (lambda v: Box({"deep": [v]}), lambda box: box.contents["deep"][0]),
    "global": (lambda v: GLOBAL.update(v=v), lambda _: GLOBAL["v"]),
    "closure": (in_closure, lambda get: get()),
}


@pytest.mark.backends("tensorflow", "torch")
@pytest.mark.parametrize("place", HIDING_PLACES)
def test_state_that_keras_does_not_list_is_restored_and_a_sum_that_overflows_counts_as_bad(place):
    hide, find = HIDING_PLACES[place]

    class Summing(keras.Layer):
        def call(self, x):
            find(self.hidden).assign_add(ops.stop_gradient(ops.sum(x**2)))
            return ops.tanh(x)

    layer, total = Summing(), keras.Variable(0.0, trainable=False)
    model = keras.Sequential([layer, layers.Dense(1)])
    layer.hidden = hide(total)
    model.compile(kerasmp.wrap("sgd"), "mse")
    model(np.zeros((1, 1), "float32"))
    x = np.float32([[1], [np.nan], [2], [1e30], [3]])
    fit(model, x, np.ones((5, 1)), kerasmp.NumericsGuard(), batch_size=1)
    assert (len(model.weights), float(total.numpy())) == (2, 14)


def test_seeds_move_on_through_a_bad_batch():
    (x, y), states = regression(), []
    for targets in (y, np.r_[y[:8], y[8:] * np.nan]):
        model = keras.Sequential([keras.Input((4,)), layers.Dropout(0.5, seed=1), layers.Dense(1)])
        model.compile(kerasmp.wrap("sgd"), "mse")
        fit(model, x, targets, kerasmp.NumericsGuard())
        states.append(model.layers[0].seed_generator.state.numpy().tolist())
    assert states == [[1, 8]] * 2
