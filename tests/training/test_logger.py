import copy
import csv
import pickle
import re

import keras
import numpy as np
import pytest
from keras import ops
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import kerasmp
from kerasmp.step.step_log import StepLog
from tests.helpers import (
    BACKEND,
    MODES,
    assert_close,
    feed,
    fit,
    gradients_of,
    in_executions_of,
    mlp,
    numpy,
    python,
    regression,
    tensor,
    values,
)

SGD = keras.optimizers.SGD


def norm(tensors):
    return np.linalg.norm(np.concatenate([value.ravel() for value in values(tensors)]))


def board_steps(folder, tag="loss"):
    """In the order in which TensorBoard reads them."""
    events = EventAccumulator(str(folder), {"scalars": 0}, purge_orphaned_data=False)
    return [event.step for event in events.Reload().Scalars(tag)]


def interrupt(hook, at):
    def stop(batch, logs=None):
        if batch == at:
            raise KeyboardInterrupt

    return keras.callbacks.LambdaCallback(**{hook: stop})


@pytest.mark.parametrize("first", [True, False])
def test_the_values_reach_every_other_callback_in_any_order(first, tmp_path, capsys):
    policy = kerasmp.set_global_policy(kerasmp.Policy(loss_scale=kerasmp.DynamicScaler(64)))
    model, logger, batches = mlp(kerasmp.wrap("sgd")), kerasmp.LossScaleLogger(), []
    others = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: batches.append(logs)),
    ]
    if BACKEND == "tensorflow":  # Keras's own callback needs TensorFlow.
        others.append(keras.callbacks.TensorBoard(tmp_path, write_graph=False))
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
    if BACKEND == "tensorflow":
        tags = EventAccumulator(str(tmp_path / "train")).Reload().Tags()
        assert "epoch_loss_scale" in tags["tensors"]


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_the_history_has_every_step_with_its_own_values(mode):
    x, y = regression(320)
    model = mlp(
        kerasmp.wrap(SGD(0.1), loss_scale=kerasmp.DynamicScaler(2, growth_steps=20)), **mode
    )
    logger, twin, expected = kerasmp.LossScaleLogger(param_norm=True), mlp(), []
    logs = fit(model, x, y, logger)
    for batch in np.split(np.arange(320), 40):
        loss = lambda: ops.mean(ops.square(twin(x[batch]) - tensor(y[batch])))  # noqa: B023, E731
        before, grads = numpy(loss()), gradients_of(loss, twin.weights)
        SGD(0.1).apply(grads, twin.weights)
        expected.append([before, norm(grads), norm(twin.weights)])
    history = logger.history
    columns = [history[key] for key in ("loss", "grad_norm", "param_norm")]
    assert_close(columns, np.transpose(expected), 1e-5)
    assert list(history["step"]) == list(range(40))
    assert list(history["loss_scale"]) == [2] * 20 + [4] * 20
    assert not history["skipped"].any()
    assert_close(logs["loss"] + logs["param_norm"], [history["loss"].mean(), expected[-1][2]], 1e-5)


@pytest.mark.backends("tensorflow", "jax")
@pytest.mark.parametrize(("steps_per_execution", "most"), [(32, 14), (5000, 2)])
@pytest.mark.slow_on("tensorflow")
def test_a_long_run_is_fetched_whole_in_a_few_trips(steps_per_execution, most, monkeypatch):
    fetch, trips = StepLog.fetch, []
    monkeypatch.setattr(StepLog, "fetch", lambda *args: trips.append(1) or fetch(*args))
    model = mlp(kerasmp.wrap("sgd"), steps_per_execution=steps_per_execution)
    logger = kerasmp.LossScaleLogger()
    fit(model, *regression(5000), logger, batch_size=1)
    np.testing.assert_array_equal(logger.history["step"], np.arange(5000))
    assert len(trips) <= most


