import copy
import pickle
import warnings
from unittest import mock

import keras
import numpy as np
import pytest

import kerasmp
from kerasmp._internal import cpu
from kerasmp.backend import devices, hardware
from kerasmp.backend.interfaces.devices import Accelerator
from tests.helpers import numpy, tensor


@pytest.mark.parametrize(
    "name", ["mixed_float16", "mixed_bfloat16", "float32", "float16", "bfloat16"]
)
def test_dtypes_are_those_of_keras_and_layers_get_a_plain_policy(name):
    policy, stock = kerasmp.set_global_policy(name), keras.DTypePolicy(name)
    assert (policy.compute_dtype, policy.variable_dtype) == (
        stock.compute_dtype,
        stock.variable_dtype,
    )
    assert keras.layers.Dense(1).dtype_policy == stock
    assert kerasmp.global_policy() is policy
    assert float(policy.scaler.scale) == (1 if "bfloat16" in name else 2**15)


@pytest.mark.parametrize("name", ["mixed_bfloat16", "float64"])
def test_the_global_policy_follows_keras_when_keras_set_it_last(name):
    kerasmp.set_global_policy("mixed_float16")
    keras.config.set_dtype_policy(name)
    assert kerasmp.global_policy().name == name
    assert kerasmp.global_policy().scaler is kerasmp.wrap("sgd").scaler


def test_a_scope_restores_the_previous_policy_after_an_exception():
    before = kerasmp.set_global_policy("mixed_float16")
    with pytest.raises(KeyError), kerasmp.bfloat16_scope():
        assert keras.layers.Dense(1).dtype_policy.name == "mixed_bfloat16"
        raise KeyError
    assert kerasmp.global_policy() is before
    assert keras.config.dtype_policy().name == "mixed_float16"


def test_casts_touch_only_floating_point_leaves():
    tree = {"a": np.ones(2), "ids": tensor([2909], "int32"), "more": (None, "text", 0.5, 3)}
    cast = kerasmp.Policy().cast_to_compute(tree)
    assert numpy(cast["a"]).dtype == numpy(cast["more"][2]).dtype == np.float16
    assert cast["ids"] is tree["ids"]
    assert [cast["more"][i] for i in (0, 1, 3)] == [None, "text", 3]
    assert numpy(kerasmp.Policy().cast_to_variable(cast)["a"]).dtype == np.float32


def test_a_second_wrap_gets_a_fresh_scaler_with_the_same_settings():
    given = kerasmp.DynamicScaler(64, growth_steps=7)
    policy = kerasmp.set_global_policy(kerasmp.Policy(loss_scale=given))
    first = kerasmp.wrap("sgd")
    first.dynamic_scale.assign(4)
    second = kerasmp.wrap("sgd")
    kerasmp.wrap("sgd", loss_scale=8)
    assert first.scaler is given
    assert policy.scaler is second.scaler is not given
    assert (float(second.scaler.scale), second.scaler.growth_steps) == (64, 7)


@pytest.mark.parametrize(
    ("gpus", "flags", "expected"),
    [
        ([Accelerator("A100", capability=(8, 0))], set(), "mixed_bfloat16"),
        (
            [Accelerator("A100", capability=(8, 0)), Accelerator("T4", capability=(7, 5))],
            {"amx_bf16"},
            "mixed_float16",
        ),
        ([Accelerator("K80", capability=(3, 7))], set(), "float32"),
        ([Accelerator("METAL", capability=None)], set(), "float32"),
        ([Accelerator("TPU v5 lite", is_tpu=True)], set(), "mixed_bfloat16"),
        ([], {"avx2", "amx_bf16"}, "mixed_bfloat16"),
        ([], {"avx2", "f16c"}, "float32"),
    ],
)
def test_auto_chooses_what_the_hardware_does_natively(monkeypatch, gpus, flags, expected):
    monkeypatch.setattr(devices, "accelerators", lambda: gpus)
    monkeypatch.setattr(cpu, "flags", lambda: flags)
    policy = kerasmp.Policy("auto")
    assert policy.name == expected
    assert (gpus[-1][0] if gpus else "CPU") in policy.reason


