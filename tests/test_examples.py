"""Each program in `examples/` ends as it does with kerasmp's calls left out."""

import runpy

import keras
import numpy as np
import pytest

import kerasmp
from kerasmp._keras.layer_tree import layer_paths
from tests.helpers import BACKEND, ROOT

EXAMPLES = [
    path
    for path in sorted((ROOT / "examples").glob("*.py"))
    if BACKEND == "tensorflow" or "import tensorflow" not in path.read_text()
]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_ends_at_float32s_loss_with_most_products_in_16_bits(path, monkeypatch):
    ours = runpy.run_path(str(path))
    monkeypatch.setattr(kerasmp, "wrap", lambda optimizer, **_: optimizer)
    monkeypatch.setattr(kerasmp, "convert", lambda model, *_: model)
    plain = runpy.run_path(str(path))
    print(path.stem, ours["losses"], plain["losses"])
    assert ours["losses"][-1] == pytest.approx(plain["losses"][-1], rel=0.02)
    assert ours["losses"][-1] != pytest.approx(ours["losses"][0], rel=0.05)
    products = [x for x in layer_paths(ours["model"]).values() if isinstance(x, keras.layers.Dense)]
    is_narrow = [layer.compute_dtype == "float16" for layer in products]
    assert np.average(is_narrow, weights=[layer.count_params() for layer in products]) > 0.5
