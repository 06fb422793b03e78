"""16 bits go only where they pay, and sums and draws stay float32 inside such layers."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasmp
from kerasmp._internal import formats
from tests.helpers import (
    assert_close,
    dtypes_in_step,
    fit,
    numpy,
    regression,
    strict_add,
    with_a_product,
)

SGD = keras.optimizers.SGD
X, Y = regression(32)


def compiled(model, policy="mixed_float16", loss="mse", rate=0.05):
    model.compile(kerasmp.wrap(SGD(rate), policy=policy) if policy else SGD(rate), loss)
    return model


def narrow(model):
    lines = kerasmp.summary(model).lines[1:]
    return {line.path for line in lines if formats.is_16_bit(line.compute_dtype)}


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


class Projection(keras.Layer):
    """A user's own product, with a bias."""

    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], 4))
        self.bias = self.add_weight((4,), "zeros")

    def call(self, x):
        return ops.matmul(x, self.kernel) + self.bias


class Residual(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner, self.act = layers.Dense(4, name="inner"), layers.ReLU(name="act")

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x):
        return strict_add(x, self.act(self.inner(x)))


def chain():
    stack = [
        layers.BatchNormalization(name="raw_norm"),
        layers.Dense(4, name="dense"),
        layers.LayerNormalization(name="norm"),
        layers.Dropout(0.1, name="dropout"),
        layers.Activation(lambda x: x * x, name="own_activation"),
        layers.ReLU(name="after_float32"),
        Projection(name="own_product"),
        layers.Lambda(ops.exp, lambda shape: shape, name="arithmetic"),
        Residual(name="block"),
        layers.Dense(1, name="out"),
    ]
    return keras.Sequential([keras.Input((4,)), *stack])


@pytest.mark.parametrize("converts", [False, True])
def test_products_and_the_keras_layers_after_them_are_16_bit(converts):
    model = kerasmp.convert(chain(), "mixed_float16") if converts else compiled(chain())
    assert narrow(model) == {"dense", "norm", "dropout", "own_product", "block/inner", "block/act"}


def test_a_merge_is_16_bit_only_if_all_its_inputs_are():
    x = keras.Input((4,))
    a, b = layers.Dense(4, name="a")(x), layers.Dense(4, name="b")(x)
    joined = layers.Add(name="mixed")([layers.Add(name="both")([a, b]), x])
    assert narrow(compiled(keras.Model(x, layers.Dense(1)(joined)))) == {"a", "b", "both"}


class Squares(keras.Layer):
    def __init__(self):
        super().__init__()
        self.inner = layers.Dense(4, kernel_initializer=keras.initializers.Identity(1e3))

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x):
        return ops.log(ops.square(self.inner(x)) + 1)


@pytest.mark.parametrize("where", ["in a layer", "in a graph"])
def test_a_users_arithmetic_on_a_16_bit_result_is_float32(where):
    """The squares reach a million, which is beyond float16."""
    x, block = keras.Input((4,)), Squares()
    model = keras.Model(x, layers.Dense(1)(block(x) if where == "in a layer" else block.call(x)))
    expected = numpy(model(X))
    kerasmp.convert(model, "mixed_float16")
    assert block.inner.compute_dtype == "float16"
    assert_close([model(X)], [expected], 0.01)


