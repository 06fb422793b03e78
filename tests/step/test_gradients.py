import numpy as np
import pytest

from kerasmp.step import forms, gradients
from tests.helpers import numpy, tensor


@pytest.mark.parametrize("form", [forms.Branching(), forms.Selecting()])
def test_each_norm_keeps_its_place_when_small_tensors_are_stacked(form):
    rng = np.random.default_rng(0)
    shapes = [(3, 2), (), (70, 70)] * 33 + [(0,), (5,)]
    arrays = [rng.normal(size=shapes[i]).astype("float32") for i in rng.permutation(len(shapes))]
    large, bad = [array for array in arrays if array.shape == (3, 2)][:2]
    large *= 1e25
    bad[1, 1] = np.nan
    found = numpy(gradients.norms(list(map(tensor, arrays)), tensor(4.0), form, "auto"))
    expected = [np.linalg.norm(array.astype("float64")) / 4 for array in arrays]
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert np.isnan(found).sum() == 1
