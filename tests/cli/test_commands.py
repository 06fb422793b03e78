import json
import re

import keras
import numpy as np
import pytest

import kerasmp
from kerasmp.cli.bench import memory, peers, timing
from kerasmp.cli.main import main
from tests.helpers import BACKEND, command, python


@pytest.mark.slow_on("tensorflow", "jax")
def test_in_the_demo_the_fault_ruins_only_stock_mixed_precision(tmp_path, capsys):
    assert main(["demo", "--epochs=8", f"--plot={tmp_path / 'plot.png'}"]) == 0
    printed = capsys.readouterr().out
    healthy, faulty = np.reshape([float(x) for x in re.findall(r"([\d.]+)%", printed)], (3, 2)).T
    assert healthy.min() > 95
    assert faulty[1] < 20
    assert faulty[2] == pytest.approx(faulty[0], abs=1.5)
    assert "PLANTED FAULT" in printed
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow_on("tensorflow", "torch")
def test_the_benchmark_runs_every_suite_and_its_contenders_agree(request, capsys):
    # The rest compile for minutes.
    suites = {
        "tensorflow": "step,sparse",
        "jax": "step,logger",
        "torch": "step,many,logger,guard,distilbert,growth,8bit",
    }[BACKEND] + ",train,start" * (request.config.getoption("full") and BACKEND == "torch")
    assert main(["bench", f"--suite={suites}", "--quick", "--rounds=2", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["machine"]["keras"] == keras.__version__
    first = printed["results"][0]
    medians = {name: each["median"] for name, each in first["timings"].items()}
    assert first["ratios"][0]["ratio"] == medians["kerasmp"] / medians["stock"]
    assert sum("same weights" in "".join(result["notes"]) for result in printed["results"]) == (
        1 if BACKEND == "jax" else 2
    )


@pytest.mark.slow_on("torch")
@pytest.mark.process
@pytest.mark.backends("torch")
def test_the_memory_suite_finds_the_lean_recipe_below_a_half_of_float32s_16_bytes():
    (result,) = memory.peaks(peers.load(), 1, 2)
    (found,) = result.footprints
    assert 6 < found.bytes < 8


@pytest.mark.slow_on("tensorflow", "jax")
def test_the_benchmark_prints_a_table(capsys):
    assert (
        main(
            [
                "bench",
                "--suite",
                "sparse" if BACKEND == "tensorflow" else "many",
                "--quick",
                "--rounds",
                "2",
            ]
        )
        == 0
    )
    assert "kerasmp / stock" in capsys.readouterr().out


def test_the_benchmark_refuses_contenders_that_did_different_work():
    contenders = {
        name: timing.Contender(lambda: None, weights=lambda w=w: np.full(3, w))
        for name, w in {"a": 1.0, "b": 1.001}.items()
    }
    with pytest.raises(timing.Disagreement, match="b are"):
        timing.race("", contenders, 1)


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("demo", "epochs"),
        ("bench", "suite"),
        ("compare", "policies"),
        ("diagnose", "html"),
        ("convert", "keep_float32"),
    ],
)
def test_each_commands_help_is_short(name, flag, capsys):
    assert main([name, "--help"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert any(line.startswith(f"  --{flag}") for line in lines)
    assert len(lines) < 16


@pytest.mark.slow_on("tensorflow")
@pytest.mark.process
@pytest.mark.backends("tensorflow")
def test_both_ways_to_start_the_command_work_and_its_own_is_quiet():
    assert python("-m", "kerasmp", "--version").stdout == f"kerasmp {kerasmp.__version__}\n"
    done = command("--version")
    assert (done.stdout, done.stderr) == (f"kerasmp {kerasmp.__version__}\n", "")


@pytest.mark.backends("jax", "torch")
def test_a_suite_that_the_backend_cannot_run_is_refused_with_the_reason(capsys):
    assert main(["bench", "--suite", "sparse"]) == 2
    assert "no sparse gradients" in capsys.readouterr().err
