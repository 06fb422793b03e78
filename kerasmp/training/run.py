"""The one owner of a model's `train_function`, for a `fit`, a `train_on_batch` or a timing.

A callback that edits `logs` reaches only the callbacks after it; what the function returns reaches
all of them.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, final

import keras
import numpy as np

from kerasmp._keras.interception import Stage, intercepting
from kerasmp._keras.layer_tree import ROOT, Layers, layer_paths
from kerasmp._keras.records import attach, attached
from kerasmp._keras.running import FITTING
from kerasmp._keras.trainer import (
    EPOCH_LOGS_METHOD,
    keeping_train_function,
    set_function,
    with_train_step,
)
from kerasmp.backend import trainer
from kerasmp.backend.failures import attempting, catching
from kerasmp.backend.interfaces.training import StepWrapper
from kerasmp.optimizers.loss_scale_optimizer import WrappedOptimizer
from kerasmp.plan import layer_plan, step_plan, step_planner
from kerasmp.plan.layer_plan import LayerPlan, plan_of
from kerasmp.plan.model_optimizers import wrapped_optimizers
from kerasmp.plan.saved_plan import Record
from kerasmp.sandbox import batches
from kerasmp.sandbox.batches import Batch
from kerasmp.step.step_log import StepLog
from kerasmp.training import draws, processes


class Listener(NamedTuple):
    """What one callback wants of the run.

    Attributes:
        after_call: Returns values to add to the logs.
        step: Each `train_step` runs through it. Equal ones share their compiled function.
        keeps_batches: Whether `Run.feed` is to hold on to them.
        before_first: Is shown the first batch, before its step.
        first_failed: Is shown it again if that step raised, and says whether to try once more.
        at_epoch_end: Is called before the epoch's metrics are read. It may name those that are NaN.
        on_recompile: Is called if another callback has given the model new optimizers.
    """

    after_call: Callable[[], dict[str, Any]] | None = None
    step: tuple[Stage, StepWrapper] | None = None
    keeps_batches: bool = False
    before_first: Callable[[Any], None] | None = None
    first_failed: Callable[[Any, Exception], bool] = lambda *_: False
    at_epoch_end: Callable[[], Iterable[str] | None] = lambda: None
    on_recompile: Callable[[], None] = lambda: None


@final
@dataclasses.dataclass
class Compilation:
    """What holds until the model is compiled again. The guard attaches its own records to it.

    Attributes:
        is_loading: Whether `load_model` has compiled the model, and is yet to read its weights.
        is_prepared: Whether its outputs and penalties have been made float32.
        has_trained: Whether it has met a batch to train on, which settles the plan of its step.
        writes_weights: Whether its own step writes trainable weights. None until the guard knows.
    """

    is_loading: bool = False
    is_prepared: bool = False
    has_trained: bool = False
    writes_weights: bool | None = None


@final
class ModelRecord:
    """What kerasmp keeps of a model between its runs.

    Attributes:
        run: The present one.
        functions: Twins of the plain train function whose steps have further stages, by those.
    """

    def __init__(self, model: keras.Model) -> None:
        self.feed = trainer.feed(model)
        self.run: Run | None = None
        self.compilation = Compilation()
        self.functions: dict[tuple[Any, ...], Callable[..., Any]] = {}


@final
class Run:
    """Stands in for a model's `train_function`, for any number of listeners.

    Attributes:
        feed: Keeps the batches, if a listener wants that.
        at_exit: Is closed when the run has ended, in whatever way.
        callbacks: Those of a `fit`.
        is_verbose: Whether that shows its progress.
        timer: Is shown each call's result last of all.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._record = model_record(model)
        self.feed = self._record.feed
        self.at_exit = contextlib.ExitStack()
        self.timer: Callable[[Any], None] | None = None
        self.callbacks: Sequence[Any] = ()
        self.is_verbose = False
        self._make = model.make_train_function
        self._plain: Any = None
        self._function: Callable[..., Any] | None = None
        self._listeners: dict[Any, Listener] = {}
        self._optimizers = wrapped_optimizers(model, walks=False)
        self._is_first = True
        self._keeps_batches = False
        self._adds_to_logs = False
        self._last_logs: Any = None
        self._own_logs: Any = None
        self._added: dict[str, Any] = {}
        self._logs_without_step: dict[str, float] | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator["Run"]:
        """Around Keras's own method. Afterwards the model has its plain function again."""
        methods: dict[str, Any] = {
            "make_train_function": self._make_and_stand_in,
            EPOCH_LOGS_METHOD: self._epoch_logs,
        }
        outer = self._record.run
        self._record.run = self
        try:
            with intercepting(self._model, Stage.RUN, **methods), self.at_exit:
                self.at_exit.callback(self._step_aside)
                yield self
        finally:
            self._record.run = outer

    def __call__(self, *args: Any) -> Any:
        if self._logs_without_step is not None:
            self._last_logs = self._logs_without_step
            self._logs_without_step = None
            self._own_logs = self._last_logs
            self._added = {}
            return self.feed.without_a_step(args, self._last_logs)
        result = self._run_first(args) if self._is_first else self._run(*args)
        if self._adds_to_logs:
            result = trainer.after_train_function(self._model, result, self._extend)
        if self.timer:
            self.timer(result)
        return result

    def listen(self, key: Any, listener: Listener) -> None:
        """It takes the place of an earlier one with that key."""
        self._listeners[key] = listener
        self._function = None
        self._keeps_batches = any(each.keeps_batches for each in self._listeners.values())
        self._adds_to_logs = any(each.after_call for each in self._listeners.values())

    def retrace(self) -> None:
        """From the next step on, the model is called as it is now."""
        if self._plain is None:  # Keras has yet to make it.
            return set_function(self._model, "train_function", None)
        self._plain = self._new_function()
        self._function = None

    def make_room(self, log: StepLog) -> None:
        """For several optimizer steps in each of an execution's training steps."""
        if log.reserve(8 * self._model.steps_per_execution):
            self.retrace()

    def as_batch(self, data: Any) -> Batch:
        """One that `feed` has kept, with the parts of all replicas."""
        return batches.as_batch(self.feed.whole(data))

    def train_on(self, batch: Any) -> None:
        """One more step, of which `fit` and its callbacks are not told. They get its logs."""
        self._own_logs = self.feed.train_on(self._run, batch)

    def spoil_logs(self) -> list[str]:
        """Makes the values of the last step NaN, and returns their keys."""
        self._own_logs = _with_nan(self._own_logs or {}, keys := list(self._own_logs or ()))
        return keys

    @property
    def plain_function(self) -> Any:
        """It is another one whenever the step is traced anew."""
        return self._plain

    def latest_logs(self) -> dict[str, float]:
        """The last call's, as far as they are single numbers. It waits for the device."""
        logs = (self._last_logs or {}).items()
        return {key: float(value) for key, value in logs if not len(getattr(value, "shape", ()))}

    def skip_next_call(self, logs: dict[str, float]) -> None:
        """It trains nothing, and returns these."""
        self._logs_without_step = logs

    def _make_and_stand_in(self, proceed: Any, /, *args: Any, **kwargs: Any) -> None:
        proceed(*args, **kwargs)
        if self._model.train_function is self:
            return
        if self._plain is None and (FITTING.get() is self._model or draws.are_waiting(self._model)):
            self.at_exit.enter_context(draws.going_on(self._model))
        self._plain = self._model.train_function
        self._function = None
        set_function(self._model, "train_function", self)
        optimizers = wrapped_optimizers(self._model, walks=False)
        if optimizers != self._optimizers:
            self._optimizers = optimizers
            listeners = self._listeners
            self._listeners = {}
            self._keeps_batches = False
            for listener in listeners.values() if optimizers else ():
                listener.on_recompile()

    def _step_aside(self) -> None:
        self.feed.clear()
        if self._model.train_function is self:
            set_function(self._model, "train_function", self._plain)
        self._listeners = {}
        self._keeps_batches = False
        self._function = None

    def _run(self, *args: Any) -> Any:
        if self._function is None:
            stages = [each.step for each in self._listeners.values() if each.step]
            functions = self._record.functions
            key = (self._plain, self._keeps_batches, *stages)
            if stages and trainer.can_wrap_train_step() and key not in functions:
                # Under a distribution, Keras reads the variables to make the function.
                arguments = self.feed.set_aside(args)
                functions = {k: f for k, f in functions.items() if k[0] is self._plain}
                self._record.functions = functions = functions | {key: self._twin_with(stages)}
                args = arguments()
            self._function = functions.get(key, self._plain)
        if self._keeps_batches:
            args = self.feed.keeping(args)
        if trainer.can_wrap_train_step():
            return self._function(*args)
        with step_plan.running(self._model):
            return self._function(*args)

    def _new_function(self) -> Callable[..., Any]:
        """The model keeps the one that it has."""
        with keeping_train_function(self._model):
            self._make(force=True)
            return self._model.train_function

    def _twin_with(self, stages: Sequence[tuple[Stage, StepWrapper]]) -> Callable[..., Any]:
        """Only this function's steps have these stages. An examination's must not."""
        model = self._model
        with keeping_train_function(model), contextlib.ExitStack() as stack:
            for stage, wrapper in stages:
                transform = trainer.as_transform(wrapper)
                stack.enter_context(intercepting(model, stage, train_step=transform))
            if self._keeps_batches:
                stack.enter_context(self.feed.making())
            self._make(force=True)
            function = model.train_function
            step = model.train_step

        def call(*args: Any) -> Any:
            # A user's function, or Keras's for PyTorch before 3.16, looks the step up late.
            with with_train_step(model, step):
                return function(*args)

        return call

    def _run_first(self, args: tuple[Any, ...]) -> Any:
        """A step that raised before any optimizer took it has changed nothing, so it can repeat."""
        looking = [each.before_first for each in self._listeners.values() if each.before_first]
        if not looking:
            self._is_first = False
            return self._run(*args)
        try:
            batch, arguments = self.feed.peek(args)
        except StopIteration:
            self._meet_end_of_data(args)
            raise
        self._is_first = False
        for look in looking:
            look(batch)
        processes.rejoin(self._model)
        steps = self._steps()
        while True:
            with catching() as outcome:
                return self._run(*arguments())
            assert outcome.error
            self.feed.clear()
            self.feed.release_state()
            listeners = list(self._listeners.values()) if self._steps() == steps else []
            if not any(each.first_failed(batch, outcome.error) for each in listeners):
                raise outcome.error

    def _meet_end_of_data(self, args: tuple[Any, ...]) -> None:
        """As a resumed run may, at once. A graph that finds no batch can still move the seeds.
        This one is not kept, since no listener has seen a batch yet."""
        if not trainer.is_stateless:
            with attempting():
                self._new_function()(*args)

    def _steps(self) -> list[int]:
        return [int(optimizer.scaler.steps) for optimizer in self._optimizers]

    def _extend(self, logs: Any) -> Any:
        self._own_logs = logs
        self._added = {}
        for listener in self._listeners.values():
            if listener.after_call:
                self._added.update(listener.after_call())
        logs = self._own_logs
        self._last_logs = {**self._added, **(logs or {})} if self._added else logs
        return self._last_logs

    def _epoch_logs(self, proceed: Any, model: keras.Model, logs: Any) -> Any:
        """Keras takes any unknown key for the mark of a custom step, and then reports the last
        batch's logs in place of the metrics' own results, which differ under a strategy."""
        if logs is not self._last_logs:  # Those of the validation.
            return proceed(model, logs)
        empty = [key for each in self._listeners.values() for key in each.at_epoch_end() or ()]
        if not (self._added or empty):
            return proceed(model, self._own_logs)
        return {**self._added, **_with_nan(proceed(model, self._own_logs or {}), empty)}


