"""The fast layers in a whole `fit`: where they apply, what they keep, and what they leave alone."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasmp
from kerasmp._keras.interception import chains_of
from kerasmp.fast_layers import attention_dropout
from kerasmp.fast_layers.attention_blocks import Operands
from tests.fast_layers import measuring
from tests.helpers import BACKEND, fit, numpy, values

DRAWS = np.random.default_rng(0)
X, Y = DRAWS.normal(size=(10, 6, 4)).astype("float32"), DRAWS.normal(size=(10, 1)).astype("float32")


def with_every_kind():
    keras.utils.set_random_seed(0)
    stack = [
        layers.Conv1D(8, 3, activation="gelu"),
        layers.BatchNormalization(momentum=0.5),
        layers.Dropout(0.3),
        layers.Dense(8),
        layers.GroupNormalization(2),
        layers.Dropout(0.3),
        layers.GRU(8, return_sequences=True),
        layers.Dropout(0.3),
        layers.LayerNormalization(),
        layers.Flatten(),
        layers.Dense(1),
    ]
    return keras.Sequential([keras.Input((6, 4)), *stack])


def test_a_fit_follows_float32_s_with_the_same_masks_and_predicts_as_stock_keras():
    """The last batch is shorter, so TensorFlow does not know the batch's size."""
    stock = with_every_kind()
    start = values(stock.weights)
    stock.compile(keras.optimizers.SGD(0.02), "mse")
    fit(stock, X, Y, batch_size=4)
    model = with_every_kind()
    model.compile(
        kerasmp.wrap(keras.optimizers.SGD(0.02), policy="mixed_float16", loss_scale=8.0), "mse"
    )
    fit(model, X, Y, batch_size=4)
    assert chains_of(model.layers[1]) == {"call": ["FAST"]}
    assert not model.optimizer.guard.incidents
    ours, right = (
        np.concatenate([(a - b).ravel() for a, b in zip(values(m.weights), start, strict=True)])
        for m in (model, stock)
    )
    assert np.linalg.norm(ours - right) < 0.02 * np.linalg.norm(right)

    stock.set_weights(model.get_weights())
    np.testing.assert_array_equal(model.predict_on_batch(X), stock.predict_on_batch(X))


def test_a_subclass_and_a_replaced_call_stay_the_user_s():
    class Shifted(layers.LayerNormalization):
        def call(self, inputs):
            return super().call(inputs) + 1

    replaced = layers.LayerNormalization()
    replaced.call = lambda inputs: inputs * 2
    for layer in Shifted(), replaced:
        measuring.served(layer)
        assert chains_of(layer) == {}


@pytest.mark.backends("torch")
@pytest.mark.parametrize(
    "make",
    [
        layers.BatchNormalization,
        lambda **options: layers.BatchNormalization(trainable=False, **options),
        lambda **options: layers.GroupNormalization(2, **options),
        layers.LayerNormalization,
        layers.RMSNormalization,
    ],
)
def test_a_norm_keeps_little_more_than_its_16_bit_input(make):
    import torch

    from kerasmp.plan import step_plan

    x = torch.randn(4, 16, 16, 64, dtype=torch.bfloat16, requires_grad=True)
    model = measuring.served(layer := make(dtype="mixed_bfloat16"))
    layer.build(x.shape)
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with step_plan.running(model), torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t):
        layer(x, training=True)
    assert x.nbytes <= sum(storage.nbytes() for storage in kept.values()) < 1.1 * x.nbytes


@pytest.mark.backends("tensorflow", "jax")
def test_on_a_gpu_a_layer_that_may_take_cudnn_is_left_to_keras(selecting, monkeypatch):
    taken = []
    monkeypatch.setattr("kerasmp.fast_layers.recurrent._run", lambda *_: taken.append(1) or 1 / 0)

    def measure(**options):
        layer = layers.LSTM(2, dtype="mixed_float16", **options)
        layer.build(X.shape)
        measuring.measure(layer, [X], lambda layer, x: layer(x), is_fast=True)

    measure()
    assert not taken
    with pytest.raises(ZeroDivisionError):
        measure(activation="relu")


@pytest.mark.backends("jax", "torch")
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # PyTorch's own use of it.
def test_forward_mode_gradients_still_pass_through_the_layers():
    from kerasmp.plan import step_plan

    stack = [layers.GRU(4, dtype="mixed_float16"), layers.RMSNormalization(dtype="mixed_float16")]
    inner = keras.Sequential([keras.Input((6, 4)), *stack])
    model, x = measuring.served(inner), ops.convert_to_tensor(X)
    jvp = __import__("jax").jvp if BACKEND == "jax" else __import__("torch").func.jvp
    _, right = jvp(inner, (x,), (x,))
    with step_plan.running(model):
        _, found = jvp(inner, (x,), (x,))
    np.testing.assert_allclose(numpy(found), numpy(right), atol=2e-2)


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5])
def test_attention_s_own_dropout_drops_its_share_with_no_pattern(rate):
    length, seeds = 512, keras.random.SeedGenerator(0)
    blank = ops.zeros((1, length, 2, 4))

    def dropped():
        """With equal scores, and one value for each key, the result is the weights themselves."""
        each_key = ops.broadcast_to(ops.eye(length)[None, :, None], (1, length, 2, length))
        operands = attention_dropout._with_noise(Operands(blank, blank, each_key), seeds)
        weights = numpy(attention_dropout._attend(rate, operands))[0].swapaxes(0, 1) * length
        np.testing.assert_allclose(weights[weights > 0], 1 / (1 - rate), rtol=1e-4)
        return weights == 0

    first, second = dropped(), dropped()
    spread = np.sqrt(rate * (1 - rate))
    assert abs(first.mean() - rate) < 4 * spread / np.sqrt(first.size)
    for axis in 1, 2:  # Rows and columns vary as independent draws would.
        assert first.mean(axis).std() == pytest.approx(spread / np.sqrt(length), rel=0.15)
    neighbours = [second, first[::-1], np.roll(first, 1, 1), np.roll(first, 1, 2)]
    for other in neighbours:
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01


