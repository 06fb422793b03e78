import csv
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import kerasmp
from kerasmp.scalers.journal import Journal
from tests.helpers import assert_close, feed, fit, mlp, regression

SGD = keras.optimizers.SGD


@pytest.mark.parametrize("first", [True, False])
def test_the_values_reach_every_other_callback_in_any_order(first, tmp_path, capsys):
    policy = kerasmp.set_global_policy(kerasmp.Policy(loss_scale=kerasmp.DynamicScaler(64)))
    model, logger, batches = mlp(kerasmp.wrap("sgd")), kerasmp.LossScaleLogger(), []
    others = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TensorBoard(tmp_path, write_graph=False),
        keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: batches.append(logs)),
    ]
    x, y = regression()
    y[9] = 1e5
    callbacks = [logger, *others] if first else [*others, logger]
    logs = fit(model, x, y, *callbacks, verbose=1, validation_data=regression())
    assert policy.scaler is model.optimizer.scaler is logger.scaler
    assert set(logs) == {"loss", "val_loss", "loss_scale", "grad_norm", "skipped_steps"}
    assert (logs["loss_scale"], logs["skipped_steps"]) == ([32], [1])
    assert [batch["loss_scale"] for batch in batches] == [64] + [32] * 7
    assert "loss_scale: 32.0" in capsys.readouterr().out
    with open(tmp_path / "log.csv") as file:
        assert float(next(csv.DictReader(file))["grad_norm"]) == float(logger.scaler.grad_norm)
    assert (
        "epoch_loss_scale" in EventAccumulator(str(tmp_path / "train")).Reload().Tags()["tensors"]
    )


@pytest.mark.parametrize(
    "mode", [{}, {"run_eagerly": True}, {"jit_compile": True}, {"steps_per_execution": 32}], ids=str
)
def test_the_history_has_every_step_with_its_own_values(mode):
    x, y = regression(320)
    model = mlp(
        kerasmp.wrap(SGD(0.1), loss_scale=kerasmp.DynamicScaler(2, growth_steps=20)), **mode
    )
    logger, twin, expected = kerasmp.LossScaleLogger(param_norm=True), mlp(), []
    logs = fit(model, x, y, logger)
    for batch in np.split(np.arange(320), 40):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(twin(x[batch]) - y[batch]))
        grads = tape.gradient(loss, twin.weights)
        SGD(0.1).apply(grads, twin.weights)
        expected.append([loss, tf.linalg.global_norm(grads), tf.linalg.global_norm(twin.weights)])
    history = logger.history
    columns = [history[key] for key in ("loss", "grad_norm", "param_norm")]
    assert_close(columns, np.transpose(expected), 1e-5)
    assert list(history["step"]) == list(range(40))
    assert list(history["loss_scale"]) == [2] * 20 + [4] * 20
    assert not history["skipped"].any()
    assert_close(logs["loss"] + logs["param_norm"], [history["loss"].mean(), expected[-1][2]], 1e-5)


@pytest.mark.parametrize(("steps_per_execution", "most"), [(32, 14), (5000, 2)])
def test_a_long_run_is_fetched_whole_in_a_few_trips(steps_per_execution, most, monkeypatch):
    fetch, trips = Journal.fetch, []
    monkeypatch.setattr(Journal, "fetch", lambda *args: trips.append(1) or fetch(*args))
    model = mlp(kerasmp.wrap("sgd"), steps_per_execution=steps_per_execution)
    logger = kerasmp.LossScaleLogger()
    fit(model, *regression(5000), logger, batch_size=1)
    np.testing.assert_array_equal(logger.history["step"], np.arange(5000))
    assert len(trips) <= most


class Recording(keras.Model):
    def __init__(self, when):
        super().__init__()
        self.when, self.w = when, self.add_weight((), initializer="ones")

    def train_step(self, x):
        if self.when == "before":
            self.optimizer.record(size=x[0])
        feed(self.optimizer, [x[0]], [self.w])
        if self.when == "after":
            self.optimizer.record(size=x[0])
        return {"w": tf.identity(self.w)}


@pytest.mark.parametrize("mode", [{"run_eagerly": True}, {"steps_per_execution": 7}], ids=str)
@pytest.mark.parametrize("when", ["before", "after"])
def test_recorded_scalars_are_averaged_over_the_window(when, mode):
    model, logger = Recording(when), kerasmp.LossScaleLogger()
    model.compile(kerasmp.wrap(SGD(gradient_accumulation_steps=3)), **mode)
    logs = fit(model, np.float32([1, 2, 6, 10, np.inf, 20, 60]), None, logger, batch_size=1)
    assert list(logger.history["size"]) == [1, 1.5, 3, 10, 10, 15, 30]
    assert logs["size"] == [30]


@pytest.mark.parametrize("scalars", [{"loss": 1.0}, {"kl": [1.0, 2.0]}, {"kl": "high"}])
def test_record_refuses_what_it_cannot_log(scalars):
    with pytest.raises(ValueError, match=r"`record` (cannot|takes)"):
        kerasmp.wrap("sgd").record(**scalars)


