"""Times the steps of a real `fit`, for `compare` and for the benchmark."""

import contextlib
import functools
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, final

import keras

from kerasmp._keras.interception import Stage, intercepting
from kerasmp._keras.trainer import own_fit, with_train_function
from kerasmp.backend import trainer
from kerasmp.optimizers.unwrapping import inner_of
from kerasmp.plan import model_optimizers, step_plan

# The host waits for the device once in each round, which a plain `fit` does not. So a round lasts
# at least this many seconds.
_SHORTEST_ROUND = 0.1
_MOST_CALLS_IN_A_ROUND = 200
_WARM_UP_CALLS = 2


def fit(
    model: keras.Model, batches: Sequence[Any], steps: int, *callbacks: Any, hooked: bool = False
) -> dict[str, float]:
    """Trains on prepared batches in turn, and returns the epoch's logs.

    Unless `hooked` is set, this bypasses kerasmp's hook on `fit`. That would add a guard, which
    might cure the model while it is being measured.
    """
    options = {"steps_per_epoch": steps, "callbacks": [*callbacks], "verbose": 0, "shuffle": False}
    is_bare = not isinstance(batches[0], tuple)
    # Keras requires a generator to yield tuples.
    batches = [(batch,) for batch in batches] if is_bare else batches

    def step(proceed: Any, *args: Any) -> Any:
        """Unpacks a bare batch. As a new function, it also keeps JAX from reusing an old trace."""
        return proceed(*args[:-1], args[-1][0] if is_bare else args[-1])

    with contextlib.ExitStack() as stack:
        if is_bare or not hooked:
            stack.enter_context(
                intercepting(model, Stage.TIMING, train_step=trainer.as_written(step))
            )
        # This is Keras's own `fit`, since that of a KerasHub task would preprocess the batches
        # again.
        history = (keras.Model.fit if hooked else own_fit())(
            model, trainer.endless(batches), **options
        )
    return {name: float(keras.ops.mean(values[-1])) for name, values in history.history.items()}


def seconds_a_step(model: keras.Model, batches: Sequence[Any], rounds: int) -> list[float]:
    """Returns the seconds that a step took in each round, after the calls that compile.

    A round is one step, or as many steps as fill 0.1 seconds or an accumulation window.
    """
    window = math.lcm(
        *(
            inner_of(o).gradient_accumulation_steps or 1
            for o in model_optimizers.optimizers_of(model)
        )
    )
    stopwatch = _Stopwatch(rounds, window // math.gcd(window, model.steps_per_execution))
    with _timed(model, stopwatch):
        fit(model, batches, 2**30)
    return [seconds / model.steps_per_execution for seconds in stopwatch.seconds]


@contextlib.contextmanager
def _timed(model: keras.Model, stopwatch: "_Stopwatch") -> Iterator[None]:
    """Shows the stopwatch the result of each call of the train function in the block's `fit`."""

    def call(function: Any, *args: Any) -> Any:
        result = step_plan.call_train_function(model, function, *args)
        stopwatch.after_call(model, result)
        return result

    def make_function(proceed: Any, /, *args: Any, **kwargs: Any) -> None:
        proceed(*args, **kwargs)
        timed = functools.partial(call, model.train_function)
        stack.enter_context(with_train_function(model, timed))

    with contextlib.ExitStack() as stack:
        stack.enter_context(intercepting(model, Stage.TIMING, make_train_function=make_function))
        yield


@final
class _Stopwatch:
    """Times rounds of calls. It is not a callback, since one would change how `fit` runs."""

    def __init__(self, rounds: int, fewest_calls: int) -> None:
        self.seconds: list[float] = []
        self._rounds = rounds
        self._fewest_calls = fewest_calls
        self._round = _WARM_UP_CALLS
        self._calls_left = _WARM_UP_CALLS
        self._start: float | None = None
        self._is_sized = False

    def after_call(self, model: keras.Model, result: Any) -> None:
        self._calls_left -= 1
        if not self._calls_left:
            # To read one of the logs waits for the device.
            for leaf in keras.tree.flatten(result[0] if trainer.is_stateless else result)[:1]:
                keras.ops.convert_to_numpy(leaf)
            self._end_round()
            model.stop_training = len(self.seconds) == self._rounds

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
        self._calls_left = self._round
        self._start = time.perf_counter()
