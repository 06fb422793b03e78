"""Steps of the user's own that leave their loss unscaled, or write their own weights."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasmp
from kerasmp.training.run import model_record
from tests.helpers import BACKEND, assert_same, fit, gradients_of, numpy, regression, values

F16 = "mixed_float16"


class Own(keras.Model):
    """With a `radius`, it takes its gradient that far uphill, as sharpness-aware training does."""

    def __init__(self, net, radius=0):
        super().__init__()
        self.net, self.radius = net, radius

    def call(self, x):
        return self.net(x)

    def step(self, x, y):
        weights = self.trainable_weights

        def gradients():
            return gradients_of(lambda: ops.mean(ops.square(self(x) - y)), weights)

        grads = gradients()
        if self.radius:
            norm = ops.sqrt(sum(ops.sum(ops.square(grad)) for grad in grads))
            moves = [self.radius * grad / norm for grad in grads]
            for weight, move in zip(weights, moves, strict=True):
                weight.assign_add(move)
            grads = gradients()
            for weight, move in zip(weights, moves, strict=True):
                weight.assign_sub(move)
        return grads

    def train_step(self, *args):
        if BACKEND != "jax":
            self.optimizer.apply(self.step(*args[0]), self.trainable_weights)
            return {"steps": ops.ones(())}  # Keras 3.12 cannot return empty logs.
        (trained, others, own, metrics), data = args
        mapping = list(zip(self.trainable_variables, trained, strict=True))
        with keras.StatelessScope(mapping) as scope:
            grads = self.step(*data)
        trained = [scope.get_current_value(weight) for weight in self.trainable_variables]
        trained, own = self.optimizer.stateless_apply(own, grads, trained)
        return {}, (trained, others, own, metrics)


def own_model(stack, optimizer, shape=(4,), **options):
    model = Own(keras.Sequential([keras.Input(shape), *stack]), **options)
    model(np.zeros((1, *shape), "float32"))
    model.compile(optimizer)
    return model


def test_gradients_that_vanish_behind_a_head_of_zeros_are_found_at_once():
    x = np.random.default_rng(0).normal(size=(8, 256, 4)).astype("float32")
    y = np.tanh(x[..., :1]) * np.full(512, 0.01, "float32")

    def learnt(policy):
        keras.utils.set_random_seed(0)
        stack = [layers.Dense(8, "tanh"), layers.Dense(8), layers.Dense(512, None, False, "zeros")]
        adam = keras.optimizers.Adam(1e-4, epsilon=1e-12)
        model = own_model(stack, kerasmp.wrap(adam, policy=policy), (256, 4))
        before = numpy(model.trainable_weights[0])
        fit(model, x, y, epochs=12)
        return np.abs(numpy(model.trainable_weights[0]) - before).mean()

    assert learnt(F16) == pytest.approx(learnt("float32"), rel=0.2)


@pytest.mark.parametrize("policy", ["float32", F16])
def test_a_bad_batch_does_not_stay_in_weights_that_the_step_writes(policy):
    stack, (x, y) = [layers.Dense(8, "tanh"), layers.Dense(1)], regression(16)
    model = own_model(stack, kerasmp.wrap("sgd", policy=policy), radius=0.05)
    fit(model, x, y)
    before = values(model.weights)
    x[:, 2] = np.inf
    fit(model, x[:8], y[:8])
    assert_same(model.weights, before)


def test_a_step_that_leaves_its_weights_to_the_optimizer_keeps_no_copy_of_them():
    model = own_model([layers.Dense(8), layers.Dense(1)], kerasmp.wrap("adam", policy=F16))
    fit(model, *regression(8))
    assert model_record(model).compilation.writes_weights is False
