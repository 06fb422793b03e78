"""What callbacks see of batches that were undone, and how batches that overflowed are made up."""

import keras
import numpy as np
import pytest
from keras import callbacks, layers, ops

import kerasmp
from kerasmp.analysis.diagnosis.recording.runs import Runner
from kerasmp.training.guard import periodic_check
from tests.helpers import MODES, assert_close, assert_same, fit, mlp, regression

SGD = keras.optimizers.SGD
X, Y = regression()


class Batches(callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.losses = []

    def on_train_batch_end(self, batch, logs=None):
        self.losses.append(float(logs["loss"]))


def test_a_mean_over_no_batch_is_nan_in_the_loss_and_in_every_metric(form):
    metrics = ["mae", keras.metrics.RootMeanSquaredError(name="root"), keras.metrics.R2Score()]
    model, seen = mlp(kerasmp.wrap("sgd"), metrics=metrics), Batches()
    batches = [(X[:8], Y[:8] * factor) for factor in (np.nan, 1, np.nan, np.nan)]
    logs = fit(
        model,
        (batch for batch in batches * 2),
        None,
        seen,
        batch_size=None,
        steps_per_epoch=2,
        epochs=2,
    )
    assert sorted(logs) == ["loss", "mae", "r2_score", "root"]
    assert np.isnan(list(logs.values())).tolist() == [[False, True]] * 4
    assert np.isnan(seen.losses).tolist() == [True, False, True, True]


def test_a_metric_that_no_batch_has_a_value_for_is_nan():
    def never(y, _):
        return ops.sum(y * 0) / ops.sum(y * 0)

    with pytest.warns(UserWarning, match="'never'"):
        logs = fit(mlp(kerasmp.wrap("sgd"), metrics=[never, "mae"]), X, Y)
    assert [np.isnan(logs[key][0]) for key in ("loss", "never", "mae")] == [False, True, False]


@pytest.mark.parametrize(
    ("policy", "rate"),
    # In some steps; in the first; and in the first, to a finite loss whose gradients overflow.
    [("float32", 30.0), ("float32", 1e30), ("mixed_float16", 3e3)],
)
def test_a_diverged_epoch_never_replaces_the_best_weights(policy, rate, tmp_path):
    with kerasmp.Policy(policy).scope():
        model, path = mlp(kerasmp.wrap(SGD())), tmp_path / "best.weights.h5"
    watchers = [
        callbacks.LearningRateScheduler(lambda epoch, _: 0.05 if epoch < 2 else rate),
        callbacks.ModelCheckpoint(path, "loss", save_best_only=True, save_weights_only=True),
        callbacks.EarlyStopping("loss", patience=3, restore_best_weights=True),
    ]
    logs = fit(model, X, Y, *watchers, epochs=9)
    fit(good := mlp(SGD(0.05)), X, Y, epochs=2)
    assert len(logs["loss"]) == 5
    assert not any(loss < 100 for loss in logs["loss"][2:])
    assert_close(model.weights, good.weights, 2e-3)
    model.load_weights(path)
    assert_close(model.weights, good.weights, 2e-3)


def test_an_epoch_that_merely_ends_on_a_batch_without_a_value_keeps_its_loss():
    y = np.abs(Y)
    y[-1] = -1
    model = mlp()
    model.compile(kerasmp.wrap("sgd"), lambda y, p: ops.square(ops.sqrt(y) - p))
    assert np.isfinite(fit(model, X, y)["loss"][0])


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("spoiled", ["x", "y"])
def test_terminate_on_nan_stops_where_it_does_in_stock_keras(spoiled, mode, capsys):
    data = {"x": X.copy(), "y": Y.copy()}
    data[spoiled][20] = np.nan
    found = []
    for optimizer in ("sgd", kerasmp.wrap("sgd")):
        model = mlp(optimizer, metrics=["mae"], **mode)
        logs = fit(model, *data.values(), callbacks.TerminateOnNaN(), epochs=3)
        found.append((str(logs), capsys.readouterr().out.splitlines()[-1]))
    assert found[0] == found[1]
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


@pytest.mark.skipif(not hasattr(callbacks.TerminateOnNaN(), "raise_error"), reason="Keras 3.13")
def test_terminate_on_nan_raises_its_own_error_if_asked():
    with pytest.raises(RuntimeError, match="at batch 0"):
        fit(mlp(kerasmp.wrap("sgd")), X, Y * np.inf, callbacks.TerminateOnNaN(raise_error=True))


def hiding_nan(policy, loss_scale=None, **options):
    """Its ReLU turns NaN into 0, as oneDNN's does on some CPUs."""
    keras.utils.set_random_seed(0)
    with kerasmp.Policy(policy).scope():
        relu = layers.Lambda(lambda t: ops.where(t > 0, t, 0))
        stack = [layers.Dense(8), layers.LayerNormalization(), relu, layers.Dense(1)]
        model = keras.Sequential([keras.Input((4,)), *stack])
        model.compile(kerasmp.wrap(SGD(1e-3), loss_scale=loss_scale), "mse", **options)
    return model


@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize("loss_scale", [None, 8])
def test_an_overflow_that_only_the_gradient_shows_is_cured_and_no_batch_is_lost(
    loss_scale, terminates
):
    x = np.abs(X)
    x[20:60] *= 1e6
    model, twin = hiding_nan("mixed_float16", loss_scale), hiding_nan("float32")
    logs = fit(model, x, Y, *[callbacks.TerminateOnNaN()] * terminates)
    (incident,) = model.optimizer.guard.incidents
    assert (incident.step, incident.kind, int(model.optimizer.iterations)) == (2, "precision", 8)
    assert float(model.optimizer.scaler.scale) >= 8
    assert_close([logs["loss"], *model.weights], [fit(twin, x, Y)["loss"], *twin.weights], 5e-3)


def test_a_scale_that_is_too_high_is_left_to_the_scaler(monkeypatch, capsys):
    monkeypatch.setattr(
        periodic_check, "diagnose", lambda *_, **__: pytest.fail("It was examined.")
    )
    kerasmp.set_global_policy("mixed_float16")
    model = mlp(kerasmp.wrap(SGD(1e-3), loss_scale=kerasmp.DynamicScaler(2.0**20)), norm=True)
    logs = fit(model, X, Y, callbacks.TerminateOnNaN(), logger := kerasmp.LossScaleLogger())
    kept = np.repeat(~logger.history["skipped"], 8)
    assert (len(kept), 0 < kept.sum() < 56) == (64, True)
    kerasmp.set_global_policy("float32")
    expected = fit(twin := mlp(SGD(1e-3), norm=True), X[kept], Y[kept])
    assert_close([logs["loss"], *model.weights], [expected["loss"], *twin.weights], 5e-3)
    assert (model.optimizer.guard.incidents, capsys.readouterr().out) == ([], "")


def test_a_step_that_is_skipped_for_its_scale_leaves_state_and_metrics_alone():
    kerasmp.set_global_policy("mixed_float16")
    model, seen = mlp(kerasmp.wrap("sgd", loss_scale=2.0**30), norm=True), Batches()
    before = model.get_weights()
    assert np.isnan(fit(model, X[:8], Y[:8], seen)["loss"][0])
    assert np.isfinite(seen.losses).all()  # No cause for `TerminateOnNaN`.
    assert_same(model.weights, before)


def test_running_out_of_memory_is_no_fault_of_precision(monkeypatch, capsys):
    own = Runner.run

    def run(runner, case, plan, *args, **kwargs):
        if plan is runner.own:
            raise MemoryError
        return own(runner, case, plan, *args, **kwargs)

    kerasmp.set_global_policy("mixed_float16")
    model = mlp(kerasmp.wrap("sgd", loss_scale=8))
    monkeypatch.setattr(Runner, "run", run)
    monkeypatch.setattr(
        periodic_check, "diagnose", lambda *_, **__: pytest.fail("It was examined.")
    )
    fit(model, X, Y)
    assert (int(model.optimizer.iterations), model.layers[0].compute_dtype) == (8, "float16")
    assert "MemoryError" in capsys.readouterr().out


def test_a_run_that_loses_most_of_its_batches_names_the_input_and_the_column():
    inputs = {"age": keras.Input((1,), name="age"), "blood": keras.Input((4,), name="blood")}
    model = keras.Model(inputs, layers.Dense(1)(layers.Concatenate()(list(inputs.values()))))
    model.compile(kerasmp.wrap("sgd"), "mse")
    x = X.copy()
    x[:40:8, 3] = np.nan  # Five of the eight batches.
    message = r"of the last 50 batches were skipped.*`x\['blood'\]`, column 3"
    with pytest.raises(kerasmp.NonFiniteError, match=message) as raised:
        fit(model, {"age": Y, "blood": x}, Y, epochs=9)
    assert raised.value.incident.kind == "data"


def test_a_run_that_loses_a_few_batches_ends_with_their_count(capsys):
    y = Y.copy()
    y[[9, 30]] = np.inf
    fit(mlp(kerasmp.wrap("sgd")), X, y, epochs=8)
    last = capsys.readouterr().out.splitlines()[-1]
    assert last == "This `fit` skipped 16 of its 64 batches for NaN or Inf in the data."


@pytest.mark.parametrize("batches", [17, 18, 19])
def test_a_bad_last_batch_is_not_taken_for_a_divergence(batches):
    x, y = regression(8 * batches)
    y[:8], x[-1] = 40, np.nan  # The first batch's loss is far above the others'.
    history = fit(mlp(kerasmp.wrap(SGD(1e-4), policy="mixed_float16")), x, y)
    assert np.isfinite(history["loss"][0])


def test_a_run_that_diverges_in_float32_too_is_told_to_lower_its_learning_rate(capsys):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(8), layers.Dense(1)])
    model.compile(kerasmp.wrap(SGD(50.0), policy="mixed_bfloat16"), "mse")
    with pytest.raises(kerasmp.NonFiniteError, match="lower the learning rate"):
        fit(model, X, Y, epochs=20)


def test_huge_targets_blame_no_float32_layer_and_get_no_huge_scale(capsys):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(8), layers.Dense(1, name="out")])
    model.compile(kerasmp.wrap(SGD(1e-30), policy="mixed_float16"), "mse")
    report = kerasmp.diagnose(model, X, Y * 1e12)
    assert report.findings[0].kind == "gradient_overflow" and "2**24" not in str(report)
    assert report.loss_scale is None
    fit(model, X, Y * 1e12, epochs=7)
    assert "That shows in out, which is float32 already" in capsys.readouterr().out


def test_a_cure_gives_the_size_of_the_input_and_not_that_of_the_loss(capsys):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(8), layers.Dense(1)])
    model.compile(kerasmp.wrap(SGD(1e-20), policy="mixed_float16"), "mse")
    fit(model, np.full((8, 4), 7e6), Y[:8])
    assert "The input has a magnitude of 7,000,000" in capsys.readouterr().out
