"""`kerasmp bench` runs and reports. No test here judges a time."""

import contextlib
import importlib
import io
import json
import math
import runpy
from types import SimpleNamespace
from unittest import mock

import keras
import numpy as np
import pytest

from kerasmp.cli.bench import command, lengths, lora, memory, peers, timing
from kerasmp.cli.main import main
from tests.helpers import BACKEND

WITH_HUB = "distilbert", "length", "lora", "int4", "loading"


@pytest.fixture
def in_this_process(monkeypatch):
    """Runs the benchmark's programs here, since a fresh process takes seconds to start."""

    def run(line, **_):
        module, *arguments = line[2:]
        path = importlib.import_module(module).__file__
        with (
            mock.patch("sys.argv", [path, *arguments]),
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            runpy.run_path(path, {}, "__main__")
        return SimpleNamespace(returncode=0, stdout=printed.getvalue())

    monkeypatch.setattr(memory, "subprocess", SimpleNamespace(run=run))


def figures_of(suite, capsys, *flags):
    """Runs a suite for one round, and returns its results."""
    assert main(["bench", f"--suite={suite}", "--rounds=1", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out.splitlines()[-1])["results"]


def assert_measured(results):
    assert results
    for result in results:
        assert result["timings"] or result["footprints"], result["title"]
        assert all(each["median"] > 0 for each in result["timings"].values())
        assert all(math.isfinite(each["ratio"]) for each in result["ratios"])


def on_its_quickest_backend(suite):
    """PyTorch compiles nothing, but only TensorFlow has sparse gradients."""
    backend = "tensorflow" if suite == "sparse" else "torch"
    return pytest.param(suite, marks=pytest.mark.backends(backend))


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize("suite", list(map(on_its_quickest_backend, command._SUITES)))
def test_each_suite_runs_at_its_quick_size(suite, capsys):
    results = figures_of(suite, capsys, "--quick")
    if suite in WITH_HUB:
        assert all("no --quick" in result["notes"][0] for result in results)
    else:
        assert_measured(results)


@pytest.mark.download
@pytest.mark.backends("torch")
@pytest.mark.filterwarnings("ignore::UserWarning:keras")
@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize("suite", WITH_HUB)
def test_each_suite_with_keras_hub_runs(suite, capsys, monkeypatch):
    if suite == "lora":
        pytest.importorskip("peft")
    monkeypatch.setattr(lengths, "_SHORT", 32)
    monkeypatch.setattr(lengths, "_LONG", 64)
    monkeypatch.setattr(lora, "_TOKENS", 8)
    assert_measured(figures_of(suite, capsys))


@pytest.mark.slow_on("tensorflow", "torch")
def test_the_contenders_of_the_optimizers_suites_agree(request, capsys):
    # On TensorFlow and JAX, the other suites compile for minutes.
    suites = {
        "tensorflow": "step,sparse",
        "jax": "step,logger",
        "torch": "step,many,logger,guard,distilbert,growth,8bit",
    }[BACKEND]
    if BACKEND == "torch" and request.config.getoption("full"):
        suites += ",train,start"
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
    suite = "sparse" if BACKEND == "tensorflow" else "many"
    assert main(["bench", "--suite", suite, "--quick", "--rounds", "2"]) == 0
    assert "kerasmp / stock" in capsys.readouterr().out


def test_the_benchmark_refuses_contenders_that_did_different_work():
    contenders = {
        name: timing.Contender(lambda: None, weights=lambda w=w: np.full(3, w))
        for name, w in {"a": 1.0, "b": 1.001}.items()
    }
    with pytest.raises(timing.Disagreement, match="b are"):
        timing.race("", contenders, 1)


@pytest.mark.parametrize(("ratio", "is_missed"), [(1.2, False), (1.4, True)])
def test_a_missed_target_is_printed_with_its_known_reason(ratio, is_missed, capsys, monkeypatch):
    timings = {"kerasmp": timing.Timing(ratio, 0, 1), "stock": timing.Timing(1, 0, 1)}
    result = timing.Result("A tiny model", timings)
    result.compare("kerasmp", "stock", 1.3)
    monkeypatch.setitem(command._SUITES, "calls", lambda *_: [result])
    assert main(["bench", "--suite=calls"]) == 0
    printed = capsys.readouterr().out
    assert ("MISSED" in printed, "nearly all overhead" in printed) == (is_missed, is_missed)
