import gc
import json
import random
import time
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasmp
from kerasmp.analysis.comparison import measure, stopwatch
from kerasmp.analysis.comparison.results import PolicyResult
from kerasmp.backend import devices, memory
from kerasmp.backend.interfaces.devices import Accelerator
from tests.analysis import own_steps
from tests.helpers import BACKEND, assert_same, fit, mlp, regression, saved_state, values

Adam = keras.optimizers.Adam


@pytest.fixture(autouse=True)
def _no_format_is_too_slow(request, monkeypatch):
    """On a CPU that emulates one, the load on the machine would decide that."""
    if "too_slowly" not in request.node.name:
        monkeypatch.setattr(measure, "_TOO_SLOW", float("inf"))


def restless(optimizer):
    """It has every kind of state: statistics, seeds and a metric."""
    keras.utils.set_random_seed(0)
    parts = [layers.Dense(16), layers.BatchNormalization(), layers.Dropout(0.5)]
    model = keras.Sequential([keras.Input((4,)), *parts, layers.Dense(1)])
    model.compile(optimizer, "mse", metrics=["mae"])
    return model


def seeded_fit(model):
    keras.utils.set_random_seed(1)  # PyTorch's dropout draws from its global generator.
    return fit(model, *regression(seed=1))


def random_state():
    state = [random.getstate(), np.random.get_state()[1].tolist()]
    if BACKEND == "torch":
        import torch

        state.append(torch.get_rng_state().tolist())
    return state


def assert_goes_on_as_its_twin(model, twin):
    logs = [seeded_fit(each) for each in (model, twin)]
    assert logs[0] == logs[1]
    assert_same(model.variables, twin.variables)
    assert_same(saved_state(model.optimizer), saved_state(twin.optimizer))
    assert {layer.dtype_policy.name for layer in model.layers} == {"float32"}


@pytest.mark.slow_on("tensorflow")
def test_it_measures_each_policy_on_the_same_draws_and_leaves_everything_as_it_was(
    capsys, monkeypatch
):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    model, twin = (restless(kerasmp.wrap(Adam(lambda: 0.01))) for _ in range(2))
    for each in (model, twin):
        seeded_fit(each)
    optimizer, history, policy = model.optimizer, model.history, kerasmp.global_policy()
    seeds = random_state(), policy.scaler
    found = kerasmp.compare(
        model, *regression(), policies=["float32", "mixed_float16", "bfloat16"], steps=2
    )
    assert (random_state(), policy.scaler) == seeds
    assert (model.optimizer, model.history) == (optimizer, history)
    assert_goes_on_as_its_twin(model, twin)

    assert "compare: bfloat16, timing" in capsys.readouterr().err
    assert all(r.ok and r.seconds > 0 and r.peak_bytes > 2**26 for r in found.results.values())
    exact, half, brain = (result.loss_error for result in found.results.values())
    assert exact == 0 < half < 2e-3  # Other dropout masks would move it by a tenth.
    assert 0 < brain < 0.02
    assert json.loads(json.dumps(found.to_dict()))["best"] == found.best


def test_it_applies_the_cure_and_its_last_lines_convert_the_model():
    loud = layers.Dense(4, kernel_initializer=keras.initializers.Identity(5e4), name="hidden")
    rest = layers.LayerNormalization(), layers.Dense(4), layers.Dense(1)
    model, (x, y) = keras.Sequential([keras.Input((4,)), loud, *rest]), regression(32)
    model.compile(Adam(), "mse")
    found = kerasmp.compare(model, x, y, policies=["mixed_float16"], steps=1)
    (result,) = found.results.values()
    assert (result.ok, "hidden" in result.keep_float32, found.best) == (True, True, "mixed_float16")
    assert not model.optimizer.built
    exec(str(found).split("\n\n")[-1], {"kerasmp": kerasmp, "model": model})
    assert model.layers[0].compute_dtype == "float32"
    assert isinstance(model.optimizer, kerasmp.LossScaleOptimizer)


