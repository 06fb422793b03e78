"""`fit` with no callback and no option."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasmp
from kerasmp.training.guard import periodic_check
from tests.analysis.faulty import RootMeanSquare, dense
from tests.helpers import assert_close, fit, in_executions_of, mlp, regression


def normalized(
    policy, norm=layers.LayerNormalization, *, optimizer="sgd", loss_scale=None, **options
):
    keras.utils.set_random_seed(0)
    kerasmp.set_global_policy(policy)
    stack = [dense(1, "first"), norm(name="norm"), layers.Dense(8, "tanh"), layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *stack])
    model.compile(kerasmp.wrap(optimizer, loss_scale=loss_scale), "mse", **options)
    return model


@pytest.fixture
def screened(monkeypatch):
    """The first value of each batch that was screened after the first step."""
    seen = []

    def screen(_, batch, turn=0, **of_first_step):
        seen.extend([] if of_first_step else [float(batch.x[0, 0])])
        return periodic_check.CheckResult(0, None)

    monkeypatch.setattr(periodic_check, "check", screen)
    return seen


def test_a_healthy_run_prints_nothing_and_ends_on_the_weights_of_one_without_the_guard(capsys):
    def run(guard):
        keras.utils.set_random_seed(0)
        stack = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(1)]
        model = keras.Sequential([keras.Input((4,)), *stack])
        model.compile(kerasmp.wrap("adam", guard=guard), "mse")
        return fit(model, *regression(), epochs=9, shuffle=False)["loss"], *model.weights

    kerasmp.set_global_policy("mixed_bfloat16")
    assert_close(run(True), run(False), 1e-6)
    assert capsys.readouterr().out == ""


def test_an_overflow_in_validation_is_cured_before_early_stopping_sees_it():
    x, y = regression()
    held_out = x[:16].copy()
    held_out[3] *= 1e6
    logs = []
    for policy in ("float32", "mixed_float16"):
        stop = keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True)
        model = normalized(policy)
        logs.append(fit(model, x, y, stop, epochs=3, validation_data=(held_out, y[:16])))
    assert_close(logs[1].values(), logs[0].values(), 5e-3)
    assert (stop.best_epoch, model.optimizer.guard.keep_float32[0]) == (2, "first")


def test_a_norm_that_begins_to_return_zeros_in_mid_run_is_cured(capsys):
    x, y = regression(800)
    x[80:] *= 500  # The squares overflow, and their inverse root is 0.
    model = normalized("mixed_float16", RootMeanSquare)
    fit(model, x, y)
    (incident,) = model.optimizer.guard.incidents
    assert (incident.step, incident.layer) == (60, "norm")
    assert model.get_layer("norm").compute_dtype == "float32"
    assert capsys.readouterr().out.count("\n") == 1


def test_examinations_come_at_growing_intervals_and_meet_different_batches(screened):
    x, y = regression(40)
    model = normalized("mixed_bfloat16", **in_executions_of(5))
    fit(model, x, y, batch_size=1, epochs=12)
    assert len(screened) == len(set(screened)) == 4  # After about 61, 150, 277 and 458 steps.


def test_a_float32_model_is_not_examined(screened, monkeypatch):
    monkeypatch.setattr(periodic_check, "check", lambda *_, **__: screened.append("any"))
    fit(normalized("float32"), *regression(), epochs=8)
    assert screened == []


@pytest.mark.parametrize("size", [1e5, 1e-9])
def test_the_first_examination_fits_the_scale_to_the_gradients(size):
    x, y = regression()
    updates = []
    for policy in ("float32", "mixed_float16"):
        model = normalized(policy, optimizer=keras.optimizers.SGD(1e-3 / size))
        before = model.get_weights()[0]
        fit(model, x, y, sample_weight=np.full(64, size))
        updates.append(model.get_weights()[0] - before)
    assert int(model.optimizer.iterations) == 8
    assert np.linalg.norm(updates[1] - updates[0]) < 0.02 * np.linalg.norm(updates[0])


def test_a_scale_that_the_user_chose_is_kept():
    model = normalized("mixed_float16", loss_scale=kerasmp.DynamicScaler(2.0**15))
    x, y = regression()
    fit(model, x, y * 1e3, epochs=2)
    assert int(model.optimizer.scaler.skipped_steps) >= 8


def test_a_short_run_in_which_every_step_was_skipped_raises():
    x, y = regression(32)
    with pytest.raises(kerasmp.NonFiniteError, match="loss is not finite"):
        fit(mlp(kerasmp.wrap("sgd")), x, y * np.nan)


def test_a_model_that_cannot_be_examined_is_still_guarded_and_that_is_said_once(
    monkeypatch, capsys
):
    def refuse(*_):
        raise RuntimeError("not on its own")

    monkeypatch.setattr(periodic_check, "built_sandbox", refuse)
    (x, y), model = regression(), normalized("mixed_float16", layers.BatchNormalization)
    x[9] = np.nan
    for _ in range(2):
        assert np.isfinite(fit(model, x, y, epochs=9)["loss"]).all()
    assert np.isfinite(model.get_layer("norm").moving_mean.numpy()).all()
    assert capsys.readouterr().out.count("cannot examine") == 1


def test_a_loss_that_needs_whole_batches_does_not_make_fit_fail():
    def loss(true, predicted):
        if len(true.shape) != 2 or true.shape[0] not in (8, None):
            raise ValueError("Only batches of 8.")
        return ops.mean(ops.square(true - predicted), -1)

    kerasmp.set_global_policy("mixed_float16")
    model = mlp()
    model.compile(kerasmp.wrap("adam"), loss)
    first, *_, last = fit(model, *regression(), epochs=9)["loss"]
    assert last < first