def attending(seed=None):
    keras.utils.set_random_seed(0)
    x = keras.Input((6, 4))
    h = layers.MultiHeadAttention(2, 4, dropout=0.4, seed=seed)(x, x)
    model = keras.Model(x, layers.Dense(1)(layers.Flatten()(h)))
    model.compile(
        kerasmp.wrap(keras.optimizers.SGD(0.05), policy="mixed_float16", loss_scale=8.0), "mse"
    )
    return model


def test_a_run_with_attention_s_own_dropout_is_healthy_and_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr("kerasmp.fast_layers.attention_dropout.OWN_FROM", 0)
    calls, own = [], attention_dropout._attend
    monkeypatch.setattr(attention_dropout, "_attend", lambda *a: calls.append(1) or own(*a))
    model = attending(seed=3)
    fit(model, X, Y, batch_size=5)
    model.save(tmp_path / "m.keras")
    fit(model, X, Y, batch_size=5)
    assert calls and not model.optimizer.guard.incidents
    resumed = keras.saving.load_model(tmp_path / "m.keras")
    fit(resumed, X, Y, batch_size=5)
    for found, right in zip(values(resumed.weights), values(model.weights), strict=True):
        np.testing.assert_array_equal(found, right)


@pytest.mark.backends("torch")
def test_on_a_gpu_attention_with_dropout_reaches_the_fused_kernel(selecting, monkeypatch):
    from torch.nn import functional

    monkeypatch.setattr("kerasmp.fast_layers.attention_dropout.OWN_FROM", 0)
    rates, kernel = [], functional.scaled_dot_product_attention
    spy = lambda *args: rates.append(args[4]) or kernel(*args)  # noqa: E731
    monkeypatch.setattr(functional, "scaled_dot_product_attention", spy)
    fit(model := attending(), X, Y, batch_size=5)
    assert rates == [0.4, 0.4]
    assert not model.optimizer.guard.incidents


class NormedCell(keras.Layer):
    """Its norm runs inside the framework's own loop."""

    state_size = 4

    def __init__(self):
        super().__init__()
        self.dense, self.norm = layers.Dense(4, "silu"), layers.LayerNormalization()

    def build(self, shape):
        self.dense.build((None, shape[-1] + 4))
        self.norm.build((None, 4))

    def call(self, x, states):
        joined = ops.concatenate([x, ops.cast(states[0], x.dtype)], -1)
        new = ops.cast(self.norm(self.dense(joined)), x.dtype)
        return new, [new]


def recomputed_norms():
    stack = [layers.Dense(4, "gelu"), layers.BatchNormalization(), layers.LayerNormalization()]
    return keras.Sequential([*stack, layers.LSTM(4, return_sequences=True)], name="recomputed")


@pytest.mark.slow_on("tensorflow", "jax")
@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.RNN(NormedCell()),
        lambda: layers.TimeDistributed(
            keras.Sequential([layers.Dense(4, "gelu"), layers.GroupNormalization(1)])
        ),
        lambda: layers.GRU(4, stateful=True),
        recomputed_norms,
    ],
    ids=["in a cell", "time distributed", "stateful", "recomputed"],
)
@pytest.mark.parametrize("policy", ["mixed_float16", "float16"])
def test_the_layers_train_as_in_float32_wherever_they_are_nested(make, policy):
    def learnt(optimizer):
        keras.utils.set_random_seed(0)
        stack = [layers.Dense(4), inner := make(), layers.Flatten(), layers.Dense(1)]
        model = keras.Sequential([keras.Input((6, 4), batch_size=5), *stack])
        start = values(model.trainable_weights)
        model.compile(optimizer, "mse")
        if inner.name == "recomputed" and hasattr(optimizer, "guard"):
            kerasmp.recompute(model, [inner])
        fit(model, X, Y, batch_size=5)
        kerasmp.convert(model, "float32")
        moved = zip(values(model.trainable_weights), start, strict=True)
        return np.concatenate([(new - old).ravel() for new, old in moved])

    right = learnt(keras.optimizers.SGD(0.02))
    found = learnt(kerasmp.wrap(keras.optimizers.SGD(0.02), policy=policy, loss_scale=8.0))
    assert np.linalg.norm(found - right) < 0.03 * np.linalg.norm(right)


def test_a_model_that_is_converted_after_compile_gets_them_in_train_on_batch():
    model = keras.Sequential([keras.Input((6, 4)), gru := layers.GRU(2), layers.Dense(1)])
    model.compile(kerasmp.wrap("sgd"), "mse")
    kerasmp.convert(model, "mixed_float16")
    model.train_on_batch(X, Y)
    assert chains_of(gru)["inner_loop"] == ["FAST"]
