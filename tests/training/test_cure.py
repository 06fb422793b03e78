"""Incidents, and a `fit` that cures itself."""

import json

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasmp
from kerasmp._keras.layer_tree import layer_paths
from kerasmp.analysis.diagnosis.recommendation import Cure
from kerasmp.backend import hardware
from kerasmp.cli.main import main
from kerasmp.training.guard import periodic_check
from tests.analysis.faulty import RootMeanSquare, dense, wrong_backward
from tests.helpers import MODES, assert_close, assert_same, digits, fit, regression

LOUD = 45  # The row that overflows: the sixth of the sixth batch.


def fragile(policy="mixed_float16", *, calm=True, **options):
    keras.utils.set_random_seed(0)
    with kerasmp.Policy(policy).scope():
        stack = [dense(100, "loud"), layers.LayerNormalization(name="norm")]
        stack += [layers.Dense(4, "tanh", name="calm")] if calm else []
        model = keras.Sequential([keras.Input((4,)), *stack, layers.Dense(1, dtype="float32")])
        optimizer = kerasmp.wrap(keras.optimizers.SGD(1e-2, momentum=0.9), loss_scale=64)
    model.compile(optimizer, "mse", metrics=["mae"], **options)
    return model


def data(*rows):
    x, y = regression()
    x[list(rows)] *= 1e4
    return x, y


def dtypes(model):
    return {layer.name: layer.compute_dtype for layer in model.layers[:-1]}


CURED = {"loud": "float32", "norm": "float32", "calm": "float16"}


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_fit_cures_itself_and_trains_on_the_batches_that_it_lost(mode, capsys):
    x, y = data(LOUD, 62)
    x[9, 2] = np.nan
    model = fragile(**mode)
    guard = kerasmp.NumericsGuard()
    logger = kerasmp.LossScaleLogger()
    optimizer = model.optimizer
    logs = fit(model, x, y, logger, guard, validation_data=(x[16:], y[16:]))
    assert [(i.step, i.kind, i.rows, i.layer, i.op) for i in guard.incidents] == [
        (1, "data", (1,), None, None),
        (5, "precision", (5,), "loud", "MatMul"),
    ]
    assert_same(guard.incidents[1].batch, [x[40:48], y[40:48]])
    assert (dtypes(model), guard.keep_float32) == (CURED, ["loud", "norm"])
    assert model.optimizer is optimizer and int(optimizer.iterations) == 7
    assert np.flatnonzero(logger.history["skipped"]).tolist() == [1, 5, 7]
    line = capsys.readouterr().out.splitlines()[-2]
    assert line.startswith("Step 5: loud overflowed float16 (MatMul reaches")
    assert line.endswith("It now computes in float32, with norm.")

    # The same batches in the order in which they were trained on, in float32.
    order, twin = np.r_[0:8, 16:40, 48:56, 40:48, 56:64], fragile("float32")
    expected = fit(twin, x[order], y[order], validation_data=(x[16:], y[16:]))
    assert_close([logs[key] for key in expected], list(expected.values()), 5e-3)
    assert_close(model.weights, twin.weights, 5e-3)
    assert np.isfinite(fit(model, x[16:], y[16:])["loss"]).all()


@pytest.mark.backends("tensorflow", "jax")
def test_on_replicas_the_whole_batch_is_kept_and_cured(strategy):
    (x, y), guard = data(LOUD), kerasmp.NumericsGuard()
    with strategy.scope() if strategy else keras.distribution.DataParallel().scope():
        model = fragile()
        fit(model, x, y, guard)
    assert [(i.step, i.rows, i.layer) for i in guard.incidents] == [(5, (5,), "loud")]
    assert_same(guard.incidents[0].batch, [x[40:48], y[40:48]])
    assert (dtypes(model), int(model.optimizer.iterations.numpy())) == (CURED, 8)


def test_the_first_batch_is_examined_before_any_update_so_a_resumed_run_regains_its_cure(tmp_path):
    (x, y), guard = data(2), kerasmp.NumericsGuard()
    fit(model := fragile(), x, y, guard)
    assert [(i.step, i.layer) for i in guard.incidents] == [(0, "loud")]
    assert (int(model.optimizer.scaler.skipped_steps), int(model.optimizer.iterations)) == (0, 8)
    model.save(tmp_path / "m.keras")
    assert dtypes(keras.saving.load_model(tmp_path / "m.keras")) == CURED