class Recording(keras.Model):
    def __init__(self, when):
        super().__init__()
        self.when, self.w = when, self.add_weight((), initializer="ones")

    def call(self, x):
        return x

    def train_step(self, *args):
        x = args[-1]
        if self.when == "before":
            self.optimizer.record(size=x[0])
        if BACKEND == "jax":
            weights, fixed, state, metrics = args[0]
            weights, state = self.optimizer.stateless_apply(state, [x[0]], weights, scaled=False)
            result = {"x": x[0]}, (weights, fixed, state, metrics)
        else:
            self.optimizer.apply([x[0]], [self.w], scaled=False)
            result = {"x": x[0]}
        if self.when == "after":
            self.optimizer.record(size=x[0])
        return result


@pytest.mark.parametrize("mode", [{"run_eagerly": True}, in_executions_of(7)], ids=str)
@pytest.mark.parametrize("when", ["before", "after"])
def test_recorded_scalars_are_averaged_over_the_window(when, mode):
    model, logger = Recording(when), kerasmp.LossScaleLogger()
    model.compile(kerasmp.wrap(SGD(gradient_accumulation_steps=3)), **mode)
    run = lambda: fit(model, np.float32([1, 2, 6, 10, np.inf, 20, 60]), None, logger, batch_size=1)  # noqa: E731
    if (BACKEND, when) == ("jax", "after"):
        with pytest.raises(NotImplementedError, match="Call `record` before `stateless_apply`"):
            run()
        return
    assert run()["size"] == [30]
    assert list(logger.history["size"]) == [1, 1.5, 3, 10, 10, 15, 30]


def test_many_scalars_keep_their_own_columns():
    weight, optimizer = keras.Variable(0.0), kerasmp.wrap("sgd")
    logger, count = kerasmp.LossScaleLogger(scaler=optimizer.scaler), 16 if BACKEND == "jax" else 20
    for step in range(2):
        optimizer.record(**{f"s{i}": i + step for i in range(count)})
        feed(optimizer, [tensor(1.0)], [weight])
    assert [list(logger.history[f"s{i}"]) for i in range(count)] == [
        [i, i + 1] for i in range(count)
    ]
    if BACKEND == "jax":
        with pytest.raises(NotImplementedError, match="room for 16"):
            optimizer.record(one_more=1)


def test_step_numbers_are_exact_beyond_float32s_whole_numbers():
    weight, optimizer = keras.Variable(0.0), kerasmp.wrap("sgd")
    next(v for v in optimizer.variables if v.name == "steps").assign(2**30 + 1)
    logger = kerasmp.LossScaleLogger(scaler=optimizer.scaler)
    feed(optimizer, [tensor(1.0)], [weight])
    assert list(logger.history["step"]) == [2**30 + 1]


@pytest.mark.parametrize("scalars", [{"loss": 1.0}, {"kl": [1.0, 2.0]}, {"kl": "high"}])
def test_record_refuses_what_it_cannot_log(scalars):
    with pytest.raises(ValueError, match=r"`record` (cannot|takes)"):
        kerasmp.wrap("sgd").record(**scalars)


class TwoOptimizers(keras.Model):
    def compile(self, critic, artist):
        super().compile()
        self.critic, self.artist = critic, artist
        self.a, self.b = keras.Variable(0.0), keras.Variable(0.0)

    def call(self, x):
        return x

    def train_step(self, x):
        for _ in range(2):
            feed(self.critic, [x[0]], [self.a])
        feed(self.artist, [2 * x[0]], [self.b])
        return {"x": x[0]}


@pytest.mark.backends("tensorflow", "torch")  # The tests of JAX have their own.
def test_two_optimizers_get_a_logger_each():
    model, x = TwoOptimizers(), np.float32([1, 2, 3])
    model.compile(kerasmp.wrap("sgd", loss_scale=2), kerasmp.wrap("sgd", loss_scale=8))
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
        feed(optimizer, [tensor(grad)], [weight], loss=0.5)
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


