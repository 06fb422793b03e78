"""Measures what `BackupAndRestore` takes on the disk and in memory.

Run as a program, it prints the time, the peak of memory and the backup's size for one short `fit`.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerasmp.analysis import footprint
from kerasmp.backend import memory
from kerasmp.cli.bench import recipes
from kerasmp.cli.bench.memory import in_fresh_process
from kerasmp.cli.bench.timing import Ratio, Result, Timing
from kerasmp.cli.bench.work import Framework
from kerasmp.training.backup.callback import BackupAndRestore

_RECIPES = "cast_frozen, LoRA", "no masters, CompactAdam(bits=8)"
_WAYS = "training alone", "saving", "restoring and saving"


def backups(_framework: Framework, _rounds: int, shrink: int) -> list[Result]:
    """Runs each `fit` in a process of its own, and compares the peaks."""
    results = []
    for name in _RECIPES:
        with tempfile.TemporaryDirectory() as folder:
            runs = {w: in_fresh_process(__name__, name, w, 1536 // shrink, folder) for w in _WAYS}
        timings = {w: Timing(r["seconds"], 0.0, r["seconds"], r["peak"]) for w, r in runs.items()}
        result = Result(f"A fit of four steps, with two backups: {name}", timings)
        results.append(result)
        size = runs["saving"]["size"] / runs["saving"]["trained"]
        result.ratios.append(Ratio("size / trainable weights and optimizer state", size, 1.1))
        plain = runs[_WAYS[0]]["peak"]
        if plain:
            for way in _WAYS[1:]:
                what = f"peak: {way} / {_WAYS[0]}"
                result.ratios.append(Ratio(what, runs[way]["peak"] / plain, 1.05))
    return results


def _measure(name: str, way: str, width: str, folder: str) -> dict[str, Any]:
    keras.utils.set_random_seed(0)
    model, batch = recipes.build(recipes.RECIPES[name], int(width))
    x, y = (np.concatenate([part] * 2) for part in batch)
    callbacks = [] if way == _WAYS[0] else [BackupAndRestore(folder, 2, delete_checkpoint=False)]
    start = time.perf_counter()
    epochs = 4 if way == _WAYS[2] else 2
    model.fit(x, y, recipes.BATCH, epochs, verbose=0, callbacks=callbacks)
    seconds = time.perf_counter() - start
    peak = memory.peak_bytes()
    held = footprint.of_training(model)
    return {
        "seconds": seconds,
        "peak": peak,
        "size": sum(path.stat().st_size for path in Path(folder).iterdir()),
        "trained": footprint.bytes_of(model.trainable_weights) + held["masters"] + held["slots"],
    }


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
