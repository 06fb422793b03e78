"""Rule 4 on the engines of JAX and PyTorch: two real processes, over loopback."""

import json

import pytest

from tests.helpers import BACKEND, KERAS, in_two_processes
from tests.programs import data_parallel


@pytest.mark.slow_on("jax")
@pytest.mark.process
@pytest.mark.backends("jax", "torch")
@pytest.mark.skipif(BACKEND == "torch" and KERAS < (3, 16), reason="This `fit` knows no DDP.")
def test_two_processes_match_one_device_and_only_the_first_writes_logs(tmp_path):
    env = {"JAX_NUM_CPU_DEVICES": "1", "GLOO_SOCKET_IFNAME": "lo"}
    first, second = in_two_processes("tests.programs.data_parallel", tmp_path, **env)
    assert first == second
    results = json.loads(first)
    for name in data_parallel.RECIPES:
        expected = data_parallel.train(data_parallel.make(name))
        data_parallel.assert_as_on_one_device(name, results[name], expected)
    assert [(tmp_path / f"board{rank}").exists() for rank in range(2)] == [True, False]
    if BACKEND == "torch":
        own = results["own loop"]
        assert (own["skipped"], own["rank"]) == ([False, True, False], [0.5] * 3)
        assert own["loss_scale"] == [2**15, 2**15, 2**14]
