"""A loop of `train_on_batch` is cured and stopped as `fit` is."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasmp
from tests.analysis.faulty import dense
from tests.helpers import assert_close, assert_same, fit, mlp, regression, values

X, Y = regression(16)
F16 = "mixed_float16"


def loud(policy):
    keras.utils.set_random_seed(0)
    stack = [dense(100.0, "loud"), layers.LayerNormalization(), layers.Dense(8), layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *stack])
    sgd = keras.optimizers.SGD(0.02)
    model.compile(kerasmp.wrap(sgd, policy=policy, loss_scale=64) if policy else sgd, "mse")
    return model


@pytest.mark.parametrize("first_large", [0, 3])
def test_an_overflow_is_cured_and_its_batch_is_trained_on(first_large):
    def losses(model):
        scales = [1 if step < first_large else 1e4 for step in range(6)]
        found = []
        for scale in scales:
            model.reset_metrics()
            found.append(float(model.train_on_batch(X * scale, Y)))
        return found

    model = loud(F16)
    np.testing.assert_allclose(losses(model), losses(loud(None)), rtol=0.02)
    assert model.optimizer.guard.keep_float32[0] == "loud"


def test_a_stuck_loop_stops_and_the_model_goes_on_with_good_data():
    model, bad = mlp(kerasmp.wrap("sgd", policy=F16)), X.copy()
    bad[3, 1] = np.nan
    before, losses = values(model.weights), []
    with pytest.raises(kerasmp.NonFiniteError, match="`x`, column 1"):
        for _ in range(60):
            losses.append(model.train_on_batch(bad, Y))
    assert len(losses) == 49 and np.isnan(losses).all()
    assert_same(model.weights, before)
    assert np.isfinite(model.train_on_batch(X, Y))


def test_a_step_that_the_scale_skips_leaves_batch_normalization_alone():
    model = mlp(kerasmp.wrap("sgd", policy=F16, loss_scale=kerasmp.DynamicScaler(2**24)), norm=True)
    before = values(model.weights)
    assert np.isfinite(model.train_on_batch(X, Y))
    assert int(model.optimizer.scaler.skipped_steps) == 1
    assert_same(model.weights, before)


def test_calls_between_fits_follow_the_bare_optimizer():
    def trained(optimizer):
        model = mlp(optimizer, norm=True)
        for _ in range(2):
            model.train_on_batch(X, Y)
            fit(model, X, Y)
        return model.weights

    assert_close(trained(kerasmp.wrap("sgd")), trained("sgd"), 1e-5)


def test_a_model_that_cannot_be_planned_says_so_once(capsys, monkeypatch):
    calls = []

    def refuse(*_, **__):
        calls.append(1)
        raise ValueError("no plan")

    monkeypatch.setattr("kerasmp.plan.planner.for_policy", refuse)
    model = keras.Sequential([layers.Dense(4), layers.Lambda(ops.tanh), layers.Dense(1)])
    model.compile(kerasmp.wrap("sgd", policy="bfloat16"), "mse")
    for _ in range(3):
        model.train_on_batch(X, Y)
    assert len(calls) == 1
    assert capsys.readouterr().out.count("no plan") == 1
