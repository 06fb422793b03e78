import jax
import numpy as np
import pytest
from jax import numpy as jnp

from kerasmp.backend import inspector


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_watched_primitives_give_what_xla_gives(dtype):
    def function(x, key):
        y = jnp.einsum("bij,bkj->kbi", x, jnp.tanh(x) + 2).transpose(1, 0, 2)[:, ::2]
        y = jnp.where(jax.random.bernoulli(key, 0.5, y.shape), y, -(y**2))
        y = jnp.concatenate([jax.nn.softmax(y), jax.nn.sigmoid(y) * jax.lax.rsqrt(1 + abs(y))], 1)
        return jnp.log(y.reshape(2, -1).sum(1) + 1).max() + jax.lax.div(-7, 2)

    x = jnp.asarray(np.random.default_rng(0).normal(size=(2, 3, 4)) / 3, dtype)
    both, ops = jax.value_and_grad(function), []
    with inspector.op_by_op(), inspector.watching_ops(lambda op, *_: ops.append(op)):
        found = both(x, jax.random.key(1))
    for a, b in zip(found, jax.jit(both)(x, jax.random.key(1)), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(np.float32(a), np.float32(b), atol=8 * jnp.finfo(dtype).eps)
    assert {"MatMul", "Square", "Sigmoid", "RandomBits"} <= set(ops)


def test_reading_an_array_leaves_no_copy_on_the_host():
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    array = jax.device_put(np.arange(8.0), jax.NamedSharding(mesh, jax.P("x")))
    assert inspector.as_numpy(array).tolist() == list(range(8))
    assert array._npy_value is None
