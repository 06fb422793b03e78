"""What the logger and the guard add to `fit`."""

import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

from kerasmp.callbacks.guard.callback import NumericsGuard
from kerasmp.callbacks.logger.callback import LossScaleLogger
from kerasmp.cli.bench.timing import Contender, Result, race
from kerasmp.cli.bench.work import Framework
from kerasmp.comparison import stopwatch
from kerasmp.optimizers.loss_scale_optimizer import wrap

Adam = keras.optimizers.Adam


def logger(framework: Framework, rounds: int, shrink: int) -> list[Result]:
    steps = 500 // shrink
    fit = _small_fit(steps_per_execution=1)
    contenders = {
        "with the logger": Contender(lambda: fit(steps, logged=True)),
        "without": Contender(lambda: fit(steps, logged=False)),
    }
    overhead = race(f"fit: {steps} steps of a small dense model", contenders, rounds)
    overhead.compare("with the logger", "without", 1.05)

    long_fit, few = _small_fit(framework.steps_per_execution), 50 * max(40 // shrink, 1)
    contenders = {
        "1x": Contender(lambda: long_fit(few, logged=True)),
        "10x": Contender(lambda: long_fit(10 * few, logged=True)),
    }
    growth = race(f"fit with the logger: ten times {few} steps", contenders, min(rounds, 3))
    growth.compare("10x", "1x")
    return [overhead, growth]


def guard(framework: Framework, rounds: int, shrink: int) -> list[Result]:
    steps, rng = 160 // shrink, np.random.default_rng(0)
    batch = rng.standard_normal((128, 256), "float32"), rng.standard_normal((128, 10), "float32")
    # One small 16-bit layer gives the guard its work. More would time a CPU's emulation of them.
    hidden = [layers.Dense(width, "relu", dtype="float32") for width in (512, 512, 16)]
    last = [layers.Dense(16, dtype="mixed_float16"), layers.Dense(10, dtype="float32")]
    model = keras.Sequential([keras.Input((256,)), *hidden, *last])
    model.compile(wrap(Adam(1e-6, global_clipnorm=1.0), loss_scale=1024), "mse")
    curing = NumericsGuard(cure=True)

    def after_the_first(*callbacks: Any) -> float:
        second = _SecondStep()
        fit(1 + steps, second, *callbacks)
        return (time.perf_counter() - second.start) / steps

    def fit(steps: int, *callbacks: Any) -> None:
        stopwatch.fit(model, [batch], steps, *callbacks)

    contenders = {
        "with the guard": Contender(lambda: after_the_first(curing), times_itself=True),
        "without": Contender(lambda: after_the_first(), times_itself=True),
        "first step, examined": Contender(lambda: fit(1, curing)),
    }
    result = race("A step of fit under NumericsGuard(cure=True)", contenders, rounds)
    result.compare("with the guard", "without", 1.05)
    return [result]


class _SecondStep(keras.callbacks.Callback):
    """Notes when that begins."""

    start = 0.0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.start = time.perf_counter() if batch == 1 else self.start


def _small_fit(steps_per_execution: int) -> Callable[..., None]:
    rng = np.random.default_rng(0)
    batch = rng.standard_normal((32, 64), "float32"), rng.standard_normal((32, 10), "float32")
    model = keras.Sequential([keras.Input((64,)), layers.Dense(128, "relu"), layers.Dense(10)])
    optimizer = wrap(Adam(global_clipnorm=1.0), loss_scale="dynamic")
    model.compile(optimizer, "mse", steps_per_execution=steps_per_execution)

    def fit(steps: int, *, logged: bool) -> None:
        stopwatch.fit(model, [batch], steps, *[LossScaleLogger()] if logged else [])

    return fit
