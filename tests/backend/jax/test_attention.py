"""Attention in a recomputed block keeps only 16-bit probabilities, and its gradients stay right."""

import contextlib

import jax
import keras
import numpy as np
import pytest
from jax import numpy as jnp

import kerasmp
from kerasmp.backend.jax import attention

LENGTH = 96
DRAWS = np.random.default_rng(0).normal(size=(4, 2, LENGTH, 4, 8)).astype("bfloat16")


class Attending(keras.Layer):
    def call(self, query, key, value):
        return keras.ops.dot_product_attention(query, key, value, is_causal=True)


@pytest.mark.parametrize("offset", [0, 8])  # What all values share must cancel in the softmax.
def test_gradients_are_as_near_to_float32_s_as_jax_s_own(offset):
    given = DRAWS[0] * 2, DRAWS[1], (DRAWS[2] + offset).astype("bfloat16")

    def gradients(layer):
        inputs = [jnp.asarray(x, layer.compute_dtype) for x in given]
        loss = lambda inputs: (layer(*inputs).astype("float32") * DRAWS[3]).sum()  # noqa: E731
        return np.array(jax.jit(jax.grad(loss))(inputs), "float32")

    exact = gradients(Attending())
    layers = Attending(dtype="bfloat16"), Attending(dtype="bfloat16")
    kerasmp.recompute(layers[1], [layers[1]])
    own, lean = (np.linalg.norm((gradients(x) - exact).reshape(3, -1), axis=1) for x in layers)
    assert (own != lean).any()
    assert (lean < 1.5 * own).all()


def test_the_backward_pass_keeps_two_bytes_for_each_pair_of_tokens():
    def kept(context):
        with context:
            _, backward = jax.vjp(jax.nn.dot_product_attention, *map(jnp.asarray, DRAWS[:3]))
        pairs = {id(x): x for x in jax.tree.leaves(backward) if x.shape[-2:] == (LENGTH, LENGTH)}
        return sum(x.nbytes for x in pairs.values()) / (2 * 4 * LENGTH**2)

    assert kept(contextlib.nullcontext()) >= 6
    assert (
        2 <= kept(attention.narrow_probabilities()) <= 4
    )  # The softmax and the product may each list them.


@pytest.mark.parametrize(("queries", "has_float16_product"), [(1, False), (2, True)])
def test_one_query_asks_a_gpu_for_no_algorithm_that_it_lacks(
    queries, has_float16_product, selecting
):
    inputs = [keras.Input(shape) for shape in ((queries, 8), (5, 8))]
    model = keras.Model(inputs, keras.layers.MultiHeadAttention(2, 4)(*inputs))
    x = [DRAWS[0, :, :queries, 0].astype("float32"), DRAWS[1, :, :5, 0].astype("float32")]
    right = model(x)
    kerasmp.convert(model, "mixed_float16")
    call = jax.jit(lambda x: model(x))
    program = call.trace(x).lower(lowering_platforms=("cuda",)).as_text()
    assert ("lhs_precision_type = f16" in program) == has_float16_product
    if not has_float16_product:
        np.testing.assert_allclose(call(x), right, atol=5e-3)
