"""Rule 4 under `keras.distribution`, on four virtual CPUs."""

import functools

import keras
import pytest
from keras import distribution

from tests.helpers import assert_same, saved_state
from tests.programs import data_parallel


@functools.cache
def on_one_device(name):
    return data_parallel.train(data_parallel.make(name))


def model_parallel():
    layouts = distribution.LayoutMap(distribution.DeviceMesh((2, 2), ["batch", "model"]))
    layouts[".*hidden/kernel"], layouts[".*hidden/bias"] = (None, "model"), ("model",)
    return distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")


@pytest.mark.parametrize("name", data_parallel.RECIPES)
@pytest.mark.parametrize("make", [distribution.DataParallel, model_parallel])
def test_four_devices_match_one_and_state_is_sharded_as_its_variable_is(make, name):
    expected = on_one_device(name)
    with make().scope():
        model = data_parallel.make(name)
        data_parallel.assert_as_on_one_device(name, data_parallel.train(model), expected)
    for weight in model.get_layer("hidden").weights:
        label = weight.path.replace("/", "_")
        state = [v for v in model.optimizer.variables if label in v.name or v.path == weight.path]
        alike = [v.value.sharding for v in state if v.shape == weight.shape]
        assert weight.value.sharding.is_fully_replicated == (make is not model_parallel)
        assert all(s.is_equivalent_to(weight.value.sharding, weight.ndim) for s in alike)
        assert len(alike) >= (
            4
            if "masters" in name
            else 0
            if name == "adafactor"
            else 1
            if "8 bits" in name and weight.ndim > 1
            else 2
        )


def test_a_sharded_run_resumes_on_one_device(selecting, tmp_path):
    name, path = "masters, ema, window", tmp_path / "m.keras"
    with model_parallel().scope():
        model = data_parallel.make(name)
        data_parallel.train(model)
        model.save(path)
    assert_same(saved_state(keras.saving.load_model(path).optimizer), saved_state(model.optimizer))
