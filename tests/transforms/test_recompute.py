"""A model trains to the same weights with and without `recompute`."""

from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasmp
from kerasmp import recompute
from tests.helpers import BACKEND, assert_close, assert_same, fit, regression
from tests.transforms import models
from tests.transforms.models import NEXT, TOKENS, Block, assert_same_training

pytestmark = pytest.mark.filterwarnings("ignore:.*was passed an input with a mask")


def marked(model):
    return [line.path for line in kerasmp.summary(model).lines if "recomputed" in line.note]


@pytest.mark.parametrize(
    "mode",
    [{}, {"run_eagerly": True}, {"jit_compile": True}] if BACKEND == "tensorflow" else [{}],
    ids=str,
)
@pytest.mark.parametrize("policy", ["mixed_float16", "bfloat16", "float32"])
@pytest.mark.parametrize("build", [models.functional, models.flat, models.subclassed])
def test_weights_statistics_seeds_and_losses_are_those_of_a_plain_run(build, policy, mode):
    tolerance = {"float32": 2e-5, "mixed_float16": 5e-3, "bfloat16": 5e-2}[policy]
    model = assert_same_training(build, recompute, policy=policy, tolerance=tolerance, **mode)
    assert len(marked(model)) == (1 if build is models.flat else 3)


@pytest.mark.backends("tensorflow", "torch")  # JAX traces a block once, and repeats the trace.
def test_a_block_runs_twice_in_training_once_in_inference_and_once_after_the_undoing():
    model = recompute(models.subclassed())
    model.compile("sgd", models.from_logits(), run_eagerly=True)

    def calls(run):
        run()
        with mock.patch.object(ops, "square", wraps=ops.square) as once_in_each_block:
            run()
        return once_in_each_block.call_count / 3

    assert calls(lambda: model.train_on_batch(TOKENS, NEXT)) == 2
    assert calls(lambda: model.predict_on_batch(TOKENS)) == 1
    recompute(model, ())
    assert calls(lambda: model.train_on_batch(TOKENS, NEXT)) == 1


@pytest.mark.slow_on("tensorflow", "jax")
def test_it_goes_with_lora_and_accumulation_and_with_a_block_inside_a_block():
    def build():
        model = models.subclassed()
        model.blocks[1].dense.enable_lora(2)
        model.blocks[0].trainable = False
        return model

    assert_same_training(
        build,
        lambda model: recompute(model, [Block, layers.Dense]),
        optimizer=lambda: keras.optimizers.SGD(0.1, momentum=0.5, gradient_accumulation_steps=2),
    )


class Borrowing(keras.Layer):
    """It reads a tensor and a layer that are not its own, and draws from the framework."""

    def __init__(self, shared, draws):
        super().__init__()
        self.shared, self.draws = lambda: shared, draws

    def call(self, x):
        x = ops.tanh(self.shared()["layer"](x) * self.shared()["tensor"])
        if self.draws and BACKEND == "tensorflow":
            import tensorflow as tf

            return x * tf.random.uniform((4,), seed=1)
        return x * keras.random.uniform((4,)) if self.draws and BACKEND == "torch" else x


class Lending(keras.Model):
    def __init__(self):
        super().__init__()
        self.first, self.lent, shared = layers.Dense(4), layers.Dense(4), {}
        self.blocks, self.shared = [Borrowing(shared, n == 1) for n in range(3)], lambda: shared

    def call(self, x):
        self.shared().update(layer=self.lent, tensor=(x := self.first(x)))
        for block in self.blocks:
            x = block(x)
        self.shared().pop("layer")
        self.shared().update(layer=self.lent)
        return x


@pytest.mark.filterwarnings("ignore:`build.*was called on layer")
def test_gradients_reach_what_a_block_borrows_and_its_draws_are_repeated():
    def build():
        (model := Lending())(np.ones((1, 4), "float32"))
        return model

    data = (regression(10)[0],) * 2
    assert_same_training(build, lambda m: recompute(m, Borrowing), data=data, loss="mse")


class Doubling(keras.Layer):
    """It multiplies by a variable, and then doubles that."""

    def build(self, _):
        self.factor = self.add_weight((), keras.initializers.Constant(3.0), trainable=False)

    def call(self, x, training=False):
        result = ops.multiply(x, self.factor)
        if training:
            self.factor.assign(self.factor * 2)
        return result


def test_the_gradient_has_a_variable_as_it_was_read_and_not_as_it_was_left():
    dense = layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = recompute(keras.Sequential([keras.Input((1,)), dense, Doubling()]), Doubling)
    model.compile(keras.optimizers.SGD(1.0), "mae")
    model.train_on_batch(np.ones((2, 1)), np.zeros((2, 1)))
    assert_close(model.weights, [[[1.0 - 3.0]], 6.0])