class TwoOptimizers(keras.Model):
    def compile(self, critic, artist):
        super().compile()
        self.critic, self.artist = critic, artist
        self.a, self.b = keras.Variable(0.0), keras.Variable(0.0)

    def train_step(self, x):
        for _ in range(2):
            feed(self.critic, [x[0]], [self.a])
        feed(self.artist, [2 * x[0]], [self.b])
        return {"x": x[0]}


def test_two_optimizers_get_a_logger_each():
    model, x = TwoOptimizers(), np.float32([1, 2, 3])
    model.compile(kerasmp.wrap("sgd", loss_scale=2), kerasmp.wrap("sgd", loss_scale=8))
    with pytest.raises(ValueError, match=r"model\.critic\.scaler"):
        fit(model, x, None, kerasmp.LossScaleLogger())
    critic = kerasmp.LossScaleLogger(scaler=model.critic.scaler, prefix="d_")
    artist = kerasmp.LossScaleLogger(scaler=model.artist.scaler, prefix="g_")
    logs = fit(model, x, None, critic, kerasmp.NumericsGuard(), artist, batch_size=1)
    assert (logs["d_loss_scale"], logs["g_loss_scale"]) == ([2], [8])
    assert list(critic.history["grad_norm"]) == [1, 1, 2, 2, 3, 3]
    assert list(artist.history["grad_norm"]) == [2, 4, 6]


def test_a_custom_loop_gets_a_history_files_and_a_plot(tmp_path):
    weight, optimizer = keras.Variable(0.0), kerasmp.wrap("sgd")
    logger = kerasmp.LossScaleLogger(tmp_path, scaler=optimizer.scaler, prefix="d/", live=True)
    logger.on_train_begin()
    for step, grad in enumerate([1.0, np.inf, 3.0]):
        optimizer.record(**{"=cmd(),$^$": step})
        feed(optimizer, [tf.constant(grad)], [weight], loss=0.5)
        logger.on_train_batch_end(step)
    logger.on_train_end()
    logger.to_csv(tmp_path / "history.csv")
    assert (tmp_path / "history.csv").read_text().splitlines() == [
        'step,loss,loss_scale,grad_norm,skipped,"\'=cmd(),$^$"',
        "0,0.5,32768.0,1.0,0,0.0",
        "1,0.5,32768.0,nan,1,1.0",
        "2,0.5,16384.0,3.0,0,2.0",
    ]
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("d/loss_scale")
    assert [(e.step, e.value) for e in events] == [(0, 2**15), (1, 2**15), (2, 2**14)]
    figure = logger.plot()
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert [list(line.get_xdata()) for line in figure.axes[1].lines] == [[0, 1, 2], [1]]


def test_an_empty_history_has_its_columns_and_a_plot():
    logger = kerasmp.LossScaleLogger()
    assert {key: len(column) for key, column in logger.history.items()} == dict.fromkeys(
        ["step", "loss", "loss_scale", "grad_norm", "skipped"], 0
    )
    assert len(logger.plot().axes) == 3


def test_an_exception_in_fit_leaves_nothing_behind():
    model, logger = mlp(kerasmp.wrap("sgd")), kerasmp.LossScaleLogger()
    crash = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: 1 / (3 - batch))
    with pytest.raises(ZeroDivisionError):
        fit(model, *regression(), logger, kerasmp.NumericsGuard(), crash)
    assert len(logger.history["step"]) == 4
    assert set(fit(model, *regression())) == {"loss"}


@pytest.mark.parametrize("callback", [kerasmp.LossScaleLogger, kerasmp.NumericsGuard])
def test_an_optimizer_that_is_not_wrapped_gets_the_remedy(callback):
    kerasmp.set_global_policy("mixed_float16")
    with pytest.raises(ValueError, match=re.escape("compile(optimizer=kerasmp.wrap(")):
        fit(mlp("adam"), *regression(), callback())


def test_an_epoch_that_is_mostly_skipped_warns_once():
    x, y = regression()
    with pytest.warns(UserWarning, match="8 of the 8 steps") as caught:
        fit(mlp(kerasmp.wrap("sgd")), x, y * np.nan, kerasmp.LossScaleLogger(), epochs=3)
    assert sum("were skipped" in str(warning.message) for warning in caught) == 1
    guarded = kerasmp.LossScaleLogger(), kerasmp.NumericsGuard()
    assert fit(mlp(kerasmp.wrap("sgd")), x, y * np.nan, *guarded)["skipped_steps"] == [8]


def test_spoiled_batch_statistics_are_named():
    x, y = regression()
    x[0, 0] = np.inf
    with pytest.warns(UserWarning, match="moving statistics of norm"):
        fit(mlp(kerasmp.wrap("sgd"), norm=True), x, y, kerasmp.LossScaleLogger())


def test_a_policy_set_after_building_is_warned_of():
    model = mlp(kerasmp.wrap("sgd"))
    kerasmp.set_global_policy("mixed_bfloat16")
    with pytest.warns(UserWarning, match="no layer of this model has it"):
        fit(model, *regression(), kerasmp.LossScaleLogger())
