"""Lets callbacks step in around each call of `model.train_function`.

A callback that edits `logs` reaches only the callbacks after it; what the function returns reaches
all of them. An exception in `fit` skips `on_train_end`, so the hook may outlast its `fit`. It then
does nothing but remove itself, at the first call from anywhere else.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, final

import keras

from kerasmp._internal.keras_private.trainer import EPOCH_LOGS_METHOD, running_fit, would_compile
from kerasmp._internal.patching import patched
from kerasmp.backend import trainer
from kerasmp.backend.feeding import Feed
from kerasmp.backend.interfaces.training import StepWrapper
from kerasmp.conversion import model_optimizers
from kerasmp.optimizers.loss_scale_optimizer import LossScaleOptimizer
from kerasmp.step.step_log import StepLog

_NAMES = "train_function", EPOCH_LOGS_METHOD


class Listener(NamedTuple):
    """What one callback wants of the hook."""

    after_call: Callable[[], dict[str, Any]]  # Returns values to add to the logs.
    on_removal: Callable[[], None]  # However the `fit` has ended.
    step_wrapper: StepWrapper | None
    traces: dict[Any, Any]  # Keeps the wrapped function for the callback's next `fit`.
    feed: Feed | None = None  # Keeps the batches. It needs a `step_wrapper`.
    first: Callable[..., bool] | None = None  # Examines the first batch; see `_run_first`.
    at_epoch_end: Callable[[], None] = lambda: None  # Before the epoch's metrics are read.


@final
class TrainFunctionHook:
    """Stands in for a model's `train_function` during one `fit`, for any number of callbacks."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._fit = running_fit()
        self._shadowed = {name: vars(model)[name] for name in _NAMES if name in vars(model)}
        self._original = model.train_function
        self._to_epoch_logs = getattr(model, EPOCH_LOGS_METHOD)
        self._function = self._original
        self._listeners: dict[keras.callbacks.Callback, Listener] = {}
        self._last_logs: Any = None
        self._own_logs: Any = None
        self._added: dict[str, Any] = {}
        # Keras's `__setattr__` would track these, and save them.
        vars(model).update(zip(_NAMES, (self, self._epoch_logs), strict=True))

    def __call__(self, *args: Any) -> Any:
        if not self.is_current():
            trainer.before_train_function(self._model, args, self.remove)
            return self._original(*args)
        try:
            examining = [c for c, own in self._listeners.items() if own.first]
            result = self._run_first(examining[0], args) if examining else self._run(*args)
            return trainer.after_train_function(self._model, result, self._extend)
        except StopIteration:  # The end of an epoch's data.
            raise
        except BaseException:
            with contextlib.suppress(Exception):  # The step's own error is the one to report.
                self.remove()
            raise

    def is_current(self) -> bool:
        """Whether this is still the model's hook, and its `fit` the one that is running."""
        is_installed = vars(self._model).get("train_function") is self
        return is_installed and self._fit is running_fit()

    def listen(self, callback: keras.callbacks.Callback, listener: Listener) -> None:
        self._listeners[callback] = listener
        self._function = self._wrapped_function()

    def retrace(self) -> None:
        """From the next step on, the model is called as it is now."""
        with patched(self._model, train_function=None):
            self._model.make_train_function(force=True)
            self._original = self._shadowed["train_function"] = self._model.train_function
        self._function = self._wrapped_function()

    def train_on(self, feed: Feed, batch: Any) -> None:
        """One more step, of which `fit` and its callbacks are not told."""
        feed.train_on(self._run, batch)

    def has_listener(self, kind: type) -> bool:
        return any(isinstance(callback, kind) for callback in self._listeners)

    def remove(self) -> None:
        """Leaves the model as it was, and tells the listeners. A second call does nothing."""
        own = vars(self._model)
        for name, ours in zip(_NAMES, (self, self._epoch_logs), strict=True):
            if own.get(name) == ours:
                del own[name]
                own.update({name: self._shadowed[name]} if name in self._shadowed else {})
        listeners, self._listeners, self._fit = self._listeners, {}, None
        for listener in listeners.values():
            listener.on_removal()

    def _run(self, *args: Any) -> Any:
        for listener in self._listeners.values():
            args = listener.feed.keeping(args) if listener.feed else args
        return self._function(*args)

    def _run_first(self, callback: keras.callbacks.Callback, args: tuple[Any, ...]) -> Any:
        """A step that only the compiler refuses has changed nothing, so it can be cured too."""
        own = self._listeners[callback]
        assert own.feed and own.first
        batch, arguments = own.feed.peek(args)
        self._listeners[callback] = own._replace(first=None)
        own.first(batch)
        steps = self._steps()
        try:
            return self._run(*arguments())
        except Exception:
            own.feed.clear()
            own.feed.release_state()
            is_curable = would_compile(self._model) and self._steps() == steps
            if not (is_curable and own.first(batch, compiles=True)):
                raise
        return self._run(*arguments())

    def _steps(self) -> list[int]:
        return [int(o.scaler.steps) for o in wrapped_optimizers(self._model, "").values()]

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
        if logs is self._last_logs and self.is_current():  # Not those of the validation.
            for listener in self._listeners.values():
                listener.at_epoch_end()
        if logs is not self._last_logs or not self._added:
            return self._to_epoch_logs(logs)
        return {**self._added, **self._to_epoch_logs(self._own_logs or {})}

    def _wrapped_function(self) -> Callable[..., Any]:
        wrapping = [own for own in self._listeners.values() if own.step_wrapper]
        if not wrapping:
            return self._original
        wrappers = [own.step_wrapper for own in wrapping if own.step_wrapper]
        key, traces = (self._original, *wrappers), wrapping[0].traces
        for outdated in [known for known in traces if known[0] is not self._original]:
            del traces[outdated]
        if key not in traces:
            with contextlib.ExitStack() as stack:
                for feed in filter(None, (own.feed for own in wrapping)):
                    stack.enter_context(feed.making())
                traces[key] = _train_function_with(self._model, wrappers)
        return traces[key]


