"""The one line changes the training step, and nothing else."""

import json
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasmp
from kerasmp._internal import formats
from tests.analysis import own_steps
from tests.helpers import (
    BACKEND,
    MODES,
    ROOT,
    assert_close,
    assert_same,
    dtypes_in_step,
    fit,
    numpy,
    regression,
    with_a_product,
)
from tests.programs import make_fixtures
from tests.training.resuming import Disconnect

SGD = keras.optimizers.SGD
X, Y = regression(32)
ZEROS = np.zeros_like(Y)
FIXTURES = ROOT / "tests" / "fixtures"


@keras.saving.register_keras_serializable("tests")
class Witness(keras.Layer):
    """Its result tells the dtype in which it has really run: 0 for float16, and else above 0."""

    def call(self, x):
        return with_a_product(x) * 0 + ops.cast(ops.cast(2.0**-30, x.dtype) > 0, x.dtype)


def unguarded(policy):
    """The guard would rightly move a `Witness` to float32."""
    return kerasmp.wrap(SGD(0.0), policy=policy, guard=False)


def witnessed(policy="mixed_float16", witness=None, **options):
    """Its loss is 0 where its hidden layer computes in float16, and 1 elsewhere."""
    head = layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(0.25))
    model = keras.Sequential([keras.Input((4,)), witness or Witness(name="witness"), head])
    model.compile(unguarded(policy), "mae", **options)
    return model


def small(policy, *hidden):
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(16, "tanh", name="first"), *hidden, layers.Dense(16), layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *stack])
    model.compile(kerasmp.wrap(SGD(0.05), policy=policy) if policy else SGD(0.05), "mse")
    return model


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_the_step_is_float16_and_all_else_is_float32(mode):
    model, seen = witnessed(**mode), []
    look = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(numpy(model(X)).mean())
    )
    logs = fit(model, X, ZEROS, look, validation_data=(X, ZEROS))
    assert (logs["loss"], logs["val_loss"], seen) == ([0], [1], [1])
    assert model.evaluate(X, ZEROS, verbose=0) == model.predict(X, verbose=0).mean() == 1
    assert model.get_layer("witness").compute_dtype == "float32"


def test_train_on_batch_has_the_plan_too():
    assert witnessed().train_on_batch(X, ZEROS) == 0


@pytest.mark.backends("tensorflow", "torch")
def test_a_loop_that_calls_train_step_itself_has_the_plan():
    batch = ops.convert_to_tensor(X), ops.convert_to_tensor(ZEROS)
    assert float(witnessed().train_step(batch)["loss"]) == 0


@pytest.mark.backends("tensorflow")
def test_each_replica_has_the_plan(strategy):
    with strategy.scope():
        model = witnessed()
    logs = fit(model, X, ZEROS, validation_data=(X, ZEROS))
    assert (logs["loss"], logs["val_loss"]) == ([0], [1])


@pytest.mark.backends("tensorflow", "jax")
def test_a_function_that_the_user_has_compiled_keeps_no_trace_of_the_step():
    if BACKEND == "jax":
        from jax import jit
    else:
        from tensorflow import function as jit

    class Compiled(keras.Layer):
        def __init__(self):
            super().__init__()
            self.inner = Witness()
            self.inner.build((None, 4))
            self.function = jit(lambda x: ops.cast(self.inner(x), "float32"))

        def call(self, x):
            return self.function(x)

    model = witnessed(witness=Compiled())
    assert model.test_on_batch(X, ZEROS) == 1
    assert fit(model, X, ZEROS, batch_size=32)["loss"] == [0]
    assert model.predict(X, verbose=0).mean() == 1


def test_the_latest_compile_decides_the_policy():
    model = witnessed()
    for optimizer, loss in [
        (unguarded("mixed_bfloat16"), 1),
        (unguarded("mixed_float16"), 0),
        (unguarded(None), 1),
        (unguarded("mixed_float16"), 0),
        (SGD(0.0), 1),
    ]:
        model.compile(optimizer, "mae")
        assert fit(model, X[:8], ZEROS[:8])["loss"] == [loss]


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "float32"])
def test_a_policy_overrides_layers_in_another_format_for_the_step_alone(policy):
    model = witnessed(policy, Witness(dtype="mixed_float16"))
    logs = fit(model, X, ZEROS, validation_data=(X, ZEROS))
    assert (logs["loss"], logs["val_loss"]) == ([1], [0])


def test_weights_in_the_other_format_are_refused():
    model = kerasmp.convert(small(None), "float16")
    with pytest.raises(ValueError, match=r"stores weights in float16.*policy='mixed_bfloat16'"):
        model.compile(kerasmp.wrap("sgd", policy="mixed_bfloat16"), "mse")


