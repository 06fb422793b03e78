"""What would break only on an accelerator, on a stand-in for one."""

import sys
from unittest import mock

import keras
import numpy as np
import pytest
import torch

import kerasmp
from kerasmp.backend import inspector
from tests.backend.torch.fake_device import is_on_device, on_fake_device
from tests.helpers import (
    KERAS,
    assert_close,
    assert_same,
    make_gradients,
    make_variables,
    mlp,
    values,
)

O = keras.optimizers  # noqa: E741
SHAPES = [(128, 64), (4,)]
RECIPES = {
    "adam": ("float32", lambda: O.AdamW(global_clipnorm=1.0), {}),
    "sgd": ("float32", lambda: O.SGD(momentum=0.9, clipvalue=0.5), {"loss_scale": "logmax"}),
    "masters": ("float16", lambda: O.Adam(clipnorm=1.0, use_ema=True), {"ema_warmup": True}),
    "8 bits": ("bfloat16", lambda: kerasmp.CompactAdam(bits=8), {"master_weights": False}),
    "16 bits": ("float16", lambda: kerasmp.CompactAdam(), {"master_weights": False}),
    "adafactor": ("float32", kerasmp.HybridAdafactor, {"on_nonfinite": "saturate"}),
    "spikes": ("float32", O.Adam, {"skip_spikes": 6, "on_nonfinite": "zero"}),
    "accumulation": ("bfloat16", lambda: O.Adam(gradient_accumulation_steps=2), {}),
}


@pytest.fixture(autouse=True)
def _numbers_are_copied_as_before_keras_3_16(monkeypatch):
    def copied(shape, number, dtype):
        if shape == ():
            return torch.as_tensor(number, dtype=dtype, device=core["get_device"]())
        return original(shape, number, dtype)

    core = vars(sys.modules[f"keras.src.backend.torch{'.ops' * (KERAS >= (3, 16))}.core"])
    if original := core.get("full_from_python_number"):
        monkeypatch.setitem(core, "full_from_python_number", copied)


def train(recipe, device=None):
    """Four steps, of which the second overflows. Returns the weights and the optimizer."""
    dtype, make, options = RECIPES[recipe]
    weights, optimizer = make_variables(SHAPES, dtype), kerasmp.wrap(make(), **options)
    steps, loss = make_gradients(4, SHAPES), keras.ops.ones(())
    steps[1][0] = steps[1][0] * np.inf
    steps = [[keras.ops.cast(grad * 100, dtype) for grad in grads] for grads in steps]
    optimizer.build(weights)
    optimizer.record(first=loss)
    if device:
        device.copies.clear(), device.waits.clear()
    for grads in steps:
        optimizer.scale_loss(loss)
        optimizer.record(first=loss, second=2.0)
        optimizer.apply(grads, weights)
    return weights, optimizer


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_copies_nothing_from_the_host_and_waits_only_for_a_windows_end(recipe):
    expected = values(train(recipe)[0])
    with on_fake_device() as device:
        weights, optimizer = train(recipe, device)
        assert dict(device.copies) == {}
        assert device.waits.total() == 4 * (recipe == "accumulation"), device.waits
        assert all(is_on_device(v.value) for v in (*weights, *optimizer.variables))
        assert_close(weights, expected)


def test_each_public_method_of_the_optimizer_works_on_a_device():
    with on_fake_device():
        (weights, optimizer), (_, twin) = train("masters"), train("masters")
        (grads,) = make_gradients(1, SHAPES)
        scaled = [grad * optimizer.loss_scale for grad in grads]
        assert bool(optimizer.check_finite(grads))
        assert_close(optimizer.unscale(scaled), grads)
        state = [v.value for v in optimizer.variables]
        expected, _ = optimizer.stateless_apply(state, scaled, [w.value for w in weights])

        optimizer.get_scaled_loss(1.0)
        unscaled = optimizer.get_unscaled_gradients(scaled)
        assert int(optimizer.apply_gradients(zip(unscaled, weights, strict=True))) == 4
        assert_same(weights, expected)
        assert_close([optimizer.master(weights[0])], weights[:1], 1e-3)
        optimizer.flush()
        with optimizer.ema_weights():
            averaged = values(weights)
        optimizer.finalize_variable_values(weights)
        assert_same(weights, averaged)

        twin.set_weights([variable.value for variable in optimizer.variables])
        assert_same(twin.inner_optimizer.variables, optimizer.inner_optimizer.variables)
        optimizer.save_own_variables(store := {})
        fresh = kerasmp.LossScaleOptimizer.from_config(optimizer.get_config())
        fresh.build(weights)
        fresh.load_own_variables(store)
        assert_same(fresh.inner_optimizer.variables, optimizer.inner_optimizer.variables)


@pytest.mark.parametrize("recipe", ["adam", "sgd"])
def test_apples_gpu_skips_an_overflow_where_its_kernels_would_not(recipe, monkeypatch):
    expected = values(train(recipe)[0])
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.7.0"))
    with on_fake_device("mps"):
        assert_close(train(recipe)[0], expected)


def test_the_generator_of_the_device_in_use_is_seeded_and_put_back(monkeypatch):
    apple = mock.Mock(get_rng_state=lambda _: "before")
    monkeypatch.setattr(torch, "mps", apple)
    with on_fake_device("mps") as device, inspector.seeded(7):
        pass
    assert apple.mock_calls == [
        mock.call.manual_seed(7),
        mock.call.set_rng_state("before", device.device),
    ]


def test_keras_device_decides_which_hardware_counts():
    with on_fake_device():
        assert kerasmp.Policy("auto").reason.startswith("Tesla T4")
        with keras.device("cpu"):
            assert kerasmp.Policy("auto").reason.startswith("There is no GPU")


@pytest.mark.parametrize("spelling", ["fp32_precision", "allow_tf32", "general", None])
def test_diagnose_turns_tf32_off_and_leaves_each_spelling_as_it_was(spelling, request):
    matmul, backends = torch.backends.cuda.matmul, torch.backends
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", "none"))
    request.addfinalizer(lambda: setattr(backends, "fp32_precision", "none"))
    if spelling == "allow_tf32":
        request.addfinalizer(lambda: setattr(matmul, "allow_tf32", False))
        matmul.allow_tf32 = True
    elif spelling:
        (backends if spelling == "general" else matmul).fp32_precision = "tf32"
    seen, model = set(), mlp()
    model.layers[0].activation = lambda x: seen.add(matmul.fp32_precision) or x

    assert kerasmp.diagnose(model, np.ones((2, 4))).ok
    assert seen == ({"none", "tf32"} if spelling else {"none"})
    if spelling == "general":
        backends.fp32_precision = "ieee"
        assert matmul.fp32_precision == "ieee"
    elif spelling == "fp32_precision":
        assert matmul.fp32_precision == "tf32"
    else:
        assert (matmul.allow_tf32, backends.cudnn.allow_tf32) == (bool(spelling), True)
