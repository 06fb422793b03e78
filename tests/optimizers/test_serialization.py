import json
import pickle
import re
import zipfile

import h5py
import keras
import numpy as np
import pytest

import kerasmp
from tests.helpers import (
    BACKEND,
    ROOT,
    assert_close,
    assert_same,
    fit,
    mlp,
    regression,
    saved_state,
    values,
)
from tests.programs import make_fixtures

Adam, Stock = keras.optimizers.Adam, keras.optimizers.LossScaleOptimizer
FIXTURES = ROOT / "tests" / "fixtures"


CHECKPOINT = ["checkpoint"] if BACKEND == "tensorflow" else []
if CHECKPOINT:
    import tensorflow as tf


def dynamic():
    return kerasmp.DynamicScaler(2**19, growth_steps=3)


RECIPES = {
    "mixed": ("mixed_float16", lambda: kerasmp.wrap(Adam(0.01), loss_scale=dynamic())),
    "masters, mid-window": (
        "float16",
        lambda: kerasmp.wrap(Adam(0.01, gradient_accumulation_steps=3), loss_scale="logmax"),
    ),
    "compact": ("bfloat16", lambda: kerasmp.wrap("compact_adam", on_nonfinite="zero")),
    "compact in 8 bits": (
        "bfloat16",
        lambda: kerasmp.wrap(kerasmp.CompactAdam(bits=8), master_weights=False),
    ),
    "adafactor": ("mixed_float16", lambda: kerasmp.wrap("bs_adafactor", loss_scale=64)),
}


def save(model, kind, folder):
    if kind == "checkpoint":
        return tf.train.Checkpoint(model=model).write(str(folder / "ckpt"))
    path = folder / ("m.keras" if kind == "keras" else "m.weights.h5")
    (model.save if kind == "keras" else model.save_weights)(path)
    return path


def restore(make, kind, path):
    if kind == "keras":
        kerasmp.set_global_policy("float32")
        return keras.saving.load_model(path)
    model = make()
    if kind == "built":
        model.optimizer.build(model.trainable_variables)
    if kind == "checkpoint":
        tf.train.Checkpoint(model=model).read(path).expect_partial()
    else:
        model.load_weights(path)
    return model


@pytest.mark.parametrize("kind", ["keras", "built", "unbuilt", *CHECKPOINT])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_resumed_run_follows_the_uninterrupted_one_exactly(recipe, kind, tmp_path):
    policy, optimizer = RECIPES[recipe]
    kerasmp.set_global_policy(policy)
    make = lambda: mlp(optimizer(), width=2048 if "compact" in recipe else 8)  # noqa: E731
    model = make()
    fit(model, *regression())
    resumed = restore(make, kind, save(model, kind, tmp_path))
    for each in (model, resumed):
        fit(each, *regression(seed=1))
    assert_same(resumed.weights, model.weights)
    assert_same(saved_state(resumed.optimizer), saved_state(model.optimizer))
    assert resumed.optimizer.get_config()["on_nonfinite"] == (
        "zero" if recipe == "compact" else "skip"
    )
    assert int(resumed.optimizer.scaler.steps) == 16


@pytest.mark.parametrize("name", ["compact_adam", "hybrid_adafactor"])
def test_the_bare_optimizers_save_and_resume(name, tmp_path):
    model = mlp(kerasmp.get_optimizer(name, beta_2=0.9), width=2048)
    fit(model, *regression())
    resumed = restore(None, "keras", save(model, "keras", tmp_path))
    for each in (model, resumed):
        fit(each, *regression())
    assert_same(resumed.weights, model.weights)


def test_loading_leaves_the_policys_scaler_alone_and_an_untrained_model_loads(tmp_path):
    policy = kerasmp.set_global_policy("mixed_float16")
    model = mlp(kerasmp.wrap("adam"))
    loaded = keras.saving.load_model(save(model, "keras", tmp_path))
    assert policy.scaler is model.optimizer.scaler is not loaded.optimizer.scaler


def test_state_that_waits_for_the_build_can_be_saved_again_and_keeps_a_new_rate(tmp_path):
    model = mlp(kerasmp.wrap(Adam(0.01)))
    fit(model, *regression())
    make = lambda: mlp(kerasmp.wrap(Adam(0.5)))  # noqa: E731
    waiting = restore(make, "unbuilt", save(model, "weights", tmp_path))
    again = restore(make, "unbuilt", save(waiting, "weights", tmp_path))
    assert again.optimizer.learning_rate.numpy() == np.float32(0.01)
    for each in (model, again):
        each.optimizer.learning_rate = 0.02
        fit(each, *regression())
    assert_same(again.weights, model.weights)


