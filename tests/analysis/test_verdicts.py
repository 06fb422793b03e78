"""What a verdict rests on, and the faults that once got a wrong one."""

import gc
import math
import re
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasmp
from kerasmp.analysis.diagnosis.recording.runs import Runner
from kerasmp.backend import devices
from kerasmp.backend.interfaces.devices import Accelerator
from tests.analysis import own_steps
from tests.analysis.faulty import RefusedByXla, X, chain, dense, found
from tests.helpers import fit, masked_mse, numpy

Y = X[:, :2]


class Imputing(keras.Layer):
    def call(self, x):
        return ops.where(ops.isfinite(x), x, 0.0)


@pytest.mark.parametrize("missing", [np.nan, -np.inf])
def test_missing_values_that_float32_copes_with_are_no_fault_and_hide_none(missing):
    model = chain(
        layers.Identity(),
        Imputing(),
        dense(100, "loud"),
        layers.LayerNormalization(),
        dense(1, "b"),
    )
    model.compile("sgd", masked_mse, jit_compile=False)
    x, y = X.copy(), Y.copy()
    x[::3, 1], y[::4] = missing, np.nan
    assert found(kerasmp.diagnose(model, x, y)) == []
    x[6, 0] = 1000
    report = kerasmp.diagnose(model, x, y)
    assert (found(report), report.findings[0].rows) == ([("activation_overflow", "loud")], (6,))


def test_a_safe_report_gives_its_evidence_and_says_when_it_needs_convert():
    model = chain(dense(2, "calm"), dense(1000, "full"), layers.LayerNormalization(), dense(1, "b"))
    model.compile("sgd", "mse", jit_compile=False)
    text = " ".join(str(kerasmp.diagnose(model, X, Y)).split())
    assert "on this data (1 batch), after `kerasmp.convert`." in text
    room = math.log2(65504 / (2000 * np.abs(X).max()))
    assert re.search(rf"least headroom is in full: .* holds 2\*\*{room:.1f} times", text)

    exact = model.evaluate(X, Y, verbose=0)
    error = abs(kerasmp.convert(model, "mixed_float16").evaluate(X, Y, verbose=0) / exact - 1)
    assert float(re.search(r"at most (\S+)% off", text)[1]) == pytest.approx(100 * error, rel=0.2)
    assert "convert" not in str(kerasmp.diagnose(model, X, Y))


def test_class_weights_reach_the_gradients_as_in_fit():
    model, y = chain(dense(1, "a")), np.arange(16) % 2
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True), jit_compile=False)
    ways = {"class_weight": {1: 50.0}}, {"sample_weight": 1.0 + 49 * y}, {}
    peaks = [kerasmp.diagnose(model, X, y, **w).layers["head"].gradients.peak for w in ways]
    assert peaks[0] == peaks[1] > 10 * peaks[2]
    with pytest.raises(ValueError, match="no `sample_weight`"):
        kerasmp.diagnose(model, X, y, **ways[0], **ways[1])


@pytest.mark.backends("torch")  # The search is the same on all, and fastest here.
def test_the_runs_for_an_outlier_grow_with_the_logarithm_of_the_layers(monkeypatch):
    run, counts = Runner.run, []
    monkeypatch.setattr(Runner, "run", lambda *a, **k: counts.append(depth) or run(*a, **k))
    x = np.random.default_rng(0).random((16, 4), "float32")
    x[3] *= 1e6
    for depth in (6, 60):
        keras.utils.set_random_seed(0)
        model = chain(*(layers.Dense(16, "relu") for _ in range(depth)))
        assert kerasmp.diagnose(model, x, np.ones((16, 2)), loss="mse").cure
    assert counts.count(60) <= counts.count(6) + 6 * math.log2(10)


def test_bfloat16_is_not_recommended_on_a_gpu_without_it(monkeypatch):
    model, cures = chain(dense(1000, "loud")), []
    for capability in ((7, 5), (8, 0)):
        monkeypatch.setattr(
            devices, "accelerators", lambda c=capability: [Accelerator("", False, c)]
        )
        cures.append(kerasmp.diagnose(model, X * 1000).cure)
    assert cures == [f'kerasmp.convert(model, "{p}")' for p in ("float32", "mixed_bfloat16")]


