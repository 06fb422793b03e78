"""A model that is compiled with a wrapped optimizer gives float32, with no `dtype=`."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasmp
from tests.helpers import assert_close, fit, numpy

X = np.random.default_rng(0).normal(size=(16, 4)).astype("float32")


def constant(value):
    return keras.initializers.Constant(value)


def confident():
    """Its logit is 9 for an input of 1, and the sigmoid of that is 1 in 16 bits."""
    return layers.Dense(1, use_bias=False, kernel_initializer=constant(9.0))


def body():
    return layers.Dense(1, use_bias=False, kernel_initializer="ones", trainable=False, name="body")


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.body, self.head = body(), confident()

    def call(self, x):
        return ops.sigmoid(self.head(self.body(x)))


def functional():
    x = keras.Input((1,))
    return keras.Model(x, ops.sigmoid(confident()(body()(x))))


SHAPES = {
    "sequential": lambda: keras.Sequential(
        [keras.Input((1,)), body(), confident(), layers.Activation("sigmoid")]
    ),
    "unbuilt": lambda: keras.Sequential([body(), confident(), layers.Activation("sigmoid")]),
    "nested": lambda: keras.Sequential(
        [keras.Input((1,)), body(), keras.Sequential([confident(), layers.Activation("sigmoid")])]
    ),
    "functional": functional,
    "subclassed": Subclassed,
}


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float16"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_confident_wrong_sigmoid_has_its_true_loss_and_learns(shape, policy):
    kerasmp.set_global_policy(policy)
    model = SHAPES[shape]()
    model.compile(kerasmp.wrap(keras.optimizers.SGD(0.1)), "binary_crossentropy")
    assert fit(model, np.ones((1, 1)), np.zeros((1, 1)))["loss"] == [pytest.approx(9.0, abs=0.01)]
    assert_close(map(model.optimizer.master, model.trainable_weights), [[[8.9]]], 1e-3)
    (first,) = (layer for layer in model.layers if layer.name == "body")
    assert first.compute_dtype == policy.removeprefix("mixed_")


@pytest.mark.parametrize("method", ["predict", "predict_on_batch", "evaluate", "test_on_batch"])
def test_a_model_that_is_built_by_its_first_batch_gives_float32_from_that_on(method):
    kerasmp.set_global_policy("mixed_float16")
    model = keras.Sequential([layers.Dense(1, use_bias=False, kernel_initializer=constant(300.0))])
    model.compile(kerasmp.wrap("sgd"), "mae")
    data = [np.full((2, 1), 300.0), np.zeros((2, 1))][: 1 if "predict" in method else 2]
    assert np.ravel(getattr(model, method)(*data))[0] == 90_000


def test_each_of_several_outputs_and_each_metric_sees_float32():
    kerasmp.set_global_policy("mixed_bfloat16")
    x = keras.Input((1,))
    shared = body()(x)
    outputs = {"class": layers.Dense(5000, name="ids")(shared), "size": confident()(shared)}
    model = keras.Model(x, outputs)
    model.get_layer("ids").kernel.assign(np.eye(1, 5000, 4096))
    losses = {"class": keras.losses.SparseCategoricalCrossentropy(from_logits=True), "size": "mae"}
    model.compile(kerasmp.wrap("sgd"), losses, metrics={"class": "sparse_categorical_accuracy"})
    y = {"class": np.array([4096, 4097]), "size": np.full((2, 1), 9.001)}
    logs = model.evaluate(np.ones((2, 1)), y, verbose=0, return_dict=True)
    assert [value for name, value in logs.items() if "accuracy" in name] == [0.5]
    assert [each.dtype for each in model.predict(np.ones((1, 1)), verbose=0).values()] == [
        "float32"
    ] * 2
    assert model.get_layer("body").compute_dtype == "bfloat16"


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "bfloat16"])
def test_a_vocabulary_keeps_its_16_bit_product_and_storage_and_widens_before_its_softmax(policy):
    kerasmp.set_global_policy(policy)
    head = layers.Dense(2**14, "softmax")
    model = keras.Sequential([keras.Input((4,)), layers.Dense(64), head])
    model.compile(kerasmp.wrap("sgd"), "sparse_categorical_crossentropy")
    assert (head.compute_dtype, head.kernel.dtype) == ("bfloat16", model.layers[0].kernel.dtype)
    found = numpy(model(X))
    assert found.dtype == "float32"
    assert_close([found.sum(1)], [np.ones(16)], 1e-5)  # In bfloat16 the sums are 1e-3 off.


def test_a_dtype_that_convert_has_chosen_is_respected():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(4), layers.Dense(4), layers.Dense(2)])
    kerasmp.convert(model, "mixed_bfloat16", keep_float32=[model.layers[0].name])
    model.compile(kerasmp.wrap("sgd"), "mse")
    assert [layer.compute_dtype for layer in model.layers] == ["float32", "bfloat16", "float32"]


def test_the_float32_outputs_come_back_from_the_file(tmp_path):
    kerasmp.set_global_policy("mixed_float16")
    model = keras.Sequential([keras.Input((1,)), body(), layers.Dense(1, "sigmoid")])
    model.compile(kerasmp.wrap("sgd"), "binary_crossentropy")
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras", compile=False)
    assert [layer.compute_dtype for layer in loaded.layers] == ["float16", "float32"]


def test_under_a_pure_policy_the_last_layer_keeps_its_weights_until_it_is_converted():
    kerasmp.set_global_policy("bfloat16")
    model = keras.Sequential([keras.Input((4,)), layers.Dense(4), last := layers.Dense(1)])
    model.compile(kerasmp.wrap("adam"), "mse")
    fit(model, X, X[:, 0])
    assert (last.compute_dtype, last.kernel.dtype) == ("float32", "bfloat16")
    master = numpy(model.optimizer.master(last.kernel))
    kerasmp.convert(model, "float32")
    assert {weight.dtype for weight in model.weights} == {"float32"}
    assert_close([last.kernel], [master], 0)
