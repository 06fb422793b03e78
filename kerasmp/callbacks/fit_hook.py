"""Lets callbacks step in around each call of `model.train_function`, for the length of one `fit`.

A callback that edits `logs` reaches only the callbacks after it; what the function returns reaches
all of them. `trainer_hooks` puts a `FitHook` around `fit`, which also ends when that raises.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, final

import keras
import numpy as np

from kerasmp._internal.keras_private.trainer import EPOCH_LOGS_METHOD
from kerasmp._internal.patching import patched
from kerasmp._internal.running import FITTING
from kerasmp.backend import trainer
from kerasmp.backend.interfaces.training import StepWrapper
from kerasmp.conversion import model_optimizers
from kerasmp.optimizers.loss_scale_optimizer import LossScaleOptimizer
from kerasmp.step.step_log import StepLog
from kerasmp.tracing import batches, sandbox
from kerasmp.tracing.batches import Batch


class Listener(NamedTuple):
    """What one callback wants of the hook.

    Attributes:
        after_call: Returns values to add to the logs.
        step_wrapper: Each `train_step` runs through it. Equal ones share their compiled function.
        keeps_batches: Whether `FitHook.feed` is to hold on to them.
        before_first: Is shown the first batch, before its step.
        first_failed: Is shown it again if that step raised, and says whether to try once more.
        at_epoch_end: Is called before the epoch's metrics are read.
        on_recompile: Is called if another callback has given the model new optimizers.
    """

    after_call: Callable[[], dict[str, Any]] = dict
    step_wrapper: StepWrapper | None = None
    keeps_batches: bool = False
    before_first: Callable[[Any], None] | None = None
    first_failed: Callable[[Any, Exception], bool] = lambda *_: False
    at_epoch_end: Callable[[], None] = lambda: None
    on_recompile: Callable[[], None] = lambda: None


@final
class ModelCache:
    """What kerasmp keeps of a model between two calls of `fit`. It lies in the model itself, since
    all of it refers to the model, which nothing else may keep alive.

    Attributes:
        hook: That of the running `fit`.
        generator_states: Where the last `fit` has left the framework's random generators.
        kept: For each callback's own use, by a key of its choice.
    """

    def __init__(self, model: keras.Model) -> None:
        self.feed = trainer.feed(model)
        self.hook: FitHook | None = None
        self.generator_states: dict[str, np.ndarray] = {}
        self.kept: dict[str, Any] = {}
        self._model = model
        self._functions: dict[tuple[Any, ...], Callable[..., Any]] = {}

    @classmethod
    def of(cls, model: keras.Model) -> "ModelCache":
        if "_kerasmp" not in vars(model):  # Keras's `__setattr__` would track it.
            vars(model)["_kerasmp"] = cls(model)
        return vars(model)["_kerasmp"]

    def function_with(
        self,
        plain: Any,
        make: Callable[..., Any],
        wrappers: Sequence[StepWrapper],
        *,
        keeps_batches: bool,
    ) -> Callable[..., Any]:
        """A twin of the `plain` train function, whose steps run through the wrappers."""
        if not (wrappers and trainer.can_wrap_train_step()):
            return plain
        self._functions = {key: f for key, f in self._functions.items() if key[0] is plain}
        if (key := (plain, keeps_batches, *wrappers)) not in self._functions:
            model, step = self._model, self._model.train_step
            for wrapper in wrappers:
                step = trainer.wrap_train_step(model, step, wrapper)
            making = self.feed.making() if keeps_batches else contextlib.nullcontext()
            with making, patched(model, train_step=step, train_function=None):
                make(force=True)
                function = model.train_function

            def call(*args: Any) -> Any:
                # A user's function, or Keras's for PyTorch before 3.16, looks the step up late.
                with patched(model, train_step=step):
                    return function(*args)

            self._functions[key] = call
        return self._functions[key]


@final
class FitHook:
    """Stands in for a model's `train_function`, for any number of listeners.

    Attributes:
        feed: Keeps the batches, if a listener wants that.
        at_exit: Is closed when the `fit` has ended, in whatever way.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model, self._cache = model, ModelCache.of(model)
        self.feed, self.at_exit = self._cache.feed, contextlib.ExitStack()
        self._make = model.make_train_function
        self._to_epoch_logs = getattr(model, EPOCH_LOGS_METHOD)
        self._plain: Any = None
        self._function: Callable[..., Any] | None = None
        self._listeners: dict[Any, Listener] = {}
        self._optimizers = wrapped_optimizers(model)
        self._is_first, self._keeps_batches = True, False
        self._last_logs: Any = None
        self._own_logs: Any = None
        self._added: dict[str, Any] = {}
        self._echo: dict[str, float] | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator["FitHook"]:
        """Around Keras's `fit`. Afterwards the model has its own methods again."""
        methods = {
            "make_train_function": self._make_and_stand_in,
            EPOCH_LOGS_METHOD: self._epoch_logs,
        }
        with patched(self._model, **methods), patched(self._cache, hook=self), self.at_exit:
            self.at_exit.callback(FITTING.reset, FITTING.set(self._model))
            self.at_exit.callback(self._step_aside)
            yield self

    def __call__(self, *args: Any) -> Any:
        if self._echo is not None:
            self._last_logs, self._echo = self._echo, None
            return self.feed.without_a_step(args, self._last_logs)
        result = self._run_first(args) if self._is_first else self._run(*args)
        return trainer.after_train_function(self._model, result, self._extend)

    def listen(self, key: Any, listener: Listener) -> None:
        """It takes the place of an earlier one with that key."""
        self._listeners[key], self._function = listener, None
        self._keeps_batches = any(each.keeps_batches for each in self._listeners.values())

    def retrace(self) -> None:
        """From the next step on, the model is called as it is now."""
        with patched(self._model, train_function=None):
            self._make(force=True)
            self._plain, self._function = self._model.train_function, None

    def make_room(self, log: StepLog) -> None:
        """For several optimizer steps in each of an execution's training steps."""
        if log.reserve(8 * self._model.steps_per_execution):
            self.retrace()

    @contextlib.contextmanager
    def changing_the_model(self) -> Iterator[None]:
        """For `layer_plan.apply`, which would drop the function that `fit` is using."""
        try:
            with patched(self._model, train_function=self._model.train_function):
                yield
        finally:
            self.retrace()

    def as_batch(self, data: Any) -> Batch:
        """One that `feed` has kept, with the parts of all replicas."""
        return batches.as_batch(self.feed.whole(data))

    def train_on(self, batch: Any) -> None:
        """One more step, of which `fit` and its callbacks are not told."""
        self.feed.train_on(self._run, batch)

    def latest_logs(self) -> dict[str, float]:
        """The last call's, as far as they are single numbers. It waits for the device."""
        logs = (self._last_logs or {}).items()
        return {key: float(value) for key, value in logs if not len(getattr(value, "shape", ()))}

    def echo(self, logs: dict[str, float]) -> None:
        """The next call trains nothing, and returns these."""
        self._echo = logs

    def _make_and_stand_in(self, *args: Any, **kwargs: Any) -> None:
        self._make(*args, **kwargs)
        if self._model.train_function is self:
            return
        if self._plain is None and sandbox.seeds_of(self._model):
            self.at_exit.enter_context(self._own_draws())
        self._plain, self._function = self._model.train_function, None
        vars(self._model)["train_function"] = self
        if (optimizers := wrapped_optimizers(self._model)) != self._optimizers:
            self._optimizers, listeners, self._listeners = optimizers, self._listeners, {}
            self._keeps_batches = False
            for listener in listeners.values() if optimizers else ():
                listener.on_recompile()

    @contextlib.contextmanager
    def _own_draws(self) -> Iterator[None]:
        """Random layers go on where they were, as they do with seeds of their own. It begins after
        Keras has built the model, which draws too."""
        outer, own = trainer.generator_states(), self._cache.generator_states
        is_apart = any(
            not np.array_equal(outer[kind], own[kind]) for kind in outer.keys() & own.keys()
        )
        trainer.set_generator_states(own)
        try:
            yield
        finally:
            self._cache.generator_states = trainer.generator_states()
            if is_apart:  # What has drawn since the last `fit` must not draw the same again.
                trainer.set_generator_states(outer)

    def _step_aside(self) -> None:
        self.feed.clear()
        if vars(self._model).get("train_function") is self:
            vars(self._model)["train_function"] = self._plain
        self._listeners, self._keeps_batches, self._function = {}, False, None

    def _run(self, *args: Any) -> Any:
        if self._function is None:
            # Under a distribution, Keras reads the variables to make the function.
            arguments = self.feed.set_aside(args)
            wrappers = [each.step_wrapper for each in self._listeners.values() if each.step_wrapper]
            self._function = self._cache.function_with(
                self._plain, self._make, wrappers, keeps_batches=self._keeps_batches
            )
            args = arguments()
        return self._function(*self.feed.keeping(args) if self._keeps_batches else args)

    def _run_first(self, args: tuple[Any, ...]) -> Any:
        """A step that raised before any optimizer took it has changed nothing, so it can repeat."""
        looking = [each.before_first for each in self._listeners.values() if each.before_first]
        if not looking:
            self._is_first = False
            return self._run(*args)
        batch, arguments = self.feed.peek(args)
        self._is_first = False
        for look in looking:
            look(batch)
        steps = self._steps()
        while True:
            try:
                return self._run(*arguments())
            except Exception as error:
                self.feed.clear()
                self.feed.release_state()
                listeners = list(self._listeners.values())
                if self._steps() != steps or not any(
                    each.first_failed(batch, error) for each in listeners
                ):
                    raise

    def _steps(self) -> list[int]:
        return [int(optimizer.scaler.steps) for optimizer in self._optimizers]

    def _extend(self, logs: Any) -> Any:
        self._added = {}
        for listener in self._listeners.values():
            self._added.update(listener.after_call())
        self._own_logs = logs
        self._last_logs = {**self._added, **(logs or {})} if self._added else logs
        return self._last_logs

    def _epoch_logs(self, logs: Any) -> Any:
        """Keras takes any unknown key for the mark of a custom step, and then reports the last
        batch's logs in place of the metrics' own results, which differ under a strategy."""
        if logs is self._last_logs:  # Not those of the validation.
            for listener in self._listeners.values():
                listener.at_epoch_end()
        if logs is not self._last_logs or not self._added:
            return self._to_epoch_logs(logs)
        return {**self._added, **self._to_epoch_logs(self._own_logs or {})}


def wrapped_optimizers(model: keras.Model) -> list[LossScaleOptimizer]:
    found = model_optimizers.all_optimizers(model).values()
    return [optimizer for optimizer in found if isinstance(optimizer, LossScaleOptimizer)]


def require_wrapped(model: keras.Model, callback: str) -> list[LossScaleOptimizer]:
    """`wrapped_optimizers`, of which there is at least one."""
    if not (found := wrapped_optimizers(model)):
        cls = type(getattr(model, "optimizer", None))
        raise ValueError(
            f"`{callback}` needs an optimizer from `kerasmp.wrap`. Received a model compiled with "
            f"{cls.__module__}.{cls.__name__}. "
            "Use `model.compile(optimizer=kerasmp.wrap(optimizer), ...)`."
        )
    return found


def running(model: keras.Model | None) -> FitHook | None:
    """The hook of the model's running `fit`. None in a custom loop."""
    cache = vars(model).get("_kerasmp") if model is not None else None
    return cache.hook if cache else None