def test_a_diagnosed_model_is_freed():
    model = chain(dense(1, "a"))
    model.compile("sgd", "mse", jit_compile=False)
    kerasmp.diagnose(model, X, Y)
    reference = weakref.ref(model)
    del model
    keras.backend.clear_session()
    gc.collect()
    assert reference() is None


def refused_by_the_compiler():
    inputs = keras.Input((2, 4))
    hidden = layers.Dense(4, name="first")(inputs)
    hidden = RefusedByXla(name="culprit")(hidden)
    model = keras.Model(inputs, layers.Dense(1)(hidden))
    model.compile("sgd", "mse", jit_compile=True)
    return model, X.reshape(8, 2, 4), X.reshape(8, 2, 4)[..., :1]


@pytest.mark.backends("tensorflow", "jax")
@pytest.mark.parametrize("by", ["diagnose", "the guard"])
def test_what_fails_only_when_compiled_gets_a_cure(by):
    model, x, y = refused_by_the_compiler()
    expected, guard = np.mean((numpy(model(x)) - y) ** 2), kerasmp.NumericsGuard(cure=True)
    report = kerasmp.diagnose(model, x, y) if by == "diagnose" else None
    kerasmp.convert(model, "mixed_float16", keep_float32=report.keep_float32 if report else ())
    assert fit(model, x, y, *[] if report else [guard])["loss"] == pytest.approx([expected], 0.01)
    assert {path.partition("/")[0] for path in (report or guard).keep_float32} == {"culprit"}
    assert model.get_layer("first").compute_dtype == "float16"


def stored(network):
    return network.layers[0].kernel.dtype


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "bfloat16"])
def test_a_weight_that_the_step_writes_is_not_made_16_bit(policy):
    model = own_steps.Diffusion()
    model.average.set_weights(model.network.get_weights())
    with pytest.warns(UserWarning, match="pass `x`"):
        kerasmp.convert(model, policy, cast_frozen=True)
    assert stored(model.average) == "float32"
    kerasmp.convert(model, policy, cast_frozen=True, x=X)
    expected = keras.DTypePolicy(policy).variable_dtype
    assert (stored(model.network), stored(model.average)) == (expected, "float32")


def test_a_16_bit_average_is_not_safe_and_its_cure_stores_it_in_float32():
    with kerasmp.Policy("bfloat16").scope():
        model = own_steps.Diffusion()
        model.compile(kerasmp.wrap("adam"), jit_compile=False)
    report = kerasmp.diagnose(model, X, policy="bfloat16")
    assert ("update_lost", True) in [(f.kind, f.blocking) for f in report.findings]
    eval(report.cure, {"kerasmp": kerasmp, "model": model, "x": X})
    assert (stored(model.network), stored(model.average)) == ("bfloat16", "float32")


@pytest.mark.backends("tensorflow", "torch")
def test_a_models_optimizers_are_those_that_step():
    class Players(own_steps.Stepping):
        def step(self, x):
            for net, optimizer in zip(self.nets, self.optimizers, strict=True):
                loss = self.minimize(optimizer, lambda n=net: ops.mean(n(x) ** 2), net.weights)
            return {"own_loss": loss}

    model, x = Players(), X.copy()
    model.nets = [own_steps.network(4, 8, 4) for _ in range(2)]
    model.optimizers = [kerasmp.wrap("adam", loss_scale=8) for _ in range(2)]
    model.compile(kerasmp.wrap("rmsprop"))
    x[9] = np.nan
    assert kerasmp.summary(model).training["slots"] == 8 * model.count_params()
    logger, guard = kerasmp.LossScaleLogger(param_norm=True), kerasmp.NumericsGuard()
    fit(model, x, None, logger, guard, batch_size=4)
    assert kerasmp.summary(model).training["slots"] == 8 * model.count_params()
    assert logger.history["skipped"].tolist() == [False, False, True, False]
    assert np.isfinite(logger.history["param_norm"]).all()
    assert [(i.step, i.kind) for i in guard.incidents] == [(2, "data")]