def _with_nan(logs: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    def nan_like(value: Any) -> Any:
        return np.full(shape, np.nan) if (shape := tuple(getattr(value, "shape", ()))) else np.nan

    return logs | {
        key: keras.tree.map_structure(nan_like, logs[key]) for key in keys if key in logs
    }


def model_record(model: keras.Model) -> ModelRecord:
    return attached(model, ModelRecord) or attach(model, ModelRecord(model))


def give_plan(layers: Layers, plan: LayerPlan) -> None:
    """For good. If the model is in a run, that goes on with a function for the new plan."""
    if plan == plan_of(layers):
        return
    model = layers[ROOT]
    run = current_run(model)
    if run is None:
        return layer_plan.apply(layers, plan, lasting=True)
    try:
        with keeping_train_function(model):
            layer_plan.apply(layers, plan, lasting=True)
    finally:
        run.retrace()


def give_training_plan(layers: Layers, plan: LayerPlan) -> None:
    """Gives the plan to the model's step if that has its own, and otherwise to the layers."""
    origin = step_plan.origin_of(layers[ROOT])
    if origin is None:
        give_plan(layers, plan)
    elif step_plan.give(layers, plan, origin):
        retrace(layers[ROOT])


def give_saved_step_plan(model: keras.Model, asked: str, record: Record, *, is_whole: bool) -> None:
    """`step_planner.take_over`, for a model that may be in a run."""
    if step_planner.take_over(layer_paths(model), asked, record, is_whole=is_whole):
        retrace(model)
    if not is_whole:
        model_record(model).compilation.has_trained = False


def retrace(model: keras.Model) -> None:
    """Has the model's next step, in a run or outside of one, call `train_step` as it is now."""
    run = current_run(model)
    if run:
        run.retrace()
    else:
        set_function(model, "train_function", None)


def require_wrapped(model: keras.Model, callback: str) -> list[WrappedOptimizer]:
    """`wrapped_optimizers`, of which there is at least one."""
    found = wrapped_optimizers(model)
    if not found:
        cls = type(getattr(model, "optimizer", None))
        raise ValueError(
            f"`{callback}` needs an optimizer from `kerasmp.wrap`. Received a model compiled with "
            f"{cls.__module__}.{cls.__name__}. "
            "Use `model.compile(optimizer=kerasmp.wrap(optimizer), ...)`."
        )
    return found


def current_run(model: keras.Model | None) -> Run | None:
    """None in a custom loop."""
    record = None if model is None else attached(model, ModelRecord)
    return record.run if record else None
