"""The guard's comparison with float32: what it may excuse, and what it does without memory."""

import keras
import numpy as np
import pytest
from keras import layers

import kerasmp
from kerasmp.analysis.diagnosis.recording.runs import Runner
from kerasmp.training.guard import portions
from kerasmp.transforms import second_run
from tests.analysis.faulty import RootMeanSquare, dense
from tests.helpers import dtypes_in_step, fit, regression
from tests.plan import zoo

X, Y = regression(32)


def fitted_model(offset, policy, noise):
    """Its targets are its own float32 outputs, with that much noise."""
    stack = [layers.Dense(8, name="first"), layers.Dense(8, name="second"), layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *stack])
    stack[0].bias.assign(np.full(8, offset))
    y = model.predict(X, verbose=0) + noise * np.random.default_rng(0).normal(size=Y.shape)
    model.compile(kerasmp.wrap(keras.optimizers.SGD(0.0), policy=policy), "mse")
    return model, y


@pytest.mark.parametrize(
    ("offset", "noise"), [(1000.0, 0.9), (1.0, 0.005)], ids=["a worse loss", "a floor"]
)
def test_a_loss_that_rounding_raises_is_cured_however_sensitive_the_model_is(offset, noise):
    model, y = fitted_model(offset, "mixed_bfloat16", noise)
    found = fit(model, X, y, batch_size=32)["loss"][0]
    assert found == pytest.approx(model.evaluate(X, y, verbose=0), rel=0.05)
    assert [each.kind for each in model.optimizer.guard.incidents] == ["precision"]


def test_a_small_loss_that_is_far_above_rounding_needs_no_cure():
    model, y = fitted_model(1.0, "mixed_bfloat16", 0.2)
    assert fit(model, X, y, batch_size=32)["loss"][0] < 0.1
    assert model.optimizer.guard.incidents == []


def test_a_classifier_with_a_tiny_loss_needs_no_cure():
    """Rounding moves its logits by a tenth, and its loss by as many percent."""
    stack = [layers.Dense(8), layers.Dense(8), layers.Dense(2)]
    model = keras.Sequential([keras.Input((4,)), *stack])
    stack[2].kernel.assign(stack[2].kernel * 100)
    logits = model.predict(X, verbose=0)
    sure = np.abs(logits[:, 0] - logits[:, 1]) > 5
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(kerasmp.wrap(keras.optimizers.SGD(0.0), policy="mixed_bfloat16"), loss)
    assert fit(model, X[sure], logits[sure].argmax(1), batch_size=32)["loss"][0] < 0.01
    assert model.optimizer.guard.incidents == []


@pytest.mark.parametrize("fits", ["two rows", "a forward pass"])
def test_a_check_that_runs_out_of_memory_takes_less_and_still_cures(fits, monkeypatch, capsys):
    run = Runner.run

    def within_a_limit(runner, case, plan, scale_of=None, *args, **kwargs):
        takes_gradients = scale_of is not None and case.has_step
        if takes_gradients and (case.batch.size > 2 or fits == "a forward pass"):
            raise MemoryError
        return run(runner, case, plan, scale_of, *args, **kwargs)

    monkeypatch.setattr(Runner, "run", within_a_limit)
    # The norm's squares overflow, and it returns zeros.
    stack = [dense(1e3, "loud"), RootMeanSquare(name="norm"), layers.Dense(4), layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *stack])
    model.compile(kerasmp.wrap("sgd", policy="mixed_float16"), "mse")
    fit(model, X[:8], Y[:8])
    assert dtypes_in_step(model)["norm"] == "float32"
    assert "cannot examine" not in capsys.readouterr().out


def test_a_check_of_a_large_model_with_few_rows_recomputes_its_blocks(monkeypatch, capsys):
    """Float32 could not keep the activations of all rows in the step's memory."""
    monkeypatch.setattr(portions, "_SMALL", 1)
    blocks, recomputed = [zoo.Block() for _ in range(3)], []
    call = second_run.call
    monkeypatch.setattr(second_run, "call", lambda *args: recomputed.append(1) or call(*args))
    model = keras.Sequential([keras.Input((4,)), layers.Dense(8), *blocks, layers.Dense(1)])
    model.compile(kerasmp.wrap("sgd", policy="mixed_float16"), "mse")
    fit(model, X[:2], Y[:2])
    assert len(recomputed) >= 2 * len(blocks)  # In float32 and in float16.
    model.train_on_batch(X[:2], Y[:2])  # Its first call is checked too.
    recomputed.clear()
    model.train_on_batch(X[:2], Y[:2])
    assert (recomputed, model.optimizer.guard.incidents, capsys.readouterr().out) == ([], [], "")
