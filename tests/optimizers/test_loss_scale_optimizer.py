"""The wrapper as users call it: in `fit`, in their own loops, and in place of stock Keras's."""

import keras
import numpy as np
import pytest
from keras import ops

import kerasmp
from tests.helpers import (
    BACKEND,
    MODES,
    assert_close,
    assert_same,
    feed,
    fit,
    mlp,
    numpy,
    regression,
    tensor,
    values,
)
from tests.step.references import descend

SGD, Adam, Stock = keras.optimizers.SGD, keras.optimizers.Adam, keras.optimizers.LossScaleOptimizer


@pytest.mark.parametrize(
    "mode",
    MODES,
    ids=str,
)
def test_fit_follows_float32_in_every_mode(mode):
    x, y = regression()
    reference = mlp(Adam(0.01, global_clipnorm=0.1))
    fit(reference, x, y, epochs=2)
    exact = mlp(kerasmp.wrap(Adam(0.01, global_clipnorm=0.1)), **mode)
    fit(exact, x, y, epochs=2)
    assert_close(exact.weights, reference.weights, 1e-5)
    policy = kerasmp.set_global_policy(kerasmp.Policy(loss_scale=kerasmp.DynamicScaler(1024)))
    mixed = mlp(kerasmp.wrap(Adam(0.01, global_clipnorm=0.1)), **mode)
    fit(mixed, x, y, epochs=2)
    assert_close(mixed.weights, reference.weights, 3e-3)
    assert policy.scaler is mixed.optimizer.scaler
    assert int(policy.scaler.steps) == 16


@pytest.mark.parametrize("mode", MODES[-2:], ids=str)
def test_fit_follows_float32_in_the_accelerator_form(selecting, mode):
    test_fit_follows_float32_in_every_mode(mode)


@pytest.mark.parametrize(
    "callback",
    [
        lambda: keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
        lambda: keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=0, min_delta=10),
    ],
)
def test_learning_rate_callbacks_and_frozen_layers_work(callback):
    models = [mlp(), mlp()]
    for model, optimizer in zip(models, [kerasmp.wrap(SGD(0.1)), SGD(0.1)], strict=True):
        model.layers[0].trainable = False
        model.compile(optimizer, "mse")
        fit(model, *regression(), callback(), epochs=3)
    assert float(models[0].optimizer.learning_rate.numpy()) < 0.03
    assert_close(models[0].weights, models[1].weights)


@pytest.mark.parametrize("jit_compile", [False, True] if BACKEND == "tensorflow" else ["auto"])
def test_an_embedding_trains_in_fit(jit_compile):
    ids, y = np.arange(32).reshape(16, 2) % 7, regression(16)[1]
    models = []
    for optimizer in (kerasmp.wrap(SGD(0.5)), SGD(0.5)):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Embedding(9, 3), keras.layers.Flatten(), keras.layers.Dense(1)]
        models.append(keras.Sequential([keras.Input((2,), dtype="int32"), *layers]))
        models[-1].compile(optimizer, "mse", jit_compile=jit_compile)
        fit(models[-1], ids, y)
    assert_close(models[0].weights, models[1].weights)


@pytest.mark.parametrize("call", ["apply", "unscale"])
def test_a_loop_that_forgets_scale_loss_gets_an_error_before_anything_changes(call):
    weight, optimizer = keras.Variable(0.0), kerasmp.wrap("sgd")
    with pytest.raises(ValueError, match="`scale_loss` was never called"):
        getattr(optimizer, call)([ops.ones(())], *[[weight]] * (call == "apply"))
    assert (float(weight.numpy()), int(optimizer.scaler.steps)) == (0, 0)


@pytest.mark.parametrize("way", ["scaler", "dynamic_scale", "scaled=True", "scaled=False"])
def test_a_loop_that_scales_by_hand_or_says_what_its_gradients_are_needs_no_scale_loss(way):
    weight, optimizer = keras.Variable(0.0), kerasmp.wrap(SGD(1.0), loss_scale="dynamic")
    grad, options = {
        "scaler": lambda: (float(optimizer.scaler.scale), {}),
        "dynamic_scale": lambda: (float(optimizer.dynamic_scale.numpy()), {}),
        "scaled=True": lambda: (2.0**15, {"scaled": True}),
        "scaled=False": lambda: (1.0, {"scaled": False}),
    }[way]()
    optimizer.apply([ops.full((), grad)], [weight], **options)
    assert float(weight.numpy()) == -1