def test_another_thread_sees_float32_during_the_step_and_during_the_checks():
    own, others = set(), set()

    def note(x):
        own.add(model.get_layer("first").compute_dtype)
        with ThreadPoolExecutor(1) as pool:
            others.add(pool.submit(lambda: model.get_layer("first").compute_dtype).result())
        return x

    model = small(None, layers.Lambda(note, lambda shape: shape))
    model.compile(kerasmp.wrap("sgd", policy="mixed_float16"), "mse")
    fit(model, X, Y)
    assert (own, others) == ({"float16", "float32"}, {"float32"})


def test_models_that_share_a_layer_each_train_in_their_own_dtype():
    ours = witnessed()
    shared = ours.get_layer("witness")
    stock, other = witnessed(witness=shared), witnessed("mixed_bfloat16", shared)
    stock.compile(SGD(0.0), "mae")
    losses = [fit(model, X, ZEROS)["loss"][0] for model in (ours, stock, other, ours)]
    assert losses == [0, 1, 1, 0]


def test_a_model_with_its_own_step_trains_in_16_bits_and_keeps_float32_parts():
    def run(optimizer):
        keras.utils.set_random_seed(0)
        (model := own_steps.VAE()).compile(optimizer)
        return model, fit(model, X, None, epochs=2)["own_loss"]

    model, found = run(kerasmp.wrap(SGD(0.05), policy="mixed_float16"))
    expected = run(SGD(0.05))[1]
    assert found != expected
    assert_close([found], [expected], 0.01)
    assert {layer.compute_dtype for layer in model.encoder.layers} == {"float32"}


@pytest.fixture
def backward_in_a_thread(monkeypatch):
    """On CUDA, PyTorch's backward pass runs in a thread that has no state of the caller's."""
    import torch
    from torch.utils import _python_dispatch as dispatch

    run, threads = torch.autograd._engine_run_backward, []

    def elsewhere(*args, **kwargs):
        if threading.current_thread() in threads:
            return run(*args, **kwargs)
        modes = dispatch._get_current_dispatch_mode_stack()

        def with_the_modes():
            threads.append(threading.current_thread())
            for mode in modes:
                dispatch._push_mode(mode)
            try:
                return run(*args, **kwargs)
            finally:
                for _ in modes:
                    dispatch._pop_mode()

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(with_the_modes).result()

    monkeypatch.setattr(torch.autograd, "_engine_run_backward", elsewhere)
    return threads


def savings_keep_the_steps_results():
    def run(saves):
        keras.utils.set_random_seed(0)
        stack = [layers.Dense(16, "tanh", name="a"), layers.Dropout(0.2), layers.Dense(16)]
        block = keras.Sequential([keras.Input((4,)), *stack], name="block")
        model = keras.Sequential([keras.Input((4,)), block, layers.Dense(64)])
        stack[0].enable_lora(2)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(kerasmp.wrap(SGD(0.5), policy="mixed_float16"), loss)
        if saves:
            kerasmp.chunk_loss(kerasmp.recompute(model, [block]), 4)
        fit(model, X, np.arange(32))
        assert dtypes_in_step(model)["block/a"] == "float16"
        assert model.optimizer.guard.incidents == []
        return model.get_weights()

    # A second run in float32 would move the weights by 1e-4 or more.
    assert_close(run(True), run(False), 2e-5 if BACKEND == "torch" else 1e-3)


def test_recompute_chunk_loss_and_lora_run_under_the_plan():
    savings_keep_the_steps_results()


@pytest.mark.backends("torch")
def test_a_second_run_in_the_backward_passs_own_thread_has_the_plan(backward_in_a_thread):
    savings_keep_the_steps_results()
    assert backward_in_a_thread


def test_saved_and_pickled_models_are_float32_and_train_on_in_16_bits(tmp_path):
    model = witnessed()
    fit(model, X, ZEROS, keras.callbacks.ModelCheckpoint(tmp_path / "m.keras"))
    plain = keras.saving.load_model(tmp_path / "m.keras", compile=False)
    assert {layer.dtype_policy.name for layer in plain.layers} == {"float32"}
    for again in keras.saving.load_model(tmp_path / "m.keras"), pickle.loads(pickle.dumps(model)):
        logs = fit(again, X, ZEROS, validation_data=(X, ZEROS))
        assert (logs["loss"], logs["val_loss"]) == ([0], [1])


def cured():
    fit(model := make_fixtures.one_line_job(), *make_fixtures.loud_rows())
    assert [each.layer for each in model.optimizer.guard.incidents] == ["loud"]
    return model