def test_without_cure_the_error_names_the_step_the_layer_and_the_call(tmp_path, capsys):
    (x, y), model = data(*range(LOUD, 64)), fragile()
    guard = kerasmp.NumericsGuard(3, cure=False, save_to=tmp_path / "new" / "folder")
    with pytest.raises(kerasmp.NonFiniteError, match=r"from step 5 on\. loud overflowed") as caught:
        fit(model, x, y, guard, sample_weight=np.ones(64))
    assert [(i.step, i.kind) for i in guard.incidents] == [(5, "precision"), (6, None), (7, None)]
    assert caught.value.incident is guard.incidents[0]
    assert set(dtypes(model).values()) == {"float16"}

    saved = json.loads((tmp_path / "new/folder/step_5.json").read_text())
    assert (saved["op"], saved["rows"], saved["report"]["ok"]) == ("MatMul", [5, 6, 7], False)
    model.jit_compile = False
    model.save(tmp_path / "m.keras")
    batch = tmp_path / "new/folder/step_5.npz"
    assert main(["diagnose", str(tmp_path / "m.keras"), "--data", str(batch), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["first_nonfinite"] == "loud"
    eval(str(caught.value).partition("Cure:\n")[2])
    assert dtypes(model) == CURED


def test_an_overflow_of_the_scale_is_no_incident_and_memory_is_bounded():
    (x, y), model, guard = regression(512), fragile(), kerasmp.NumericsGuard(cure=False)
    model.compile(kerasmp.wrap("sgd", loss_scale=kerasmp.DynamicScaler(2.0**24)), "mse")
    fit(model, x, y, guard)
    assert (int(model.optimizer.scaler.skipped_steps) > 4, guard.incidents) == (True, [])
    y[::16] = np.inf
    fit(model, x, y, guard)
    assert [i.step for i in guard.incidents] == list(range(64, 128, 2))
    assert [i.batch is not None for i in guard.incidents] == [True] * 4 + [False] * 24 + [True] * 4
    with pytest.raises(kerasmp.NonFiniteError, match="from step 128 on") as caught:
        fit(model, x * 1e4, np.ones_like(y), guard)
    assert (guard.incidents[32], caught.value.incident.layer) == (caught.value.incident, "loud")


def test_a_run_that_fails_in_float32_too_is_said_to_have_diverged_and_stops(capsys):
    (x, y), model = regression(), fragile()
    model.compile(model.optimizer, lambda y, p: ops.sqrt(-1 - ops.square(y - p)))
    with pytest.raises(kerasmp.NonFiniteError) as caught:
        fit(model, x, y, kerasmp.NumericsGuard(5))
    assert (caught.value.incident.kind, caught.value.incident.op) == ("model", "Sqrt")
    assert capsys.readouterr().out.count("diverged") == 1
    assert (set(dtypes(model).values()), int(model.optimizer.scaler.steps)) == ({"float16"}, 5)


@pytest.mark.parametrize("native", [True, False])
def test_where_nothing_is_left_in_float16_it_goes_to_bfloat16_if_that_is_native(
    native, monkeypatch
):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda: native)
    with kerasmp.Policy("mixed_float16").scope():
        model = keras.Sequential([keras.Input((4,)), dense(100, "loud"), layers.Dense(1, "tanh")])
        model.compile(kerasmp.wrap(keras.optimizers.SGD(0.0), loss_scale=1), "mse")
    fit(model, *data(2), kerasmp.NumericsGuard())
    assert dtypes(model) == {"loud": "bfloat16" if native else "float32"}
    assert int(model.optimizer.iterations) == 8


def test_a_cure_that_fails_leaves_the_model_as_it_was(monkeypatch):
    def examine(*args, **kwargs):
        found = original(*args, **kwargs)
        return found._replace(cure=found.cure and Cure(found.report.policy, ["calm"]))

    original, guard = periodic_check.diagnose, kerasmp.NumericsGuard()
    monkeypatch.setattr(periodic_check, "diagnose", examine)
    logs = fit(model := fragile(), *data(LOUD), guard)
    assert [i.action[:15] for i in guard.incidents] == ["The cure failed"]
    assert (set(dtypes(model).values()), guard.keep_float32) == ({"float16"}, [])
    assert (int(model.optimizer.iterations), np.isfinite(logs["loss"][0])) == (7, True)


class Growing(keras.callbacks.Callback):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def on_epoch_begin(self, epoch, logs=None):
        for weight in self.model.get_layer("loud").weights if epoch else ():
            weight.assign(weight * self.factor)


@pytest.mark.slow_on("tensorflow")
@pytest.mark.parametrize("cure", [False, True])
def test_low_headroom_is_logged_and_is_warned_of_or_cured_before_any_overflow(cure, recwarn):
    (_, y), model, logger = regression(), fragile(), kerasmp.LossScaleLogger()
    guard = kerasmp.NumericsGuard(cure=cure, check_every=8)
    logs = fit(model, np.tile([1, -1, 0.5, 0], (64, 1)), y, logger, guard, Growing(16), epochs=3)
    history = logger.history
    assert history["step"][~np.isnan(history["headroom"])].tolist() == [0, 8, 16]
    assert_close([logs["headroom"]], [np.log2(65504 / np.array([100, 1600, 25600]))], 0.01)
    assert not history["skipped"].any()
    assert any("loud is within a factor of 2.6" in str(w.message) for w in recwarn) != cure
    assert dtypes(model) == (CURED if cure else dict.fromkeys(CURED, "float16"))
    figure = logger.plot()
    assert figure.axes[-1].get_ylabel() == "headroom"
    assert [len(axes.collections) for axes in figure.axes] == [cure] * 4


def test_check_every_names_a_norm_that_returns_zeros():
    with kerasmp.Policy("mixed_float16").scope():
        stack = [dense(1000, "wide"), RootMeanSquare(name="norm"), layers.Dense(4), layers.Dense(1)]
        model = keras.Sequential([keras.Input((4,)), *stack])
        model.compile(kerasmp.wrap("sgd", loss_scale=1), "mse")
    guard = kerasmp.NumericsGuard(cure=False, check_every=2)
    with pytest.warns(UserWarning, match=r"Step 0: norm overflowed float16 \(Square"):
        fit(model, *regression(), guard)
    assert [(i.kind, i.layer) for i in guard.incidents] == [("precision", "norm")]


def test_gradients_that_overflow_at_any_scale_are_cured_too():
    class Starting(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.layers[-1].kernel.assign(np.full((4, 1), 10.0 * epoch))

    with kerasmp.Policy("mixed_float16").scope():
        steep = wrong_backward(lambda grad: ops.where(grad == 0, grad, grad * np.inf))
        stack = [layers.Dense(4), steep, layers.Dense(1, dtype="float32")]
        model = keras.Sequential([keras.Input((4,)), *stack])
        model.compile(kerasmp.wrap(keras.optimizers.SGD(0.0)), "mse")
    guard = kerasmp.NumericsGuard()
    fit(model, *regression(256), Starting(), guard, epochs=2)
    assert [(i.kind, i.layer) for i in guard.incidents] == [("precision", "wrong")]
    assert (int(model.optimizer.iterations) >= 60, float(model.optimizer.scaler.scale) > 8) == (
        True,
        True,
    )


def test_a_mask_takes_no_headroom():
    class Masked(keras.Layer):
        def call(self, x):
            return ops.softmax(x + ops.cast(ops.arange(4) > 2, x.dtype) * -3e4)

    model = keras.Sequential([keras.Input((4,)), Masked(dtype="mixed_float16"), layers.Dense(1)])
    model.compile(kerasmp.wrap("sgd"), "mse")
    assert fit(model, *regression(8), kerasmp.NumericsGuard(check_every=1))["headroom"][0] > 13


@pytest.mark.slow_on("tensorflow", "jax", "torch")
@pytest.mark.parametrize("norm", [layers.LayerNormalization, RootMeanSquare])
def test_the_digits_are_learnt_through_weights_that_grow_eightfold_each_epoch(norm):
    (x, y), test = digits()
    scores = {}
    for policy in ("float32", "mixed_float16"):
        keras.utils.set_random_seed(0)
        with kerasmp.Policy(policy).scope():
            stack = [
                layers.Dense(64, name="loud"),
                norm(name="norm"),
                layers.Dense(64, "relu", name="calm"),
            ]
            model = keras.Sequential(
                [keras.Input(x.shape[1:]), *stack, layers.Dense(10, dtype="float32")]
            )
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            model.compile(kerasmp.wrap(keras.optimizers.Adam(3e-3)), loss, metrics=["accuracy"])
        guard = kerasmp.NumericsGuard(check_every=20 if norm is RootMeanSquare else None)
        fit(model, x, y, Growing(8), guard, batch_size=32, epochs=10)
        scores[policy] = model.evaluate(*test, verbose=0)[1]
    made = int(model.optimizer.iterations) / (10 * -(-len(x) // 32))
    print(scores, made, [(i.step, i.layer) for i in guard.incidents])
    assert scores["mixed_float16"] == pytest.approx(scores["float32"], abs=0.015)
    assert (dtypes(model), made >= 0.96, scores["float32"] > 0.9) == (CURED, True, True)


@pytest.mark.slow_on("tensorflow", "jax")  # They compile it again after each cure.
def test_a_transformer_with_a_rising_rate_gets_through_several_overflows():
    model, x, y = transformer()
    guard = kerasmp.NumericsGuard()
    logs = fit(model, x, y, guard, batch_size=16, epochs=16)
    assert np.isfinite(logs["loss"]).all()
    assert len([i for i in guard.incidents if "now" in i.action.lower()]) >= 2
    # A step that fails on its own dropout draws alone is repeated, and names no layer.
    assert next(i.layer for i in guard.incidents if i.layer).startswith("attention")
    assert "float16" in {
        layer.compute_dtype for layer in layer_paths(model).values() if layer.weights
    }


def transformer():
    rng = np.random.default_rng(0)
    x = rng.integers(16, size=(128, 6))
    with kerasmp.Policy("mixed_float16").scope():
        ids = keras.Input((6,), dtype="int32")
        h = layers.Embedding(16, 16)(ids)
        for n in range(2):
            normed = layers.LayerNormalization()(h)
            attention = layers.MultiHeadAttention(2, 8, dropout=0.1, name=f"attention_{n}")
            # The scores get a head start, or a CPU's rounding decides what overflows first.
            h += attention(normed * 4, normed, key=normed * 4)
            h += layers.Dense(16)(layers.Dense(32, "relu")(layers.LayerNormalization()(h)))
        h = layers.LayerNormalization()(h)
        model = keras.Model(ids, layers.Dense(16, dtype="float32")(h))
        rate = keras.optimizers.schedules.ExponentialDecay(1e-2, 20, 3.0)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(kerasmp.wrap(keras.optimizers.Adam(rate)), loss)
    return model, x, x[:, ::-1].copy()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"cure": 1}, "True or False"), ({"check_every": 0}, "1 or more"), ({"save_to": 3}, "path")],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        kerasmp.NumericsGuard(**options)


@pytest.mark.parametrize("second_call", ["fit", "train_on_batch"])
@pytest.mark.parametrize("between", ["compile", "load"])
def test_a_later_guard_lists_the_earlier_cure_for_16_bit_inference(between, second_call, tmp_path):
    x, y = data(LOUD)
    rows = slice(40, 48)
    model = fragile("float32")
    model.compile(kerasmp.wrap("sgd", policy="mixed_float16"), "mse")
    fit(model, x[rows], y[rows])
    if between == "compile":
        model.compile(kerasmp.wrap("sgd", policy="mixed_float16"), "mse")
    else:
        model.save(tmp_path / "cured.keras")
        model = keras.saving.load_model(tmp_path / "cured.keras")
    if second_call == "fit":
        fit(model, x[:8], y[:8])
    else:
        model.train_on_batch(x[:8], y[:8])
    assert model.optimizer.guard.incidents == []

    right = model.predict(x[rows], verbose=0)
    kerasmp.convert(model, "mixed_float16", keep_float32=model.optimizer.guard.keep_float32)
    assert dtypes(model) == CURED
    np.testing.assert_allclose(model.predict(x[rows], verbose=0), right, atol=0.01)
