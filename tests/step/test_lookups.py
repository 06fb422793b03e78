"""The gradient of a 16-bit table whose rows are looked up many times."""

import keras
import numpy as np
import pytest
from keras import ops

import kerasmp
from tests.helpers import BACKEND, gradients_of, numpy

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
