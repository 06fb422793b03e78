"""Times the steps of a real `fit`. `compare` and the benchmark's whole steps both use it."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, final

import keras

from kerasmp._internal.keras_private.trainer import own_fit
from kerasmp._internal.patching import patched
from kerasmp.backend import trainer
from kerasmp.conversion import model_optimizers
from kerasmp.optimizers.unwrapping import inner_of

_SHORTEST_ROUND = 0.1  # Seconds. The host waits for the device once a round, and `fit` does not.
_MOST_CALLS_IN_A_ROUND = 200
_WARM_UP_CALLS = 2


def fit(
    model: keras.Model, batches: Sequence[Any], steps: int, *callbacks: Any, hooked: bool = False
) -> dict[str, float]:
    """Trains on batches that are ready for `train_step`, in turn. Returns the epoch's logs.

    Unless it is `hooked`, no guard is added, which might cure the model while it is measured.
    """
    options = {"steps_per_epoch": steps, "callbacks": [*callbacks], "verbose": 0, "shuffle": False}
    is_bare, step = not isinstance(batches[0], tuple), model.train_step
    batches = [(batch,) for batch in batches] if is_bare else batches  # A generator yields tuples.

    def own_step(*args: Any) -> Any:
        """A function of its own, or JAX would reuse what it traced under another policy."""
        return step(*args[:-1], args[-1][0] if is_bare else args[-1])

    with patched(model, **{"train_step": own_step} if is_bare or not hooked else {}):
        # Not the model's own method: that of a KerasHub task would preprocess the batches again.
        history = (keras.Model.fit if hooked else own_fit())(
            model, trainer.endless(batches), **options
        )
    return {name: float(keras.ops.mean(values[-1])) for name, values in history.history.items()}


def seconds_a_step(model: keras.Model, batches: Sequence[Any], rounds: int) -> list[float]:
    """One figure for each round, after the calls that compile. A round is one step, or as many as
    fill 0.1 s or an accumulation window."""
    window = math.lcm(
        *(
            inner_of(o).gradient_accumulation_steps or 1
            for o in model_optimizers.optimizers_of(model)
        )
    )
    stopwatch = _Stopwatch(rounds, window // math.gcd(window, model.steps_per_execution))
    try:
        fit(model, batches, 2**30, stopwatch)
    finally:
        stopwatch.remove()
    return [seconds / model.steps_per_execution for seconds in stopwatch.seconds]


@final
class _Stopwatch(keras.callbacks.Callback):
    """It wraps `train_function`, since a hook at each batch would change how `fit` runs."""

    def __init__(self, rounds: int, fewest_calls: int) -> None:
        super().__init__()
        self.seconds: list[float] = []
        self._rounds = rounds
        self._fewest_calls = fewest_calls
        self._round = self._calls_left = _WARM_UP_CALLS
        self._start: float | None = None
        self._is_sized = False
        self._timed: Any = None
        self._function: Callable[..., Any] | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._timed = self.model
        self._function = self._timed.train_function
        vars(self._timed)["train_function"] = self._call

    def remove(self) -> None:
        if self._function is not None:
            vars(self._timed)["train_function"] = self._function

    def _call(self, *args: Any) -> Any:
        assert self._function is not None
        result = self._function(*args)
        self._calls_left -= 1
        if not self._calls_left:
            for leaf in keras.tree.flatten(result[0] if trainer.is_stateless else result)[:1]:
                keras.ops.convert_to_numpy(leaf)
            self._end_round()
        return result

    def _end_round(self) -> None:
        if self._start is None:
            self._round = self._fewest_calls
        else:
            seconds = (time.perf_counter() - self._start) / self._round
            wanted = min(_SHORTEST_ROUND / seconds, _MOST_CALLS_IN_A_ROUND)
            if self._is_sized or wanted <= self._round:
                self.seconds.append(seconds)
            else:
                self._round *= math.ceil(wanted / self._round)
            self._is_sized = True
        self._timed.stop_training = len(self.seconds) == self._rounds
        self._calls_left, self._start = self._round, time.perf_counter()
