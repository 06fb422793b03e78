"""Each program in `examples/` ends as it does with kerasmp's calls left out."""

import runpy

import numpy as np
import pytest

import kerasmp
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
    dense = [x for x in kerasmp.summary(ours["model"]).lines if x.kind == "Dense"]
    is_narrow = [line.compute_dtype == "float16" for line in dense]
    assert np.average(is_narrow, weights=[line.bytes for line in dense]) > 0.5