@pytest.mark.parametrize(
    ("hook", "then"),
    [
        ("on_train_batch_begin", "train_on_batch"),
        ("on_train_batch_begin", "fit"),
        ("on_train_batch_end", "compile"),
        ("on_epoch_end", "fit"),
    ],
)
@pytest.mark.slow_on("tensorflow")
def test_an_interrupted_fit_keeps_its_steps_and_leaves_nothing_behind(hook, then, tmp_path):
    model, (x, y) = mlp(kerasmp.wrap("sgd", guard=False), norm=True), regression(16)
    logger = kerasmp.LossScaleLogger(tmp_path, param_norm=True)
    with pytest.raises(KeyboardInterrupt):
        fit(model, x, y, logger, kerasmp.NumericsGuard(), interrupt(hook, 1), epochs=2)
    steps = {"on_train_batch_begin": 1, "on_train_batch_end": 2, "on_epoch_end": 4}[hook]
    if then == "compile":
        model.compile(kerasmp.wrap("sgd", guard=False), "mse")
    x[0, 0] = np.nan
    logs = (
        model.train_on_batch(x, y, return_dict=True)
        if then == "train_on_batch"
        else fit(model, x, y)
    )
    assert list(logs) == ["loss"]
    assert np.isnan(model.get_layer("norm").moving_mean.numpy()).all()  # There was no guard.
    assert list(logger.history["step"]) == board_steps(tmp_path) == list(range(steps))


def test_a_fit_that_ends_well_leaves_the_model_as_it_was():
    model = mlp(kerasmp.wrap("sgd"))
    fit(model, *regression())
    before = dict(vars(model))
    fit(model, *regression(), kerasmp.LossScaleLogger(param_norm=True), kerasmp.NumericsGuard())
    assert vars(model).keys() == before.keys()
    assert model.train_function is before["train_function"]


def test_a_fit_that_is_interrupted_before_its_first_step_takes_none_of_the_next():
    model, logger = mlp(kerasmp.wrap("sgd")), kerasmp.LossScaleLogger()
    with pytest.raises(KeyboardInterrupt):
        fit(model, *regression(), logger, interrupt("on_epoch_begin", 0))
    assert list(fit(model, *regression())) == ["loss"]
    assert len(logger.history["step"]) == 0


def test_the_next_fit_of_the_same_logger_goes_on_without_a_gap():
    model, logger = mlp(kerasmp.wrap("sgd")), kerasmp.LossScaleLogger()
    with pytest.raises(KeyboardInterrupt):
        fit(model, *regression(), logger, interrupt("on_train_batch_end", 5))
    fit(model, *regression(), logger)
    assert list(logger.history["step"]) == list(range(14))


def test_tensorboard_has_every_step_of_a_stuck_run_at_once(tmp_path):
    (x, y), callbacks = regression(), [kerasmp.NumericsGuard(3), kerasmp.LossScaleLogger(tmp_path)]
    y[16:] = np.nan
    with pytest.raises(kerasmp.NonFiniteError):
        fit(mlp(kerasmp.wrap("sgd")), x, y, *callbacks)
    assert board_steps(tmp_path) == list(range(5))


@pytest.mark.slow_on("tensorflow", "jax")
@pytest.mark.process
def test_tensorboard_gets_the_last_steps_when_the_process_dies_of_a_callbacks_error(tmp_path):
    program = f"""
import keras, kerasmp
from tests.helpers import fit, mlp, regression
crash = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: 1 / (6 - batch))
fit(mlp(kerasmp.wrap("sgd")), *regression(), kerasmp.LossScaleLogger({str(tmp_path)!r}), crash)
"""
    assert python("-c", program).stderr.strip().endswith("ZeroDivisionError: division by zero")
    assert board_steps(tmp_path) == list(range(7))


