"""Runs the guard during one `fit`, and decides when it polls, checks and stops.

To *poll* is to read the outcomes of the latest steps from the device. That makes the host wait, so
it only happens every few steps.

A loop of `train_on_batch` counts as one `fit`, which continues from each call to the next.
"""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, final

import keras

from kerasmp._keras.interception import Stage, intercepting
from kerasmp._keras.records import attached_or_new
from kerasmp.analysis.diagnosis import findings
from kerasmp.sandbox import batches
from kerasmp.scalers.base import LossScaler, is_dormant
from kerasmp.scalers.rules import StaticScaler
from kerasmp.step.step_log import log_of
from kerasmp.training.guard.checker import Checker
from kerasmp.training.guard.incident_handler import IncidentHandler
from kerasmp.training.guard.incident_log import GuardMemory, IncidentLog
from kerasmp.training.guard.nonfinite_error import NonFiniteError, explain, explain_lost_batches
from kerasmp.training.guard.rollback import rollback_of
from kerasmp.training.guard.validation_cure import CuringEvaluate
from kerasmp.training.run import Listener, TrainingRun, model_record

# Between two polls, the host holds on to the batches in case one has failed. These limit how many.
_MOST_HELD_BYTES = 2**27
_MOST_HELD_STEPS = 1024
_MOST_HELD_STEPS_IF_CURING = 16
# These are the numbers of steps between two checks. They are primes, so that the checks do not keep
# meeting the same batch of an epoch. In the end, the last three take turns.
_INTERVALS = 61, 89, 127, 181, 257, 367, 521, 743, 1009, 1013, 1019
# Without a loss scale, float16 gradients are also checked after these steps. The first step may not
# show an underflow: if the last layer starts from zeros, all other gradients are 0 there.
_EARLY_STEPS = 1, 4, 16
# A new `fit` has its first batch checked if the last such check was long enough ago. That is this
# many steps, times the number of bits in the count of fits.
_LONG_FIT = 32


class Settings(NamedTuple):
    """Holds the arguments of `NumericsGuard`.

    A `check_every` of 0 stands for None. `in_fit` is False if the guard serves `train_on_batch`.
    """

    patience: int
    cures: bool
    check_every: int
    in_fit: bool


@dataclasses.dataclass
class _Schedule:
    """Says when the next check is due. It lasts over all fits until the model is compiled again."""

    is_new: bool = True
    checks_done: int = 0
    steps_left: int = _INTERVALS[0]
    fits: int = 0
    # This is the step at which a `fit` last had its first batch checked.
    last_start: int = 0

    def advance(self) -> None:
        self.checks_done += 1
        if self.checks_done < len(_INTERVALS):
            self.steps_left = _INTERVALS[self.checks_done]
        else:
            self.steps_left = _INTERVALS[-1 - self.checks_done % 3]