@pytest.mark.parametrize(
    ("stock", "kind"),
    [
        (True, "built"),
        (True, "unbuilt"),
        *((True, kind) for kind in CHECKPOINT),
        (False, "built"),
        (False, "unbuilt"),
    ],
)
@pytest.mark.slow_on("tensorflow")
def test_a_stock_run_goes_on_as_it_would_have(stock, kind, tmp_path):
    inner = lambda: Adam(0.01, gradient_accumulation_steps=3)  # noqa: E731
    model = mlp(Stock(inner(), 64.0, 5) if stock else inner())
    fit(model, *regression())
    make = lambda: mlp(kerasmp.LossScaleOptimizer(inner(), dynamic_growth_steps=5))  # noqa: E731
    moved = restore(make, kind, save(model, kind, tmp_path))
    for each in (model, moved):
        fit(each, *regression())
    assert_close(moved.weights, model.weights, 1e-5)
    if stock:
        assert float(moved.optimizer.scaler.scale) == model.optimizer.dynamic_scale.numpy() == 512


@pytest.mark.parametrize("kind", ["built", "unbuilt"])
@pytest.mark.parametrize("saver", [kerasmp.LossScaleOptimizer, Stock])
@pytest.mark.parametrize("change", ["family", "frozen", "amsgrad"])
def test_slots_that_do_not_fit_are_not_assigned(change, saver, kind, tmp_path):
    model = mlp()
    model.layers[0].trainable = change != "frozen"
    model.compile(
        saver(keras.optimizers.Adamax() if change == "family" else Adam(0.1), 64.0), "mse"
    )
    fit(model, *regression())
    model.optimizer.dynamic_scale.assign(4.0)
    path = save(model, "weights", tmp_path)

    def make():
        other = mlp()
        other.layers[-1].trainable = change != "frozen"
        other.compile(
            kerasmp.wrap(Adam(0.5, amsgrad=change == "amsgrad"), loss_scale="dynamic"), "mse"
        )
        return other

    with pytest.warns(UserWarning, match=r"^The optimizer starts afresh[^\n]*$") as said:
        other = restore(make, kind, path)
        other.optimizer.build(other.trainable_variables)
    iterations, rate, *slots = values(other.optimizer.inner_optimizer.variables)
    assert (iterations, rate, any(slot.any() for slot in slots)) == (0, 0.5, False)
    scaler = other.optimizer.scaler
    lines = sum(each.category is UserWarning for each in said)
    assert (lines, float(scaler.scale), int(scaler.steps)) == (1, 2**15, 0)
    assert_same(other.weights, model.weights)


@pytest.mark.parametrize(("saved", "ours"), [("logmax", "dynamic"), (64, 128), ("dynamic", 128)])
def test_another_scalers_state_is_left_out_and_the_slots_are_loaded(saved, ours, tmp_path):
    model = mlp(kerasmp.wrap("adam", loss_scale=saved))
    fit(model, *regression())
    make = lambda: mlp(kerasmp.wrap("adam", loss_scale=ours))  # noqa: E731
    with pytest.warns(UserWarning, match="Only the loss scale starts afresh"):
        other = restore(make, "built", save(model, "weights", tmp_path))
    assert float(other.optimizer.scaler.scale) == other.optimizer.initial_scale
    assert_same(
        other.optimizer.inner_optimizer.variables, model.optimizer.inner_optimizer.variables
    )


def test_a_stock_scale_of_zero_is_brought_back_to_the_floor(tmp_path):
    model = mlp(Stock(Adam()))
    fit(model, *regression())
    model.optimizer.dynamic_scale.assign(0.0)
    moved = restore(lambda: mlp(kerasmp.wrap("adam")), "built", save(model, "weights", tmp_path))
    assert float(moved.optimizer.scaler.scale) == 2**-14


def test_a_newer_format_is_refused(tmp_path):
    model = mlp(kerasmp.wrap("adam"))
    path = save(model, "weights", tmp_path)
    with h5py.File(path, "r+") as file:
        file["optimizer/vars/format_version"][...] = 2
    with pytest.raises(ValueError, match="Upgrade kerasmp"):
        model.load_weights(path)


def test_set_weights_assigns_everything_or_nothing():
    model, other = (mlp(kerasmp.wrap("adam")) for _ in range(2))
    fit(model, *regression())
    other.optimizer.build(other.trainable_variables)
    state, before = values(model.optimizer.variables), values(other.optimizer.variables)
    with pytest.raises(ValueError, match="must match"):
        other.optimizer.set_weights([*state[:-1], np.zeros(9)])
    assert_same(other.optimizer.variables, before)
    other.optimizer.set_weights(state)
    assert_same(other.optimizer.variables, state)