@pytest.mark.parametrize("same_logger", [True, False])
@pytest.mark.slow_on("tensorflow")
def test_steps_never_go_back_after_a_resume_or_a_recompile(same_logger, tmp_path):
    model, folder = mlp(kerasmp.wrap("sgd")), tmp_path / "board"
    logger = kerasmp.LossScaleLogger(folder)
    fit(model, *regression(), logger)
    model.save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(KeyboardInterrupt):
        fit(model, *regression(), logger, interrupt("on_train_batch_end", 3))
    for go_back in (
        lambda: model.load_weights(tmp_path / "m.weights.h5"),
        lambda: model.compile(kerasmp.wrap("adam"), "mse"),
    ):
        go_back()
        logger = logger if same_logger else kerasmp.LossScaleLogger(folder)
        fit(model, *regression(), logger)
    assert board_steps(folder) == list(range(28))
    assert list(logger.plot().axes[0].lines[0].get_xdata()) == list(range(28 if same_logger else 8))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_callbacks_copy_before_during_and_after_a_run(duplicate, tmp_path):
    model, copies = mlp(kerasmp.wrap("sgd")), []
    callbacks = [kerasmp.LossScaleLogger(tmp_path, param_norm=True), kerasmp.NumericsGuard(7)]
    copies.append(duplicate(callbacks))
    during = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: copies.append(duplicate(callbacks))
    )
    fit(model, *regression(), *callbacks, during)
    copies.append(duplicate(callbacks))
    assert [len(logger.history["step"]) for logger, _ in copies] == [0, 8, 8]
    logger, guard = copies[-1]
    fit(mlp(kerasmp.wrap("sgd")), *regression(), logger, guard)
    assert (len(logger.history["step"]), len(callbacks[0].history["step"])) == (16, 8)
    assert guard.patience == 7


def test_a_deep_copy_follows_the_given_scaler():
    model = mlp(kerasmp.wrap("sgd"))
    logger = copy.deepcopy(kerasmp.LossScaleLogger(scaler=model.optimizer.scaler))
    fit(model, *regression(), logger)
    assert len(logger.history["step"]) == 8


def test_a_callback_can_read_the_scaler_and_the_history_in_mid_epoch():
    policy, logger, seen = kerasmp.set_global_policy("float32"), kerasmp.LossScaleLogger(), []

    def read(batch, logs):
        seen.append((int(policy.scaler.steps), len(logger.history["step"])))

    fit(
        mlp(kerasmp.wrap("sgd")),
        *regression(),
        logger,
        keras.callbacks.LambdaCallback(on_train_batch_end=read),
    )
    assert seen == [(step, step) for step in range(1, 9)]


@pytest.mark.parametrize("callback", [kerasmp.LossScaleLogger, kerasmp.NumericsGuard])
def test_an_optimizer_that_is_not_wrapped_gets_the_remedy(callback):
    kerasmp.set_global_policy("mixed_float16")
    with pytest.raises(ValueError, match=re.escape("compile(optimizer=kerasmp.wrap(")):
        fit(mlp("adam"), *regression(), callback())


def test_the_plot_marks_a_cure_where_the_skips_end_and_no_labels_overlap():
    loud = keras.layers.Dense(8, kernel_initializer=keras.initializers.RandomNormal(0, 100))
    stack = [keras.Input((4,)), loud, keras.layers.LayerNormalization(), keras.layers.Dense(1)]
    model, logger, (x, y) = keras.Sequential(stack), kerasmp.LossScaleLogger(), regression(192)
    model.compile(kerasmp.wrap(SGD(1e-3), policy="mixed_float16", loss_scale=8), "mse")
    x[32:] *= 1e4
    y[:8] = 10
    fit(model, x, y, logger)
    skipped = logger.history["step"][logger.history["skipped"]]
    figure = logger.plot()
    (cure,) = (each for each in figure.axes[0].collections if each.get_label() == "cure")
    assert skipped[0] == 4 and len(skipped) > 2
    assert cure.get_segments()[0][0, 0] == skipped[-1] + 1
    figure.draw_without_rendering()
    for panel in figure.axes:
        low, high = panel.get_ylim()
        labels = [x for x in panel.get_yticklabels(which="both") if x.get_text()]
        boxes = [x.get_window_extent() for x in labels if low <= x.get_position()[1] <= high]
        assert boxes and all(box.count_overlaps(boxes) == 1 for box in boxes)