def assert_has_the_cure(model):
    """It trains on the rows that overflowed without any incident."""
    losses = fit(model, *make_fixtures.loud_rows())["loss"]
    assert model.optimizer.guard.incidents == []
    dtypes = dtypes_in_step(model)
    assert (dtypes["loud"], dtypes["hidden"]) == ("float32", "float16")
    return losses


def test_a_cure_outlasts_a_file_and_another_compile(tmp_path):
    (model := cured()).save(tmp_path / "m.keras")
    model.optimizer.guard.incidents.clear()
    again = keras.saving.load_model(tmp_path / "m.keras")
    assert assert_has_the_cure(again) == assert_has_the_cure(model)
    model.compile(kerasmp.wrap("adam", policy="mixed_float16", loss_scale=64), "mse")
    assert_has_the_cure(model)


def test_a_steps_cure_reaches_a_converted_model_through_its_weights(tmp_path):
    (model := cured()).save_weights(tmp_path / "m.weights.h5")
    again = kerasmp.convert(make_fixtures.one_line_job(), "mixed_float16")
    again.optimizer.build(again.trainable_weights)
    again.load_weights(tmp_path / "m.weights.h5")
    x = make_fixtures.loud_rows()[0]
    assert_close([again(x)], [model(x)], 0.01)


@pytest.mark.parametrize("suffix", ["keras", "weights.h5"])
def test_a_released_file_of_the_one_line_opens_with_its_cure(suffix):
    path, expected = FIXTURES / f"v1_one_line.{suffix}", released()
    if suffix == "keras":
        model = keras.saving.load_model(path)
    else:
        model = make_fixtures.one_line_job()
        model.optimizer.build(model.trainable_weights)
        model.load_weights(path)
    assert make_fixtures.fingerprint(model) == pytest.approx(expected["saved"], rel=1e-12)
    assert_close([assert_has_the_cure(model)], [expected["loss_later"]], 2e-3)


def test_a_released_backup_of_the_one_line_resumes_with_its_cure(tmp_path):
    shutil.copy(FIXTURES / "v1_one_line.backup", tmp_path / "a.backup")
    model, watch = make_fixtures.one_line_job(), Disconnect()
    backup = kerasmp.BackupAndRestore(tmp_path, 4)
    losses = fit(model, *make_fixtures.loud_rows(), backup, watch, epochs=4)["loss"]
    assert watch.places[0] == (2, 4)
    assert [each.step for each in model.optimizer.guard.incidents] == [2]
    assert_close([losses[-2:]], [released()["loss"][-2:]], 2e-3)
    assert model.get_layer("hidden").compute_dtype == "float32"


def released():
    return json.loads((FIXTURES / "v1_one_line.json").read_text())


@pytest.mark.slow_on("tensorflow", "jax")
def test_a_run_that_was_cured_resumes_with_an_unbroken_runs_bits(tmp_path):
    def run(folder, *callbacks):
        model, backup = make_fixtures.one_line_job(), kerasmp.BackupAndRestore(folder, 4)
        fit(model, *make_fixtures.loud_rows(), backup, *callbacks, epochs=3)
        return model.weights

    with pytest.raises(ConnectionError):
        run(tmp_path / "cut", Disconnect(13))
    assert_same(run(tmp_path / "cut"), run(tmp_path / "whole"))


def test_validation_on_inputs_beyond_float16_has_float32s_loss():
    def run(policy):
        return fit(small(policy), X, Y, validation_data=(X * 1e6, Y))["val_loss"]

    assert_close([run("mixed_float16")], [run(None)], 0.02)


def test_attention_that_demands_the_flash_kernel_runs_in_float32_too(monkeypatch, capsys):
    """No CPU has that kernel, so one stands in that raises for float32 as the real one does."""
    demanded = []
    module = getattr(keras.src.backend, "ops", keras.src.backend).nn
    attention = module.dot_product_attention

    def with_flash(query, *args, flash_attention=None, **kwargs):
        if flash_attention:
            if not formats.is_16_bit(query.dtype):
                raise ValueError("Flash attention takes only 16 bits.")
            demanded.append(True)
        return attention(query, *args, **kwargs)

    monkeypatch.setattr(module, "dot_product_attention", with_flash)
    x = keras.Input((2, 2))
    attended = layers.MultiHeadAttention(2, 4, flash_attention=True)(x, x)
    model = keras.Model(x, layers.Dense(1)(layers.Flatten()(attended)))
    model.compile(kerasmp.wrap("sgd", policy="mixed_bfloat16"), "mse")
    rows = X.reshape(-1, 2, 2)
    assert np.isfinite(fit(model, rows, Y, validation_data=(rows, Y))["val_loss"]).all()
    assert (bool(demanded), capsys.readouterr().out) == (True, "")
