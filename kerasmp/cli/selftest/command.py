"""Checks each feature on this machine's GPU, times whole fits, and writes one JSON file.

It needs no network and no test runner, and stops by itself. Without a GPU it
uses the CPU. KERAS_BACKEND chooses the backend.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import psutil
from absl import flags

from kerasmp._internal import files, tables, validation
from kerasmp.cli.selftest import checks, worker

ARGUMENTS = ("OUT.json",)
# This much of the time limit is kept for this process's own start and end.
_SECONDS_TO_END = 10
# The fits have processes of their own, so none may take the whole device's memory at its start.
_SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
_NOT_RUN = "not run"


def define(values: flags.FlagValues) -> None:
    about = "The time after which it stops, and writes what it has."
    flags.DEFINE_integer("seconds", 480, about, flag_values=values)
    about = "Small fits, to see that it runs."
    flags.DEFINE_bool("quick", False, about, flag_values=values)


def run(values: flags.FlagValues, out: str) -> int:
    """Returns 0 if every check has passed and no fit has failed. A fit may run out of time."""
    deadline = time.monotonic() + validation.count("seconds", values.seconds) - _SECONDS_TO_END
    report: dict[str, Any] = {
        "format": 1,
        "ok": False,
        "machine": None,
        "checks": {name: {"status": _NOT_RUN} for name in checks.CHECKS},
        "fits": {name: {"status": _NOT_RUN} for name in worker.fit_names(is_quick=values.quick)},
    }
    # Writing at once shows a wrong path now, rather than at the end.
    _write(report, out)
    for part in ("checks", "fits"):
        # If a worker crashes, another one is started for what is left.
        while _left(report[part]) and time.monotonic() < deadline:
            names = _left(report[part])
            for name, outcome in _outcomes(part, names, deadline, is_quick=values.quick):
                report["machine"] = outcome.pop("machine", report["machine"])
                report[part][name] = outcome
                print(tables.printable(f"{outcome['status']:8}{name}"), flush=True)
                _write(report, out)

    found = {
        part: [each["status"] for each in report[part].values()] for part in ("checks", "fits")
    }
    report["ok"] = set(found["checks"]) == {"passed"} and "failed" not in found["fits"]
    _write(report, out)
    for part, statuses in found.items():
        counts = (f"{statuses.count(status)} {status}" for status in sorted(set(statuses)))
        print(f"{part.capitalize()}: {', '.join(counts)}.")
    print(tables.printable(f"Wrote {out}."))
    return 0 if report["ok"] else 1


def _left(outcomes: dict[str, Any]) -> list[str]:
    return [name for name, outcome in outcomes.items() if outcome["status"] == _NOT_RUN]


def _outcomes(
    part: str, names: list[str], deadline: float, *, is_quick: bool
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the outcomes that one worker gives before it ends, crashes or runs out of time."""
    command = [sys.executable, "-m", worker.__name__, part, str(int(is_quick)), *names]
    environment = _SHARING | dict(os.environ) | {"KERAS_BACKEND": keras.backend.backend()}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=errors, text=True
        ) as process,
    ):
        timer = threading.Timer(deadline - time.monotonic(), _end, [process])
        timer.start()
        try:
            lines = (line for line in process.stdout or () if line.startswith(worker.MARK))
            waiting = list(names)
            for line in lines:
                yield waiting.pop(0), json.loads(line.removeprefix(worker.MARK))
            process.wait()
        finally:
            timer.cancel()
            _end(process)
        if waiting and time.monotonic() < deadline:
            errors.seek(0)
            why = f"The process ended with status {process.returncode}: {errors.read()[-2000:]}"
            yield waiting[0], {"status": "failed", "error": why}


def _end(process: subprocess.Popen[str]) -> None:
    """Ends the worker, with the processes that it has started."""
    with contextlib.suppress(psutil.NoSuchProcess):
        if process.poll() is None:
            own = psutil.Process(process.pid)
            for each in [*own.children(recursive=True), own][::-1]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()


def _write(report: dict[str, Any], out: str) -> None:
    with files.replacing(Path(out).expanduser()) as draft:
        draft.write_text(json.dumps(report, indent=1), encoding="utf-8")
