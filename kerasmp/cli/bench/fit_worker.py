"""The program that runs one contender of the suite `fits`, one epoch for each request.

This makes each contender a whole program in a fresh process, and still lets them take turns. The
program reads a word from its input, and answers with a line of JSON:

- For "whole", it times an epoch's steps.
- For "outside", it times only what those steps spend outside the matrix products.
- For any other word, it gives its memory figures and ends.
"""

import contextlib
import functools
import json
import sys
import time
from collections.abc import Callable
from typing import Any, final

import keras
import numpy as np

from kerasmp.backend import devices, memory
from kerasmp.cli.bench import fit_models, peers
from kerasmp.cli.bench.work import Framework
from kerasmp.wrap import wrap

# The mark sets our answers apart from what the frameworks print to the same stream.
MARK = "answer: "
PLAIN = "plain PyTorch"
_MOST_EPOCHS = 10_000


@final
class _Turns:
    """Times each epoch, and then waits for the next request."""

    def __init__(self, framework: Framework, steps: int) -> None:
        self._framework = framework
        self._steps = steps
        self._start = time.perf_counter()
        self._outside_products: Callable[[], float] | None = None

    def after_epoch(self) -> bool:
        """Returns whether another epoch is wanted."""
        seconds = time.perf_counter() - self._start
        if self._outside_products:
            seconds = self._outside_products()
        _answer(seconds / self._steps)
        request = sys.stdin.readline().strip()
        is_apart = request == "outside"
        self._outside_products = self._framework.start_without_products() if is_apart else None
        self._start = time.perf_counter()
        return request in ("whole", "outside")


def _answer(value: Any) -> None:
    print(f"\n{MARK}{json.dumps(value)}", flush=True)


def _main(name: str, policy: str, way: str, is_emulated: str, *numbers: str) -> None:
    framework = peers.load()
    size = fit_models.Size(*map(int, numbers))
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(policy if way == "stock" else "float32")
    model, x = fit_models.MODELS[name](size)
    y = np.arange(len(x)) % 10
    with framework.with_bearable_products() if is_emulated == "True" else contextlib.nullcontext():
        turns = _Turns(framework, size.steps)
        if way == PLAIN:
            model = framework.plain_model(name, size)
            step = framework.plain_step(model, x, y, policy.removeprefix("mixed_"))
            _train_plainly(step, size.steps, turns)
        else:
            _fit(model, policy if way == "kerasmp" else None, x, y, size.steps, turns)
            step = functools.partial(model.train_on_batch, x, y)
        peak = memory.peak_bytes() if devices.accelerators() else None
        activations = framework.activation_bytes(model, step, x, y)
    _answer({"peak": peak, "activations": activations})


def _fit(model: keras.Model, policy: str | None, x: Any, y: Any, steps: int, turns: _Turns) -> None:
    def after_epoch(_epoch: int, logs: dict[str, Any]) -> None:
        float(logs["loss"])  # This waits for the device.
        model.stop_training = not turns.after_epoch()

    optimizer = keras.optimizers.AdamW(1e-4)
    model.compile(
        wrap(optimizer, policy=policy) if policy else optimizer, "sparse_categorical_crossentropy"
    )
    rows = len(x)
    x, y = (np.concatenate([part] * steps) for part in (x, y))
    clock = keras.callbacks.LambdaCallback(on_epoch_end=after_epoch)
    model.fit(x, y, rows, _MOST_EPOCHS, verbose=0, shuffle=False, callbacks=[clock])


def _train_plainly(step: Callable[[], Any], steps: int, turns: _Turns) -> None:
    for _ in range(_MOST_EPOCHS):
        losses = [step() for _ in range(steps)]
        float(losses[-1])
        if not turns.after_epoch():
            break


if __name__ == "__main__":
    _main(*sys.argv[1:])
