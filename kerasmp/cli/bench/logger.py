"""Measures the time that the logger adds to `fit`."""

from collections.abc import Callable

import keras
import numpy as np
from keras import layers

from kerasmp.analysis.comparison import stopwatch
from kerasmp.cli.bench.timing import Contender, Result, race
from kerasmp.cli.bench.work import Framework
from kerasmp.training.logger.callback import LossScaleLogger
from kerasmp.wrap import wrap

Adam = keras.optimizers.Adam


def overhead(framework: Framework, rounds: int, shrink: int) -> list[Result]:
    steps = 500 // shrink
    fit = _small_fit(steps_per_execution=1)
    contenders = {
        "with the logger": Contender(lambda: fit(steps, logged=True)),
        "without": Contender(lambda: fit(steps, logged=False)),
    }
    added = race(f"fit: {steps} steps of a small dense model", contenders, rounds)
    added.compare("with the logger", "without", 1.03)

    long_fit = _small_fit(framework.steps_per_execution)
    few = 50 * max(40 // shrink, 1)
    contenders = {
        "1x": Contender(lambda: long_fit(few, logged=True)),
        "10x": Contender(lambda: long_fit(10 * few, logged=True)),
    }
    growth = race(f"fit with the logger: ten times {few} steps", contenders, min(rounds, 3))
    growth.compare("10x", "1x")
    return [added, growth]


def _small_fit(steps_per_execution: int) -> Callable[..., None]:
    rng = np.random.default_rng(0)
    batch = rng.standard_normal((32, 64), "float32"), rng.standard_normal((32, 10), "float32")
    model = keras.Sequential([keras.Input((64,)), layers.Dense(128, "relu"), layers.Dense(10)])
    optimizer = wrap(Adam(global_clipnorm=1.0), loss_scale="dynamic")
    model.compile(optimizer, "mse", steps_per_execution=steps_per_execution)

    def fit(steps: int, *, logged: bool) -> None:
        callbacks = [LossScaleLogger()] if logged else []
        stopwatch.fit(model, [batch], steps, *callbacks, hooked=True)

    return fit