@pytest.mark.slow_on("tensorflow")
@pytest.mark.parametrize(
    "error",
    [
        pytest.param(MemoryError("<b>"), marks=pytest.mark.slow_on("tensorflow")),
        KeyboardInterrupt(),
    ],
)
def test_an_error_in_the_middle_of_fit_is_a_row_and_ctrl_c_loses_nothing(error, monkeypatch):
    model, twin = restless(Adam(0.01)), restless(Adam(0.01))
    end_round = stopwatch._Stopwatch._end_round

    def failing(self):
        if model.layers[0].compute_dtype == "bfloat16":
            raise error
        end_round(self)

    monkeypatch.setattr(stopwatch._Stopwatch, "_end_round", failing)
    options = {"policies": ["bfloat16", "float32"], "steps": 1}
    if isinstance(error, KeyboardInterrupt):
        with pytest.raises(KeyboardInterrupt):
            kerasmp.compare(model, *regression(), **options)
    else:
        found = kerasmp.compare(model, *regression(), **options)
        assert (found.best, found.results["bfloat16"].seconds) == ("float32", None)
        assert "bfloat16: It ran out of memory" in str(found)
        assert "<b>" not in found._repr_html_()
    assert_goes_on_as_its_twin(model, twin)


@pytest.mark.slow_on("tensorflow", "jax")
def test_a_policy_is_measured_even_if_its_diagnosis_does_not_fit():
    with mock.patch.object(measure, "diagnose_batches", side_effect=MemoryError):
        found = kerasmp.compare(mlp("sgd"), *regression(), policies=["bfloat16"], steps=1)
    assert (found.best, "without a diagnosis" in str(found)) == ("bfloat16", True)


@pytest.mark.slow_on("jax", "tensorflow")
def test_a_model_with_its_own_step_is_compared_and_kept():
    model, x = own_steps.VAE(), regression(16)[0]
    before = values(model.weights)
    found = kerasmp.compare(model, x, policies=["mixed_bfloat16"], batch_size=8, steps=1)
    assert found.results["mixed_bfloat16"].ok
    assert_same(model.weights, before)


@pytest.mark.backends("tensorflow")
@pytest.mark.slow_on("tensorflow")
def test_a_mirrored_model_is_compared_and_checkpoints_as_before(strategy, tmp_path):
    import tensorflow as tf

    with strategy.scope():
        model = mlp(kerasmp.wrap("adam"))
    fit(model, *regression())
    paths = [tf.train.Checkpoint(model=model).write(str(tmp_path / "before"))]
    assert kerasmp.compare(model, *regression(), policies=["bfloat16"], steps=1).best
    paths += [tf.train.Checkpoint(model=model).write(str(tmp_path / "after"))]
    before, after = (
        {key: tf.train.load_variable(p, key) for key, _ in tf.train.list_variables(p)}
        for p in paths
    )
    np.testing.assert_equal(after, before)


def test_the_stopwatch_divides_a_rounds_time_by_its_steps(monkeypatch):
    """On a clock that only `train_function` moves."""
    model, now = mlp("sgd", **({} if BACKEND == "torch" else {"steps_per_execution": 2})), [0.0]
    batch = tuple(map(ops.array, regression(8)))
    stopwatch.fit(model, [batch], 2)
    function = model.train_function

    def slow(*args):
        now[0] += 0.003 * model.steps_per_execution
        return function(*args)

    model.train_function = slow
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    assert stopwatch.seconds_a_step(model, [batch], 4) == pytest.approx([0.003] * 4)
    assert model.train_function is slow


def comparison(*results):
    return kerasmp.Comparison(
        model="m", setting="", results={r.policy: r for r in results}, notes=[]
    )