def current(model: keras.Model) -> TrainFunctionHook:
    """The hook of the running `fit`, installed if need be."""
    remove_stale(model)
    hook = vars(model).get("train_function")
    return hook if isinstance(hook, TrainFunctionHook) else TrainFunctionHook(model)


def remove_stale(model: keras.Model) -> None:
    # `compile` replaces the `train_function`, and leaves the other method.
    hook = getattr(vars(model).get(EPOCH_LOGS_METHOD), "__self__", None)
    if isinstance(hook, TrainFunctionHook) and not hook.is_current():
        hook.remove()


def make_room(model: keras.Model, log: StepLog) -> None:
    """For several optimizer steps in each of an execution's training steps."""
    if log.reserve(8 * model.steps_per_execution):
        model.make_train_function(force=True)


def wrapped_optimizers(model: keras.Model, callback: str) -> dict[str, LossScaleOptimizer]:
    """The model's wrapped optimizers, by the attribute that holds them. There is at least one."""
    found = {
        k: v
        for k, v in model_optimizers.all_optimizers(model).items()
        if isinstance(v, LossScaleOptimizer)
    }
    if not found:
        cls = type(getattr(model, "optimizer", None))
        raise ValueError(
            f"`{callback}` needs an optimizer from `kerasmp.wrap`. Received a model compiled with "
            f"{cls.__module__}.{cls.__name__}. "
            "Use `model.compile(optimizer=kerasmp.wrap(optimizer), ...)`."
        )
    return found


def _train_function_with(model: keras.Model, wrappers: list[StepWrapper]) -> Callable[..., Any]:
    """A twin of the model's `train_function`, whose steps run through the wrappers."""
    step = model.train_step
    for wrapper in wrappers:
        step = trainer.wrap_train_step(model, step, wrapper)
    with patched(model, train_step=step, train_function=None):
        model.make_train_function(force=True)
        function = model.train_function

    def call(*args: Any) -> Any:
        # A model's own function, or Keras's for PyTorch before 3.16, looks `train_step` up late.
        with patched(model, train_step=step):
            return function(*args)

    return call