def test_a_16_bit_layer_stays_so_around_a_child_that_runs_no_product():
    class Rotary(keras.Layer):
        def call(self, x):
            return x * ops.cos(ops.einsum("i,j->ij", ops.ones(1), ops.arange(4.0)))

    class Attention(keras.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.rotary = Rotary(name="rotary")

        def build(self, shape):
            pass

        def call(self, x):
            return strict_add(with_a_product(x), self.rotary(x))

    model = keras.Sequential([keras.Input((4,)), Attention(name="attention"), layers.Dense(1)])
    assert narrow(compiled(model)) == {"attention"}
    assert np.isfinite(fit(model, X, Y)["loss"]).all()
    assert model.optimizer.guard.incidents == []


@pytest.mark.parametrize(
    ("make", "shape", "count"),
    [
        (lambda: layers.Dense(6), (5, 3), 5 * 3 * 6),
        (lambda: layers.EinsumDense("btd,dnh->btnh", (5, 2, 4)), (5, 3), 5 * 3 * 8),
        (lambda: layers.Conv2D(6, 3, padding="same"), (4, 4, 2), 16 * 9 * 2 * 6),
        (lambda: layers.Conv1D(6, 3), (7, 2), 5 * 3 * 2 * 6),
        (lambda: layers.DepthwiseConv2D(3, depth_multiplier=2), (4, 4, 3), 4 * 9 * 6),
        (lambda: layers.Conv2DTranspose(6, 2, 2), (4, 4, 3), 16 * 4 * 3 * 6),
    ],
)
def test_summary_gives_the_share_of_the_multiplications(make, shape, count):
    model = keras.Sequential([keras.Input(shape), make(), layers.Flatten(), layers.Dense(2)])
    found = kerasmp.summary(compiled(model))
    share = count / (count + 2 * model.layers[1].output.shape[-1])
    assert found.narrow_share == pytest.approx(share)
    assert f"{share:.1%} of the multiplications are 16-bit" in str(found)


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_a_recurrent_layer_is_16_bit_with_its_cell(kind):
    stack = [layers.Bidirectional(kind(4), name="both"), layers.Dense(1)]
    model = compiled(keras.Sequential([keras.Input((2, 2)), *stack]))
    assert {path for path in dtypes_in_step(model) if path.startswith("both")} == narrow(model)


@pytest.mark.skipif(not hasattr(layers, "ReversibleEmbedding"), reason="Keras 3.13 has added it.")
def test_a_tied_vocabulary_multiplies_in_16_bits_and_gives_float32_logits():
    table = layers.ReversibleEmbedding(50, 8)
    tokens = keras.Input((3,), dtype="int32")
    model = keras.Model(tokens, table(layers.Dense(8)(table(tokens)), reverse=True))
    rows = np.arange(12).reshape(4, 3)
    expected = numpy(model(rows))
    found = numpy(kerasmp.convert(model, "mixed_bfloat16")(rows))
    assert (found.dtype, kerasmp.summary(model).narrow_share) == (np.float32, 1)
    assert (found == found.astype("bfloat16")).all()
    assert error(found, expected) < 0.02


RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("x", "policy", "expected"),
    [
        (1000 + RANDOM.normal(size=(32, 2, 2)), "mixed_bfloat16", "float32"),
        (1000 + RANDOM.normal(size=(32, 2, 2)), "mixed_float16", "float32"),
        (RANDOM.normal([0, 37.7], [1, 0.01], (32, 2, 2)), "mixed_float16", "float32"),
        (RANDOM.normal([0, 37.7], [1, 0], (32, 2, 2)), "mixed_float16", "float16"),
        (RANDOM.integers(256, size=(32, 2, 2)) / 255, "mixed_bfloat16", "bfloat16"),
    ],
    ids=["prices", "prices in float16", "a latitude", "a constant", "pixels"],
)
def test_the_first_reader_of_an_input_is_float32_if_rounding_would_lose_its_variation(
    x, policy, expected
):
    def build():
        stack = [layers.Flatten(), layers.Dense(4, name="first"), layers.Lambda(ops.sin)]
        return keras.Sequential([keras.Input((2, 2)), *stack, layers.Dense(4), layers.Dense(1)])

    model = build()
    model.compile(kerasmp.wrap(SGD(0.0), policy=policy, guard=False), "mse")
    fit(model, x, Y)
    assert dtypes_in_step(model)["first"] == expected
    assert kerasmp.convert(build(), policy, x=x).get_layer("first").compute_dtype == expected


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
@pytest.mark.parametrize("make", [lambda: layers.Conv1D(4, 1), Projection], ids=["stock", "own"])
def test_a_biass_gradient_is_summed_in_float32(make, policy):
    """It is a sum of 16,384 equal terms, which stalls in 16 bits."""
    x = RANDOM.random((2, 8192, 2), "float32")

    def update(policy):
        keras.utils.set_random_seed(0)
        stack = [make(), layers.GlobalAveragePooling1D(), layers.Dense(1)]
        model = compiled(keras.Sequential([keras.Input((8192, 2)), *stack]), policy, rate=1.0)
        fit(model, x, np.full(2, 3.0))
        return model, stack[0].bias.numpy()

    model, found = update(policy)
    assert error(found, update(None)[1]) < 0.02
    assert (model.layers[0].name in narrow(model), model.optimizer.guard.incidents) == (True, [])


@pytest.mark.parametrize("is_global", [False, True])
def test_the_step_draws_what_a_float32_run_draws(is_global):
    class Noisy(keras.Layer):
        def __init__(self):
            super().__init__()
            self.seeds = keras.random.SeedGenerator(1)

        def call(self, x):
            noise = keras.random.normal(ops.shape(x), dtype=x.dtype, seed=self.seeds)
            return with_a_product(x) + noise

    def run(policy):
        keras.utils.set_random_seed(0)
        kerasmp.set_global_policy(policy if policy and is_global else "float32")
        stack = [layers.Dense(32), layers.Dropout(0.5), Noisy(), layers.Dense(1)]
        model = compiled(keras.Sequential([keras.Input((4,)), *stack]), policy, rate=0.01)
        return fit(model, X, Y, epochs=2)["loss"]

    assert_close([run("mixed_float16")], [run(None)], 3e-3)


def test_a_converted_subclass_gets_a_loss_scale_from_a_stock_compile():
    """Keras adds one only by the model's own policy, which is float32 here."""

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.hidden, self.out = layers.Dense(4), layers.Dense(1)

        def call(self, x):
            return self.out(self.hidden(x))

    (model := kerasmp.convert(Net(), "mixed_float16", x=X)).compile("sgd", "mse")
    assert float(model.optimizer.scaler.scale) == 2**15
