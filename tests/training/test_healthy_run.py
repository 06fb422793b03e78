"""A healthy run is stock's run: in its data, its draws, its objects and its process."""

import io
import random
import threading
import time

import keras
import numpy as np
import pytest
from keras import layers
from rich.console import Console

import kerasmp
from kerasmp._internal import progress
from kerasmp._internal.formats import FLOAT16
from kerasmp.analysis.diagnosis.recording import statistics
from kerasmp.analysis.diagnosis.recording.range_watcher import RangeWatcher
from kerasmp.backend import inspector
from kerasmp.sandbox.sandbox import Sandbox
from kerasmp.training.guard import periodic_check, portions
from tests.helpers import BACKEND, assert_close, fit, mlp, regression, tensor

X, Y = regression()


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.out, self.seen = layers.Dense(4), layers.Dense(1), []

    def call(self, x):
        return self.out(self.hidden(x))

    def save_own_variables(self, store):
        store["seen"] = np.array([1, 2])

    def load_own_variables(self, store):
        self.seen.extend(np.array(store["seen"]).tolist())


def compiled_net():
    kerasmp.set_global_policy("mixed_float16")
    (model := Net()).compile(kerasmp.wrap("sgd"), "mse")
    return model


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.filterwarnings("ignore:Your input ran out")  # Keras 3.13 says so of any stream.
def test_predict_keeps_every_row_of_a_stream_and_gives_float32(is_built):
    import tensorflow as tf

    model, stream = compiled_net(), iter(np.split(X, 8))
    if is_built:
        model(X[:1])
    data = tf.data.Dataset.from_generator(lambda: stream, output_signature=tf.TensorSpec((None, 4)))
    found = model.predict(data, verbose=0)
    assert (found.shape, found.dtype) == ((64, 1), np.float32)


def test_the_users_hook_for_loading_runs_once(tmp_path):
    (model := compiled_net())(X)
    model.save_weights(tmp_path / "m.weights.h5")
    model.load_weights(tmp_path / "m.weights.h5")
    assert list(model.seen) == [1, 2]


def test_other_threads_draw_and_run_as_if_there_were_no_sandbox():
    def draws():
        found = [random.random(), np.random.rand()]
        if BACKEND == "torch":
            found.append(float(pytest.importorskip("torch").rand(())))
        if BACKEND == "tensorflow":
            found.append(pytest.importorskip("tensorflow").config.functions_run_eagerly())
        return found

    model, seen = mlp("sgd"), []
    keras.utils.set_random_seed(1)
    expected = [draws(), draws()]
    keras.utils.set_random_seed(1)
    with Sandbox(model).entered(), inspector.op_by_op():
        own = draws()
        (thread := threading.Thread(target=lambda: seen.append(draws()))).start()
        thread.join()
    assert ([*seen, draws()], own in expected) == (expected, False)


def test_a_layers_own_counters_and_draws_end_as_on_stock_keras(tmp_path):
    """Its list has an entry for each call of a check too, before those of the two steps."""

    class Noting(keras.Layer):
        steps = 0

        def __init__(self):
            super().__init__()
            self.notes, self.draws = [], np.random.default_rng(0)

        def call(self, x, training=False):
            if training:
                self.steps += 1
                self.notes.append(self.draws.random() + np.random.rand())
            return x

        def compute_output_shape(self, shape):
            return shape

    def run(optimizer):
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [keras.Input((4,)), layers.Dense(4), layer := Noting(), layers.Dense(1)]
        )
        model.compile(optimizer, "mse", run_eagerly=True, jit_compile=False)
        fit(model, X[:16], Y[:16])
        if BACKEND == "tensorflow":
            pytest.importorskip("tensorflow").train.Checkpoint(model=model).write(tmp_path / "c")
        return layer.steps, list(layer.notes)[-2:]

    kerasmp.set_global_policy("mixed_float16")
    assert run(kerasmp.wrap("sgd")) == run("sgd")


@pytest.mark.parametrize("seed", [None, 0, 1])
def test_a_file_resumes_its_draws_unless_the_script_asks_for_others(seed, tmp_path):
    model = keras.Sequential([keras.Input((4,)), layers.Dropout(0.5), layers.Dense(1)])
    model.compile(kerasmp.wrap("sgd"), "mse")
    fit(model, X, Y)
    model.save(tmp_path / "m.keras")
    unbroken = fit(model, X, Y)
    keras.backend.clear_session()
    if seed is not None:
        keras.utils.set_random_seed(seed)
    assert (fit(keras.saving.load_model(tmp_path / "m.keras"), X, Y) == unbroken) == (seed != 1)


