"""The gradient of a 16-bit table whose rows are looked up many times."""

import keras
import numpy as np
import pytest
from keras import ops

import kerasmp
from tests.helpers import BACKEND, assert_close, gradients_of, numpy

IDS = (np.random.default_rng(0).random(4096) < 0.1).astype("int32")
LOOKUPS = {
    "take, another axis": lambda table: ops.take(ops.transpose(table), IDS, axis=1),
    "take_along_axis": lambda table: ops.take_along_axis(table, np.tile(IDS[:, None], 4), 0),
    "index": lambda table: table.value[ops.convert_to_tensor(IDS)],
}


@pytest.mark.parametrize("lookup", ["layer", *LOOKUPS] if BACKEND == "torch" else ["layer"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_repeated_ids_are_summed_in_float32(dtype, lookup):
    layer = keras.layers.Embedding(2, 4, dtype=dtype)
    layer.build()
    optimizer = kerasmp.wrap(keras.optimizers.SGD(1.0), loss_scale=1)
    if BACKEND == "jax":  # As any loop must there.
        optimizer.build(layer.weights)

    def loss():
        rows = layer(IDS) if lookup == "layer" else LOOKUPS[lookup](layer.embeddings)
        return optimizer.scale_loss(ops.sum(ops.cast(rows, "float32")))

    for _ in range(2):
        before = numpy(layer.embeddings).astype("float32")
        optimizer.apply(gradients_of(loss, layer.weights), layer.weights)
        moved = before - numpy(layer.embeddings).astype("float32")
        np.testing.assert_allclose(moved[:, 0], np.bincount(IDS), rtol=0.02)


def test_a_subclass_of_embedding_keeps_the_gradients_of_its_other_weights():
    class WithPositions(keras.layers.Embedding):
        def build(self, shape):
            super().build(shape)
            self.positions = self.add_weight((4, self.output_dim), "zeros")

        def call(self, ids):
            return super().call(ids) + self.positions

    layer = WithPositions(3, 1, embeddings_initializer="zeros", dtype="bfloat16")
    model = keras.Sequential([keras.Input((4,), dtype="int32"), layer])
    model.compile(kerasmp.wrap(keras.optimizers.SGD(1.0)), "mse")
    model.fit(np.zeros((1, 4), "int32"), np.ones((1, 4, 1)), verbose=0)
    found = [keras.ops.cast(weight, "float32") for weight in (layer.positions, layer.embeddings)]
    assert_close(found, [np.full((4, 1), 0.5), [[2], [0], [0]]])
