"""One `fit` under the guard: when it looks at the device, when it examines, and when it stops.

A loop of `train_on_batch` counts as one such `fit`, which goes on from each call's run to the next.
"""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, final

import keras

from kerasmp._keras.interception import Stage, intercepting
from kerasmp._keras.records import attach, attached
from kerasmp.analysis.diagnosis import findings
from kerasmp.sandbox import batches
from kerasmp.scalers.base import LossScaler, is_dormant
from kerasmp.scalers.rules import StaticScaler
from kerasmp.step.step_log import log_of
from kerasmp.training.guard.examiner import Examiner
from kerasmp.training.guard.incident_handler import IncidentHandler
from kerasmp.training.guard.incident_log import IncidentLog, Record
from kerasmp.training.guard.nonfinite_error import NonFiniteError, explain, explain_lost_batches
from kerasmp.training.guard.rollback import rollback_of
from kerasmp.training.guard.validation_cure import CuringEvaluate
from kerasmp.training.run import Listener, Run, model_record

# The host holds on to the batches between two looks at the device.
_MOST_HELD_BYTES = 2**27
_MOST_HELD_STEPS = {False: 1024, True: 16}  # By whether it cures.
# The steps between two examinations. They are primes, so as not to keep meeting the same batch of
# an epoch; the last three take turns for good.
_INTERVALS = 61, 89, 127, 181, 257, 367, 521, 743, 1009, 1013, 1019
# Without a loss scale, float16 gradients are screened after these steps too. If the last layer
# starts from zeros, the others' gradients are 0 at the first step, so no underflow shows there.
_EARLY_STEPS = 1, 4, 16
_LONG_FIT = 32  # Steps, for each doubling of the number of fits.
# Version 1 of a backup has the first by these keys, and the second in this order. Neither changes.
_SAVED_SCHEDULE = "is_new", "examinations", "steps_left"
_SAVED_COUNTS = "until_look", "until_check", "batch_bytes", "headroom"


class Settings(NamedTuple):
    """Those of `NumericsGuard`. A `check_every` of 0 stands for none.

    Unless it is `in_fit`, the guard serves `train_on_batch`.
    """

    patience: int
    cures: bool
    check_every: int
    in_fit: bool


@dataclasses.dataclass
class _Schedule:
    """It goes on over all calls of `fit` until the model is compiled again."""

    is_new: bool = True
    examinations: int = 0
    steps_left: int = _INTERVALS[0]
    fits: int = 0
    last_start: int = 0  # The step of the last `fit` whose first batch was screened.

    def advance(self) -> None:
        self.examinations += 1
        late = _INTERVALS[-1 - self.examinations % 3]
        self.steps_left = (
            _INTERVALS[self.examinations] if self.examinations < len(_INTERVALS) else late
        )


