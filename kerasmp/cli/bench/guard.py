"""Measures what the guard adds to a healthy `fit`, beside `guard=False` and stock Keras.

Run as a program, it prints the time to the first step and the peak of memory of one such `fit`.
"""

import importlib.util
import json
import sys
import time
from typing import Any

import keras
import numpy as np
from keras import layers

from kerasmp.analysis.comparison import stopwatch
from kerasmp.backend import memory
from kerasmp.cli import digits
from kerasmp.cli.bench import recipes, training
from kerasmp.cli.bench.memory import in_fresh_process
from kerasmp.cli.bench.timing import Contender, Ratio, Result, Timing, race
from kerasmp.cli.bench.work import Framework
from kerasmp.optimizers.compact_adam import CompactAdam
from kerasmp.policy import Policy
from kerasmp.sandbox import batches
from kerasmp.wrap import wrap

_WAYS = {"default": True, "guard=False": False}
# The long runs take this many turns, so that whatever else the machine does slows them alike.
_TURNS = 10


def steps(framework: Framework, rounds: int, shrink: int) -> list[Result]:
    rng = np.random.default_rng(0)
    count = 160 // shrink
    batch = rng.standard_normal((128, 256), "float32"), rng.standard_normal((128, 10), "float32")

    models = {way: _small_model(guard) for way, guard in _WAYS.items()}
    short = race(
        "A step of fit", {way: _a_step(m, batch, count) for way, m in models.items()}, rounds
    )
    short.compare("default", "guard=False", 1.03)

    models = {way: _small_model(guard) for way, guard in _WAYS.items()}
    count = 1000 // shrink
    seconds: dict[str, list[float]] = {way: [] for way in _WAYS}
    for _ in range(_TURNS):
        for way, model in models.items():
            start = time.perf_counter()
            stopwatch.fit(model, [batch], count, hooked=True)
            seconds[way].append(time.perf_counter() - start)
    timings = {way: Timing(sum(each), 0.0, each[0]) for way, each in seconds.items()}
    long = Result(f"{_TURNS * count:,} steps of a new model, the guard's checks included", timings)
    long.compare("default", "guard=False", 1.10)
    return [short, long]


def demo(_framework: Framework, rounds: int, shrink: int) -> list[Result]:
    """Times the demo's step in turns. The demo's own table times one run after the other."""
    rng = np.random.default_rng(0)
    batch = rng.random((digits.BATCH, 64), "float32"), rng.integers(10, size=digits.BATCH)
    models = {
        name: digits.classifier("mixed_float16", is_ours=name == "kerasmp")
        for name in ("kerasmp", "stock")
    }
    contenders = {name: _a_step(model, batch, 96 // shrink) for name, model in models.items()}
    result = race("A step of the demo's fit, in mixed_float16", contenders, rounds)
    result.compare("kerasmp", "stock", 1.0)
    return [result]


def _a_step(model: keras.Model, batch: Any, count: int) -> Contender:
    def after_the_first() -> float:
        clock = _Clock()
        stopwatch.fit(model, [batch], 1 + count, clock, hooked=True)
        # Each span of steps includes one poll of the device. The median leaves out the spans in
        # which the guard checks a batch.
        span = min(16, count)
        return float(np.median(np.diff(clock.ends[::span]))) / span

    return Contender(after_the_first, times_itself=True)


def starts(framework: Framework, _rounds: int, shrink: int) -> list[Result]:
    """Measures the time to the first step, with each `fit` in a process of its own."""
    results = []
    names = ["the 8-bit recipe"]
    if shrink == 1 and importlib.util.find_spec("keras_hub") is not None:
        names.append("distilbert in mixed_float16")
    for name in names:
        ours, plain = (in_fresh_process(__name__, name, way, 1536 // shrink) for way in _WAYS)
        timings = {
            way: Timing(found["first"], 0.0, found["first"], found["peak"])
            for way, found in zip(_WAYS, (ours, plain), strict=True)
        }
        result = Result(f"To the end of the first step of fit: {name}", timings)
        results.append(result)
        result.compare("default", "guard=False", 2.0 if "distilbert" in name else None)
        if ours["peak"] and plain["peak"]:
            result.ratios.append(
                Ratio("the same for peak memory", ours["peak"] / plain["peak"], 1.05)
            )
    return results


class _Clock(keras.callbacks.Callback):
    """Notes when each step ends."""

    def __init__(self) -> None:
        super().__init__()
        self.ends: list[float] = []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.ends.append(time.perf_counter())


def _small_model(guard: bool) -> keras.Model:
    # One small 16-bit layer gives the guard its work. More would time a CPU's emulation of them.
    hidden = [layers.Dense(width, "relu", dtype="float32") for width in (512, 512, 16)]
    last = [layers.Dense(16, dtype="mixed_float16"), layers.Dense(10, dtype="float32")]
    model = keras.Sequential([keras.Input((256,)), *hidden, *last])
    adam = keras.optimizers.Adam(1e-6, global_clipnorm=1.0)
    model.compile(wrap(adam, loss_scale="dynamic", guard=guard), "mse")
    return model


def _measure(name: str, way: str, width: str) -> dict[str, Any]:
    if "distilbert" in name:
        with Policy("mixed_float16").scope():
            adam = keras.optimizers.AdamW(1e-7, global_clipnorm=1.0)
            model, batch = training.distilbert_with(wrap(adam, guard=_WAYS[way]))
    else:
        compact = CompactAdam(global_clipnorm=1.0, bits=8)
        optimizer = wrap(compact, master_weights=False, guard=_WAYS[way])
        model, batch = recipes.build(recipes.Recipe("bfloat16", lambda: optimizer), int(width))
    data = [batches.as_batch(batch).data]
    clock = _Clock()
    start = time.perf_counter()
    # The second `fit` begins with the kind of check that the guard repeats later in a run.
    for _ in range(2):
        stopwatch.fit(model, data, 2, clock, hooked=True)
    return {"first": clock.ends[0] - start, "peak": memory.peak_bytes()}


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
