"""The forecast against tensors counted by hand. The benchmark holds it against real peaks."""

import re

import keras
import numpy as np
import pytest
from keras import layers

import kerasmp
from kerasmp.backend import devices
from tests.helpers import BACKEND, assert_same, fit, mlp, regression, values
from tests.transforms.models import from_logits

DEPTH, WIDTH, CLASSES = 25, 64, 4000
X, Y = np.ones((1, WIDTH), "float32"), np.zeros(1, "int32")


def deep(classes=2):
    stack = [layers.Dense(WIDTH, "tanh", use_bias=False) for _ in range(DEPTH)]
    model = keras.Sequential([keras.Input((WIDTH,)), *stack, layers.Dense(classes)])
    model.compile(kerasmp.wrap("adam"), from_logits(), metrics=["accuracy"])
    return model


def test_a_step_far_beyond_this_machine_is_forecast_and_nothing_changes():
    model, size = deep(), 2**24
    before, one = values(model.variables), 4 * WIDTH * 2**24
    found = kerasmp.summary(model, X, Y, batch_size=size, memory=2**50)
    # Each layer keeps its result, and JAX also the derivative of its `tanh`.
    assert DEPTH * one < found.peak_bytes < (DEPTH * (1 + (BACKEND == "jax")) + 5) * one
    assert found.peak_bytes == sum(found.training.values())
    assert found.training["slots"] == 8 * model.count_params()
    assert (found.advice, model.optimizer.built) == ([], False)
    assert_same(model.variables, before)
    lean = kerasmp.summary(kerasmp.recompute(model), X, Y, batch_size=size, memory=2**50)
    assert 5 * one < lean.peak_bytes < 0.6 * found.peak_bytes


@pytest.mark.slow_on("tensorflow", "jax")
def test_the_advice_makes_it_fit_and_names_the_largest_batch():
    model, options = deep(CLASSES), {"memory": 150e6}
    found = kerasmp.summary(model, X, Y, batch_size=8192, **options)
    assert "It does not fit." in str(found)
    assert "recomputed" not in str(kerasmp.summary(model))
    largest = int(re.search(r"largest batch that fits is (\d+)", found.advice[1])[1])
    fits, beyond = (
        kerasmp.summary(model, X, Y, batch_size=n) for n in (largest, largest * 11 // 10)
    )
    assert fits.peak_bytes <= 150e6 < beyond.peak_bytes
    assert found.advice[0].startswith("It fits with")
    for call in re.findall("`(.*?)`", found.advice[0]):
        eval(call)
    assert kerasmp.summary(model, X, Y, batch_size=8192, **options).advice == []


@pytest.mark.slow_on("tensorflow")
def test_where_no_batch_fits_it_names_what_costs_precision():
    advice = " ".join(kerasmp.summary(mlp(kerasmp.wrap("adam")), *regression(1), memory=100).advice)
    assert re.search("no batch fits.*convert.*CompactAdam.*enable_lora", advice)


@pytest.mark.slow_on("tensorflow")
def test_a_dataset_has_its_own_batch_and_the_model_trains_on_as_before():
    (x, y), model, twin = regression(), mlp("adam", norm=True), mlp("adam", norm=True)
    own = kerasmp.summary(model, (batch for batch in [(x, y)]), batch_size=2)
    assert own.peak_bytes == kerasmp.summary(model, x, y, batch_size=64).peak_bytes
    assert fit(model, x, y) == fit(twin, x, y)


def test_a_fit_that_runs_out_of_memory_points_to_the_forecast():
    def run_out(batch, logs):
        kind = devices.memory_errors[-1]
        raise kind(None, None, "OOM") if BACKEND == "tensorflow" else kind("OOM")

    with pytest.raises(devices.memory_errors, match=r"(?s)OOM.*kerasmp.summary\(model, x, y"):
        fit(
            mlp(kerasmp.wrap("sgd")),
            *regression(8),
            keras.callbacks.LambdaCallback(on_epoch_begin=run_out),
        )


@pytest.mark.parametrize(
    ("compiled", "arguments", "message"),
    [
        (False, {"x": X[:, :4], "y": Y}, "not compiled"),
        (True, {"x": X[:, :4]}, "`y` must be the targets"),
        (True, {"memory": 1e9}, "`x` must be a sample"),
        (True, {"x": X[:, :4], "y": Y, "memory": "16GB"}, "`memory` must be"),
        (True, {"x": X[:, :4], "y": Y, "batch_size": 0}, "`batch_size` must be"),
        (True, {"x": X, "y": Y}, "has the shape"),
    ],
)
def test_bad_arguments_are_refused(compiled, arguments, message):
    with pytest.raises(ValueError, match=message):
        kerasmp.summary(mlp("sgd" if compiled else None), **arguments)


@pytest.mark.backends("torch")
def test_a_slice_whose_bounds_are_a_tensor_keeps_its_size():
    class Positions(keras.Layer):
        def call(self, x):
            shape = keras.ops.convert_to_tensor([4, 8])
            return x + keras.ops.ones((16, 8))[: int(shape[0]), : int(shape[1])]

        def compute_output_shape(self, shape):
            return shape

    model = keras.Sequential([keras.Input((4, 8)), Positions(), layers.Dense(1)])
    model.compile(kerasmp.wrap("sgd"), "mse")
    found = kerasmp.summary(model, np.ones((1, 4, 8)), np.ones((1, 4, 1)), batch_size=4096)
    assert found.training["activations"] >= 4096 * 4 * 8 * 4
