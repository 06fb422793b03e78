import re

import numpy as np
import pytest

import kerasmp
from kerasmp.cli.main import main
from tests.helpers import command, python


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