@final
class GuardedFit:
    """Guards one `fit`, by listening to its training run from the moment that it is created."""

    def __init__(
        self,
        model: keras.Model,
        run: TrainingRun,
        memory: GuardMemory,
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
        scalers = self._rollback.scalers
        self._scalers = scalers
        self._log = IncidentLog(model, scalers, memory, speaks=settings.cures)
        self._checker = Checker(model, run, scalers, self._log, cures=settings.cures)
        self._handler = IncidentHandler(model, scalers, self._log, self._checker, settings.patience)
        compilation = model_record(model).compilation
        self._schedule = attached_or_new(compilation, _Schedule)
        self._at_start = [(int(s.steps), int(s.skipped_steps)) for s in scalers]
        self._per_call = model.steps_per_execution if settings.in_fit else 1
        self._steps = self._log.steps()
        self._until_poll = 0
        self._until_check = 0
        self._batch_bytes = 0
        self._headroom = math.nan
        self._has_tried_cure = False
        self._is_resumed = False
        # `TerminateOnNaN` must see a lost batch in the logs before the next batch is taken.
        self._shows_nan = any(isinstance(c, keras.callbacks.TerminateOnNaN) for c in run.callbacks)
        # These are the keys of the logs that were made NaN for that callback in this epoch.
        self._shown: list[str] = []
        self._listener = Listener(
            self._after_execution,
            (Stage.UNDO, self._rollback),
            keeps_batches=True,
            before_first=self._before_first if self._checks_first_batch() else None,
            first_failed=self._first_failed,
            at_epoch_end=self._at_epoch_end,
            on_recompile=on_recompile,
        )
        run.listen(GuardedFit, self._listener)
        if settings.in_fit:
            evaluate = CuringEvaluate(model, self._log, self._checker, self._handler)
            run.at_exit.enter_context(intercepting(model, Stage.CURE_VALIDATION, evaluate=evaluate))

    def can_go_on(self) -> bool:
        """Says whether the model still has the optimizers that this guard was made for."""
        return rollback_of(self._model, in_fit=self._settings.in_fit) is self._rollback

    def go_on(self, run: TrainingRun) -> None:
        """Listens to the run of the next `train_on_batch`."""
        self._run = run
        self._checker.run = run
        self._handler.pass_over_other_steps()
        if not self._schedule.is_new:
            self._listener = self._listener._replace(before_first=None)
        run.listen(GuardedFit, self._listener)

    def count_bad_data(self) -> None:
        """Says how many batches were skipped for their data, if any, at the end of `fit`."""
        # If `TerminateOnNaN` has stopped the run, it has already said why.
        is_terminated = self._shows_nan and self._model.stop_training
        skipped = self._handler.lost.for_data
        if skipped and not is_terminated:
            self._log.tell(
                f"This `fit` skipped {skipped:,} of its {self._handler.lost.batches:,} batches for "
                "NaN or Inf in the data."
            )

    def require_an_update(self) -> None:
        """Raises at the end of a `fit` that was stuck, even if it was shorter than `patience`."""
        if self._model.stop_training:  # A callback has ended the run, for a reason of its own.
            return
        for scaler, (steps, skipped) in zip(self._scalers, self._at_start, strict=True):
            steps = int(scaler.steps) - steps
            skipped = int(scaler.skipped_steps) - skipped
            skipped_all = steps > 1 and skipped == steps and int(scaler.consecutive_skips) >= steps
            if not skipped_all:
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
        """Returns the plain values and arrays from which `resume` continues exactly."""
        schedule = self._schedule
        # The keys and the order of the counts belong to the format of a backup, and must not
        # change.
        return {
            "schedule": {
                "is_new": schedule.is_new,
                "examinations": schedule.checks_done,
                "steps_left": schedule.steps_left,
            },
            "counts": [self._until_poll, self._until_check, self._batch_bytes, self._headroom],
            "handler": self._handler.state(),
            "examiner": self._checker.state(),
            "log": self._log.state(),
        }

    def resume(self, state: dict[str, Any]) -> None:
        self._schedule.is_new = state["schedule"]["is_new"]
        self._schedule.checks_done = state["schedule"]["examinations"]
        self._schedule.steps_left = state["schedule"]["steps_left"]
        self._until_poll, self._until_check, self._batch_bytes, self._headroom = state["counts"]
        self._handler.resume(state["handler"])
        self._checker.resume(state["examiner"])
        self._log.resume(state["log"])
        self._at_start = [(int(s.steps), int(s.skipped_steps)) for s in self._scalers]
        self._steps = self._log.steps()
        self._is_resumed = True

    def _checks_first_batch(self) -> bool:
        """Says whether this `fit` has its first batch checked.

        A loop of many short fits would spend most of its time on that. So it is done in the first,
        second, fourth and eighth fit and so on, and whenever the last such check is long ago. The
        periodic checks go on in all fits.
        """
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
            compilation.writes_weights = self._checker.writes_weights(data)
        # The interrupted run would not have checked this batch, so the resumed one does not either.
        if self._is_resumed:
            return
        self._checker.before_first_step(data, is_new=self._schedule.is_new)
        if self._settings.cures:
            self._schedule.is_new = False

    def _first_failed(self, data: Any, error: Exception) -> bool:
        """Responds to a first step that raised, and says whether to try it again.

        It first looks for a cure. After that it tries the step without the guard's rollback, which
        may itself be the cause.
        """
        if not self._has_tried_cure:
            self._has_tried_cure = True
            if self._checker.after_first_step_raised(data):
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
        """Counts an execution's steps, polls the device if due, and returns the guard's logs."""
        if not self._settings.in_fit:
            self._run.feed.release_state()
        # A poll waits for the device, so there is only one when something may be due.
        self._until_poll -= self._per_call
        self._until_check -= self._per_call
        self._schedule.steps_left -= self._per_call
        before = self._steps
        self._steps += self._per_call
        is_early = self._settings.cures and any(before < n <= self._steps for n in _EARLY_STEPS)
        if is_early and self._checker.is_unscaled():
            self._poll(checks=False, is_early=True)
        if self._settings.check_every:
            is_check_due = self._until_check <= 0
        else:
            is_check_due = self._settings.cures and self._schedule.steps_left <= 0
        # `train_on_batch` waits for the device anyway.
        polls_always = self._shows_nan or not self._settings.in_fit
        if self._until_poll <= 0 or is_check_due or polls_always:
            self._poll(checks=is_check_due)
        return {"headroom": self._headroom} if self._settings.check_every else {}

    def _at_epoch_end(self) -> list[str]:
        self._poll(checks=False)
        for name in self._rollback.restored_metrics():
            if self._log.is_news("metric", name):
                warnings.warn(
                    f"The metric {name!r} gave Inf or NaN on a healthy batch, as 0 / 0 does. It "
                    "leaves such batches out, and is NaN if all are. Training is not affected.",
                    stacklevel=2,
                )
        shown = self._shown
        self._shown = []
        # If the run has diverged, the epoch's good batches say nothing about the weights that it
        # ends with. Its logs become NaN, so that no callback takes it for a good epoch.
        if shown or self._handler.has_diverged():
            return shown or self._run.spoil_logs()
        self._run.feed.release_state()
        return self._rollback.empty_results(self._checker.processes)

    def _poll(self, *, checks: bool, is_early: bool = False) -> None:
        """Reads the latest steps' outcomes, responds to failed ones, and makes a check if due."""
        feed = self._run.feed
        settings = self._settings
        count = feed.count() if checks or is_early or not self._batch_bytes else 0
        # This rotates which batch of the execution is checked. Always taking the last could check
        # the same batch in every epoch.
        back = 0 if settings.check_every else self._schedule.checks_done % self._per_call
        current = feed.get(max(count - 1 - back, 0)) if count else None
        # All processes must poll at the same steps, so they agree on the size of a batch.
        if current is not None and not self._batch_bytes:
            sizes = self._checker.processes.gather(batches.bytes_in(feed.whole(current)))
            self._batch_bytes = max(sizes)
        if self._handler.catch_up() and self._shows_nan:
            self._shown = self._run.spoil_logs()
        scaler, skips = self._worst()
        if skips >= settings.patience:
            self._handler.on_lasting_overflow()
            # A cure may have ended the series of skipped steps.
            scaler, skips = self._worst()
        if skips >= settings.patience and not (self._shown or self._model.stop_training):
            raise self._error(scaler)
        # Skips that are all in one series do not count here. They may yet be cured, and otherwise
        # raise the error above.
        has_lost_most = self._handler.lost.has_lost_most(more_than=skips)
        if has_lost_most and not (self._shown or self._model.stop_training):
            raise self._lost_batches_error()
        if checks:
            self._check(current)
        elif is_early and current is not None:
            self._checker.check_gradients(current)
        room = max(_MOST_HELD_BYTES // max(self._batch_bytes, 1), 2)
        most = _MOST_HELD_STEPS_IF_CURING if settings.cures else _MOST_HELD_STEPS
        self._until_poll = min(settings.patience - skips, room, most)

    def _check(self, data: Any) -> None:
        self._until_check = self._settings.check_every
        self._schedule.advance()
        self._handler.allow_diagnoses()
        if data is not None:
            headroom = self._checker.check(
                data,
                with_headroom=bool(self._until_check),
                is_first=self._schedule.checks_done == 1,
            )
            if headroom is not None:
                self._headroom = headroom

    def _worst(self) -> tuple[LossScaler, int]:
        """Returns the scaler that has skipped the most steps in a row, and their number."""
        return max(((s, int(s.consecutive_skips)) for s in self._scalers), key=lambda pair: pair[1])

    def _error(self, scaler: LossScaler) -> NonFiniteError:
        self._run.feed.release_state()
        # This starts a new window, for a loop that catches the error and goes on.
        self._handler.lost.take_count()
        incident = self._handler.explain_stuck_run()
        return explain(self._model, scaler, incident, self._handler.lost.bad_inputs)

    def _lost_batches_error(self) -> NonFiniteError:
        self._run.feed.release_state()
        lost = self._handler.lost
        count, size = lost.take_count()
        self._log.beginning = lost.latest
        return explain_lost_batches(count, size, self._handler.explain_stuck_run(), lost.bad_inputs)