def test_unscale_has_no_side_effect_and_edited_gradients_go_back_unscaled():
    weight, optimizer = keras.Variable(0.0), kerasmp.wrap(SGD(1.0), loss_scale=4)
    optimizer.scale_loss(1.0)
    grads = optimizer.unscale([tensor(8.0, "float16"), None])
    assert (float(grads[0]), numpy(grads[0]).dtype, grads[1]) == (2, np.float32, None)
    optimizer.apply([tensor(8.0)], [weight])
    optimizer.apply([grads[0] + 1], [weight], scaled=False)
    assert weight.numpy() == -5


def test_a_float16_loss_is_scaled_in_float32():
    assert float(kerasmp.wrap("sgd").scale_loss(tensor(4.0, "float16"))) == 2**17


def test_two_optimizers_keep_a_tiny_gradient_and_two_scales():
    kerasmp.set_global_policy("mixed_float16")
    first, second = kerasmp.wrap(SGD(1.0)), kerasmp.wrap(SGD(1.0))
    a, b = keras.Variable(0.0), keras.Variable(0.0)
    through_float16 = lambda w: ops.cast(ops.cast(w, "float16"), "float32")  # noqa: E731
    descend(first, a, lambda w: through_float16(w) * 1e-8)
    descend(second, b, lambda w: through_float16(w) * 100)
    assert a.numpy() == pytest.approx(-1e-8, rel=1e-3, abs=0)
    assert (float(first.scaler.scale), float(second.scaler.scale)) == (2**15, 2**14)


@pytest.mark.parametrize(
    "nest",
    [
        lambda o: kerasmp.wrap(kerasmp.wrap(o)),
        lambda o: kerasmp.wrap(Stock(Stock(o))),
        lambda o: kerasmp.LossScaleOptimizer(kerasmp.wrap(o)),
    ],
)
def test_a_wrapper_around_a_wrapper_unscales_once(nest):
    weight = keras.Variable(0.0)
    descend(nest(SGD(1.0)), weight)
    assert weight.numpy() == -1


@pytest.mark.backends("tensorflow", "torch")  # On JAX, the stock `apply` cannot run eagerly.
def test_a_stock_wrapper_around_ours_unscales_once_and_is_warned_of():
    weight = keras.Variable(0.0)
    with pytest.warns(UserWarning, match="stopped scaling"):
        optimizer = Stock(kerasmp.wrap(SGD(1.0)))
    descend(optimizer, weight)
    assert weight.numpy() == -1


def test_a_trained_stock_wrapper_is_taken_over_with_its_scale_and_slots():
    x, y = regression()
    policy = kerasmp.set_global_policy("mixed_float16")
    model, twin = (mlp(Stock(Adam(0.01), 256.0, 3)) for _ in range(2))
    fit(twin, x, y, epochs=2)
    fit(model, x, y)
    model.compile(kerasmp.wrap(model.optimizer), "mse")
    assert float(policy.scaler.scale) == 1024
    model.compile(model.optimizer, "mse")
    assert float(model.optimizer.scaler.scale) == 1024
    fit(model, x, y)
    assert float(model.optimizer.scaler.scale) == twin.optimizer.dynamic_scale.numpy()
    assert_close(model.weights, twin.weights, 1e-4)


def test_it_takes_the_stock_constructor_and_has_the_stock_attributes():
    inner, weight = SGD(loss_scale_factor=8.0), keras.Variable(0.0)
    optimizer = kerasmp.LossScaleOptimizer(inner, 2.0**30, 2, name="mine")
    for _ in range(3):
        descend(optimizer, weight)
    assert isinstance(optimizer, Stock)
    assert (optimizer.initial_scale, optimizer.dynamic_growth_steps) == (2**30, 2)
    assert (optimizer.step_counter.numpy(), optimizer.name) == (1, "mine")
    assert optimizer.inner_optimizer is inner
    assert inner.loss_scale_factor is None
    assert optimizer.check_finite([ops.ones(2), None])
    assert not optimizer.check_finite([tensor([np.inf])])


