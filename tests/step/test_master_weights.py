import keras
import numpy as np
import pytest
from keras import ops

import kerasmp
from tests.helpers import (
    HAS_MUON,
    assert_close,
    assert_same,
    compiled,
    compiled_feed,
    feed,
    fit,
    gradients_of,
    make_gradients,
    make_variables,
    mlp,
    regression,
    tensor,
    values,
)

SGD = keras.optimizers.SGD


def one_layer(regularizer, optimizer):
    kerasmp.set_global_policy("float16")
    small = keras.initializers.Constant(1e-4)
    layer = keras.layers.Dense(
        3, use_bias=False, kernel_initializer=small, kernel_regularizer=regularizer
    )
    model = keras.Sequential([keras.Input((2,)), layer])
    model.compile(kerasmp.wrap(optimizer), "mse")
    return model


def test_a_penalty_too_small_for_float16_reaches_the_master_once():
    model = one_layer(kerasmp.Float32Regularizer(keras.regularizers.L2(5e-5)), SGD(1000.0))
    start = float(model.weights[0].numpy()[0, 0])
    fit(model, np.zeros((1, 2)), np.zeros((1, 3)))
    gradient = (start - model.optimizer.master(model.weights[0]).numpy()) / 1000
    np.testing.assert_allclose(gradient, 1e-8, rtol=0, atol=1e-11)


def test_an_activity_penalty_trains_and_survives_saving(tmp_path):
    def trained(policy, regularizer):
        keras.utils.set_random_seed(0)
        layer = keras.layers.Dense(1, activity_regularizer=regularizer, dtype=policy)
        model = keras.Sequential([keras.Input((4,)), layer])
        model.compile(kerasmp.wrap(SGD(0.1), loss_scale=128), "mse")
        fit(model, *regression())
        return model

    model = trained("mixed_float16", kerasmp.Float32Regularizer("l2"))
    assert_close(model.weights, trained("float32", "l2").weights, 2e-3)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert loaded.evaluate(*regression(), verbose=0) == model.evaluate(*regression(), verbose=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_updates_below_the_last_bit_add_up(form, dtype):
    weight, optimizer = keras.Variable(tensor([1.0], dtype)), kerasmp.wrap(SGD(1e-5))
    expected, step = np.float32(1), compiled_feed(optimizer, [weight])
    for _ in range(400):
        step([ops.ones(1)])
        expected -= np.float32(1e-5)
    assert_same([optimizer.master(weight), weight], [[expected], tensor([expected], dtype)])
    assert weight.numpy() < 1


def test_least_squares_in_pure_float16_reaches_the_exact_solution():
    rng = np.random.default_rng(0)
    a = np.linalg.qr(rng.normal(size=(10, 10)))[0] * np.linspace(0.5, 3, 10)
    a, b = a.astype("float16"), rng.normal(size=(10, 1)).astype("float16")
    x = keras.Variable("zeros", (10, 1), "float16")
    optimizer = kerasmp.wrap(keras.optimizers.Adam(0.05))

    def step():
        error = lambda: ops.matmul(tensor(a, "float16"), x) - tensor(b, "float16")  # noqa: E731
        grads = gradients_of(lambda: optimizer.scale_loss(ops.mean(ops.square(error()))), [x])
        optimizer.apply(grads, [x])

    train = compiled(step, optimizer, [x])
    for _ in range(3000):
        train()
    exact = np.linalg.solve(a.astype("float64"), b.astype("float64"))
    np.testing.assert_allclose(x.numpy(), exact, rtol=0, atol=0.01)


def test_write_back_saturates(form):
    weight, optimizer = keras.Variable([6e4, -6e4], dtype="float16"), kerasmp.wrap(SGD(1e4))
    for _ in range(2):
        feed(optimizer, [tensor([-1.0, 1.0])], [weight])
    assert_same([weight, optimizer.master(weight)], [[65504, -65504], [8e4, -8e4]])


@pytest.mark.parametrize("pattern", ["w2", "w2$", "w2:0"])  # Keras versions match other names.
@pytest.mark.parametrize("name", ["AdamW", "Lion", *["Muon"] * HAS_MUON])
def test_decay_its_exclusions_and_constraints_act_on_the_master(name, pattern):
    cls = getattr(keras.optimizers, name)
    ours = make_variables(dtype="float16")
    theirs = [keras.Variable(ops.cast(v, "float32"), name=v.name) for v in ours]
    optimizers = kerasmp.wrap(cls(1e-3, weight_decay=0.1)), cls(1e-3, weight_decay=0.1)
    for optimizer, weights in zip(optimizers, (ours, theirs), strict=True):
        weights[0].constraint = keras.constraints.MaxNorm(1.0)
        optimizer.exclude_from_weight_decay([weights[1]], [pattern])
        for grads in make_gradients(3):
            feed(optimizer, grads, weights)
    assert_close(map(optimizers[0].master, ours), theirs)
    assert {v.dtype for v in optimizers[0].inner_optimizer.variables[1:]} == {"float32"}
    assert optimizers[0].master(theirs[0]) is theirs[0]


@pytest.mark.parametrize("how", ["set_weights", "load_weights"])
def test_a_stale_master_never_overwrites_new_weights(form, how, tmp_path):
    kerasmp.set_global_policy("float16")
    donor, model = mlp(), mlp(kerasmp.wrap(SGD(0.1), loss_scale=64))
    fit(model, *regression())
    if how == "set_weights":
        model.set_weights(donor.get_weights())
    else:
        donor.save_weights(tmp_path / "w.weights.h5")
        with pytest.warns(UserWarning, match="no optimizer state"):
            model.load_weights(tmp_path / "w.weights.h5")
    model.optimizer.learning_rate = 0.0
    fit(model, *regression())
    assert_same(model.weights, donor.weights)


def test_early_stopping_restores_the_best_weights_for_good():
    kerasmp.set_global_policy("float16")
    model, seen = mlp(kerasmp.wrap(SGD(0.05), loss_scale=64)), []
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(values(model.weights))
    )
    stop = keras.callbacks.EarlyStopping("loss", mode="max", patience=2, restore_best_weights=True)
    fit(model, *regression(), note, stop, epochs=5)
    assert_same(model.weights, seen[0])
    assert_close(map(model.optimizer.master, model.weights), seen[0], 1e-3)


