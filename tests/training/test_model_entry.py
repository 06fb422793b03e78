"""What was trained comes back from an ordinary Keras file, which still opens without kerasmp."""

import json

import h5py
import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasmp
from kerasmp.backend import hardware
from tests.analysis.faulty import dense
from tests.helpers import KERAS, ROOT, assert_close, assert_same, fit, numpy, regression, values
from tests.programs import make_fixtures

X, Y = regression(32)


def tuned(policy="mixed_float16", rank=2, compiled=True):
    """LoRA on a frozen 16-bit kernel, and a dropout."""
    kerasmp.set_global_policy("float32")
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(8, "tanh", name="tuned"), layers.Dropout(0.3), layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *stack])
    if rank:
        stack[0].enable_lora(rank)
    if compiled:
        model.compile(kerasmp.wrap(keras.optimizers.Adam(1e-2)), "mse")
        kerasmp.convert(model, policy, cast_frozen=policy.startswith("mixed"))
    return model


def reopened(model, name, folder, fresh):
    if name.endswith(".keras"):
        model.save(folder / name)
        return keras.saving.load_model(folder / name)
    model.save_weights(folder / name)
    (again := fresh()).load_weights(folder / name)
    return again


@pytest.mark.parametrize("policy", ["mixed_float16", "bfloat16"])
@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
def test_a_run_with_lora_and_dropout_resumes_with_the_same_bits(name, policy, tmp_path):
    fit(model := tuned(policy), X, Y)
    again = reopened(model, name, tmp_path, lambda: tuned(policy))
    assert [w.dtype for w in again.weights] == [w.dtype for w in model.weights]
    assert fit(again, X, Y, epochs=2) == fit(model, X, Y, epochs=2)
    assert_same(again.weights, model.weights)


