"""Whole training steps, and what the logger and the guard add to `fit`."""

import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

from kerasmp.backend import hardware
from kerasmp.callbacks.guard import NumericsGuard
from kerasmp.callbacks.logger import LossScaleLogger
from kerasmp.cli.bench.timing import Contender, Result, race
from kerasmp.cli.bench.work import Framework
from kerasmp.optimizers.compact_adam import CompactAdam
from kerasmp.optimizers.loss_scale_optimizer import wrap
from kerasmp.policy import Policy

Adam = keras.optimizers.Adam


def logger(framework: Framework, rounds: int, shrink: int) -> list[Result]:
    steps = 500 // shrink
    fit = _small_fit(framework, steps_per_execution=1)
    contenders = {
        "with the logger": Contender(lambda: fit(steps, logged=True)),
        "without": Contender(lambda: fit(steps, logged=False)),
    }
    overhead = race(f"fit: {steps} steps of a small dense model", contenders, rounds)
    overhead.compare("with the logger", "without", 1.05)

    long_fit, few = _small_fit(framework, framework.steps_per_execution), 50 * max(40 // shrink, 1)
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
    data = framework.repeated(batch)
    # One small 16-bit layer gives the guard its work. More would time a CPU's emulation of them.
    hidden = [layers.Dense(width, "relu", dtype="float32") for width in (512, 512, 16)]
    last = [layers.Dense(16, dtype="mixed_float16"), layers.Dense(10, dtype="float32")]
    model = keras.Sequential([keras.Input((256,)), *hidden, *last])
    model.compile(wrap(Adam(1e-6, global_clipnorm=1.0), loss_scale=1024), "mse")
    curing = NumericsGuard(cure=True)

    def after_the_first(*callbacks: Any) -> float:
        stopwatch = _Stopwatch()
        fit(1 + steps, stopwatch, *callbacks)
        return (time.perf_counter() - stopwatch.start) / steps

    def fit(steps: int, *callbacks: Any) -> None:
        model.fit(data(), steps_per_epoch=steps, callbacks=[*callbacks], verbose=0, shuffle=False)

    contenders = {
        "with the guard": Contender(lambda: after_the_first(curing), times_itself=True),
        "without": Contender(lambda: after_the_first(), times_itself=True),
        "first step, examined": Contender(lambda: fit(1, curing)),
    }
    result = race("A step of fit under NumericsGuard(cure=True)", contenders, rounds)
    result.compare("with the guard", "without", 1.05)
    return [result]


class _Stopwatch(keras.callbacks.Callback):
    """Starts before the second step."""

    start = 0.0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.start = time.perf_counter() if batch == 1 else self.start


def _small_fit(framework: Framework, steps_per_execution: int) -> Callable[..., None]:
    rng = np.random.default_rng(0)
    batch = rng.standard_normal((32, 64), "float32"), rng.standard_normal((32, 10), "float32")
    data = framework.repeated(batch)
    model = keras.Sequential([keras.Input((64,)), layers.Dense(128, "relu"), layers.Dense(10)])
    optimizer = wrap(Adam(global_clipnorm=1.0), loss_scale="dynamic")
    model.compile(optimizer, "mse", steps_per_execution=steps_per_execution)

    def fit(steps: int, *, logged: bool) -> None:
        callbacks = [LossScaleLogger()] if logged else []
        model.fit(data(), steps_per_epoch=steps, callbacks=callbacks, verbose=0, shuffle=False)

    return fit


def whole_steps(framework: Framework, rounds: int, shrink: int) -> list[Result]:
    native = hardware.fastest_policy()[0].removeprefix("mixed_")
    emulated = "float16" if framework.has_float16_attention else "bfloat16"
    dtype = emulated if native == "float32" else native
    recipes: dict[str, tuple[str, Callable[..., Any]]] = {"float32": ("float32", Adam)}
    for each in dict.fromkeys(["float16", dtype]):
        recipes[f"stock, mixed_{each}"] = f"mixed_{each}", Adam  # `compile` wraps it if need be.
        recipes[f"kerasmp, mixed_{each}"] = f"mixed_{each}", lambda **o: wrap(Adam(**o))
    recipes[f"kerasmp, {dtype} with masters"] = dtype, lambda **o: wrap(Adam(**o))
    recipes[f"kerasmp, mixed_{dtype}, CompactAdam"] = (
        f"mixed_{dtype}",
        lambda **o: wrap(CompactAdam(**o)),
    )

    results = []
    for title, build, shape in [
        (
            "a transformer block of width 512",
            _transformer,
            (max(8 // shrink, 1), 128 // shrink, 512),
        ),
        ("a small CNN", _cnn, (max(32 // shrink, 1), 32, 32, 3)),
    ]:
        contenders = {}
        for name, (policy, make) in recipes.items():
            is_float16 = keras.DTypePolicy(policy).compute_dtype == "float16"
            if framework.has_float16_attention or not (is_float16 and build is _transformer):
                contenders[name] = _training_step(framework, build, shape, policy, make)
        result = race(f"Training step: {title}, batch {shape}", contenders, min(rounds, 11))
        for name in contenders:
            if name.startswith("kerasmp, mixed") and "Compact" not in name:
                result.compare(name, name.replace("kerasmp", "stock"))
            if name.startswith("kerasmp"):
                result.compare(name, "float32")
        results.append(result)
    return results


def _training_step(
    framework: Framework,
    build: Callable[[Any], Any],
    shape: tuple[int, ...],
    policy: str,
    make: Callable[..., Any],
) -> Contender:
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal(shape, "float32"), rng.integers(10, size=shape[0])
    keras.utils.set_random_seed(0)
    with Policy(policy).scope():
        inputs = keras.Input(shape[1:])
        model = keras.Model(inputs, layers.Dense(10, "softmax", dtype="float32")(build(inputs)))
        # So small a rate that the model does not learn its one batch and lose its gradients.
        optimizer = make(learning_rate=1e-6, global_clipnorm=1.0)
        model.compile(optimizer, "sparse_categorical_crossentropy")

    return framework.training_step(model, (x, y))


def _transformer(x: Any) -> Any:
    h = layers.LayerNormalization()(x)
    x = layers.Add()([x, layers.MultiHeadAttention(8, 64)(h, h)])
    h = layers.Dense(2048, "relu")(layers.LayerNormalization()(x))
    return layers.GlobalAveragePooling1D()(layers.Add()([x, layers.Dense(512)(h)]))


def _cnn(x: Any) -> Any:
    for width in (32, 64, 128):
        x = layers.Conv2D(width, 3, strides=2, padding="same", activation="relu")(x)
    return layers.Dense(256, "relu")(layers.Flatten()(x))
