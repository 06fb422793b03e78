"""What follows from `compile(optimizer=wrap(...))`, and what does not."""

import copy
import gc
import inspect
import json
import pickle
import weakref
import zipfile

import keras
import numpy as np
import pytest
from keras import layers

import kerasmp
from kerasmp._keras.trainer import own_fit
from tests.helpers import assert_close, assert_same, fit, mlp, python, regression

STOCK_RUN = """
import sys, keras, numpy as np
if sys.argv[1] == "with":
    import kerasmp
    kerasmp.wrap("adam")
keras.utils.set_random_seed(0)
keras.config.set_dtype_policy("mixed_bfloat16")
stack = [keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dense(1, "sigmoid")]
model = keras.Sequential([keras.Input((4,)), *stack])
model.compile("adam", "mse")
x = np.random.default_rng(0).normal(size=(32, 4))
print(model.fit(x, x[:, 0], batch_size=8, verbose=0).history)
print([weight.tolist() for weight in model.get_weights()], sorted(vars(model)))
print(model.fit(x * np.nan, x[:, 0], verbose=0).history, stack[-1].compute_dtype)
"""


@pytest.mark.process
@pytest.mark.slow_on("tensorflow", "jax")
def test_a_model_with_a_stock_optimizer_trains_exactly_as_without_kerasmp():
    ours, stock = (python("-c", STOCK_RUN, way) for way in ("with", "without"))
    assert "{'loss': [nan]} bfloat16" in stock.stdout
    assert ours.stdout == stock.stdout


def test_the_hooked_methods_keep_keras_s_signatures_and_docstrings():
    model = mlp(kerasmp.wrap("sgd"))
    assert keras.Model.fit is not own_fit()
    for name in ("fit", "compile", "evaluate", "predict", "train_on_batch"):
        ours, stock = getattr(model, name), getattr(super(keras.Model, model), name)
        assert (inspect.signature(ours), ours.__doc__) == (inspect.signature(stock), stock.__doc__)


def test_the_optimizer_does_not_keep_its_model_alive():
    kerasmp.set_global_policy("mixed_bfloat16")
    model = mlp(optimizer := kerasmp.wrap("adam"), norm=True)
    fit(model, *regression(16))
    gone = weakref.ref(model)
    del model
    keras.backend.clear_session()
    gc.collect()
    assert gone() is None
    assert optimizer.guard.incidents == []


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_trained_model_trains_on_alone_and_under_the_guard(duplicate):
    kerasmp.set_global_policy("mixed_bfloat16")
    (x, y), model = regression(16), mlp(kerasmp.wrap("adam"), norm=True)
    fit(model, x, y)
    before, twin = model.get_weights(), duplicate(model)
    x[3] = np.nan
    fit(twin, x, y)
    assert_same(model.weights, before)
    assert [(i.step, i.kind) for i in twin.optimizer.guard.incidents] == [(2, "data")]
    assert keras.models.clone_model(model).layers[-1].compute_dtype == "float32"


def test_guard_false_leaves_the_guard_out_and_a_given_guard_takes_its_place():
    x, y = regression(16)
    x[3] = np.nan
    plain, given = mlp(kerasmp.wrap("sgd", guard=False), norm=True), mlp(kerasmp.wrap("sgd"))
    assert np.isnan(fit(plain, x, y)["loss"]) and plain.optimizer.guard is None
    fit(given, x, y, guard := kerasmp.NumericsGuard(patience=5))
    assert given.optimizer.guard is guard and len(guard.incidents) == 1


def test_train_on_batch_undoes_a_bad_batch_and_still_returns_its_loss():
    (x, y), (ours, clean) = regression(8), (mlp(kerasmp.wrap("adam"), norm=True) for _ in "ab")
    ours.train_on_batch(x, y)
    assert np.isnan(ours.train_on_batch(x * np.nan, y))
    clean.train_on_batch(x, y)
    assert ours.train_on_batch(x, y) == clean.train_on_batch(x, y)
    assert_same(ours.weights, clean.weights)


def test_a_policy_that_was_set_after_the_model_was_built_is_pointed_out_at_compile():
    model = mlp()
    kerasmp.set_global_policy("mixed_float16")
    with pytest.warns(UserWarning, match=r"convert\(model, .mixed_float16.\)"):
        model.compile(kerasmp.wrap("adam"), "mse")


@pytest.mark.parametrize("policy", ["float16", "bfloat16"])
def test_plain_regularizers_are_computed_in_float32_and_saved_as_themselves(policy, tmp_path):
    kerasmp.set_global_policy(policy)
    start = keras.initializers.Constant(300.0)
    options = {"kernel_regularizer": "l2", "activity_regularizer": "l2", "use_bias": False}
    layer = layers.Dense(2, kernel_initializer=start, **options)
    model = keras.Sequential(
        [keras.Input((2,)), layer, layers.Dense(1, kernel_initializer="zeros")]
    )
    model.compile(kerasmp.wrap(keras.optimizers.SGD(0.0)), "mse")
    loss = fit(model, np.float32([[1, 0]]), np.zeros((1, 1)))["loss"]
    assert (layer.kernel.dtype, loss) == (policy, [pytest.approx(0.01 * (4 + 2) * 300**2)])
    model.save(tmp_path / "m.keras")
    config = json.loads(zipfile.ZipFile(tmp_path / "m.keras").read("config.json"))["config"]
    assert "kerasmp" not in json.dumps(config) and '"L2"' in json.dumps(config)


@pytest.mark.parametrize("swap_on_epoch", [False, True])
def test_swap_ema_weights_on_16_bit_weights_follows_stock_keras_in_float32(swap_on_epoch):
    def run(policy, wrap):
        kerasmp.set_global_policy(policy)
        first = layers.Dense(1, kernel_initializer="zeros")
        last = layers.Dense(1, kernel_initializer="ones", trainable=False)
        model = keras.Sequential([keras.Input((2,)), first, last])
        model.compile(wrap(keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.9)), "mse")
        x, y, swap = np.ones((8, 2)), np.ones(8), keras.callbacks.SwapEMAWeights(swap_on_epoch)
        logs = fit(model, x, y, swap, batch_size=2, epochs=2, validation_data=(x, y))
        assert first.kernel.dtype == policy
        return [logs["loss"], logs["val_loss"], first.kernel]

    assert_close(run("float16", kerasmp.wrap), run("float32", lambda stock: stock), 2e-3)


def test_a_converted_model_that_is_thawed_and_compiled_with_plain_adam_moves_as_in_float32():
    def movement(policy):
        model = mlp()
        model.layers[0].trainable = False
        model.compile("adam", "mse")
        kerasmp.convert(model, policy, cast_frozen=policy != "float32")
        before = model.get_weights()[0].astype("float32")
        model.layers[0].trainable = True
        model.compile(keras.optimizers.Adam(2e-4), "mse")
        fit(model, *regression(), epochs=8)
        return np.abs(model.get_weights()[0].astype("float32") - before).mean()

    assert movement("mixed_bfloat16") == pytest.approx(movement("float32"), rel=0.1)


def test_the_methods_of_a_served_model_pickle_as_stock_ones_do():
    model, (x, _) = mlp(kerasmp.wrap("sgd", policy="mixed_float16")), regression(8)
    predict, on_batch = pickle.loads(pickle.dumps([model.predict, model.predict_on_batch]))
    np.testing.assert_array_equal(predict(x, verbose=0), model.predict(x, verbose=0))
    np.testing.assert_array_equal(on_batch(x), model.predict_on_batch(x))
