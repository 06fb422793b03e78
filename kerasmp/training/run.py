"""Owns a model's `train_function` during a `fit` or a `train_on_batch`.

kerasmp's callbacks listen to the training run in place of using Keras's hooks. A callback that
edits `logs` reaches only the callbacks after it, while the train function's result reaches all.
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
    set_train_function,
    with_train_step,
)
from kerasmp.backend import trainer
from kerasmp.backend.errors import attempting, catching
from kerasmp.backend.interfaces.training import StepWrapper
from kerasmp.optimizers.loss_scale_optimizer import LossScaleOptimizer
from kerasmp.plan import layer_plan, step_plan, step_planner
from kerasmp.plan.layer_plan import LayerPlan, plan_of
from kerasmp.plan.model_optimizers import wrapped_optimizers
from kerasmp.plan.saved_plan import SavedPlan
from kerasmp.sandbox import batches
from kerasmp.sandbox.batches import Batch
from kerasmp.step.step_log import StepLog
from kerasmp.training import draws, processes


class Listener(NamedTuple):
    """Says what one callback wants from the training run.

    Attributes:
        after_call: Runs after each call of the train function, and returns values to add to the
            logs.
        step: A stage, and a wrapper through which each `train_step` runs. Runs with equal wrappers
            share their compiled function.
        keeps_batches: Whether the run's `feed` is to hold on to the batches.
        before_first: Receives the first batch, before its step.
        first_failed: Receives the first batch and the error if that step raised, and says whether
            to try the step again.
        at_epoch_end: Runs before the epoch's metrics are read. It may return the keys of those that
            are to be NaN.
        on_recompile: Runs if another callback has given the model new optimizers.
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
    """Holds the state that lasts until the model is compiled again.

    The guard attaches its own records to this object.

    Attributes:
        is_loading: Whether `load_model` has compiled the model, and has yet to read its weights.
        is_prepared: Whether the model's outputs and penalties have been made float32.
        has_trained: Whether the model has met a training batch, which settles its step's plan.
        writes_weights: Whether the model's own step writes trainable weights. It is None until the
            guard has found out.
    """

    is_loading: bool = False
    is_prepared: bool = False
    has_trained: bool = False
    writes_weights: bool | None = None


@final
class ModelRecord:
    """Holds what kerasmp keeps of a model from one training run to the next.

    Attributes:
        run: The present training run, or None.
        functions: The train functions that were compiled with further stages on their step, by the
            plain function and those stages.
    """

    def __init__(self, model: keras.Model) -> None:
        self.feed = trainer.feed(model)
        self.run: TrainingRun | None = None
        self.compilation = Compilation()
        self.functions: dict[tuple[Any, ...], Callable[..., Any]] = {}


