"""What would differ on a GPU, as far as virtual CPUs can show it."""

import jax
import keras
import numpy as np
import pytest
from keras import distribution

import kerasmp
from kerasmp.backend import xla_sweep
from kerasmp.backend.errors import catching
from tests.helpers import fit, mlp, regression


@pytest.mark.parametrize("kind", [ValueError, jax.errors.JaxRuntimeError])
def test_running_out_of_memory_is_known_by_its_message_and_blames_no_layer(kind):
    class Hungry(keras.layers.Dense):
        def call(self, x):
            if x.dtype == "float16":
                raise kind("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes.")
            return super().call(x)

    model = keras.Sequential([keras.Input((4,)), Hungry(4), keras.layers.Dense(1)])
    with pytest.raises(kind, match="RESOURCE_EXHAUSTED"):
        kerasmp.diagnose(model, *regression(8), loss="mse")
    with catching() as outcome:
        raise kind("INVALID_ARGUMENT: this is not RESOURCE_EXHAUSTED: at all")
    assert isinstance(outcome.error, kind)


def model_parallel():
    layouts = distribution.LayoutMap(distribution.DeviceMesh((2, 2), ["batch", "model"]))
    layouts[".*hidden/kernel"] = None, "model"
    return distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")


@pytest.mark.parametrize("make", [None, distribution.DataParallel, model_parallel])
def test_only_sharding_turns_sliced_updates_off(make, monkeypatch):
    seen, setup = [], xla_sweep.Setup
    monkeypatch.setattr(xla_sweep, "Setup", lambda *a: seen.append(setup(*a)) or seen[-1])
    distribution.set_distribution(make and make())
    try:
        fit(mlp(kerasmp.wrap(kerasmp.CompactAdam(), guard=False)), *regression(8))
    finally:
        distribution.set_distribution(None)
    assert jax.device_count() > 1
    assert {each.may_slice for each in seen} == {make is not model_parallel}


def test_a_conversion_traces_its_model_anew_and_leaves_other_programs_compiled():
    traces, (x, y) = [], regression(8)
    other = jax.jit(lambda value: traces.append(1) or value + 1)
    other(1.0)
    model = mlp(kerasmp.wrap("sgd"))
    fit(model, x, y)
    wide, held = model.predict(x, verbose=0), model.predict_function
    narrow = kerasmp.convert(model, "mixed_bfloat16").predict(x, verbose=0)
    other(1.0)
    assert held is not model.predict_function and len(traces) == 1
    assert 0 < np.abs(narrow - wide).max() < 0.05