def test_a_difference_within_the_noise_is_a_tie_and_a_failure_never_wins():
    plain = PolicyResult("float32", 0.100, 0.02, code="stay")
    broken = PolicyResult("mixed_bfloat16", 0.01, problem="The loss is not finite.")
    close = comparison(plain, PolicyResult("mixed_float16", 0.092, 0.004, code="move"), broken)
    assert (close.best, str(close).splitlines()[-1]) == ("mixed_float16", "stay")
    assert "a tie between float32 and mixed_float16" in str(close)
    clear = comparison(plain, PolicyResult("mixed_float16", 0.05, 0.004, code="move"), broken)
    assert ("2.00x" in str(clear), "tie" in str(clear), str(clear)[-4:]) == (True, False, "move")
    assert [bar.get_width() for bar in clear.plot().axes[0].patches] == [100, 50, 10]
    assert comparison(broken).best is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policies": ["mixed_flaot16"]}, 'Did you mean "mixed_float16"'),
        ({"policies": []}, "a list of policies"),
        ({"steps": 0}, "`steps` must be"),
        ({"y": None}, "needs targets"),
        ({"model": None}, "a compiled Keras model"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    x, y = regression()
    with pytest.raises(ValueError, match=message):
        kerasmp.compare(**{"model": mlp("sgd"), "x": x, "y": y} | options)


@pytest.fixture(autouse=True)
def _short_rounds(monkeypatch):
    monkeypatch.setattr(stopwatch, "_SHORTEST_ROUND", 0.01)


def test_the_memory_of_a_run_leaves_out_the_pool_that_an_earlier_one_left_unused():
    meter, pool, peaks = memory.MemoryMeter(idle=0), np.empty(2**28, "uint8"), []
    for size in (2**28, 2**26):
        meter.begin_run()
        meter.begin_peak()
        pool[:size] = 1
        peaks.append(meter.peak())
    assert peaks[0] - peaks[1] == pytest.approx(2**28 - 2**26, rel=0.15)


@pytest.mark.backends("jax")
def test_where_a_devices_peak_cannot_be_reset_it_is_the_compiled_steps(monkeypatch):
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(2**17, trainable=False), layers.Dense(1)]
    )
    model.compile("sgd", "mse")
    monkeypatch.setattr(devices, "accelerators", lambda: [Accelerator("A100", False, (8, 0))])
    found = kerasmp.compare(model, *regression(8), policies=["float32"], steps=1)
    least = 4 * (model.count_params() + 8 * 2**17)  # The weights, and one batch's activations.
    assert least <= found.results["float32"].peak_bytes < 2 * least


@pytest.mark.backends("tensorflow")
def test_a_devices_peak_has_the_frozen_weights(monkeypatch):
    """The bytes of all living variables stand in for a GPU's statistics."""
    import tensorflow as tf

    def in_variables():
        gc.collect()
        found = (v for v in gc.get_objects() if issubclass(type(v), tf.Variable))
        return sum(
            v.shape.num_elements() * v.dtype.size for v in found if v.shape.is_fully_defined()
        )

    before = in_variables()
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(2**20, trainable=False), layers.Dense(1)]
    )
    model.compile("sgd", "mse")
    monkeypatch.setattr(devices, "accelerators", lambda: [Accelerator("T4", False, (7, 5))])
    monkeypatch.setattr(devices, "accelerator_peak_bytes", lambda: in_variables() - before)
    monkeypatch.setattr(devices, "reset_accelerator_peak", lambda: True)
    found = kerasmp.compare(model, *regression(1), policies=["float32"], steps=1)
    assert found.results["float32"].peak_bytes == pytest.approx(4 * model.count_params(), rel=0.1)


def test_class_weights_reach_the_loss_that_is_compared():
    x, y = regression(8)
    options = {"policies": ["float32"], "steps": 1, "class_weight": {0: np.inf}}
    assert kerasmp.compare(mlp("sgd"), x, 0 * y, **options).best is None


@pytest.mark.slow_on("tensorflow", "jax")
def test_a_format_that_is_emulated_far_too_slowly_is_reported_and_not_run(monkeypatch):
    matmul, seen = ops.matmul, []

    def emulating(a, b):
        if keras.backend.standardize_dtype(a.dtype) == "bfloat16":
            seen.append(tuple(b.shape))
            time.sleep(1)
        return matmul(a, b)

    monkeypatch.setattr(ops, "matmul", emulating)
    model = mlp(Adam())
    found = kerasmp.compare(model, *regression(8), policies=["float32", "mixed_bfloat16"], steps=1)
    assert found.best == "float32"
    assert "too slow on this hardware" in found.results["mixed_bfloat16"].problem
    assert len(set(seen)) == 1
