"""On a CPU with bfloat16, a step's products take the one form that XLA runs in that format."""

import re

import jax
import keras
import numpy as np
import pytest
from jax import numpy as jnp

import kerasmp
from kerasmp.backend.jax import products
from tests.helpers import fit, values

pytestmark = pytest.mark.skipif(not products.HAS_KERNEL, reason="This JAX widens every product.")


@pytest.fixture(autouse=True)
def _small_ones_too(monkeypatch):
    monkeypatch.setattr(products, "REWRITTEN_FROM", 0)


@pytest.mark.parametrize(
    "equation", ["ab,bc->ac", "ba,cb->ca", "abc,dec->badc", "bqhd,bkhd->bhqk", "a,a->", "ab,c->cab"]
)
def test_a_rewritten_product_and_its_gradients_are_numpy_s(equation):
    random, sizes = np.random.default_rng(0), dict(zip("abcdehkq", range(2, 10), strict=True))
    shapes = [[sizes[axis] for axis in side] for side in equation.split("->")[0].split(",")]
    a, b = (random.integers(-3, 4, shape).astype("float32") for shape in shapes)

    def both(a, b):
        result, pull_back = jax.vjp(lambda a, b: jnp.einsum(equation, a, b), a, b)
        return result, *pull_back(jnp.ones_like(result))

    narrow = a.astype("bfloat16"), b.astype("bfloat16")
    found = jax.jit(lambda a, b: products.call(lambda: both(a, b)))(*narrow)
    for own, right in zip(found, [np.einsum(equation, a, b), *both(a, b)[1:]], strict=True):
        assert own.dtype == "bfloat16"
        np.testing.assert_allclose(np.float32(own), right, rtol=2**-7)


def test_no_operand_of_a_transposed_product_is_widened():
    def operand_types(function):
        program = jax.jit(function).lower(jnp.ones((512, 256), "bfloat16")).compile().as_text()
        types = dict(re.findall(r"(%[\w.-]+) = (\w+)\[", program))
        (operands,) = re.findall(r" dot\((%[\w.-]+), (%[\w.-]+)\)", program)
        return [types[name] for name in operands]

    assert operand_types(lambda a: a.T @ a) == ["f32", "f32"]
    assert operand_types(lambda a: products.call(lambda: a.T @ a)) == ["bf16", "bf16"]


def test_a_fit_has_the_same_result_on_both_kinds_of_cpu(monkeypatch):
    calls, own = [], products.call
    monkeypatch.setattr(products, "call", lambda step: calls.append(1) or own(step))
    x = np.random.default_rng(0).normal(size=(32, 8, 64)).astype("float32")

    def learnt(flags):
        monkeypatch.setattr("kerasmp._internal.cpu.flags", lambda: flags)
        keras.utils.set_random_seed(0)
        stack = [keras.layers.LSTM(64), keras.layers.Dense(64, "tanh"), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((8, 64)), *stack])
        start = values(model.weights)
        model.compile(kerasmp.wrap("sgd", policy="mixed_bfloat16"), "mse")
        fit(model, x, x[:, -1, :1], batch_size=16)
        assert kerasmp.summary(model, x, x[:, -1, :1]).peak_bytes  # It takes tensors from the step.
        moved = zip(values(model.weights), start, strict=True)
        return np.concatenate([(new - old).ravel() for new, old in moved])

    plain = learnt({"avx2"})
    assert not calls
    rewritten = learnt({"avx2", "avx512_bf16"})
    assert calls
    assert np.linalg.norm(rewritten - plain) < 0.02 * np.linalg.norm(plain)
