import numpy as np
import pytest
import tensorflow as tf

from kerasmp.step import gradients


@pytest.mark.parametrize("jit_compile", [False, True])
def test_each_norm_keeps_its_place_when_small_tensors_are_stacked(jit_compile):
    rng = np.random.default_rng(0)
    shapes = [(3, 2), (), (70, 70)] * 33 + [(0,), (5,)]
    arrays = [rng.normal(size=shapes[i]).astype("float32") for i in rng.permutation(len(shapes))]
    large, bad = [array for array in arrays if array.shape == (3, 2)][:2]
    large *= 1e25
    bad[1, 1] = np.nan
    norms = tf.function(gradients.norms, jit_compile=jit_compile, autograph=False)
    found = norms(list(map(tf.constant, arrays)), tf.constant(4.0))
    expected = [np.linalg.norm(array.astype("float64")) / 4 for array in arrays]
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert np.isnan(found).sum() == 1