@pytest.mark.parametrize("cpuinfo", [OSError(), "processor: 0\nFeatures: fp asimd fphp bf16\n"])
def test_nothing_is_claimed_of_a_cpu_that_could_not_be_read(monkeypatch, cpuinfo):
    monkeypatch.setattr(devices, "accelerators", list)
    monkeypatch.setattr(
        cpu, "Path", lambda _: mock.Mock(read_text=mock.Mock(side_effect=[cpuinfo] * 9))
    )
    policy = kerasmp.Policy("auto")
    assert (policy.name, "unknown" in policy.reason) == ("float32", True)
    hardware.warn_once_if_float16_is_emulated.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        hardware.warn_once_if_float16_is_emulated()
    assert caught == []


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_policy_in_use_serves_a_fresh_optimizer(duplicate):
    policy = kerasmp.Policy(loss_scale=kerasmp.DynamicScaler(64))
    kerasmp.wrap("sgd", policy=policy).dynamic_scale.assign(4)
    twin = duplicate(policy)
    assert (twin.name, float(twin.scaler.scale)) == ("mixed_float16", 4)
    assert float(kerasmp.wrap("sgd", policy=twin).scaler.scale) == 64
    assert float(policy.scaler.scale) == 4


def test_emulated_float16_is_mentioned_once(monkeypatch):
    monkeypatch.setattr(devices, "accelerators", list)
    monkeypatch.setattr(cpu, "flags", set)
    hardware.warn_once_if_float16_is_emulated.cache_clear()
    with pytest.warns(UserWarning, match="emulates float16") as caught:
        for name in ("mixed_bfloat16", "mixed_float16", "float16"):
            kerasmp.wrap("sgd", policy=name).build([keras.Variable(1.0)])
            assert len(caught) == (name != "mixed_bfloat16")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kerasmp.Policy("mixed_flaot16"), 'Did you mean "mixed_float16"'),
        (lambda: kerasmp.set_global_policy(16), "policy_or_name=16"),
        (lambda: kerasmp.Policy(loss_scale="dynamc"), 'Did you mean "dynamic"'),
        (lambda: kerasmp.Policy(loss_scale=0), "positive"),
        (lambda: kerasmp.Policy(loss_scale=float("nan")), "loss_scale=nan"),
        (lambda: kerasmp.Policy(loss_scale=True), "loss_scale=True"),
        (lambda: kerasmp.StaticScaler(-1), "scale=-1"),
        (lambda: kerasmp.StaticScaler(1e39), "float32 can hold"),
        (lambda: kerasmp.DynamicScaler(min_scale=8, max_scale=4), "at most `max_scale`"),
        (lambda: kerasmp.DynamicScaler(2**30), "between `min_scale`"),
        (lambda: kerasmp.DynamicScaler(growth_steps=1.5), "whole number"),
        (lambda: kerasmp.DynamicScaler(backoff_factor=1), "below 1"),
        (lambda: kerasmp.LogMaxScaler(overflow_probability=0), "above 0"),
        (lambda: kerasmp.wrap(keras.optimizers.Adam), "such as `keras.optimizers.Adam"),
        (lambda: kerasmp.wrap(None), "optimizer=None"),
        (lambda: kerasmp.wrap("adan"), 'Did you mean "adam"'),
        (lambda: kerasmp.wrap("adam", on_nonfinite="skipp"), 'Did you mean "skip"'),
        (lambda: kerasmp.wrap("adam", jit_compile="yes"), "jit_compile='yes'"),
        (lambda: kerasmp.wrap(kerasmp.wrap("adam"), loss_scale=8), "already wrapped"),
        (lambda: kerasmp.wrap("sgd", loss_scale=kerasmp.wrap("sgd").scaler), "one optimizer"),
        (lambda: kerasmp.LossScaleOptimizer("sgd", clipnorm=1.0), "on the `inner_optimizer`"),
        (lambda: kerasmp.Float32Regularizer(None), "regularizer=None"),
        (lambda: kerasmp.NumericsGuard(0), "patience=0"),
        (lambda: kerasmp.LossScaleLogger(scaler="dynamic"), "optimizer.scaler"),
    ],
)
def test_bad_arguments_raise_at_the_call_with_the_remedy(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_refused_wrap_leaves_the_scaler_free():
    scaler = kerasmp.DynamicScaler()
    with pytest.raises(ValueError, match="does not support"):
        kerasmp.LossScaleOptimizer("sgd", loss_scale=scaler, typo=1)
    assert kerasmp.wrap("sgd", loss_scale=scaler).scaler is scaler
