"""Times kerasmp beside stock Keras, bare Adam and the best peer outside Keras.

Contenders take turns within one run, on the GPU if there is one. KERAS_BACKEND
chooses the backend.
"""

import contextlib
import dataclasses
import gc
import importlib.metadata
import json
import os
import platform
import sys
from typing import Any

import keras
from absl import flags

from kerasmp._internal import cpu, tables, validation
from kerasmp._version import __version__
from kerasmp.backend import devices
from kerasmp.cli.bench import (
    activations,
    backup,
    fits,
    guard,
    known_misses,
    lengths,
    logger,
    lora,
    memory,
    peers,
    steps,
    training,
)
from kerasmp.cli.bench.timing import Disagreement, Result, misses
from kerasmp.policy import Policy

ARGUMENTS = ()

_SUITES = {
    "step": steps.large,
    "many": steps.many,
    "sparse": steps.sparse,
    "logger": logger.overhead,
    "guard": guard.steps,
    "demo": guard.demo,
    "start": guard.starts,
    "fits": fits.whole,
    "calls": fits.short_calls,
    "backup": backup.backups,
    "train": training.whole_steps,
    "distilbert": training.distilbert,
    "growth": steps.growth,
    "8bit": memory.eight_bits,
    "activations": activations.savings,
    "length": lengths.growth,
    "lora": lora.beside_peft,
    "int4": lora.in_int4,
    "loading": lora.loading,
    "memory": memory.peaks,
}


def define(values: flags.FlagValues) -> None:
    about = f"Any of {', '.join(_SUITES)}, with commas between; or all, which takes minutes."
    flags.DEFINE_list("suite", "step", about, flag_values=values)
    flags.DEFINE_integer("rounds", 41, "Timed steps for each contender.", flag_values=values)
    about = "Small sizes, to see that it runs. The targets do not apply."
    flags.DEFINE_bool("quick", False, about, flag_values=values)
    flags.DEFINE_bool("json", False, "Prints the results as JSON.", flag_values=values)


def run(values: flags.FlagValues) -> int:
    chosen = [validation.one_of("suite", name, [*_SUITES, "all"]) for name in values.suite or [""]]
    rounds = validation.count("rounds", values.rounds)
    # After 2,000 steps the loss scale would grow, but the suites' gradients are scaled once.
    if rounds > 1000:
        raise validation.invalid("rounds", rounds, "at most 1000")
    framework = peers.load()
    results = []
    possible = [name for name in _SUITES if name != "sparse" or framework.has_sparse_gradients]
    if "sparse" in chosen and "sparse" not in possible:
        raise NotImplementedError(f"Keras has no sparse gradients on {devices.name} to time.")
    for name in possible if "all" in chosen else dict.fromkeys(chosen):
        try:
            with Policy("float32").scope():
                found = _SUITES[name](framework, rounds, 32 if values.quick else 1)
        except Disagreement as error:
            print(f"kerasmp: error: {error}", file=sys.stderr)
            return 1
        gc.collect()
        for result in found:
            if values.quick:
                result.ratios = [dataclasses.replace(r, target=None) for r in result.ratios]
                result.footprints = [dataclasses.replace(f, target=None) for f in result.footprints]
            known_misses.explain(name, result)
        results += found
    if values.json:
        print(json.dumps({"machine": machine(), "results": list(map(dataclasses.asdict, results))}))
    else:
        print("\n" + ", ".join(f"{key}: {value}" for key, value in machine().items()))
        print(*map(_table, results), sep="\n")
    return 0


def machine() -> dict[str, Any]:
    versions = {"kerasmp": __version__, "keras": keras.__version__, devices.name: devices.version}
    for package in ("torch", "optax", "torchao", "bitsandbytes"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.setdefault(package, importlib.metadata.version(package))
    gpu = next((device.name for device in devices.accelerators()), "none")
    machine = {"cpu": cpu.name(), "cores": os.cpu_count(), "gpu": gpu, "backend": devices.name}
    return machine | {"python": platform.python_version()} | versions


def _table(result: Result) -> str:
    if result.footprints:
        rows = [
            [
                f.what,
                "unknown" if f.bytes is None else f"{f.bytes:.2f}",
                *_verdict(f.bytes, f.target),
            ]
            for f in result.footprints
        ]
        table = tables.as_text(["", "Bytes a parameter", "Target", ""], rows, right=(1, 2))
        return "\n".join(["", f"== {result.title}", "", table, *result.notes])
    if not result.timings:
        return "\n".join(["", f"== {result.title}", *result.notes])
    header = ["", "Median", "Spread", "First step", "Peak memory"]
    rows = [
        [
            name,
            f"{t.median * 1e3:.2f} ms",
            f"{t.spread * 1e3:.2f} ms",
            f"{t.first:.1f} s",
            f"{t.peak_bytes / 2**20:.0f} MiB" if t.peak_bytes else "",
        ]
        for name, t in result.timings.items()
    ]
    width = 5 if any(row[-1] for row in rows) else 4
    times = tables.as_text(header[:width], [row[:width] for row in rows], right=range(1, 5))
    ratios = [[r.what, f"{r.ratio:.3g}", *_verdict(r.ratio, r.target)] for r in result.ratios]
    compared = tables.as_text(["One over the other", "Ratio", "Target", ""], ratios, right=(1, 2))
    return "\n".join(["", f"== {result.title}", "", times, "", compared, *result.notes])


def _verdict(figure: float | None, target: float | None) -> list[str]:
    if figure is None or target is None:
        return ["", ""]
    return [f"{target:.2f}", "MISSED" if misses(figure, target) else "met"]