def test_wrapping_the_inner_optimizer_again_keeps_its_masters():
    weight, first = keras.Variable([1.0], dtype="float16"), kerasmp.wrap(SGD(1e-5))
    feed(first, [ops.ones(1)], [weight])
    second = kerasmp.wrap(first.inner_optimizer, loss_scale=2)
    feed(second, [ops.ones(1)], [weight])
    assert_close([second.master(weight)], [[1 - 2e-5]], 1e-7)


def test_an_optimizer_with_16_bit_slots_is_refused():
    adam = keras.optimizers.Adam()
    adam.build(make_variables(dtype="float16"))
    with pytest.raises(ValueError, match="Wrap an unbuilt one"):
        kerasmp.wrap(adam)


def test_a_pure_policy_keeps_every_digit_through_wrap_and_a_second_compile():
    def trained(policy):
        model = mlp()
        for _ in range(2):
            model.compile(kerasmp.wrap(SGD(1e-5), policy=policy), "mse")
            fit(model, *regression(16))
        model.compile(kerasmp.wrap("adam", policy=policy), "mse")
        return values(kerasmp.convert(model, "float32").weights)[0] - values(mlp().weights)[0]

    found, right = trained("bfloat16"), trained("float32")
    assert np.linalg.norm(found - right) < 0.05 * np.linalg.norm(right)


def test_weights_that_are_set_between_two_optimizers_win_over_the_old_masters():
    model = mlp(kerasmp.wrap("sgd", policy="bfloat16"))
    fit(model, *regression(8))
    model.compile(kerasmp.wrap("sgd", policy="bfloat16"), "mse")
    model.set_weights(ones := [np.ones(weight.shape) for weight in model.weights])
    assert_same(kerasmp.convert(model, "float32").weights, ones)
