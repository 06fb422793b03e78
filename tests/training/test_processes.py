"""Two real processes, over loopback, train and cure as one does on the same global batches."""

import json
import os

import numpy as np
import pytest

from tests.helpers import BACKEND, KERAS, in_two_processes
from tests.programs import processes

pytestmark = [
    pytest.mark.process,
    pytest.mark.skipif(BACKEND == "torch" and KERAS < (3, 16), reason="This `fit` knows no DDP."),
]
ENV = {"JAX_NUM_CPU_DEVICES": "2", "GLOO_SOCKET_IFNAME": "lo"}


def run(folder, *jobs, **options):
    found = in_two_processes(
        "tests.programs.processes", folder, KERASMP_JOBS=" ".join(jobs), **ENV, **options
    )
    return list(map(json.loads, found))


def assert_as_alone(found, job, tolerance=3e-3):
    alone = getattr(processes, job)(processes.Place())
    for key, value in alone.items():
        if key in ("steps", "kept", "incidents"):
            assert found[job][key] == value, (job, key)
        elif key != "scale":
            np.testing.assert_allclose(found[job][key], value, tolerance, tolerance, err_msg=key)


@pytest.mark.slow_on("tensorflow")
def test_they_cure_together_stop_together_and_never_wait_in_vain(tmp_path):
    first, second = run(tmp_path, "cure", "stuck", "failing_examination", "collectives")
    assert first == second
    assert_as_alone(first, "cure")
    assert first["cure"]["incidents"][:2] == [[2, "precision", [7]], [5, "data", [6]]]
    assert first["stuck"] == {"rows": [7]}
    assert [first["failing_examination"][key] for key in ("steps", "kept")] == [7, []]
    assert first["collectives"] == {"after the first step": 0}


@pytest.mark.slow_on("tensorflow", "jax")
def test_they_agree_on_a_first_scale_on_masters_and_on_a_cure_for_the_validation(tmp_path):
    first, second = run(tmp_path, *(jobs := ("first_scale", "cure_of_masters", "validation")))
    assert first == second
    for job in jobs:
        assert_as_alone(first, job, 1e-2)
    assert (first["first_scale"]["steps"], first["first_scale"]["scale"] < 2**10) == (4, True)
    assert "loud" in first["validation"]["kept"]


@pytest.mark.slow_on("tensorflow", "jax")
def test_a_periodic_check_finds_what_only_the_second_one_s_rows_show(tmp_path):
    first, second = run(tmp_path, "one_line")
    assert first == second
    assert [each[:2] for each in first["one_line"]["incidents"]] == [[60, "precision"]]
    assert "norm" in first["one_line"]["kept"]


@pytest.mark.backends("tensorflow")
def test_fit_evaluate_and_predict_on_two_workers_give_the_global_results(tmp_path):
    first, second = run(tmp_path, "on_arrays")
    assert first == second
    assert_as_alone(first, "on_arrays", 1e-5)


@pytest.mark.slow_on("tensorflow", "jax")
def test_after_one_was_killed_the_restarted_pair_ends_with_the_bits_of_an_unbroken_run(tmp_path):
    unbroken = [each["unbroken"] for each in run(tmp_path, "unbroken", "killed", second_dies=True)]
    assert os.listdir(tmp_path / "backup") == ["a.backup"]
    for whole, found in zip(unbroken, run(tmp_path, "backed_up"), strict=True):
        assert (whole["first"], whole["steps"], "loud" in whole["kept"]) == (0, 16, True)
        assert found["backed_up"] == whole | {"first": 11}


@pytest.mark.backends("jax")
@pytest.mark.slow_on("jax")
def test_weights_that_are_sharded_across_them_convert_stop_with_the_cause_and_resume(tmp_path):
    jobs = "converted", "stuck", "full_disk", "unbroken", "killed"
    before = run(tmp_path, *jobs, second_dies=True, KERASMP_SHARDED="1")
    assert_as_alone(before[0], "converted", 1e-2)
    assert before[0]["converted"]["narrow"][:2] == [True, True]
    assert (tmp_path / "stderr0").read_text().count("No backup was written") == 2
    for first, found in zip(before, run(tmp_path, "backed_up", KERASMP_SHARDED="1"), strict=True):
        assert first["stuck"] == {"rows": [7]}
        assert first["unbroken"]["kept"] == []  # Whole weights would have had a cure.
        assert first["full_disk"] == first["unbroken"]
        assert found["backed_up"] == first["unbroken"] | {"first": 11}
