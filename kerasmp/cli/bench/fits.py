"""Whole programs from `compile` on, beside stock Keras: what a user with a stopwatch would find.

As a program, it prints the times of one such `fit`.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

from kerasmp.backend import devices, hardware, memory
from kerasmp.cli.bench import peers
from kerasmp.cli.bench.memory import in_fresh_process
from kerasmp.cli.bench.timing import Contender, Ratio, Result, Timing, race
from kerasmp.cli.bench.work import Framework
from kerasmp.wrap import wrap

_EPOCHS, _LOSS = 7, "sparse_categorical_crossentropy"


class _Size(NamedTuple):
    batch: int
    steps: int  # In an epoch, whose end waits for the device.
    width: int
    pixels: int


# At a CPU's size, an accelerator would mostly wait for the host.
_ON_A_CPU, _ON_AN_ACCELERATOR = _Size(16, 1, 512, 64), _Size(64, 8, 1024, 224)


def _transformer(size: _Size, shrink: int) -> tuple[keras.Model, np.ndarray]:
    width, length = size.width // shrink, size.width // 4 // shrink
    x = layers.Embedding(1000, width)(tokens := keras.Input((length,), dtype="int32"))
    for _ in range(4 if shrink == 1 else 1):
        h = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(8, width // 8, dropout=0.1)(h, h)
        h = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x))
        x = x + layers.Dropout(0.1)(layers.Dense(width)(h))
    model = keras.Model(tokens, layers.Dense(10, "softmax")(layers.GlobalAveragePooling1D()(x)))
    return model, np.random.default_rng(0).integers(1000, size=(size.batch, length), dtype="int32")


def _application(name: str) -> Callable[[_Size, int], tuple[keras.Model, np.ndarray]]:
    def build(size: _Size, _shrink: int) -> tuple[keras.Model, np.ndarray]:
        shape = size.pixels, size.pixels, 3
        model = getattr(keras.applications, name)(weights=None, input_shape=shape, classes=10)
        return model, np.random.default_rng(0).random((size.batch, *shape), "float32")

    return build


_MODELS = {
    "a transformer": _transformer,
    **{name: _application(name) for name in ("ResNet50", "MobileNetV2")},
}


def whole(framework: Framework, _rounds: int, shrink: int) -> list[Result]:
    return [of_model(name, framework, shrink) for name in names(shrink)]


def names(shrink: int) -> list[str]:
    """Returns those of the models that are timed at this size."""
    return list(_MODELS)[: None if shrink == 1 else 1]


def of_model(name: str, framework: Framework, shrink: int) -> Result:
    """Times each way in a process of its own, in the policy that suits the hardware best."""
    native = hardware.fastest_policy()[0]
    policy = framework.emulated_policy if native == "float32" else native
    ways = ["kerasmp", "stock", "float32", *["autocast"] * framework.has_autocast]
    timings = {}
    for way in ways if shrink == 1 else ways[:2]:
        found = in_fresh_process(__name__, name, policy, way, shrink, for_peak=False)
        low, median, high = np.percentile(found["later"], [25, 50, 75]).tolist()
        timings[way] = Timing(median, high - low, found["first"], found["peak"])
    result = Result(f"A whole fit of {name}, in {policy}", timings)
    allowed = 1.5 * timings["stock"].first + 2
    what = "to the first step: kerasmp / (1.5 x stock + 2 s)"
    result.ratios.append(Ratio(what, timings["kerasmp"].first / allowed, 1.0))
    for peer in ways[1:]:
        result.compare("kerasmp", peer, 0.95 if peer == "stock" else None)
    return result


def short_calls(_framework: Framework, rounds: int, _shrink: int) -> list[Result]:
    x, y = np.ones((32, 8), "float32"), np.ones((32, 1), "float32")

    def contender(optimizer: Any, call: Callable[[keras.Model], Any]) -> Contender:
        stack = [layers.Dense(8, "relu", dtype="mixed_float16"), layers.Dense(1)]
        model = keras.Sequential([keras.Input((8,)), *stack])
        model.compile(optimizer, "mse")
        return Contender(lambda: call(model))

    calls: dict[str, Callable[[keras.Model], Any]] = {
        "fit": lambda model: model.fit(x, y, batch_size=8, verbose=0),
        "train_on_batch": lambda model: model.train_on_batch(x, y),
    }
    results = []
    for name, call in calls.items():
        stock = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(1e-6))
        optimizers = {"kerasmp": wrap(keras.optimizers.Adam(1e-6)), "stock": stock}
        contenders = {way: contender(optimizer, call) for way, optimizer in optimizers.items()}
        results.append(result := race(f"A tiny model's repeated {name}", contenders, rounds))
        result.compare("kerasmp", "stock", 1.3)
    return results


def _measure(name: str, policy: str, way: str, shrink: str) -> dict[str, Any]:
    """The seconds from `compile` to the end of the first step, those of a step in each later
    epoch, and an accelerator's peak of memory."""
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(policy if way == "stock" else "float32")
    size = _ON_AN_ACCELERATOR if devices.accelerators() else _ON_A_CPU
    (model, x), y = _MODELS[name](size, int(shrink)), np.arange(size.batch) % 10
    ends = [time.perf_counter()]
    if way == "autocast":
        step = peers.load().autocast_step(model, x, y, policy.removeprefix("mixed_"))
        for _ in range(_EPOCHS):
            losses = [step() for _ in range(size.steps)]
            float(losses[-1])
            ends.append(time.perf_counter())
    else:
        optimizer = keras.optimizers.AdamW(1e-4)
        model.compile(wrap(optimizer, policy=policy) if way == "kerasmp" else optimizer, _LOSS)
        # The logs of an epoch are on the host, so its steps have ended.
        clock = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: ends.append(time.perf_counter())
        )
        x, y = (np.concatenate([part] * size.steps) for part in (x, y))
        model.fit(x, y, size.batch, _EPOCHS, verbose=0, shuffle=False, callbacks=[clock])
    first, *later = np.diff(ends).tolist()
    later = [seconds / size.steps for seconds in later]
    first -= (size.steps - 1) * float(np.median(later))
    peak = memory.peak_bytes() if devices.accelerators() else None
    return {"first": first, "later": later, "peak": peak}


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
