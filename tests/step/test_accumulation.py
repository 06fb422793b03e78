import keras
import numpy as np
import pytest
from keras import ops

import kerasmp
from tests.helpers import (
    BACKEND,
    assert_close,
    compiled,
    feed,
    fit,
    make_gradients,
    make_variables,
    mlp,
    regression,
    tensor,
)

SGD, Adam = keras.optimizers.SGD, keras.optimizers.Adam


@pytest.mark.parametrize(
    ("clipping", "jit_compile"),
    [({}, "auto"), ({"global_clipnorm": 0.05}, BACKEND != "torch")],
    ids=str,
)
def test_four_micro_batches_of_8_are_one_batch_of_32(form, clipping, jit_compile):
    scaler = kerasmp.DynamicScaler(4, growth_steps=3)  # It changes inside the windows.
    inner = SGD(0.1, momentum=0.9, gradient_accumulation_steps=4, **clipping)
    model = mlp(kerasmp.wrap(inner, loss_scale=scaler), jit_compile=jit_compile)
    whole = mlp(kerasmp.wrap(SGD(0.1, momentum=0.9, **clipping)))
    fit(model, *regression(96), batch_size=8)
    fit(whole, *regression(96), batch_size=32)
    assert_close(
        [scaler.grad_norm, *model.weights], [whole.optimizer.scaler.grad_norm, *whole.weights]
    )
    assert (int(scaler.steps), int(model.optimizer.iterations), float(scaler.scale)) == (12, 3, 64)


def test_a_bad_micro_batch_is_dropped_and_the_norm_holds_between_windows(form):
    weight = keras.Variable([0.0])
    optimizer, seen = kerasmp.wrap(SGD(1.0, gradient_accumulation_steps=2)), []
    for grad in [1.0, np.inf, 3.0, np.nan, 10.0, 20.0]:
        feed(optimizer, [tensor([grad])], [weight])
        seen.append((weight.numpy()[0], float(optimizer.scaler.grad_norm)))
    expected = [(0, 0), (0, np.nan), (-2, 2), (-2, np.nan), (-2, 2), (-17, 15)]
    np.testing.assert_array_equal(seen, expected)


@pytest.mark.parametrize("traced", [False, True])
def test_flush_applies_the_average_so_far_and_starts_a_new_window(form, traced):
    ours, theirs, steps = make_variables(), make_variables(), make_gradients(5)
    optimizer, bare = kerasmp.wrap(Adam(0.1, gradient_accumulation_steps=3)), Adam(0.1)
    optimizer.flush()
    flush = compiled(optimizer.flush, optimizer, ours) if traced else optimizer.flush
    for window in (steps[:2], steps[2:]):
        for grads in window:
            feed(optimizer, grads, ours)
        flush()
        flush()
        bare.apply([sum(grads) / len(window) for grads in zip(*window, strict=True)], theirs)
        assert_close(ours, theirs)
    assert (int(optimizer.iterations), int(optimizer.scaler.steps)) == (2, 5)


def test_constraints_hold_from_the_first_micro_batch_as_in_keras(form):
    results = []
    for wrap in (kerasmp.wrap, lambda optimizer: optimizer):
        weights, optimizer = make_variables(), wrap(SGD(0.5, gradient_accumulation_steps=2))
        weights[0].constraint = keras.constraints.NonNeg()
        for grads in make_gradients(2):
            feed(optimizer, grads, weights)
        results.append(weights)
    assert_close(*results)


def test_a_window_set_after_building_is_refused():
    weight, optimizer = keras.Variable([0.0]), kerasmp.wrap("sgd")
    optimizer.build([weight])
    optimizer.gradient_accumulation_steps = 2
    with pytest.raises(ValueError, match="before the optimizer is built"):
        feed(optimizer, [ops.ones(1)], [weight])
