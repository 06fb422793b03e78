"""Rule 4: any number of replicas train as one device would."""

import functools
import json
import tempfile

import keras
import numpy as np
import pytest
import tensorflow as tf

import kerasmp
from tests.helpers import (
    assert_close,
    assert_same,
    feed,
    fit,
    in_two_processes,
    mlp,
    regression,
    values,
)
from tests.programs import replicated
from tests.training.resuming import Disconnect, cut_off


@functools.cache
def on_one_device(name):
    with tempfile.TemporaryDirectory() as folder:
        return replicated.train(tf.distribute.get_strategy(), name, folder)


def assert_as_on_one_device(name, result):
    expected = dict(on_one_device(name))
    assert result["skipped"] == [i == replicated.BAD_STEP and name != "zero" for i in range(6)]
    if name == "window":  # Replicas share only a bound on a micro-batch's largest gradient.
        np.testing.assert_allclose(
            np.log2(result["loss_scale"]), np.log2(expected["loss_scale"]), 0, 1
        )
        del expected["loss_scale"]
    if name == "zero":  # Which values an Inf spoils depends on the order of the sums.
        expected = {key: expected[key][: replicated.BAD_STEP + 1] for key in ("loss", "loss_scale")}
    tolerance = 2e-3 if "masters" in name or name == "compact" else 2e-5
    for key, value in expected.items():
        found = np.array(result[key][: len(value)], float)
        np.testing.assert_allclose(found, value, tolerance, tolerance, err_msg=f"{name}: {key}")


def only_with_full(names, but):
    slow = pytest.mark.slow_on("tensorflow")
    return [pytest.param(name, marks=() if name in but else slow) for name in names]


@pytest.mark.parametrize(
    "name", only_with_full(replicated.RECIPES, but=("adamw", "compact", "masters, ema, window"))
)
def test_two_replicas_match_one_device_on_the_same_global_batch(strategy, name, tmp_path):
    assert_as_on_one_device(name, replicated.train(strategy, name, tmp_path))


@pytest.mark.parametrize("name", ["adamw", "nadam, ema", "masters, ema, window", "zero"])
def test_the_accelerator_form_matches_on_two_replicas(selecting, strategy, name, tmp_path):
    assert_as_on_one_device(name, replicated.train(strategy, name, tmp_path))


def test_the_one_device_strategy_is_one_device(tmp_path):
    strategy = tf.distribute.OneDeviceStrategy("CPU:1")
    assert_as_on_one_device("adamw", replicated.train(strategy, "adamw", tmp_path))
    with strategy.scope():
        model = mlp(kerasmp.wrap("sgd"))
    assert fit(model, *regression(), kerasmp.LossScaleLogger())["skipped_steps"] == [0]
    with tf.distribute.experimental.CentralStorageStrategy(["CPU:0"]).scope():  # noqa: SIM117
        with pytest.raises(ValueError, match="under CentralStorageStrategy"):
            kerasmp.wrap("sgd")


@pytest.mark.process
@pytest.mark.slow_on("tensorflow")
def test_two_workers_match_one_device_and_only_the_chief_writes_logs(tmp_path):
    chief, other = in_two_processes("tests.programs.replicated", tmp_path)
    assert chief == other
    for name, result in json.loads(chief).items():
        assert_as_on_one_device(name, result)
    for log in ("board", "history.csv"):
        assert [(tmp_path / rank / log).exists() for rank in "01"] == [True, False]


