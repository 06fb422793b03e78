"""Measures each recipe's peak memory for each parameter, and times the 8-bit step."""

import contextlib
import functools
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from kerasmp._internal import resident
from kerasmp.cli.bench import recipes
from kerasmp.cli.bench.peers import process
from kerasmp.cli.bench.timing import Footprint, Result, race
from kerasmp.cli.bench.work import Framework, Work

_PEERS = "torchao", "bitsandbytes"
# glibc would otherwise keep large blocks that were freed, and the peak would depend on their order.
_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "131072"}

# The number of parameters, and the peak in bytes.
Peak = tuple[int, int | None]


def peaks(framework: Framework, _rounds: int, shrink: int) -> list[Result]:
    """Measures how the peak grows from a narrow model to a wide one.

    Taking the growth leaves out the framework's own memory.
    """
    # `--quick` does not shrink these, because PyTorch would then load its compiler for the wider
    # model alone.
    widths = 512, 1536
    names = list(recipes.RECIPES) if shrink == 1 else ["no masters, CompactAdam(bits=8)"]

    def footprint(name: str, peak_at: Callable[[int], Peak], target: float | None) -> Footprint:
        # This first run fills the compiler's cache, which takes memory only once.
        peak_at(widths[0])
        few, low = peak_at(widths[0])
        many, high = peak_at(widths[1])
        if low is None or high is None:
            return Footprint(name, None, target)
        return Footprint(name, (high - low) / (many - few), target)

    def ours(name: str, way: str, has_target: bool) -> Footprint:
        target = recipes.RECIPES[name].target if has_target else None
        return footprint(name, lambda width: _of_recipe(name, width, way), target)

    about = f"{recipes.LAYERS} Dense layers, from width {widths[0]} to {widths[1]:,}"
    whole = Result(f"Peak memory of a whole training step: {about}", {})
    whole.footprints = [ours(name, "whole", not framework.always_compiles) for name in names]
    packages = _PEERS if shrink == 1 else ()
    for package in packages:
        found = footprint(package, functools.partial(_of_peer, package), None)
        if found.bytes is None:
            whole.notes.append(_not_run(package))
        else:
            whole.footprints.append(found)
    if not (framework.has_xla_switch or framework.always_compiles):
        return [whole]
    alone = Result("Memory of the optimizer's step alone, as one XLA program", {})
    alone.footprints = [ours(name, "alone", True) for name in names if "mixed" not in name]
    return [whole, alone]


def eight_bits(framework: Framework, rounds: int, shrink: int) -> list[Result]:
    work = Work(
        framework, [(1024 // min(shrink, 8), 1024)] * max(16 // shrink, 1), dtype="bfloat16"
    )
    with contextlib.ExitStack() as stack:
        contenders = {"kerasmp": work.with_optimizer(recipes.in_8_bits(), 1.0)}
        packages = _PEERS if shrink == 1 else ()
        for package in packages:
            peer = process.start(stack, package, "LowBitStep", package, work.grads)
            if peer:
                contenders[package] = peer.contender(same_weights=False)
        size = sum(grad.size for grad in work.grads) / 2**20
        title = f"8-bit Adam step without masters: {size:g}M bfloat16 parameters"
        result = race(title, contenders, min(rounds, 21))
    ran = [package for package in _PEERS if package in contenders]
    fastest = min(ran, key=lambda package: result.timings[package].median, default=None)
    for package in ran:
        result.compare(
            "kerasmp", package, framework.targets["8bit"]["peer"] if package == fastest else None
        )
    result.notes += [_not_run(package) for package in _PEERS if package not in ran]
    return [result]


def in_fresh_process(
    module: str | Path, *arguments: object, for_peak: bool = True
) -> dict[str, Any]:
    """Runs one of the benchmark's programs, and returns the JSON that it prints.

    `for_peak` turns on the settings that show a true peak of memory, which make the program slower.
    """
    program = ["-m", module] if isinstance(module, str) else [str(module)]
    command = [sys.executable, *program, *map(str, arguments)]
    print(f"  running {' '.join(command[2:])}", file=sys.stderr, flush=True)
    environment = (
        os.environ | (_ENVIRONMENT if for_peak else {}) | {"KERAS_BACKEND": keras.backend.backend()}
    )
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise OSError(f"{arguments} ended with status {done.returncode}: {done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def _of_recipe(name: str, width: int, way: str) -> Peak:
    found = in_fresh_process(recipes.__name__, name, width, way)
    return found["parameters"], found["peak"]


def _of_peer(package: str, width: int) -> Peak:
    return peak_of_peer(package, "LowBitTraining", package, recipes.LAYERS, width, recipes.BATCH)


def peak_of_peer(package: str, kind: str, *arguments: object) -> Peak:
    """Returns the peak of a fresh process in which a class of `pure_torch` trains."""
    with contextlib.ExitStack() as stack:
        peer = process.start(stack, package, kind, *arguments, **_ENVIRONMENT)
        if peer is None:
            return 0, None
        parameters, on_device = peer.ask("train")
        return parameters, on_device or resident.peak_bytes(peer.process.pid)


def _not_run(package: str) -> str:
    return f"{package} did not run: it is not installed for this device."