def test_keras_s_backup_resumes_such_a_run_at_its_epoch(tmp_path):
    def run(folder, *callbacks):
        backup = keras.callbacks.BackupAndRestore(str(tmp_path / folder))
        fit(model := tuned(), X, Y, backup, *callbacks, epochs=4)
        return model.weights

    def disconnect(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run("broken", keras.callbacks.LambdaCallback(on_epoch_begin=disconnect))
    assert_same(run("broken"), run("whole"))


def test_without_the_optimizer_the_file_has_the_exact_sum_of_kernel_and_product(tmp_path):
    layer = (model := tuned("bfloat16")).get_layer("tuned")
    layer.lora_kernel_b.assign(np.full((2, 8), 1e-4))  # Far below the kernel's last bit.
    kernel, a, b = (
        numpy(w).astype("float32")
        for w in (layer._kernel, layer.lora_kernel_a, layer.lora_kernel_b)
    )
    model.save_weights(tmp_path / "m.weights.h5")
    (plain := tuned(rank=0, compiled=False)).load_weights(tmp_path / "m.weights.h5")
    assert_close([plain.get_layer("tuned").kernel], [kernel + a @ b], 1e-7)
    assert layer._kernel.dtype == "bfloat16"


@pytest.mark.filterwarnings("ignore:.*starts afresh", "ignore:The file has no optimizer")
@pytest.mark.parametrize("writer", ["a stock model", "another rank"])
def test_where_a_file_has_no_such_factors_lora_goes_on_from_the_sum_and_learns(writer, tmp_path):
    source = tuned("float32", rank=3, compiled=writer == "another rank")
    source.get_layer("tuned").lora_kernel_b.assign(np.full((3, 8), 0.1))
    model = reopened(source, "m.weights.h5", tmp_path, lambda: tuned("float32"))
    assert_close([model(X)], [source(X)])
    fit(model, X, Y)
    assert numpy(model.get_layer("tuned").lora_kernel_b).all()


@keras.saving.register_keras_serializable("tests")
class Loud(keras.Model):
    """Keras rebuilds its layers from this code, under the global policy."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.loud, self.norm = dense(1e3, "loud"), layers.LayerNormalization()
        self.calm, self.head = layers.Dense(4, "tanh"), layers.Dense(1)

    def build(self, shape):
        for layer in self.layers:
            layer.build(shape)

    def call(self, x):
        return self.head(self.calm(self.norm(self.loud(ops.cast(x, "float32") * 100))))


def loud(policy):
    kerasmp.set_global_policy(policy)
    keras.utils.set_random_seed(0)
    (model := Loud()).build((None, 4))
    model.compile(kerasmp.wrap("adam"), "mse")
    return model


def dtypes(model):
    return [(x.compute_dtype, [weight.dtype for weight in x.weights]) for x in model.layers]


@pytest.mark.parametrize("policy", ["mixed_float16", "float16"])
@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
@pytest.mark.slow_on("jax", "tensorflow")
def test_a_subclassed_model_comes_back_with_its_cure(name, policy, tmp_path):
    fit(model := loud(policy), X, Y)
    assert (model.loud.compute_dtype, model.calm.compute_dtype) == ("float32", "float16")
    kerasmp.set_global_policy("float32")
    again = reopened(model, name, tmp_path, lambda: loud(policy))
    assert dtypes(again) == dtypes(model)
    assert fit(again, X, Y) == fit(model, X, Y)
    assert_same(again.weights, model.weights)


@pytest.mark.filterwarnings("ignore:.*starts afresh")
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_a_model_that_the_user_has_built_under_another_policy_keeps_that(policy, tmp_path):
    cured = kerasmp.convert(loud("float32"), "mixed_float16", keep_float32=["loud"], x=X)
    assert dtypes(reopened(cured, "m.weights.h5", tmp_path, lambda: loud(policy))) == dtypes(
        loud(policy)
    )


@pytest.mark.backends("torch")
def test_sharded_weights_have_the_same_entries(tmp_path):
    fit(model := tuned(), X, Y)
    model.save_weights(tmp_path / "m.weights.json", max_shard_size=5100 / 2**30)
    (again := tuned()).load_weights(tmp_path / "m.weights.json")
    assert len(list(tmp_path.glob("*.h5"))) > 1
    assert fit(again, X, Y) == fit(model, X, Y)


@pytest.mark.parametrize(
    ("saved_on", "loaded_on"), [(False, False), (True, True), (True, False), (False, True)]
)
def test_a_cure_finds_its_layers_although_keras_has_numbered_their_names_anew(
    saved_on, loaded_on, tmp_path, monkeypatch
):
    """The two flags say whether that hardware has bfloat16."""

    def build():
        stack = [dense(1e3, None), layers.LayerNormalization(), layers.Dense(1)]
        model = keras.Sequential([keras.Input((4,)), *stack])
        model.compile(kerasmp.wrap("adam"), "mse")
        return model

    kerasmp.set_global_policy("mixed_float16")
    monkeypatch.setattr(hardware, "has_bfloat16", lambda: saved_on)
    fit(model := build(), X * 100, Y)
    monkeypatch.setattr(hardware, "has_bfloat16", lambda: loaded_on)
    again = reopened(model, "m.weights.h5", tmp_path, build)
    assert again.layers[0].name != model.layers[0].name
    assert again.layers[0].compute_dtype == ("bfloat16" if saved_on and loaded_on else "float32")
    assert_close([again(X * 100)], [model(X * 100)], 0.05 * (saved_on and not loaded_on))


def test_a_file_that_fits_only_some_layers_changes_nothing_unless_that_is_asked_for(tmp_path):
    def build(outputs):
        model = keras.Sequential([keras.Input((4,)), layers.Dense(4), layers.Dense(outputs)])
        model.compile(kerasmp.wrap("sgd"), "mse")
        return model

    source, model = build(1), build(2)
    fit(source, X, Y)
    source.save_weights(path := tmp_path / "m.weights.h5")
    before = values(everything := [*model.weights, *model.optimizer.variables])
    with pytest.raises(ValueError, match="skip_mismatch=True"):
        model.load_weights(path)
    assert_same(everything, before)
    with pytest.warns(UserWarning):
        model.load_weights(path, skip_mismatch=True)
    assert_same(model.weights[:2], source.weights[:2])


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5"])
def test_files_of_the_released_format_open_whole(suffix):
    path = ROOT / "tests" / "fixtures" / f"v1_model{suffix}"
    if suffix == ".keras":
        model = keras.saving.load_model(path)
    else:
        (model := make_fixtures.with_lora()).load_weights(path)
    model.optimizer.build(model.trainable_variables)
    expected = json.loads(path.with_name("v1_model.json").read_text())
    assert model.layers[1].variables[0].numpy().tolist() == expected.pop("seeds")
    assert make_fixtures.fingerprint(model) == pytest.approx(expected, rel=1e-12)
    assert model.layers[0].compute_dtype == "float32"


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5"])
@pytest.mark.parametrize("kernels", ["", "_int4", *["_int4_groups"] * (KERAS >= (3, 14))])
def test_a_released_lora_run_comes_back_cured_and_recomputed(kernels, suffix):
    stem = ROOT / "tests" / "fixtures" / f"v1_tuned{kernels}"
    if suffix == ".keras":
        model = keras.saving.load_model(f"{stem}{suffix}")
    else:
        model = make_fixtures.tuned_job(bool(kernels), 128 if "groups" in kernels else None)
        model.load_weights(f"{stem}{suffix}")
    model.optimizer.build(model.trainable_variables)
    expected = json.loads(stem.with_suffix(".json").read_text())
    lines = kerasmp.summary(model).lines
    assert [[line.compute_dtype, line.note] for line in lines] == expected["layers"]
    found = make_fixtures.fingerprint(model)
    if kernels and KERAS[:2] not in ([(3, 16)] if "groups" in kernels else [(3, 12), (3, 13)]):
        del found["weights"], expected["saved"]["weights"]  # Other layouts. The outputs tell.
    assert found == pytest.approx(expected["saved"], rel=1e-12)
    assert_close([model(make_fixtures.loud_rows()[0])], [expected["outputs"]], 5e-3)


def test_a_newer_format_is_refused(tmp_path):
    tuned().save_weights(path := tmp_path / "m.weights.h5")
    with h5py.File(path, "r+") as file:
        file["_kerasmp/vars/format_version"][()] = 2
    with pytest.raises(ValueError, match="Upgrade kerasmp"):
        tuned().load_weights(path)


@pytest.mark.backends("torch")  # Only there do layers use the global generator.
def test_what_draws_between_two_fits_never_draws_the_same_again():
    import torch

    model, drawn = tuned(), []
    for _ in range(3):
        fit(model, X, Y)
        drawn += torch.rand(2000, dtype=torch.float64).tolist()
    assert len(set(drawn)) == len(drawn)
