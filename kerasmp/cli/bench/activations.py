"""Measures what `recompute` and `chunk_loss` save and cost, and how well `summary` forecasts.

Run as a program, it prints the real peak and the forecast for one model at one batch size.
"""

import functools
import json
import statistics
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers
from keras.callbacks import LambdaCallback

from kerasmp._internal import resident
from kerasmp.analysis import footprint
from kerasmp.analysis.comparison import stopwatch
from kerasmp.analysis.summary import summary
from kerasmp.backend import devices, memory, trainer
from kerasmp.cli.bench import peers
from kerasmp.cli.bench.memory import in_fresh_process
from kerasmp.cli.bench.timing import Contender, Ratio, Result, race
from kerasmp.cli.bench.work import Framework
from kerasmp.plan.chunk_loss import chunk_loss
from kerasmp.plan.recompute import recompute
from kerasmp.sandbox import batches
from kerasmp.wrap import wrap

_TOKENS = 128
_WIDTH = 128
_CLASSES = 32_000
_PEER = "the framework's checkpoint"


class Block(keras.Layer):
    """A transformer block with dropout."""

    def __init__(self) -> None:
        super().__init__()
        self.norms = [layers.LayerNormalization() for _ in range(2)]
        self.attention = layers.MultiHeadAttention(4, _WIDTH // 4)
        self.dropout = layers.Dropout(0.1)
        self.wide = layers.Dense(4 * _WIDTH, "gelu")
        self.narrow = layers.Dense(_WIDTH)

    def build(self, shape: Any) -> None:
        for layer in (*self.norms, self.wide):
            layer.build(shape)
        self.attention.build(shape, shape)
        self.narrow.build((*shape[:-1], 4 * _WIDTH))

    def compute_output_shape(self, shape: Any) -> Any:
        return shape

    def call(self, x: Any) -> Any:
        normed = self.norms[0](x)
        x = x + self.attention(normed, normed)
        return x + self.dropout(self.narrow(self.wide(self.norms[1](x))))


def _language_model(blocks: int, classes: int) -> keras.Model:
    first = keras.Input((_TOKENS,), dtype="int32"), layers.Embedding(64, _WIDTH)
    return keras.Sequential([*first, *(Block() for _ in range(blocks)), layers.Dense(classes)])


def _resnet() -> keras.Model:
    return keras.applications.ResNet50(
        weights=None, input_shape=(128, 128, 3), classifier_activation=None
    )


class Job(NamedTuple):
    """One model to measure, with its targets.

    Attributes:
        build: Builds the model.
        sizes: The two batch sizes between which the growth of memory is measured.
        saving: The function that saves memory: `recompute` or `chunk_loss`.
        growth: The target for that growth. It is a ratio to the plain model's growth or, if
            `logits` is set, a number of bytes for each logit.
        time: The target for a step's time, as a ratio to the plain model's.
        logits: The number of logits in one sample.
        has_blocks: Whether the framework's own checkpoint can be compared on the model.
    """

    build: Callable[[], keras.Model]
    sizes: tuple[int, int]
    saving: Callable[[Any], Any]
    growth: float
    time: float
    logits: int = 0
    has_blocks: bool = False


_JOBS = {
    "16 transformer blocks": Job(
        lambda: _language_model(16, 64), (4, 16), recompute, 0.20, 1.45, has_blocks=True
    ),
    "ResNet50": Job(_resnet, (8, 24), recompute, 0.45, 1.45),
    "32,000 classes": Job(
        lambda: _language_model(0, _CLASSES), (8, 24), chunk_loss, 1.0, 1.35, _TOKENS * _CLASSES
    ),
}


def savings(framework: Framework, rounds: int, shrink: int) -> list[Result]:
    jobs = list(_JOBS)[-1:] if shrink > 1 else _JOBS
    return [_savings(framework, name, rounds, shrink) for name in jobs]


def _savings(framework: Framework, name: str, rounds: int, shrink: int) -> Result:
    job = _JOBS[name]
    ours = _JOBS[name].saving.__name__
    sizes = (1, 2) if shrink > 1 else job.sizes
    ways = ["plain", ours]
    if job.has_blocks and framework.has_checkpoint:
        ways.append(_PEER)
    contenders = {}
    timed = sizes[0]
    for way in ways:
        model, batch = _compiled(name, way, timed)
        seconds = functools.partial(
            stopwatch.seconds_a_step, model, [batches.as_batch(batch).data], 1
        )
        contenders[way] = Contender(lambda s=seconds: statistics.median(s()), times_itself=True)  # type: ignore[misc]
    result = race(f"{ours}: {name}, float32, batch {timed}", contenders, min(rounds, 9))
    result.compare(ours, "plain", job.time)
    result.compare(ours, _PEER)
    runs = {way: [in_fresh_process(__name__, name, way, size) for size in sizes] for way in ways}
    if not runs["plain"][0]["peak"]:
        return result
    growth = {way: large["peak"] - small["peak"] for way, (small, large) in runs.items()}
    logits = (sizes[1] - sizes[0]) * job.logits
    if logits:
        unit = "bytes a logit"
        size = logits
        compared = ways
    else:
        unit = "over plain"
        size = growth["plain"]
        compared = ways[1:]
    for way in compared:
        what = f"growth to batch {sizes[1]}, {unit}: {way}"
        result.ratios.append(Ratio(what, growth[way] / size, job.growth if way == ours else None))
    for way in ways[:2]:
        error = max(abs(run["forecast"] / run["peak"] - 1) for run in runs[way])
        result.ratios.append(Ratio(f"the forecast's larger error: {way}", error, 0.20))
    return result


def _compiled(name: str, way: str, size: int) -> tuple[keras.Model, tuple[np.ndarray, np.ndarray]]:
    model = _JOBS[name].build()
    draws = np.random.default_rng(0)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(wrap(keras.optimizers.Adam(1e-6)), loss, metrics=["accuracy"])
    if way == _PEER:
        peers.load().checkpoint([layer for layer in model.layers if isinstance(layer, Block)])
    elif way != "plain":
        _JOBS[name].saving(model)
    x = draws.integers(64, size=(size, *model.input_shape[1:])).astype(model.inputs[0].dtype)
    return model, (x, draws.integers(64, size=(size, *model.output_shape[1:-1])).astype("int32"))


def _measure(name: str, way: str, size: str) -> dict[str, Any]:
    """Returns the real peak of a short `fit`, and the forecast of `summary`.

    On a CPU, the peak leaves out the framework's own code and programs. It is what the variables
    hold, plus what a compiled step adds to the memory that was resident before it.
    """
    model, batch = _compiled(name, way, int(size))
    x, y = (np.concatenate([part] * 3) for part in batch)
    own = 0

    def after_first(number: int, logs: Any) -> None:
        nonlocal own
        if number == 0 and not devices.accelerators():
            trainer.release_gradients(model)
            held = footprint.bytes_of([*model.variables, *model.optimizer.variables])
            own = (memory.peak_bytes() or 0) - held if resident.reset_peak() else 0

    model.fit(
        x, y, int(size), verbose=0, callbacks=[LambdaCallback(on_train_batch_end=after_first)]
    )
    peak = memory.peak_bytes()
    forecast = None if way == _PEER else summary(model, *batch, batch_size=int(size)).peak_bytes
    return {"peak": peak and peak - own, "forecast": forecast}


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
