"""`recompute` repeats a block's first run exactly, or leaves the block out."""

import random

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasmp
from kerasmp.transforms import second_run
from tests.helpers import BACKEND, assert_close, fit, regression

X, Y = regression(32)
MODES = [{}, {"run_eagerly": True}] if BACKEND == "tensorflow" else [{}]


class Block(keras.Layer):
    def __init__(self):
        super().__init__()
        self.a, self.b = layers.Dense(4, "tanh"), layers.Dense(4, "tanh")
        self.draws, self.calls, self.context = np.random.default_rng(0), 0, None

    def build(self, shape):
        self.a.build(shape)
        self.b.build(shape)

    def call(self, x, shelf=None):
        return x + self.b(self.a(x) * self.gain(x, shelf))


class PythonDraw(Block):
    def gain(self, *_):
        return random.uniform(0.5, 1.5)


class NumpyDraw(Block):
    def gain(self, *_):
        return float(np.random.uniform(0.5, 1.5) * self.draws.uniform(0.5, 1.5))


class Counting(Block):
    def gain(self, *_):
        self.calls += 1
        return 1.0 + self.calls % 3


class Given(Block):
    """The model sets this attribute before each call."""

    def gain(self, *_):
        return self.context


class Sharing(Block):
    def gain(self, x, shelf):
        if shelf.keys is None:
            shelf.keys = self.a(x)
        return shelf.keys


class SharingByClass(Block):
    def gain(self, x, shelf):
        if shelf.keys is None:
            shelf.keys, Shelf.latest = "are made", self.a(x)
        return Shelf.latest


class SharingByGlobal(Block):
    def gain(self, x, shelf):
        global LATEST
        if shelf.keys is None:
            shelf.keys, LATEST = "are made", self.a(x)
        return LATEST


class Normalized(Block):
    def build(self, shape):
        super().build(shape)
        self.norm = layers.SpectralNormalization(layers.Dense(4))
        self.norm.build(shape)

    def gain(self, x, _):
        return self.norm(x, training=True)


class Scheduled(Block):
    """It reads a variable that the model writes afterwards."""

    def gain(self, _, shelf):
        return shelf.step + 1.0


class Shelf:
    keys = None


class Net(keras.Model):
    def __init__(self, kind):
        super().__init__()
        self.blocks, self.head = [kind(), kind()], layers.Dense(1)
        self.step = self.add_weight((), "zeros", trainable=False)

    def build(self, shape):
        for layer in (*self.blocks, self.head):
            layer.build(shape)

    def call(self, x):
        shelf = Shelf()
        shelf.step = self.step
        for block in (*self.blocks, self.blocks[0]):
            vars(block)["context"] = ops.cos(x)
            x = block(x, shelf=shelf)
            vars(block)["context"] = None
        self.step.assign_add(0.5)
        return self.head(x)


def trained(kind, change, **mode):
    keras.utils.set_random_seed(0)
    (model := Net(kind)).build(X.shape)
    change(model).compile(keras.optimizers.SGD(0.05), "mse", **mode)
    keras.utils.set_random_seed(1)
    fit(model, X, Y)
    return [*model.get_weights(), random.random(), np.random.rand()]


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize(
    "kind",
    [
        PythonDraw,
        NumpyDraw,
        Counting,
        Given,
        Sharing,
        SharingByClass,
        SharingByGlobal,
        Normalized,
        Scheduled,
    ],
)
def test_the_weights_and_the_generators_end_as_without_it(kind, mode, capsys):
    second_run._say_once.cache_clear()
    found = trained(kind, kerasmp.recompute, **mode)
    assert_close(found, trained(kind, lambda model: model, **mode), 1e-5)
    is_left_out = kind is Normalized or ("Sharing" in kind.__name__ and BACKEND != "torch")
    assert capsys.readouterr().out.count(f"leaves out {kind.__name__}") == is_left_out


def test_the_guard_finds_such_draws_repeatable_too(capsys):
    kerasmp.set_global_policy("mixed_float16")
    second_run._say_once.cache_clear()
    (model := Net(NumpyDraw)).build(X.shape)
    kerasmp.recompute(model).compile(kerasmp.wrap("sgd"), "mse")
    fit(model, X, Y)
    assert capsys.readouterr().out == ""


@pytest.mark.backends("tensorflow", "torch")  # JAX traces a block once, and repeats the trace.
@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_draw_that_cannot_be_repeated_is_found_by_trying(mode, capsys):
    class Fresh(Block):
        def gain(self, *_):
            return float(np.random.default_rng().uniform(0.5, 1.5))

    second_run._say_once.cache_clear()
    trained(Fresh, kerasmp.recompute, **mode)
    assert "leaves out Fresh, since it differs from run to run" in capsys.readouterr().out


@pytest.mark.parametrize("mode", ["full", "activations", "larger_than"])
def test_a_whole_model_under_remat_scope_trains_as_without_it_and_can_be_diagnosed(mode, capsys):
    def run(scope):
        keras.utils.set_random_seed(0)
        with kerasmp.Policy("mixed_float16").scope(), scope:
            stack = [layers.Dense(4, "tanh"), layers.BatchNormalization(dtype="float32")]
            model = keras.Sequential([keras.Input((4,)), *stack, layers.Dense(1)])
            model.compile(kerasmp.wrap("sgd"), "mse")
        return model, fit(model, X, Y)["loss"]

    options = {"output_size_threshold": 2} if mode == "larger_than" else {}
    (model, loss), (plain, right) = (
        run(keras.RematScope(mode, **options)),
        run(keras.RematScope(None)),
    )
    assert_close([loss, *model.weights], [right, *plain.weights], 2e-3)
    assert capsys.readouterr().out == ""
    model.compile("sgd", "mse", jit_compile=False)
    assert kerasmp.diagnose(model, X, Y).ok