def test_options_and_methods_reach_the_inner_optimizer():
    model = mlp(kerasmp.wrap(keras.optimizers.AdamW(0.01, weight_decay=0.5)))
    model.optimizer.clipnorm, model.optimizer.beta_1 = 0.1, 0.5
    model.optimizer.exclude_from_weight_decay(var_names=["kernel"])
    twin = mlp(keras.optimizers.AdamW(0.01, weight_decay=0.5, clipnorm=0.1, beta_1=0.5))
    twin.optimizer.exclude_from_weight_decay(var_names=["kernel"])
    for each in (model, twin):
        fit(each, *regression())
    assert_close(model.weights, twin.weights, 1e-5)
    assert (model.optimizer.beta_1, model.optimizer.weight_decay) == (0.5, 0.5)
    assert not hasattr(model.optimizer, "beta_3")


def test_an_eager_loop_obeys_an_option_that_changes_at_every_step():
    weight, optimizer = keras.Variable(0.0), kerasmp.wrap(SGD(1.0))
    for limit in range(1, 12):
        optimizer.clipvalue = limit
        descend(optimizer, weight, lambda w: 100 * w)
    assert weight.numpy() == -66


def test_an_eager_loop_calls_a_python_learning_rate_at_every_step():
    weight, rates = keras.Variable(0.0), [1.0]
    optimizer = kerasmp.wrap(SGD(lambda: rates[-1]))
    descend(optimizer, weight)
    rates.append(10.0)
    descend(optimizer, weight)
    assert weight.numpy() == -11


def test_layers_in_float16_under_a_float32_policy_get_a_dynamic_scale():
    assert isinstance(kerasmp.wrap("adam").scaler, kerasmp.DynamicScaler)


def test_bad_gradients_are_refused_and_change_nothing():
    weights, optimizer = [keras.Variable([1.0]), keras.Variable([1.0, 2.0])], kerasmp.wrap("adam")
    with pytest.raises(ValueError, match="needs a built optimizer"):
        optimizer.apply([ops.ones(1)])
    optimizer.build(weights)
    before = values([*weights, *optimizer.variables])
    for grads, variables, message in [
        ([ops.ones(1)], weights, "1 gradients and 2 variables"),
        ([ops.ones(1), ops.ones(3)], weights, "same order"),
        ([ops.ones(1)], [keras.Variable([0.0], name="stranger")], "Unknown variable: stranger"),
    ]:
        with pytest.raises(ValueError, match=message):
            feed(optimizer, grads, variables)
    assert_same([*weights, *optimizer.variables], before)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)

    def call(self, x):
        return self.out(self.hidden(x))


def without_input():
    return keras.Sequential([keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])


COPY_FIRST_VALUES = {
    "ema": ("mixed_float16", lambda: SGD(0.1, use_ema=True, gradient_accumulation_steps=2)),
    "masters": ("float16", lambda: Adam(0.01, use_ema=True)),
}
if hasattr(keras.optimizers, "ScheduleFreeAdamW"):
    COPY_FIRST_VALUES["schedule-free"] = "bfloat16", keras.optimizers.ScheduleFreeAdamW


@pytest.mark.parametrize(
    ("recipe", "make", "mode"),
    [
        ("masters", Subclassed, MODES[0]),
        *(
            (recipe, without_input, mode)
            for recipe, mode in zip(COPY_FIRST_VALUES, MODES[::-1] * 3, strict=False)
        ),
    ],
)
@pytest.mark.slow_on("tensorflow")
def test_a_model_that_fit_builds_trains_as_one_that_was_built_before(recipe, make, mode):
    policy, inner = COPY_FIRST_VALUES[recipe]
    kerasmp.set_global_policy(policy)
    (x, y), models = regression(), []
    for is_built in (False, True):
        keras.utils.set_random_seed(0)
        models.append(make())
        if is_built:
            models[-1](x[:8])
        models[-1].compile(kerasmp.wrap(inner(), loss_scale=64), "mse", **mode)
        callbacks = kerasmp.LossScaleLogger(param_norm=True), kerasmp.NumericsGuard()
        fit(models[-1], x, y, *(callbacks if make is Subclassed else ()))
    assert_same(models[0].weights, models[1].weights)
    assert_same(*(model.optimizer.inner_optimizer.variables for model in models))
