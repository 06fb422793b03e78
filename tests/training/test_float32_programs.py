"""`wrap(optimizer, policy=...)` on programs that were written for float32."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasmp
from tests.analysis import own_steps
from tests.analysis.faulty import dense
from tests.helpers import assert_close, dtypes_in_step, fit, mlp, regression

SGD = keras.optimizers.SGD
X, Y = regression()


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = layers.Dense(8, "tanh", name="hidden"), layers.Dense(1)

    def call(self, x):
        return self.out(self.hidden(x))


def unbuilt():
    return keras.Sequential([layers.Dense(8, "tanh", name="hidden"), layers.Dense(1)])


@pytest.mark.parametrize("policy", ["mixed_float16", "float16"])
@pytest.mark.parametrize("build", [mlp, Subclassed, unbuilt])
def test_a_float32_model_trains_in_16_bits_as_before(build, policy, capsys):
    def run(wrap):
        keras.utils.set_random_seed(0)
        (model := build()).compile(wrap(SGD(0.05)), "mse")
        return model, fit(model, X, Y, epochs=2)["loss"]

    model, found = run(lambda optimizer: kerasmp.wrap(optimizer, policy=policy))
    assert_close([found], [run(lambda optimizer: optimizer)[1]], 5e-3)
    assert dtypes_in_step(model)["hidden"] == "float16"
    # Only a pure policy changes the model for good.
    own = "float32" if policy == "mixed_float16" else policy
    assert model.get_layer("hidden").dtype_policy.name == own
    assert (model.predict(X, verbose=0).dtype, capsys.readouterr().out) == (np.float32, "")
    assert keras.config.dtype_policy().name == "float32"


@pytest.mark.parametrize(
    ("own", "in_step"),
    [("mixed_float16", ["float16", "float32"]), ("mixed_bfloat16", ["float16", "float16"])],
)
def test_layers_own_policies_count_in_the_step_only_if_they_have_its_format(own, in_step):
    stack = [layers.Dense(4, dtype=own, name="a"), layers.Dense(4, name="b"), layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *stack])
    model.compile(kerasmp.wrap("sgd", policy="mixed_float16"), "mse")
    assert [dtypes_in_step(model)[name] for name in "ab"] == in_step
    assert [layer.dtype_policy.name for layer in stack] == [own, "float32", "float32"]


def test_without_a_given_policy_the_step_is_float32():
    assert dtypes_in_step(mlp(kerasmp.wrap("sgd")))["hidden"] == "float32"


def test_a_later_convert_has_the_last_word():
    model = kerasmp.convert(mlp(kerasmp.wrap("sgd", policy="mixed_float16")), "float32")
    fit(model, X[:8], Y[:8])
    assert dtypes_in_step(model)["hidden"] == "float32"


def test_a_cure_comes_back_to_the_same_script(tmp_path):
    def script():
        stack = [dense(1e3, "loud"), layers.LayerNormalization(), layers.Dense(4), layers.Dense(1)]
        model = keras.Sequential([keras.Input((4,)), *stack])
        model.compile(kerasmp.wrap("sgd", policy="mixed_float16"), "mse")
        return model

    fit(model := script(), X[:8] * 100, Y[:8])
    model.save_weights(tmp_path / "m.weights.h5")
    (again := script()).load_weights(tmp_path / "m.weights.h5")
    assert list(dtypes_in_step(again).values())[1:4] == ["float32", "float32", "float16"]
    assert fit(again, X * 100, Y) == fit(model, X * 100, Y)
    assert again.optimizer.guard.incidents == []


@pytest.mark.parametrize("is_global", [False, True])
def test_in_fit_a_step_that_never_scales_its_loss_gets_a_scale_of_1(is_global, capsys):
    def update(policy):
        kerasmp.set_global_policy(policy if policy and is_global else "float32")
        keras.utils.set_random_seed(0)
        model = own_steps.Diffusion(scales=False)
        optimizer = (
            kerasmp.wrap(SGD(0.1), policy=None if is_global else policy) if policy else SGD(0.1)
        )
        model.compile(optimizer)
        reads_scale = keras.callbacks.LambdaCallback(
            on_train_begin=lambda _: policy and optimizer.scaler.scale
        )
        before = model.get_weights()[0]
        fit(model, X[:16], None, reads_scale)
        return model, model.get_weights()[0] - before

    (model, found), (_, right) = update("mixed_float16"), update(None)
    assert np.linalg.norm(found - right) < 0.02 * np.linalg.norm(right)
    assert "float16" in dtypes_in_step(model).values()
    assert float(model.optimizer.scaler.scale) == 1
    assert capsys.readouterr().out == ""


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_a_step_whose_batch_is_row_numbers_has_its_real_call_converted(dtype):
    import tensorflow as tf

    class OnTable(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = tf.constant(X)
            self.hidden = [layers.Dense(8, "tanh") for _ in range(2)]
            self.out = layers.Dense(1)

        def call(self, inputs):
            table, edges = inputs
            for layer in self.hidden:
                table = layer(table) + ops.take(layer(table), edges, 0)
            return self.out(table)

        def train_step(self, data):
            with tf.GradientTape() as tape:
                scores = self([self.table, ops.arange(63, -1, -1)])
                loss = ops.mean(ops.square(tf.gather(scores, tf.cast(data[0], "int32")) - data[1]))
            self.optimizer.apply(
                tape.gradient(loss, self.trainable_weights), self.trainable_weights
            )
            return {"error": loss}

    def run(wrap):
        keras.utils.set_random_seed(0)
        (model := OnTable()).compile(wrap(SGD(0.05)))
        return model, fit(model, np.arange(64, dtype=dtype), Y)["error"]

    model, found = run(lambda optimizer: kerasmp.wrap(optimizer, policy="mixed_float16"))
    assert [dtypes_in_step(model)[f"hidden/{n}"] for n in (0, 1)] == ["float16"] * 2
    assert_close([found], [run(lambda optimizer: optimizer)[1]], 0.01)


def test_a_conversion_that_converts_nothing_says_why(capsys):
    stack = [layers.Dense(4, name=name) for name in "abc"]
    kerasmp.convert(
        keras.Sequential([keras.Input((4,)), *stack]), "mixed_float16", keep_float32=["a", "b"]
    )
    assert capsys.readouterr().out.endswith("These stay float32: a, b (kept); c (output).\n")
