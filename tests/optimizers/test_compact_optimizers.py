import keras
import numpy as np
import pytest

import kerasmp
from kerasmp.optimizers import packing
from kerasmp.step import rounding
from tests.helpers import (
    assert_close,
    compiled_feed,
    digits,
    feed,
    fit,
    in_executions_of,
    make_gradients,
    make_variables,
    numpy,
    tensor,
    values,
)

SHAPES = [(128, 64), (5,), (3, 2, 4)]


def state_bytes(optimizer, shapes):
    optimizer.build([keras.Variable("zeros", shape) for shape in shapes])
    return sum(variable.numpy().nbytes for variable in optimizer.variables)


def numpy_adam(weight, grads, rate, amsgrad=False):
    m = v = peak = 0
    for t, g in enumerate(grads, 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        peak = np.maximum(peak, v) if amsgrad else v
        weight = weight - rate * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(peak) + 1e-7)
    return weight


def numpy_adafactor(weight, grads, rate):
    rows = columns = 0
    for t, g in enumerate(grads, 1):
        g = g.reshape(-1, g.shape[-1])
        rows = 0.999 * rows + 0.001 * (g**2 + 1e-30).sum(1)
        columns = 0.999 * columns + 0.001 * (g**2 + 1e-30).sum(0)
        update = g / np.sqrt(np.outer(rows, columns) / rows.sum() / (1 - 0.999**t))
        weight = weight - rate * (update / max(1, np.sqrt(np.mean(update**2)))).reshape(
            weight.shape
        )
    return weight


def trained(optimizer):
    """The weights after some steps, those before, and each one's gradients."""
    weights, steps = make_variables(SHAPES), make_gradients(12, SHAPES)
    steps[6] = [grad * 30 for grad in steps[6]]  # So that update clipping sets in.
    start = values(weights)
    for grads in steps:
        feed(optimizer, grads, weights)
    return weights, start, [values(grads) for grads in zip(*steps, strict=True)]


@pytest.mark.parametrize("wrap", [kerasmp.wrap, lambda optimizer: optimizer])
@pytest.mark.parametrize("amsgrad", [False, True])
def test_compact_adam_matches_numpy(wrap, amsgrad):
    weights, start, grads = trained(wrap(kerasmp.CompactAdam(0.01, amsgrad=amsgrad)))
    expected = [numpy_adam(w, g, 0.01, amsgrad) for w, g in zip(start, grads, strict=True)]
    assert_close(weights[1:], expected[1:])
    assert_close(weights[:1], expected[:1], 3e-4)


@pytest.mark.parametrize("wrap", [kerasmp.wrap, lambda optimizer: optimizer])
def test_hybrid_adafactor_matches_numpy(wrap):
    weights, start, grads = trained(wrap(kerasmp.HybridAdafactor(0.01)))
    rules = numpy_adafactor, numpy_adam, numpy_adafactor
    assert_close(weights, [f(w, g, 0.01) for f, w, g in zip(rules, start, grads, strict=True)])


@pytest.mark.slow_on("jax", "torch")
def test_compact_adam_stays_near_adam_over_nine_decades_of_gradients():
    rng = np.random.default_rng(0)
    sizes, drift = np.logspace(-7, 2, 8192), rng.normal(0, 0.3, 8192)
    weights = [keras.Variable("zeros", (8192,)) for _ in range(2)]
    optimizers = kerasmp.CompactAdam(), keras.optimizers.Adam()
    steps = [compiled_feed(o, [w]) for o, w in zip(optimizers, weights, strict=True)]
    for number in range(3000):
        grad = tensor((drift + rng.normal(size=8192)) * sizes * (1 if number < 500 else 0.1))
        for step in steps:
            step([grad])
    compact, adam = values(weights)
    error = np.linalg.norm(compact - adam) / np.linalg.norm(adam)
    print(f"relative error: {error:.4f}")
    assert 0 < error < 0.01


@pytest.mark.parametrize("signed", [True, False])
def test_packing_is_unbiased_and_never_makes_a_nan_pattern(signed):
    x = np.geomspace(1e-13, 1e5, 64).astype("float32") * ([1, -1] * 32 if signed else 1)
    many = tensor(np.tile(x, (4096, 1)), "float32")
    packed = packing.pack(
        many, rounding.noise(rounding.places(tuple(many.shape)), tensor(3, "int32")), signed=signed
    )
    back = numpy(packing.unpack(packed, signed=signed)).astype("float64")
    np.testing.assert_allclose(back, numpy(many), rtol=2.0**-9 if signed else 2.0**-10)
    np.testing.assert_allclose(back.mean(0), x, rtol=6e-5)
    ends = packing.pack(tensor([0, 1e-30, 1e30]), tensor([-1] * 3, "int32"), signed=signed)
    assert np.isfinite(numpy(ends)).all()
    zero, tiny, huge = numpy(packing.unpack(ends, signed=signed))
    assert (zero == 0, tiny > 0, 1.3e5 < huge < 2**17) == (True, not signed, True)


def test_the_state_is_small():
    shapes = [(1024, 512), (3, 3, 64, 128), (512, 8, 64), (512,)]
    adam = state_bytes(keras.optimizers.Adam(), shapes)
    assert state_bytes(kerasmp.CompactAdam(), shapes) <= 0.51 * adam
    assert state_bytes(kerasmp.HybridAdafactor(), shapes) <= 0.02 * adam


def test_optimizers_by_name():
    assert isinstance(kerasmp.get_optimizer("AdamW"), keras.optimizers.AdamW)
    assert kerasmp.get_optimizer("compact_adam", beta_1=0.5).beta_1 == 0.5
    assert kerasmp.get_optimizer("hybrid_adafactor").global_clipnorm is None
    assert kerasmp.get_optimizer("bs_adafactor").global_clipnorm == 1
    assert kerasmp.get_optimizer("bs_adam", clipvalue=2.0).global_clipnorm is None
    assert type(kerasmp.wrap("bs_adam").inner_optimizer) is kerasmp.CompactAdam


def digits_accuracy(policy, optimizer):
    (x, y), test = digits()
    keras.utils.set_random_seed(0)
    with kerasmp.Policy(policy).scope():
        layers = [keras.layers.Dense(128, "relu"), keras.layers.Dense(10)]
        model = keras.Sequential([keras.Input((64,)), *layers])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        wrapped = optimizer if policy == "float32" else kerasmp.wrap(optimizer)
        model.compile(wrapped, loss, metrics=["accuracy"], **in_executions_of(42))
    fit(model, x, y, batch_size=32, epochs=30)
    return model.evaluate(*test, verbose=0)[1]


@pytest.mark.slow_on("jax", "torch")
def test_every_recipe_learns_the_digits_as_float32_adam_does():
    reference = digits_accuracy("float32", keras.optimizers.Adam(3e-3))
    found = {
        (policy, name): digits_accuracy(policy, kerasmp.get_optimizer(name, learning_rate=3e-3))
        for policy, name in [
            ("float16", "adam"),
            ("bfloat16", "adam"),
            ("mixed_float16", "compact_adam"),
            ("mixed_float16", "hybrid_adafactor"),
        ]
    }
    print(reference, found)
    assert reference > 0.95
    assert found == pytest.approx(dict.fromkeys(found, reference), abs=0.015)
