"""Times whole programs from `compile` on, beside the same programs on stock Keras."""

import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import layers

from kerasmp.backend import devices, hardware
from kerasmp.cli.bench import fit_models, fit_worker
from kerasmp.cli.bench.fit_worker import PLAIN
from kerasmp.cli.bench.timing import Contender, Ratio, Result, race
from kerasmp.cli.bench.work import Framework
from kerasmp.wrap import wrap

_MOST_ROUNDS = 7
_ROUNDS_WITHOUT_PRODUCTS = 3

Ask = Callable[[str], Any]


def whole(framework: Framework, rounds: int, shrink: int) -> list[Result]:
    return [of_model(name, framework, shrink, rounds) for name in names(shrink)]


def names(shrink: int) -> list[str]:
    """Returns the names of the models that are timed at this size."""
    every = list(fit_models.MODELS)
    return every if shrink == 1 else every[:1]


def of_model(name: str, framework: Framework, shrink: int, rounds: int = 5) -> Result:
    """Times each way to train in a process of its own, in the policy that suits the hardware."""
    native = hardware.fastest_policy()[0]
    policy = framework.emulated_policy if native == "float32" else native
    is_on_a_cpu = not devices.accelerators()
    is_emulated = is_on_a_cpu and native == "float32" and framework.emulates_slowly
    size = fit_models.ON_A_CPU if is_on_a_cpu else fit_models.ON_AN_ACCELERATOR
    ways = ["kerasmp", "stock", "float32"]
    if framework.has_plain_models:
        ways.append(PLAIN)
    if shrink > 1:
        size = fit_models.QUICK
        ways = ways[:2]

    result = Result(f"A whole fit of {name}, in {policy}", {})
    outside: dict[str, float] = {}
    activations: dict[str, int] = {}
    # An accelerator's times are steady, and its memory may not hold all the contenders at once.
    groups = [ways] if is_on_a_cpu else [[way] for way in ways]
    for together in groups:
        with contextlib.ExitStack() as stack:
            firsts: dict[str, float] = {}
            asks: dict[str, Ask] = {}
            for way in together:
                asks[way] = stack.enter_context(_worker(name, policy, way, is_emulated, size))
                firsts[way] = asks[way]("")
            timings = race(result.title, _contenders(asks), min(rounds, _MOST_ROUNDS)).timings
            if is_emulated:
                outside |= _outside_products(asks)
            for way, ask in asks.items():
                memory = ask("memory")
                timing = timings[way]
                timing.first = firsts[way] * size.steps - timing.median * (size.steps - 1)
                timing.peak_bytes = memory["peak"]
                activations[way] = memory["activations"]
            result.timings |= timings

    allowed = 1.5 * result.timings["stock"].first + 2
    what = "to the first step: kerasmp / (1.5 x stock + 2 s)"
    result.ratios.append(Ratio(what, result.timings["kerasmp"].first / allowed, 1.0))
    targets = {"stock": framework.targets["fits"].get(name), PLAIN: 1.0}
    for peer in ways[1:]:
        has_target = is_on_a_cpu and native != "float32"
        result.compare("kerasmp", peer, targets.get(peer) if has_target else None)
        if outside and peer != "float32":
            what = f"outside the products: kerasmp / {peer}"
            result.ratios.append(Ratio(what, outside["kerasmp"] / outside[peer]))
    for peer in ways[1:]:
        ratio = activations["kerasmp"] / activations[peer]
        target = 1.0 if peer == PLAIN else None
        result.ratios.append(Ratio(f"activations: kerasmp / {peer}", ratio, target))
    sizes = ", ".join(f"{way} {total / 1e6:,.0f} MB" for way, total in activations.items())
    result.notes.append(f"Activations, {framework.activations_are}: {sizes}.")
    if outside:
        times = ", ".join(f"{way} {seconds * 1e3:,.0f} ms" for way, seconds in outside.items())
        result.notes.append(f"This CPU emulates 16-bit products. Outside of those: {times}.")
    return result


def _contenders(asks: dict[str, Ask]) -> dict[str, Contender]:
    steps = {way: functools.partial(ask, "whole") for way, ask in asks.items()}
    return {way: Contender(step, times_itself=True) for way, step in steps.items()}


def _outside_products(asks: dict[str, Ask]) -> dict[str, float]:
    ways = [way for way in asks if way != "float32"]
    rounds = [[asks[way]("outside") for way in ways] for _ in range(_ROUNDS_WITHOUT_PRODUCTS)]
    return dict(zip(ways, map(statistics.median, zip(*rounds, strict=True)), strict=True))


@contextlib.contextmanager
def _worker(
    name: str, policy: str, way: str, is_emulated: bool, size: fit_models.Size
) -> Iterator[Ask]:
    """Starts `fit_worker`, and yields a function that sends it any request and gives its answer."""
    arguments = name, policy, way, is_emulated, *size
    command = [sys.executable, "-m", fit_worker.__name__, *map(str, arguments)]
    environment = os.environ | {"KERAS_BACKEND": keras.backend.backend()}
    # With more threads, TensorFlow would run other ops during the slow products, and hide their
    # time.
    if is_emulated:
        environment["TF_NUM_INTEROP_THREADS"] = "1"
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, env=environment, stderr=errors, **pipes) as process,
    ):

        def ask(request: str) -> Any:
            if request:
                print(request, file=process.stdin, flush=True)
            for line in process.stdout or ():
                if line.startswith(fit_worker.MARK):
                    return json.loads(line.removeprefix(fit_worker.MARK))
            status = process.wait()
            errors.seek(0)
            raise OSError(f"{arguments} ended with status {status}: {errors.read()[-2000:]}")

        yield ask


def short_calls(_framework: Framework, rounds: int, _shrink: int) -> list[Result]:
    x = np.ones((32, 8), "float32")
    y = np.ones((32, 1), "float32")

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
        result = race(f"A tiny model's repeated {name}", contenders, rounds)
        results.append(result)
        result.compare("kerasmp", "stock", 1.3)
    return results