@pytest.mark.backends("torch")
def test_a_torch_modules_statistics_move_once():
    import torch

    def run(change):
        keras.utils.set_random_seed(0)
        norm = torch.nn.BatchNorm1d(4)
        model = keras.Sequential(
            [keras.Input((4,)), layers.Dense(4), layers.TorchModuleWrapper(norm)]
        )
        change(model).compile("sgd", "mse")
        fit(model, *regression(16))
        return [norm.running_mean, *model.weights]

    assert_close(run(lambda model: recompute(model, layers.TorchModuleWrapper)), run(lambda m: m))


@pytest.mark.backends("torch")
@pytest.mark.parametrize(("width", "products"), [(4, 1), (64, 2)])
def test_the_second_run_spares_a_last_product_if_the_mask_after_it_is_small(width, products):
    from torch.utils.flop_counter import FlopCounterMode

    def build():
        block = [layers.Dense(width), layers.Dropout(0.5), layers.Lambda(lambda x: x[:, :4])]
        block = keras.Sequential([keras.Input((4,)), layers.Activation("sigmoid"), *block])
        return keras.Sequential([keras.Input((4,)), layers.Dense(4), block])

    def flops(change):
        change(model := build()).compile("sgd", "mse")
        model.train_on_batch(x, x)
        with FlopCounterMode(display=False) as counter:
            model.train_on_batch(x, x)
        return counter.get_total_flops()

    x, change = regression(8)[0], lambda model: recompute(model, [model.layers[1]])
    assert flops(change) - flops(lambda model: model) == (products - 1) * 2 * 8 * 4 * width
    assert_same_training(build, change, data=(x, x), loss="mse")


@pytest.mark.backends("tensorflow")
def test_two_replicas_train_as_they_do_without_it(strategy):
    with strategy.scope():
        both = lambda model: kerasmp.chunk_loss(recompute(model), 8)  # noqa: E731
        assert_same_training(models.subclassed, both, size=6, metrics=["accuracy"])


@pytest.mark.parametrize("wrapped", [True, False])
@pytest.mark.slow_on("tensorflow")
def test_keras_s_own_scope_works_under_a_mixed_policy(wrapped):
    def run(scope):
        keras.utils.set_random_seed(0)
        with kerasmp.Policy("mixed_float16" if wrapped else "float32").scope(), scope:
            stack = [layers.Dense(4, "tanh"), layers.Dropout(0.5), layers.Dense(4)]
        model = keras.Sequential([keras.Input((4,)), *stack, layers.Dense(1)])
        model.compile(kerasmp.wrap("sgd", loss_scale=4) if wrapped else "sgd", "mse")
        fit(model if wrapped else kerasmp.convert(model, "mixed_float16"), *regression(16))
        return model.weights

    assert_close(run(keras.RematScope()), run(keras.RematScope(None)), 1e-3)


def test_the_repeated_blocks_are_found_inside_stages_and_a_backbone():
    def stage(name):
        return keras.Sequential([keras.Input((3, 8)), Block(name="a"), Block(name="b")], name=name)

    x = keras.Input((3, 8))
    backbone = keras.Model(x, stage("late")(stage("early")(x)), name="backbone")
    model = keras.Sequential([keras.Input((3, 8)), backbone, layers.Dense(2)])
    assert marked(recompute(model)) == [
        f"backbone/{s}/{b}" for s in ("early", "late") for b in "ab"
    ]


@pytest.mark.slow_on("tensorflow", "jax")
def test_the_plan_outlasts_a_cure_a_diagnosis_and_a_file(tmp_path):
    model = models.functional()
    model.compile(kerasmp.wrap("sgd", loss_scale=0.5), models.from_logits(), metrics=["accuracy"])
    kerasmp.convert(kerasmp.chunk_loss(recompute(model), 16), "mixed_float16")
    assert kerasmp.diagnose(model, TOKENS, NEXT).ok
    table = model.layers[1].embeddings
    table.assign(table * 1e7)  # Beyond float16.
    assert np.isfinite(fit(model, TOKENS, NEXT)["loss"]).all()
    assert model.optimizer.guard.keep_float32
    model.save(tmp_path / "m.keras")
    again = keras.saving.load_model(tmp_path / "m.keras")
    assert kerasmp.summary(again).lines == kerasmp.summary(model).lines
    assert len(marked(again)) == 3
    assert fit(again, TOKENS, NEXT) == fit(model, TOKENS, NEXT)
    assert_same(again.weights, model.weights)


@pytest.mark.parametrize(
    ("build", "chosen", "message"),
    [
        (models.Subclassed, "blocks/9", "entry of `layers` matches no layer"),
        (models.Subclassed, 3, "`layers` must be a list"),
        (lambda: keras.Sequential([layers.Dense(1)]), None, "Call it on a batch first"),
        (lambda: "model.keras", None, "a Keras model"),
    ],
)
def test_bad_arguments_are_refused(build, chosen, message):
    with pytest.raises(ValueError, match=message):
        recompute(build(), chosen)
