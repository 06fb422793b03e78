import json
import time

import psutil
import pytest

from kerasmp.cli.main import main
from kerasmp.cli.selftest import checks, worker

pytestmark = pytest.mark.filterwarnings("ignore:.*quantize")
QUICK = "a bad batch changes nothing and is logged"
SLOW = pytest.mark.slow_on("tensorflow", "jax")
# Stands in for the worker: the first check passes, the second crashes, and the last hangs.
WORKER = """
import os, subprocess, sys, time
for name in sys.argv[3:]:
    if name == "crashes":
        sys.exit("the driver is gone")
    if name == "hangs":
        subprocess.run([sys.executable, "-c", "import time; time.sleep(300)"])
    print('noise\\noutcome: {"status": "passed", "machine": {"gpu": "none"}}', flush=True)
"""


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == QUICK else SLOW) for name in checks.CHECKS]
)
def test_each_check_passes(name):
    checks.run(name)


def test_a_check_fails_if_its_feature_is_broken(monkeypatch):
    monkeypatch.setattr("kerasmp.step.forms.take_back", lambda *_: None)
    outcome = worker._outcome(lambda: checks.run(QUICK))
    assert outcome["status"] == "failed" and "off the reference" in outcome["error"]


@pytest.mark.process
def test_a_crash_costs_one_check_and_a_hang_ends_at_the_limit(tmp_path, monkeypatch, capsys):
    (tmp_path / "stand_in.py").write_text(WORKER)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(worker, "__name__", "stand_in")
    monkeypatch.setattr(checks, "CHECKS", dict.fromkeys(["first", "crashes", "third", "hangs"]))
    others, start = psutil.Process().children(recursive=True), time.monotonic()
    assert main(["selftest", "out.json", "--seconds=13"]) == 1
    assert time.monotonic() - start < 60
    assert psutil.Process().children(recursive=True) == others
    report = json.loads((tmp_path / "out.json").read_text())
    statuses = [outcome["status"] for outcome in report["checks"].values()]
    assert statuses == ["passed", "failed", "passed", "not run"]
    assert "the driver is gone" in report["checks"]["crashes"]["error"]
    assert (report["ok"], report["machine"]) == (False, {"gpu": "none"})
    assert "Checks: 1 failed, 1 not run, 2 passed." in capsys.readouterr().out


def test_a_folder_that_does_not_exist_is_refused_at_once(tmp_path, capsys):
    assert main(["selftest", str(tmp_path / "nowhere" / "out.json")]) == 2
    assert "nowhere" in capsys.readouterr().err


@pytest.mark.process
@pytest.mark.slow_on("tensorflow", "jax", "torch")
def test_the_whole_command_passes(tmp_path):
    assert main(["selftest", str(tmp_path / "out.json"), "--quick"]) == 0
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["fits"]["a transformer"]["timings"].keys() == {"kerasmp", "stock"}