@pytest.mark.parametrize("kind", only_with_full(["keras", "weights.h5"], but=["keras"]))
def test_fit_and_a_resume_in_mid_window_match_one_device(strategy, kind, tmp_path):
    def make():
        inner = keras.optimizers.Adam(0.01, global_clipnorm=0.1, gradient_accumulation_steps=3)
        return mlp(kerasmp.wrap(inner, policy=policy))

    policy, path = kerasmp.Policy("float32"), tmp_path / f"m.{kind}"
    alone = make()
    expected = fit(alone, *regression(), kerasmp.LossScaleLogger(), epochs=2)
    with strategy.scope():
        model = make()
    assert policy.scaler is model.optimizer.scaler
    first = fit(model, *regression(), kerasmp.LossScaleLogger())
    (model.save if kind == "keras" else model.save_weights)(path)
    with strategy.scope():
        model = keras.saving.load_model(path) if kind == "keras" else make()
    if kind != "keras":
        model.load_weights(path)
    second = fit(model, *regression(), kerasmp.LossScaleLogger())
    assert_close(model.weights, alone.weights, 1e-5)
    for key, column in expected.items():
        assert_close(first[key] + second[key], column, 1e-5)
    assert (int(model.optimizer.scaler.steps), float(model.optimizer.scaler.scale)) == (16, 2**15)


def test_an_overflow_on_the_second_replica_makes_both_skip_and_back_off(form, strategy):
    with strategy.scope():
        weight, optimizer = keras.Variable([1.0]), kerasmp.wrap("adam")

    def step():
        is_second = tf.distribute.get_replica_context().replica_id_in_sync_group == 1
        feed(optimizer, [tf.where(is_second, [np.inf], [1.0])], [weight])

    strategy.run(step)
    assert_same(weight.value.values, [[1.0]] * 2)
    assert_same(optimizer.dynamic_scale.value.values, [2**14] * 2)


def test_gradients_cross_the_wire_once_a_window(form, strategy, monkeypatch):
    with strategy.scope():
        weight = keras.Variable("zeros", (50,))
        optimizer = kerasmp.wrap(keras.optimizers.SGD(1.0, gradient_accumulation_steps=3))
    reduce, sizes = strategy.extended.batch_reduce_to, []

    def counting(op, pairs):
        sizes.extend(value.values[0].shape.num_elements() for value, _ in pairs)
        return reduce(op, pairs)

    monkeypatch.setattr(strategy.extended, "batch_reduce_to", counting)
    for _ in range(6):
        strategy.run(lambda: feed(optimizer, [tf.ones(50)], [weight]))
    assert [size for size in sizes if size > 3] == [50, 50]
    assert_same([weight], [np.full(50, -4)])


def test_the_guard_undoes_a_bad_batch_on_every_replica(strategy):
    x, y = regression()
    x[15, 0] = np.inf  # In the second replica's half of the second batch.
    models, logs = [], []
    for keep in (np.arange(64), np.r_[0:8, 16:64]):
        with strategy.scope():
            models.append(mlp(kerasmp.wrap("sgd"), norm=True, metrics=["mae"]))
        logs.append(fit(models[-1], x[keep], y[keep], kerasmp.NumericsGuard()))
    copies = [values(c for w in model.weights for c in w.value.values) for model in models]
    assert_same(*copies)
    assert logs[0] == logs[1]


def test_a_strategy_and_an_optimizer_from_outside_it_are_refused(strategy):
    outside, bare = kerasmp.wrap("sgd"), keras.optimizers.SGD()
    with strategy.scope():
        weight, inside = keras.Variable([1.0]), kerasmp.wrap("sgd")
        with pytest.raises(ValueError, match=r"inside `with strategy\.scope"):
            kerasmp.wrap(bare)
    with pytest.raises(ValueError, match=r"inside `with strategy\.scope"):
        strategy.run(lambda: outside.apply([tf.ones(1)], [weight]))
    with pytest.raises(ValueError, match=r"inside that `strategy\.run`"):
        inside.apply([tf.ones(1)], [weight])


def test_a_backup_in_mid_window_has_each_replica_s_sums_and_metrics(strategy, tmp_path):
    def script(watch):
        with strategy.scope():
            model = mlp(kerasmp.wrap(keras.optimizers.SGD(0.1, gradient_accumulation_steps=4)))
        history = fit(model, *regression(), kerasmp.BackupAndRestore(tmp_path, 3), watch)
        return [*model.get_weights(), history["loss"]]

    assert_same(cut_off(script, 4), script(Disconnect()))