@final
class TrainingRun:
    """Takes the place of a model's `train_function`, and serves any number of listeners.

    Attributes:
        feed: Keeps the batches, if a listener wants that.
        at_exit: An exit stack that is closed when the run ends, even by an error.
        callbacks: The callbacks of a `fit`.
        is_verbose: Whether that `fit` shows its progress.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._record = model_record(model)
        self.feed = self._record.feed
        self.at_exit = contextlib.ExitStack()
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
    def installed(self) -> Iterator["TrainingRun"]:
        """Installs the run for one block, which should call `fit` or `train_on_batch`.

        Afterwards the model has its plain train function again.
        """
        methods: dict[str, Any] = {
            "make_train_function": self._make_and_stand_in,
            EPOCH_LOGS_METHOD: self._epoch_logs,
        }
        outer = self._record.run
        self._record.run = self
        try:
            with intercepting(self._model, Stage.RUN, **methods), self.at_exit:
                self.at_exit.callback(self._uninstall)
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
        return result

    def listen(self, key: Any, listener: Listener) -> None:
        """Adds a listener, in place of any earlier one with the same key."""
        self._listeners[key] = listener
        self._function = None
        self._keeps_batches = any(each.keeps_batches for each in self._listeners.values())
        self._adds_to_logs = any(each.after_call for each in self._listeners.values())

    def retrace(self) -> None:
        """Makes a new train function, so that the next step calls the model as it is now."""
        # Keras has not made the function yet, and will do so before the first step.
        if self._plain is None:
            set_train_function(self._model, None)
            return
        self._plain = self._new_function()
        self._function = None

    def make_room(self, log: StepLog) -> None:
        """Makes a step log large enough for one execution, at up to 8 updates in each step."""
        if log.reserve(8 * self._model.steps_per_execution):
            self.retrace()

    def as_batch(self, data: Any) -> Batch:
        """Returns a batch that `feed` has kept, with the parts of all replicas joined."""
        return batches.as_batch(self.feed.whole(data))

    def train_on(self, batch: Any) -> None:
        """Takes an extra step on a batch.

        `fit` and its callbacks see nothing of it but its logs.
        """
        self._own_logs = self.feed.train_on(self._run, batch)

    def spoil_logs(self) -> list[str]:
        """Makes the logs of the last step NaN, and returns their keys."""
        keys = list(self._own_logs or ())
        self._own_logs = _with_nan(self._own_logs or {}, keys)
        return keys

    @property
    def plain_function(self) -> Any:
        """Returns Keras's own train function, which is a new object after each retracing."""
        return self._plain

    def latest_logs(self) -> dict[str, float]:
        """Returns the scalar logs of the last call. It waits for the device."""
        logs = (self._last_logs or {}).items()
        return {key: float(value) for key, value in logs if not len(getattr(value, "shape", ()))}

    def skip_next_call(self, logs: dict[str, float]) -> None:
        """Has the next call return these logs without training."""
        self._logs_without_step = logs

    def _make_and_stand_in(self, proceed: Any, /, *args: Any, **kwargs: Any) -> None:
        proceed(*args, **kwargs)
        if self._model.train_function is self:
            return
        if self._plain is None and (FITTING.get() is self._model or draws.are_waiting(self._model)):
            self.at_exit.enter_context(draws.going_on(self._model))
        self._plain = self._model.train_function
        self._function = None
        set_train_function(self._model, self)
        optimizers = wrapped_optimizers(self._model, walks=False)
        if optimizers != self._optimizers:
            self._optimizers = optimizers
            listeners = self._listeners
            self._listeners = {}
            self._keeps_batches = False
            if optimizers:
                for listener in listeners.values():
                    listener.on_recompile()

    def _uninstall(self) -> None:
        self.feed.clear()
        if self._model.train_function is self:
            set_train_function(self._model, self._plain)
        self._listeners = {}
        self._keeps_batches = False
        self._function = None

    def _run(self, *args: Any) -> Any:
        """Calls the train function, with the listeners' stages around its step.

        A function is kept for each set of stages, so that a later `fit` need not trace it again.
        """
        if self._function is None:
            stages = [each.step for each in self._listeners.values() if each.step]
            functions = self._record.functions
            key = (self._plain, self._keeps_batches, *stages)
            if stages and trainer.can_wrap_train_step() and key not in functions:
                # Under a distribution, Keras reads the variables while it makes the function. So
                # they must hold the state that this call was given.
                arguments = self.feed.set_aside(args)
                functions = {k: f for k, f in functions.items() if k[0] is self._plain}
                functions[key] = self._function_with(stages)
                self._record.functions = functions
                args = arguments()
            self._function = functions.get(key, self._plain)
        if self._keeps_batches:
            args = self.feed.keeping(args)
        return step_plan.call_train_function(self._model, self._function, *args)

    def _new_function(self) -> Callable[..., Any]:
        """Has Keras make a new train function, and returns it without installing it."""
        with keeping_train_function(self._model):
            self._make(force=True)
            return self._model.train_function

    def _function_with(self, stages: Sequence[tuple[Stage, StepWrapper]]) -> Callable[..., Any]:
        """Returns a new train function whose step has these further stages.

        The model's own `train_step` does not keep them, because a check must run without them.
        """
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
            # A user's own train function looks `train_step` up at each call. So does Keras's for
            # PyTorch before 3.16.
            with with_train_step(model, step):
                return function(*args)

        return call

    def _run_first(self, args: tuple[Any, ...]) -> Any:
        """Shows the first batch to the listeners, and then takes its step.

        If the step raises before any optimizer has taken it, it has changed nothing. A listener may
        then have it repeated.
        """
        observers = [each.before_first for each in self._listeners.values() if each.before_first]
        if not observers:
            self._is_first = False
            return self._run(*args)
        try:
            batch, arguments = self.feed.peek(args)
        except StopIteration:
            self._meet_end_of_data(args)
            raise
        self._is_first = False
        for observe in observers:
            observe(batch)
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
        """Calls a train function on exhausted data, as stock Keras would have.

        A resumed run may meet the end of its data at once, and a graph can move the seeds even if
        it finds no batch. The function is not kept, since no listener has seen a batch yet.
        """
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
        """Hides the added logs while Keras works out an epoch's logs, and adds them afterwards.

        Keras takes any unknown key as the sign of a custom step. It would then report the last
        batch's logs in place of the metrics' results, which differ under a strategy.
        """
        # These are the logs of the validation.
        if logs is not self._last_logs:
            return proceed(model, logs)
        empty = [key for each in self._listeners.values() for key in each.at_epoch_end() or ()]
        if not (self._added or empty):
            return proceed(model, self._own_logs)
        return {**self._added, **_with_nan(proceed(model, self._own_logs or {}), empty)}


def _with_nan(logs: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    def nan_like(value: Any) -> Any:
        shape = tuple(getattr(value, "shape", ()))
        return np.full(shape, np.nan) if shape else np.nan

    return logs | {
        key: keras.tree.map_structure(nan_like, logs[key]) for key in keys if key in logs
    }


def model_record(model: keras.Model) -> ModelRecord:
    return attached(model, ModelRecord) or attach(model, ModelRecord(model))


def give_plan(layers: Layers, plan: LayerPlan) -> None:
    """Applies a plan to the layers themselves. A training run goes on with a new function."""
    if plan == plan_of(layers):
        return
    model = layers[ROOT]
    run = current_run(model)
    if run is None:
        layer_plan.apply(layers, plan, lasting=True)
        return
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


def give_saved_step_plan(
    model: keras.Model, asked: str, record: SavedPlan, *, is_whole: bool
) -> None:
    """Gives the model's step a saved plan, and has it traced again if that changes anything."""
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
        set_train_function(model, None)


def require_wrapped(model: keras.Model, callback: str) -> list[LossScaleOptimizer]:
    """Returns the model's wrapped optimizers, and raises in a callback's name if it has none."""
    found = wrapped_optimizers(model)
    if not found:
        cls = type(getattr(model, "optimizer", None))
        raise ValueError(
            f"`{callback}` needs an optimizer from `kerasmp.wrap`. Received a model compiled with "
            f"{cls.__module__}.{cls.__name__}. "
            "Use `model.compile(optimizer=kerasmp.wrap(optimizer), ...)`."
        )
    return found


def current_run(model: keras.Model | None) -> TrainingRun | None:
    """Returns the model's present training run, or None outside `fit` and `train_on_batch`."""
    record = None if model is None else attached(model, ModelRecord)
    return record.run if record else None