@final
class GuardedFit:
    """It listens to the run from the moment that it is made."""

    def __init__(
        self,
        model: keras.Model,
        run: Run,
        record: Record,
        settings: Settings,
        *,
        on_recompile: Callable[[], None] = lambda: None,
    ) -> None:
        self._model = model
        self._run = run
        self._settings = settings
        self._rollback = rollback_of(model, in_fit=settings.in_fit)
        self._rollback.begin_fit()
        run.make_room(self._rollback.logs[0])
        self._scalers = scalers = self._rollback.scalers
        self._log = IncidentLog(model, scalers, record, speaks=settings.cures)
        self._examiner = Examiner(model, run, scalers, self._log, cures=settings.cures)
        self._handler = IncidentHandler(
            model, scalers, self._log, self._examiner, settings.patience
        )
        compilation = model_record(model).compilation
        self._schedule = attached(compilation, _Schedule) or attach(compilation, _Schedule())
        self._at_start = [(int(s.steps), int(s.skipped_steps)) for s in scalers]
        self._per_call = model.steps_per_execution if settings.in_fit else 1
        self._steps = self._log.steps()
        self._until_look = self._until_check = self._batch_bytes = 0
        self._headroom = math.nan
        self._has_tried_cure = self._is_resumed = False
        # That callback must see a lost batch before the next is taken.
        self._shows_nan = any(isinstance(c, keras.callbacks.TerminateOnNaN) for c in run.callbacks)
        self._shown: list[str] = []  # The keys of the logs in which it has seen one this epoch.
        self._listener = Listener(
            self._after_execution,
            (Stage.UNDO, self._rollback),
            keeps_batches=True,
            before_first=self._before_first if self._screens_first_batch() else None,
            first_failed=self._first_failed,
            at_epoch_end=self._at_epoch_end,
            on_recompile=on_recompile,
        )
        run.listen(GuardedFit, self._listener)
        if settings.in_fit:
            evaluate = CuringEvaluate(model, self._log, self._examiner, self._handler)
            run.at_exit.enter_context(intercepting(model, Stage.CURE_VALIDATION, evaluate=evaluate))

    def can_go_on(self) -> bool:
        """Says whether the model still has the optimizers that this guard was made for."""
        return rollback_of(self._model, in_fit=self._settings.in_fit) is self._rollback

    def go_on(self, run: Run) -> None:
        """Listens to the run of the next `train_on_batch`."""
        self._run = self._examiner.run = run
        self._handler.pass_over_other_steps()
        if not self._schedule.is_new:
            self._listener = self._listener._replace(before_first=None)
        run.listen(GuardedFit, self._listener)

    def count_bad_data(self) -> None:
        """At the end, says how many batches were skipped for their data, if any were."""
        is_terminated = self._shows_nan and self._model.stop_training  # `TerminateOnNaN` said why.
        skipped = self._handler.lost.for_data
        if skipped and not is_terminated:
            self._log.tell(
                f"This `fit` skipped {skipped:,} of its {self._handler.lost.batches:,} batches for "
                "NaN or Inf in the data."
            )

    def require_an_update(self) -> None:
        """At the end: a run that is shorter than `patience` can be stuck too."""
        if self._model.stop_training:  # A callback has ended the run, for a reason of its own.
            return
        for scaler, (steps, skipped) in zip(self._scalers, self._at_start, strict=True):
            steps = int(scaler.steps) - steps
            skipped = int(scaler.skipped_steps) - skipped
            if not 1 < steps == skipped <= int(scaler.consecutive_skips):
                continue
            is_stuck = (
                isinstance(scaler, StaticScaler)
                or is_dormant(scaler)
                or log_of(scaler).last_loss_was_bad()
            )
            if is_stuck:
                self._handler.on_lasting_overflow()
            if is_stuck and int(scaler.consecutive_skips):
                raise self._error(scaler)
            if not is_stuck:
                warnings.warn(
                    f"All {steps} steps of this `fit` were skipped while the loss scale came down, "
                    f"to {float(scaler.scale):g}. Train on, or leave the first scale to the guard.",
                    stacklevel=2,
                )
        if self._handler.lost.has_lost_most():
            raise self._lost_batches_error()

    def state(self) -> dict[str, Any]:
        """Plain values and arrays, with which `resume` has the guard do all that it would have."""
        return {
            "schedule": {key: getattr(self._schedule, key) for key in _SAVED_SCHEDULE},
            "counts": [getattr(self, f"_{key}") for key in _SAVED_COUNTS],
            "handler": self._handler.state(),
            "examiner": self._examiner.state(),
            "log": self._log.state(),
        }

    def resume(self, state: dict[str, Any]) -> None:
        for key in _SAVED_SCHEDULE:
            setattr(self._schedule, key, state["schedule"][key])
        for key, value in zip(_SAVED_COUNTS, state["counts"], strict=True):
            setattr(self, f"_{key}", value)
        self._handler.resume(state["handler"])
        self._examiner.resume(state["examiner"])
        self._log.resume(state["log"])
        self._at_start = [(int(s.steps), int(s.skipped_steps)) for s in self._scalers]
        self._steps = self._log.steps()
        self._is_resumed = True

    def _screens_first_batch(self) -> bool:
        """A loop of short fits would spend its time there. The periodic checks go on in them."""
        schedule = self._schedule
        steps = max(steps for steps, _ in self._at_start)
        schedule.fits += 1
        is_long_ago = steps - schedule.last_start >= _LONG_FIT * schedule.fits.bit_length()
        is_due = schedule.is_new or is_long_ago or schedule.fits.bit_count() == 1
        if is_due:
            schedule.last_start = steps
        return is_due

    def _before_first(self, data: Any) -> None:
        compilation = model_record(self._model).compilation
        if compilation.writes_weights is None:
            compilation.writes_weights = self._examiner.writes_weights(data)
        if self._is_resumed:  # The run that was cut off would not have examined this batch.
            return
        self._examiner.before_first_step(data, is_new=self._schedule.is_new)
        self._schedule.is_new &= not self._settings.cures

    def _first_failed(self, data: Any, error: Exception) -> bool:
        """First a cure, and then the step without the guard's undo, whose fault it may be."""
        if not self._has_tried_cure:
            self._has_tried_cure = True
            if self._examiner.after_first_step_raised(data):
                return True
        if self._listener.step is None:
            return False

        def after_plain_execution() -> dict[str, Any]:
            what = (
                f"The guard cannot undo the steps of {self._model.name}: {findings.raises(error)}"
            )
            self._log.say_once("no undo", f"{what} It still stops a stuck run.")
            return self._after_execution()

        self._listener = self._listener._replace(after_call=after_plain_execution, step=None)
        self._run.listen(GuardedFit, self._listener)
        return True

    def _after_execution(self) -> dict[str, Any]:
        if not self._settings.in_fit:
            self._run.feed.release_state()
        # A look waits for the device, so it comes only when something may be due.
        self._until_look -= self._per_call
        self._until_check -= self._per_call
        self._schedule.steps_left -= self._per_call
        before = self._steps
        self._steps = self._steps + self._per_call
        is_early = self._settings.cures and any(before < n <= self._steps for n in _EARLY_STEPS)
        if is_early and self._examiner.is_unscaled():
            self._look(checks=False, is_early=True)
        if self._settings.check_every:
            is_check_due = self._until_check <= 0
        else:
            is_check_due = self._settings.cures and self._schedule.steps_left <= 0
        # `train_on_batch` waits for the device anyway.
        looks_always = self._shows_nan or not self._settings.in_fit
        if self._until_look <= 0 or is_check_due or looks_always:
            self._look(checks=is_check_due)
        return {"headroom": self._headroom} if self._settings.check_every else {}

    def _at_epoch_end(self) -> list[str]:
        self._look(checks=False)
        for name in self._rollback.restored_metrics():
            if self._log.is_news("metric", name):
                warnings.warn(
                    f"The metric {name!r} gave Inf or NaN on a healthy batch, as 0 / 0 does. It "
                    "leaves such batches out, and is NaN if all are. Training is not affected.",
                    stacklevel=2,
                )
        shown = self._shown
        self._shown = []
        # Its good batches say nothing of the weights that the epoch ends with.
        if shown or self._handler.has_diverged():
            return shown or self._run.spoil_logs()
        self._run.feed.release_state()
        return self._rollback.empty_results(self._examiner.processes)

    def _look(self, *, checks: bool, is_early: bool = False) -> None:
        feed = self._run.feed
        settings = self._settings
        count = feed.count() if checks or is_early or not self._batch_bytes else 0
        # One of the last execution's, and not always the last, which an epoch's length may fix.
        back = 0 if settings.check_every else self._schedule.examinations % self._per_call
        current = feed.get(max(count - 1 - back, 0)) if count else None
        if current is not None and not self._batch_bytes:  # It decides when all processes look.
            sizes = self._examiner.processes.gather(batches.bytes_in(feed.whole(current)))
            self._batch_bytes = max(sizes)
        if self._handler.catch_up() and self._shows_nan:
            self._shown = self._run.spoil_logs()
        scaler, skips = self._worst()
        if skips >= settings.patience:
            self._handler.on_lasting_overflow()
            scaler, skips = self._worst()  # A cure ends the run of skips.
        if skips >= settings.patience and not (self._shown or self._model.stop_training):
            raise self._error(scaler)
        # Skips that are all in a row may yet be cured, and otherwise have an error of their own.
        has_lost_most = self._handler.lost.has_lost_most(more_than=skips)
        if has_lost_most and not (self._shown or self._model.stop_training):
            raise self._lost_batches_error()
        if checks:
            self._check(current)
        elif is_early and current is not None:
            self._examiner.check_gradients(current)
        room = max(_MOST_HELD_BYTES // max(self._batch_bytes, 1), 2)
        self._until_look = min(settings.patience - skips, room, _MOST_HELD_STEPS[settings.cures])

    def _check(self, data: Any) -> None:
        self._until_check = self._settings.check_every
        self._schedule.advance()
        self._handler.forgive()
        if data is not None:
            headroom = self._examiner.check(
                data,
                with_headroom=bool(self._until_check),
                is_first=self._schedule.examinations == 1,
            )
            self._headroom = self._headroom if headroom is None else headroom

    def _worst(self) -> tuple[LossScaler, int]:
        return max(((s, int(s.consecutive_skips)) for s in self._scalers), key=lambda pair: pair[1])

    def _error(self, scaler: LossScaler) -> NonFiniteError:
        self._run.feed.release_state()
        self._handler.lost.take_count()  # A loop that goes on after the error starts a new window.
        incident = self._handler.explain_stuck_run()
        return explain(self._model, scaler, incident, self._handler.lost.bad_inputs)

    def _lost_batches_error(self) -> NonFiniteError:
        self._run.feed.release_state()
        lost = self._handler.lost
        count, size = lost.take_count()
        self._log.beginning = lost.latest
        return explain_lost_batches(count, size, self._handler.explain_stuck_run(), lost.bad_inputs)