def test_a_wrapped_model_can_be_pickled_and_exported(tmp_path):
    model, (x, y) = mlp(kerasmp.wrap("adam")), regression()
    fit(model, x, y, kerasmp.LossScaleLogger(), kerasmp.NumericsGuard())
    copy = pickle.loads(pickle.dumps(model))
    assert_same(saved_state(copy.optimizer), saved_state(model.optimizer))
    if BACKEND == "tensorflow":
        model.export(tmp_path, verbose=False)
        exported = tf.saved_model.load(str(tmp_path))
        assert_close([exported.serve(x)], [model(x)])


def test_saved_layers_do_not_mention_kerasmp(tmp_path):
    kerasmp.set_global_policy("mixed_float16")
    with zipfile.ZipFile(save(mlp(kerasmp.wrap("adam")), "keras", tmp_path)) as archive:
        config = json.loads(archive.read("config.json"))
    assert "kerasmp" in json.dumps(config.pop("compile_config"))
    assert "kerasmp" not in json.dumps(config)


@pytest.mark.parametrize("kind", ["keras", "unbuilt", *CHECKPOINT])
@pytest.mark.parametrize("name", make_fixtures.RECIPES)
def test_files_of_released_formats_open_whole(name, kind):
    suffix = {"keras": ".keras", "unbuilt": ".weights.h5", "checkpoint": ".ckpt"}[kind]
    model = restore(
        lambda: make_fixtures.build(name, stock=False), kind, f"{FIXTURES / name}{suffix}"
    )
    if name == "stock" and kind == "keras":
        model.compile(kerasmp.wrap(model.optimizer), "mse")
    model.optimizer.build(model.trainable_variables)
    expected = json.loads((FIXTURES / f"{name}.json").read_text())
    found = make_fixtures.fingerprint(model)
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-12)


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("name", ["v1_dynamic", "v1_masters", "v1_compact"])
def test_a_checkpoint_has_the_keys_of_its_released_format(name, tmp_path):
    model = make_fixtures.build(name, stock=False)
    fit(model, *regression())
    paths = save(model, "checkpoint", tmp_path), f"{FIXTURES / name}.ckpt"
    ours, released = ({k for k, _ in tf.train.list_variables(p) if "optimizer" in k} for p in paths)
    # Keras's own part differs between its versions.
    own = lambda keys: {key for key in keys if not re.search(r"/_?(inner|variables|train)", key)}  # noqa: E731
    # That format has no weights for an open window, and reads as one of equal weights.
    assert {key for key in own(ours) if "/window_" not in key} == own(released)
    assert len(own(ours)) > 6


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5"])
@pytest.mark.parametrize("writer", ["tensorflow", "jax", "torch"])
def test_a_run_that_was_saved_on_any_backend_resumes_on_this_one(writer, suffix):
    stem = FIXTURES / f"v1_from_{writer}"
    kind = "keras" if suffix == ".keras" else "unbuilt"
    model = restore(make_fixtures.portable, kind, f"{stem}{suffix}")
    model.optimizer.build(model.trainable_variables)
    expected = json.loads(stem.with_suffix(".json").read_text())
    assert make_fixtures.fingerprint(model) == pytest.approx(expected["saved"], rel=1e-12)
    model.jit_compile = BACKEND == "jax"  # Keras saves JAX's default, and PyTorch would compile.
    fit(model, *regression(seed=1))
    masters = [model.optimizer.master(weight) for weight in model.weights]
    assert_close(masters, expected["masters_later"], 2e-3)
    assert float(model.optimizer.scaler.scale) == expected["scale_later"]


def test_masters_load_one_by_one_when_other_weights_are_16_bit_now(tmp_path):
    def stored_as(keep):
        stack = [keras.layers.Dense(4, name=name) for name in "abc"]
        model = keras.Sequential([keras.Input((4,)), *stack, keras.layers.Dense(1)])
        model.compile(kerasmp.wrap("adam"), "mse")
        return kerasmp.convert(model, "bfloat16", keep_float32=keep)

    def masters(model):
        return [model.optimizer.master(weight) for weight in model.weights[:4]]

    model, other = stored_as("c"), stored_as("a")
    fit(model, *regression(16))
    model.save_weights(tmp_path / "m.weights.h5")
    other.optimizer.build(other.trainable_variables)
    other.load_weights(tmp_path / "m.weights.h5")
    assert_same(masters(other), masters(model))

    model.optimizer.save_own_variables(store := {})
    store["masters.2"], store["masters.3"] = np.zeros(3, "float32"), store["masters.3"] * 1.0001
    with pytest.warns(UserWarning, match="masters of sequential.*/b/kernel have other shapes"):
        other.optimizer.load_own_variables(store)
    other.optimizer.save_own_variables(again := {})
    assert_same([again["masters.3"]], [store["masters.3"]])
