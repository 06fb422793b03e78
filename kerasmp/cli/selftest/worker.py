"""The program that runs checks or fits for `kerasmp selftest`, and prints each outcome as JSON.

It is a process of its own, so that a crash or a hang in a device's driver costs only one outcome.
"""

import contextlib
import dataclasses
import io
import json
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from kerasmp.cli.bench import fits, peers
from kerasmp.cli.bench.command import machine
from kerasmp.cli.selftest import checks

# The mark sets our outcomes apart from what the frameworks print to the same stream.
MARK = "outcome: "
_QUICK_SHRINK = 32


def fit_names(*, is_quick: bool) -> list[str]:
    return fits.names(_QUICK_SHRINK if is_quick else 1)


def _fit(name: str, *, is_quick: bool) -> dict[str, Any]:
    result = fits.of_model(name, peers.load(), _QUICK_SHRINK if is_quick else 1)
    return dataclasses.asdict(result)


def _outcome(job: Callable[[], dict[str, Any] | None]) -> dict[str, Any]:
    start = time.monotonic()
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            outcome = {"status": "passed", **(job() or {})}
    except Exception:
        outcome = {"status": "failed", "error": traceback.format_exc()[-4000:]}
    return outcome | {"seconds": round(time.monotonic() - start, 1), "machine": machine()}


def _main(part: str, is_quick: str, *names: str) -> None:
    job = checks.run if part == "checks" else partial(_fit, is_quick=is_quick == "1")
    for name in names:
        print(f"\n{MARK}{json.dumps(_outcome(partial(job, name)))}", flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
