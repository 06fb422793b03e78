"""Each fast layer, on random shapes and options, against Keras's own layer in float32."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from tests.fast_layers.measuring import assert_near, hold_against_stock, measure, rounded
from tests.helpers import BACKEND, KERAS

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
POLICIES = "mixed_bfloat16", "float32", "mixed_float16"
ORDERS = pytest.mark.parametrize("second", [False, True], ids=["gradients", "second derivatives"])


def cases(seeds, second, salt):
    """Yields a generator, a policy, and the options of `measure`."""
    for seed in seeds[: max(len(seeds) // 3, 1)] if second else seeds:
        options = {"second": second, "unknown_axes": [(), (0,), (0, 1)][(seed + seed // 3) % 3]}
        yield np.random.default_rng([seed, second, salt]), POLICIES[(seed + second) % 3], options


def either(random, *choices):
    return choices[random.integers(len(choices))]


def some_shape(random, channels):
    return (random.integers(5, 12), *random.integers(2, 5, random.integers(0, 4)), channels)


def batch_norm(random):
    shape = some_shape(random, 6)
    axis = either(random, -1, -1, 1, len(shape) - 1)
    options = {"axis": axis, "momentum": 0.7, "epsilon": either(random, 1e-3, 1e-6, 0.3)}
    options |= {name: random.random() < 0.8 for name in ("center", "scale", "trainable")}
    arguments = {"training": random.random() < 0.8}
    if axis == -1 and random.random() < 0.2:
        arguments["mask"] = random.random(shape[:-1]) < 0.8
    return layers.BatchNormalization, options, shape, arguments


def group_norm(random):
    shape, axis = list(some_shape(random, 12)), either(random, -1, -1, 1)
    shape[axis] = 12
    groups = either(random, 1, 2, 3, -1 if np.prod(shape[1:]) > 48 else 3)
    options = {"groups": groups, "axis": axis, "epsilon": either(random, 1e-3, 0.3)}
    options |= {name: random.random() < 0.8 for name in ("center", "scale")}
    return layers.GroupNormalization, options, shape, {}


def layer_norm(random):
    shape = some_shape(random, 7)
    axis = either(random, -1, -1, [-2, -1], [1, -1]) if len(shape) > 3 else -1
    options = {"axis": axis, "epsilon": either(random, 1e-3, 1e-12, 0.3)}
    options |= {name: random.random() < 0.8 for name in ("center", "scale")}
    return layers.LayerNormalization, options, shape, {}


def rms_norm(random):
    shape = some_shape(random, 7)
    axis = either(random, -1, [-2, -1]) if len(shape) > 3 else -1
    return layers.RMSNormalization, {"axis": axis, "epsilon": either(random, 1e-6, 0.3)}, shape, {}


def activation(random):
    options = {"activation": either(random, "gelu", "silu", "mish")}
    if random.random() < 0.5:
        return layers.Activation, options, some_shape(random, 5), {}
    return layers.Dense, options | {"units": 4}, some_shape(random, 5), {}


KINDS = [batch_norm, group_norm, layer_norm, rms_norm, activation]


@pytest.mark.backends("tensorflow", "torch")  # On JAX, the compiler fuses Keras's own layers.
@ORDERS
@pytest.mark.parametrize("kind", KINDS)
def test_a_norm_or_an_activation_computes_what_keras_s_does(kind, second, seeds, each_kernel):
    for random, policy, measuring in cases(seeds, second, KINDS.index(kind)):
        cls, options, shape, arguments = kind(random)
        if options.get("axis") not in (None, -1):  # A layer must know the size of its axis.
            measuring["unknown_axes"] = measuring["unknown_axes"][:1]
        if len(shape) == 2:
            measuring["unknown_axes"] = measuring["unknown_axes"][:1]
        x = rounded(random.normal(either(random, 0, 3), 2, shape))
        hold_against_stock(
            lambda policy: cls(**options, dtype=policy),  # noqa: B023
            policy,
            [x],
            lambda layer, x: layer(ops.cast(x, layer.compute_dtype), **arguments),  # noqa: B023
            random,
            **measuring,
        )


@pytest.mark.backends("tensorflow", "torch")
@pytest.mark.parametrize(
    "make",
    [
        layers.BatchNormalization,
        layers.LayerNormalization,
        lambda **options: layers.GroupNormalization(2, **options),
    ],
)
@pytest.mark.parametrize(("dtype", "mean"), [("float16", 500), ("bfloat16", 1)])
def test_a_norm_keeps_the_digits_of_long_sums_and_of_values_far_from_zero(make, dtype, mean):
    random = np.random.default_rng(0)
    x = random.normal(mean, 1, (4, 48, 48, 8)).astype(dtype).astype("float32")

    def call(layer, x):
        return layer(ops.cast(x, layer.compute_dtype), training=True)

    hold_against_stock(lambda policy: make(dtype=policy), f"mixed_{dtype}", [x], call, random)


def recurrent(random, cls):
    """Returns a function that makes the layer, one that calls it, and its inputs."""
    rows, steps, units = random.integers(2, 6), random.integers(1, 7), 3
    options = {name: random.random() < 0.6 for name in ("return_sequences", "return_state")}
    options |= {"use_bias": random.random() < 0.8, "dropout": either(random, 0, 0, 0.5), "seed": 1}
    options |= either(random, {}, {}, {"activation": "softsign"}, {"zero_output_for_mask": True})
    is_both_ways, is_backwards = random.random(2) < 0.35
    mask = random.random((rows, steps)) < 0.7 if random.random() < 0.5 else None
    states = (1 if cls is layers.GRU else 2) * (1 + is_both_ways) * either(random, 0, 1)
    inputs = [random.normal(size=(rows, steps, 4)), *random.normal(size=(states, rows, units))]

    def make(policy):
        layer = cls(
            units, go_backwards=bool(is_backwards and not is_both_ways), dtype=policy, **options
        )
        return layers.Bidirectional(layer, dtype=policy) if is_both_ways else layer

    def call(layer, x, *states):
        given = None if mask is None else ops.convert_to_tensor(mask)
        return layer(x, initial_state=list(states) or None, mask=given, training=True)

    return make, call, list(map(rounded, inputs))


@ORDERS
@pytest.mark.parametrize("cls", [layers.LSTM, layers.GRU])
def test_a_recurrent_layer_computes_what_keras_s_does(cls, second, seeds):
    for random, policy, measuring in cases(seeds, second, cls is layers.GRU):
        make, call, inputs = recurrent(random, cls)
        if len(inputs) > 1:
            measuring["unknown_axes"] = measuring["unknown_axes"][:1]
        hold_against_stock(make, policy, inputs, call, random, **measuring)


@pytest.mark.backends("torch")
@ORDERS
def test_the_lstm_kernel_of_a_cpu_with_bfloat16_computes_the_same(second, monkeypatch):
    import torch

    calls, kernel = [], torch.lstm
    monkeypatch.setattr("kerasmp.backend.torch.layer_kernels.has_bfloat16", lambda: True)
    monkeypatch.setattr(torch, "lstm", lambda *a, **k: calls.append(1) or kernel(*a, **k))
    for seed in range(8):
        make, call, inputs = recurrent(random := np.random.default_rng(seed), layers.LSTM)
        hold_against_stock(make, "mixed_bfloat16", inputs, call, random, second=second)
    assert calls


def test_the_recurrent_kernel_s_gradient_is_summed_over_time_in_float32():
    """Each step adds about the same, so a sum in bfloat16 would stop growing at some 256 steps."""
    x = np.ones((1, 700, 2), "float32")

    def make(policy):
        return layers.GRU(2, return_sequences=True, dtype=policy)

    def call(layer, x):
        return ops.mean(layer(x), 1)

    hold_against_stock(make, "mixed_bfloat16", [x], call, np.random.default_rng(0))


def dot_product_attention(random):
    """Returns the options of a call, and its float inputs."""
    rows, queries, keys = random.integers(1, 3), *random.integers(9, 18, 2)
    heads, key_heads = either(random, (2, 2), (4, 2))
    if BACKEND == "tensorflow" and KERAS < (3, 16):  # Its function may take no grouped queries.
        key_heads = heads
    shapes = [(rows, queries, heads, 4), *[(rows, keys, key_heads, 4)] * 2]
    options = {"is_causal": random.random() < 0.5, "scale": either(random, None, 0.3)}
    broadcast = [(rows, heads, queries, keys), (rows, 1, 1, keys), (1, 1, queries, keys)]
    if random.random() < 0.6:
        options["mask"] = random.random(either(random, *broadcast)) < 0.7
        options["mask"][0, 0, -1] = False
    if random.random() < 0.5:
        shapes.append(either(random, *broadcast))
    return options, [rounded(random.normal(size=shape)) for shape in shapes]


class Attending(keras.Layer):
    def __init__(self, options, **kwargs):
        super().__init__(**kwargs)
        self.attend = lambda *tensors: ops.dot_product_attention(*tensors, **options)

    def call(self, *tensors):
        return self.attend(*tensors)

    def get_config(self):
        return {}


@pytest.mark.backends("tensorflow", "jax")  # PyTorch has a kernel.
@ORDERS
def test_attention_in_blocks_computes_what_keras_s_function_does(second, seeds, short_blocks):
    for random, policy, measuring in cases(seeds, second, 0):
        options, inputs = dot_product_attention(random)
        hold_against_stock(
            lambda policy: Attending(options, dtype=policy),  # noqa: B023
            policy,
            inputs,
            lambda layer, *tensors: layer(*tensors),
            random,
            **measuring,
        )


@pytest.mark.backends("tensorflow", "jax")
def test_in_blocks_a_trained_scale_and_a_key_that_is_the_value_get_their_gradients(short_blocks):
    def call(_layer, x, scale):
        return ops.dot_product_attention(x, x, x, scale=scale[0])

    random = np.random.default_rng(0)
    inputs = [rounded(random.normal(size=(1, 11, 2, 4))), rounded([0.4])]
    found, right = (
        measure(layers.Identity(), inputs, call, is_fast=is_fast) for is_fast in (True, False)
    )
    assert_near(found, right, 1e-4)


@ORDERS
@pytest.mark.parametrize("is_long", [False, True], ids=["short", "long"])
def test_attention_with_dropout_that_drops_nothing_computes_what_keras_s_does(
    is_long, second, seeds, request, monkeypatch, each_kernel
):
    monkeypatch.setattr("kerasmp.fast_layers.attention_dropout.OWN_FROM", 0)
    if is_long:
        request.getfixturevalue("short_blocks")
    for random, policy, measuring in cases(seeds, second, is_long):
        make, call, inputs = attention_layer(random, is_long and not second)
        hold_against_stock(make, policy, inputs, call, random, **measuring)


def attention_layer(random, may_infer):
    rows, queries, keys = random.integers(1, 3), *random.integers(9, 14, 2)
    is_grouped, is_causal = random.random(2) < 0.4
    mask = random.random((rows, queries, keys)) < 0.7
    mask[0, 1] = False
    mask = either(random, mask, None)
    training = not may_infer or random.random() < 0.7

    def make(policy):
        if is_grouped:
            return layers.GroupQueryAttention(4, 4, 2, dropout=1e-9, dtype=policy)
        return layers.MultiHeadAttention(2, 4, value_dim=3, dropout=1e-9, dtype=policy)

    def call(layer, query, value):
        given = None if mask is None else ops.convert_to_tensor(mask)
        options = {"use_causal_mask": bool(is_causal), "training": training}
        return layer(query, value, attention_mask=given, **options)

    return make, call, [rounded(random.normal(size=(rows, n, 5))) for n in (queries, keys)]