def test_a_seed_between_two_fits_counts_as_on_stock_keras():
    def run(optimizer):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), layers.Dropout(0.5), layers.Dense(1)])
        model.compile(optimizer, "mse")
        fit(model, X, Y)
        keras.utils.set_random_seed(5)
        return fit(model, X, Y)["loss"]

    assert_close(run(kerasmp.wrap("sgd")), run("sgd"))


def test_no_call_walks_the_users_objects_again():
    visits = []

    class Transitions(list):
        def __iter__(self):
            visits.append(1)
            return super().__iter__()

    class Buffer:
        def __init__(self):
            self.items = Transitions([0.5])

    class Agent(Net):
        def train_step(self, *args):
            return super().train_step(*args)

    (model := Agent())(X)
    model.buffer = Buffer()
    model.compile(kerasmp.wrap("sgd"), "mse")
    for _ in range(2):
        visits.clear()
        model.predict_on_batch(X[:1])
        model.train_on_batch(X[:1], Y[:1])
    assert visits == []


def test_a_network_that_amplifies_any_rounding_is_neither_watched_nor_cured(monkeypatch):
    monkeypatch.setattr(RangeWatcher, "on_op", lambda *_: pytest.fail("An op was watched."))
    kerasmp.set_global_policy("mixed_float16")
    stack = [
        x
        for _ in range(12)
        for x in (layers.Dense(8), layers.BatchNormalization(epsilon=1e-5), layers.ReLU())
    ]
    model = keras.Sequential([keras.Input((4,)), *stack, layers.Dense(1)])
    model.compile(kerasmp.wrap("sgd", loss_scale=1), "mse")
    perturbed = []
    own = periodic_check.Runner._perturb_weights
    monkeypatch.setattr(
        periodic_check.Runner, "_perturb_weights", lambda *args: perturbed.append(own(*args))
    )
    fit(model, X[:4], Y[:4])
    assert (len(perturbed), model.optimizer.guard.incidents) == (1, [])


@pytest.mark.parametrize("verbose", [0, 2])
def test_a_long_look_shows_its_progress_on_a_terminal_unless_fit_is_silent(verbose, monkeypatch):
    screen = io.StringIO()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "Console", lambda **_: Console(file=screen, force_terminal=True))
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_SHOWING", 0.0)
    slowly = lambda *_, **__: time.sleep(0.2) or periodic_check.CheckResult(0, None)  # noqa: E731
    monkeypatch.setattr(periodic_check, "check", slowly)
    kerasmp.set_global_policy("mixed_float16")
    fit(mlp(kerasmp.wrap("sgd")), X[:8], Y[:8], verbose=verbose)
    assert ("comparing a batch" in screen.getvalue()) == bool(verbose)


@pytest.mark.parametrize("odd", [1.0, np.inf, np.nan])
def test_an_accelerator_reduces_a_tensor_itself_to_what_the_host_would_find(odd, monkeypatch):
    values = (
        np.random.default_rng(0).normal(size=(4, 50_000)) * 10.0 ** np.arange(-6, 2, 2)[:, None]
    )
    values[2, 7] = odd
    x = tensor(values, "float16")

    def measured():
        (counts := statistics.Distribution()).add(x, FLOAT16)
        found = [
            statistics.peak(x),
            statistics.highest(x),
            statistics.sample(x, 512),
            statistics.sketch(x),
        ]
        return [*found, statistics.sample_of_rows(x, 4) if odd == 1 else 0], counts

    on_host, counts = measured()
    monkeypatch.setenv("KERASMP_ACCELERATOR_FORM", "1")
    own, sizes = inspector.as_numpy, []
    monkeypatch.setattr(inspector, "as_numpy", lambda t: sizes.append(np.prod(t.shape)) or own(t))
    on_device, far_counts = measured()
    for a, b in zip(on_device, on_host, strict=True):
        np.testing.assert_allclose(a, b, 1e-4, 1e-4)
    assert (far_counts, max(sizes, default=0) <= 2**16) == (counts, True)


def test_a_large_model_is_never_examined_on_a_single_row(monkeypatch, capsys):
    """PyTorch's CPU has no gradient for such a convolution of one image."""
    monkeypatch.setattr(portions, "_SMALL", 1)
    kerasmp.set_global_policy("mixed_float16")
    model = keras.Sequential([keras.Input((4, 4, 3)), layers.Conv2D(64, 1), layers.Conv2D(1, 3)])
    model.compile(kerasmp.wrap("sgd"), "mse")
    fit(model, np.ones((3, 4, 4, 3)), np.ones((3, 2, 2, 1)))
    assert capsys.readouterr().out == ""
