import keras
import numpy as np
import pytest
from keras import ops

import kerasmp
from tests.helpers import (
    assert_close,
    assert_same,
    feed,
    fit,
    mlp,
    regression,
    tensor,
    values,
)


def averaging(**options):
    return keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.9, **options)


@pytest.mark.parametrize("warmup", [False, True])
@pytest.mark.parametrize("window", [None, 2])
def test_the_average_moves_once_an_update(form, window, warmup):
    weight = keras.Variable([0.0])
    optimizer = kerasmp.wrap(averaging(gradient_accumulation_steps=window), ema_warmup=warmup)
    average = 0.0
    for n in range(5):
        for _ in range(window or 1):
            feed(optimizer, [ops.ones(1)], [weight])
        momentum = 0 if n == 0 else min(0.9, (1 + n) / (10 + n)) if warmup else 0.9
        average = momentum * average + (1 - momentum) * -0.1 * (n + 1)
    with optimizer.ema_weights():
        assert_close([weight], [[average]])
    assert_close([weight], [[-0.5]])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_trained_weights_come_back_exactly_even_after_an_exception(form, dtype):
    weight, optimizer = keras.Variable([1.0], dtype=dtype), kerasmp.wrap(averaging())
    optimizer.build([weight])
    weight.assign([2.0])
    with optimizer.ema_weights():
        assert weight.numpy() == 2
    optimizer.finalize_variable_values([weight])
    assert weight.numpy() == 2
    for _ in range(3):
        feed(optimizer, [tensor([1.234])], [weight])
    before = values([weight, optimizer.master(weight)])
    with pytest.raises(KeyError), optimizer.ema_weights():
        assert weight.numpy() > before[0]
        raise KeyError
    assert_same([weight, optimizer.master(weight)], before)


@pytest.mark.parametrize(("policy", "tolerance"), [("float32", 1e-6), ("float16", 3e-3)])
def test_fit_ends_on_the_averages_as_keras_does(policy, tolerance):
    bare, plain = mlp(averaging()), mlp(keras.optimizers.SGD(0.1))
    start = bare.get_weights()
    kerasmp.set_global_policy(policy)
    model = mlp(kerasmp.wrap(averaging(), loss_scale=64))
    model.set_weights(start)
    for each in (bare, plain, model):
        fit(each, *regression())
    assert_close(model.weights, bare.weights, tolerance)
    assert np.abs(plain.get_weights()[0] - bare.get_weights()[0]).max() > 0.01


def test_swap_ema_weights_works_on_float32_variables():
    x, y = regression()
    logs = [
        fit(mlp(o), x, y, keras.callbacks.SwapEMAWeights(), validation_data=(x, y), epochs=2)
        for o in (kerasmp.wrap(averaging()), averaging())
    ]
    assert_close(logs[0]["val_loss"], logs[1]["val_loss"], 1e-5)


def test_outside_fit_swap_ema_weights_is_refused_with_masters():
    kerasmp.set_global_policy("bfloat16")
    fit(model := mlp(kerasmp.wrap(averaging())), *regression(8))
    swap = keras.callbacks.SwapEMAWeights()
    swap.set_model(model)
    with pytest.raises(ValueError, match="ema_weights"):
        swap.on_test_begin()


def test_ema_weights_without_an_ema_says_what_to_do():
    with pytest.raises(ValueError, match="use_ema=True"), kerasmp.wrap("sgd").ema_weights():
        pass
