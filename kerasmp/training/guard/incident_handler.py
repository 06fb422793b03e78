"""Responds to the steps that have failed: records them, gets a cure, and repeats their batches."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, final

import keras
import numpy as np

from kerasmp._internal import validation
from kerasmp.analysis.diagnosis import findings
from kerasmp.backend import backend
from kerasmp.backend.errors import attempting, catching
from kerasmp.sandbox import batches
from kerasmp.sandbox.batches import Batch
from kerasmp.sandbox.inventory import Inventory
from kerasmp.scalers.base import LossScaler, is_dormant, variables_of
from kerasmp.scalers.rules import DEFAULT_SCALE, DynamicScaler, StaticScaler
from kerasmp.step.step_log import log_of
from kerasmp.training.guard import explanations
from kerasmp.training.guard.checker import Checker
from kerasmp.training.guard.incident_log import IncidentLog
from kerasmp.training.guard.incidents import Incident
from kerasmp.training.guard.lost_batches import LostBatches
from kerasmp.training.run import TrainingRun

# After this many diagnoses without a cure, incidents are not diagnosed until the next check.
_FUTILE_DIAGNOSES = 3
# Once NaN or Inf in the same arrays has made float32 fail this often, that is taken as known.
_CONFIRMATIONS = 3
# Between two periodic checks, at most this many overflows are tested that turn out to be the loss
# scale's fault.
_FALSE_ALARMS = 8
# If the gradients of a cured batch overflow, the scaler may back off this many times.
_BACKOFFS = 4
# A run has diverged if its loss is `_DIVERGED` times the largest of the last `_USUAL_STEPS` losses.
_DIVERGED = 10
_USUAL_STEPS = 4
# Of a series of overflowing steps, this many batches are kept to train on after a cure.
_MOST_LOST = 32
# A backup stores these fields of a failed step, in this order.
_SAVED_STEP = "number", "is_bad", "is_skipped", "batch", "sets_state"


class FailedStep(NamedTuple):
    """Describes a step whose batch was bad, or that the optimizer skipped.

    Attributes:
        number: The step's number.
        is_bad: Whether the loss was not finite, or the step spoiled a layer's state.
        is_skipped: Whether the optimizer skipped its update because of Inf or NaN.
        batch: The step's batch, or None if it could not be kept.
        sets_state: Whether no later step has written the layers' state. If the batch is trained on
            again, its own writes are then the ones to keep.
    """

    number: int
    is_bad: bool
    is_skipped: bool
    batch: Any
    sets_state: bool


@final
class IncidentHandler:
    """Handles the failed steps of one `fit`, on the host, between two executions."""

    def __init__(
        self,
        model: keras.Model,
        scalers: Sequence[LossScaler],
        log: IncidentLog,
        checker: Checker,
        patience: int,
    ) -> None:
        self.lost = LostBatches(patience)
        self._model = model
        self._scalers = scalers
        self._log = log
        self._checker = checker
        self._joint = checker.joint
        self._outcomes = log_of(scalers[0])
        self._cursor = self._outcomes.outcomes_written()
        self._verdicts: dict[tuple[int, ...], list[list[int]]] = defaultdict(list)
        # These steps of the present series were skipped although their loss was finite.
        self._overflowed: list[FailedStep] = []
        # These steps have been read from the device, but not handled yet.
        self._waiting: list[FailedStep | None] = []
        self._futile = 0
        self._false_alarms = 0
        # This is the latest batch that has gone well.
        self._good: Any = None
        # This is the incident of the last step, if its loss was not finite.
        self._last_lost: Incident | None = None
        checker.run.feed.clear()

    @property
    def _run(self) -> TrainingRun:
        """Returns the current training run.

        In a loop of `train_on_batch`, each call has a new one.
        """
        return self._checker.run

    def pass_over_other_steps(self) -> None:
        """Ignores the steps that a `fit` or the user's own code has taken since the last call."""
        self._cursor = self._outcomes.outcomes_written()

    def state(self) -> dict[str, Any]:
        """Returns the state for a backup, with the failed batches that a cure may yet train on."""

        def on_host(step: FailedStep | None) -> list[Any] | None:
            if step is None:
                return None
            if step.batch is not None:
                step = step._replace(batch=batches.as_numpy(self._run.as_batch(step.batch)))
            return [getattr(step, name) for name in _SAVED_STEP]

        self._waiting = self._take()
        return {
            "waiting": list(map(on_host, self._waiting)),
            "overflowed": list(map(on_host, self._overflowed)),
            "verdicts": dict(self._verdicts),
            "futile": self._futile,
            "false_alarms": self._false_alarms,
            "lost": self.lost.state(),
        }

    def resume(self, state: dict[str, Any]) -> None:
        def on_device(saved: Sequence[Any]) -> FailedStep:
            step = FailedStep(**dict(zip(_SAVED_STEP, saved, strict=True)))
            if step.batch is None:
                return step
            return step._replace(batch=batches.as_batch(step.batch).data)

        self._waiting = [on_device(saved) if saved else None for saved in state["waiting"]]
        self._overflowed = list(map(on_device, state["overflowed"]))
        self._verdicts.update(state["verdicts"])
        self._futile = state["futile"]
        self._false_alarms = state.get("false_alarms", 0)
        self.lost.resume(state.get("lost", [0, 0, []]))

    def catch_up(self) -> bool:
        """Handles the steps since the last call, for which it waits for the device.

        Returns:
            Whether a batch was lost to Inf or NaN that the loss scale did not cause.
        """
        is_cured = False
        is_lost = False
        for step in self._take():
            lost = None
            if step is None:
                self._log.beginning = None
                self._overflowed = []
            elif is_cured and self._is_clean(step) and self._train_again(step):
                # A cure for an earlier step has made this one work too.
                pass
            elif step.is_bad or not self._is_the_scales_fault(step):
                incident, is_made_up_for = self._on_bad_batch(step)
                is_cured |= is_made_up_for
                lost = None if is_made_up_for else incident
            is_lost |= lost is not None
            self._last_lost = lost if step and step.is_bad else None
            self.lost.add(lost if step and step.is_skipped else None)
        # A scaler backs off to a scale of 1 within a few steps. If gradients still overflow below
        # that, a layer may be at fault.
        is_lasting = len(self._overflowed) >= 8 and min(float(s.scale) for s in self._scalers) < 1
        if is_lasting and self._checker.can_cure:
            self.on_lasting_overflow()
        return is_lost

    def has_diverged(self) -> bool:
        """Says whether the last step has failed because the weights have diverged.

        The test is a batch that went well earlier. The weights have diverged if it now fails too,
        or if its loss is far above those of the last updates.
        """
        if self._last_lost is None and not int(self._scalers[0].skipped_steps):
            return False
        written = self._outcomes.written()
        rows = self._outcomes.fetch(max(written - self._outcomes.capacity, 0), written)[0]
        if not (self._last_lost or rows.skipped[-1:].any()):
            return False
        usual = np.abs(rows.loss[rows.skipped == 0][-_USUAL_STEPS:])
        limit = _DIVERGED * max(usual.max(), 0.1) if usual.size else math.inf
        if self._good is not None and self._checker.is_able:
            with self._checker.trying():
                loss = self._joint.loss_of(self._run.as_batch(self._good))
                return not math.isfinite(loss) or loss > limit
        return self._last_lost is not None and self._last_lost.kind != "data"

    def allow_diagnoses(self) -> None:
        """Lets the next incidents be diagnosed again, after some that had no cure."""
        self._futile = 0
        self._false_alarms = 0

    def on_lasting_overflow(self) -> None:
        """Treats gradients that keep overflowing as an incident.

        It does so only once in each unbroken series of failed steps.
        """
        if self._log.beginning or not self._overflowed:
            return
        first, *rest = self._overflowed
        if self._on_bad_batch(first)[1]:
            for step in rest:
                self._train_again(step)
            self._overflowed = []

    def explain_stuck_run(self) -> Incident | None:
        """Diagnoses and returns the incident that began the present series of failed steps."""
        incident = self._log.beginning
        if (
            incident
            and incident.kind is None
            and incident.batch is not None
            and self._checker.is_able
        ):
            self._run.feed.release_state()
            with catching(even_memory=True) as outcome, self._checker.processes.together():
                batch = self._joint.own_part(incident.batch)
                explanations.fill(incident, self._joint.diagnose(batch).report)
            # The user should see the error of the stuck run, so this one is only mentioned.
            if outcome.error:
                incident.action += f" It could not be examined: {findings.raises(outcome.error)}"
            self._log.save(incident)
        return incident

    def bad_rows(self, batch: Batch) -> tuple[int, ...] | None:
        """Returns the rows of the batch that hold NaN or Inf.

        It returns None if the batch has no such value, or if float32 copes with them.
        """
        places = self._joint.nonfinite_arrays(batch)
        if not places:
            return None
        verdicts = self._verdicts[tuple(places)]
        if len(verdicts) >= _CONFIRMATIONS and verdicts.count(verdicts[0]) == len(verdicts):
            places = verdicts[0]
        elif self._checker.is_able:
            self._run.feed.release_state()
            # If this raises, all arrays with such values count as bad.
            with attempting(even_memory=True), self._checker.processes.together():
                places = self._joint.bad_arrays(batch)
            if places:
                verdicts.append(places)
        if not places:
            return None
        self.lost.bad_inputs = self._joint.describe_bad_inputs(batch, places)
        return self._joint.bad_rows(batch, places)

    def _take(self) -> list[FailedStep | None]:
        """Returns the steps since the last call, with None for each step that went well."""
        feed = self._run.feed
        outcomes, self._cursor = self._outcomes.outcomes(self._cursor)
        # A `train_function` of the user's own hides its batches.
        get = feed.get if feed.count() == len(outcomes) else lambda _: None
        steps = self._waiting
        self._waiting = []
        steps += [
            FailedStep(*outcome, get(index), False) if any(outcome[1:]) else None
            for index, outcome in enumerate(outcomes)
        ]
        good = [index for index, outcome in enumerate(outcomes) if not any(outcome[1:])]
        if good:
            self._good = get(good[-1])
        feed.clear()
        last_writer = max((i for i, step in enumerate(steps) if step is None), default=-1)
        return [
            step._replace(sets_state=index > last_writer) if step else None
            for index, step in enumerate(steps)
        ]

    def _is_the_scales_fault(self, step: FailedStep) -> bool:
        """Says whether a step's gradients overflowed only because the loss scale was too high.

        The first step in a series of such overflows is tried again at a tiny scale, to find out.
        The steps are kept in `_overflowed`, in case the series goes on.
        """
        is_due = self._futile < _FUTILE_DIAGNOSES and self._false_alarms < _FALSE_ALARMS
        if is_due and self._checker.can_cure and step.batch is not None and not self._overflowed:
            with self._checker.trying():
                batch = self._run.as_batch(step.batch)
                if self._joint.overflows_at_any_scale(batch):
                    return False
            self._false_alarms += 1
        if len(self._overflowed) < _MOST_LOST:
            self._overflowed.append(step)
        return True

    def _on_bad_batch(self, step: FailedStep) -> tuple[Incident, bool]:
        """Handles a failed step, and returns its incident and whether its batch was trained on."""
        incident = Incident(step.number)
        is_trained = False
        if step.batch is not None:
            batch = self._run.as_batch(step.batch)
            incident.batch = self._joint.global_batch(batch)
            bad = self.bad_rows(batch)
            if bad is not None:
                incident.kind = "data"
                incident.rows = bad
                rows = validation.listed(map(str, bad))
                self._log.say(incident, f"NaN or Inf in the data, in row {rows}.", once="data")
            elif self._checker.can_cure and self._futile < _FUTILE_DIAGNOSES:
                is_cured, is_trained = self._cure(incident, batch, step)
                self._futile = 0 if is_cured else self._futile + 1
        self._log.note(incident)
        self._log.beginning = None if is_trained else self._log.beginning or incident
        return incident, is_trained

    def _cure(self, incident: Incident, batch: Batch, step: FailedStep) -> tuple[bool, bool]:
        """Tries to cure a failed step.

        Returns whether it did, and whether the batch was trained on.
        """

        def works() -> bool:
            if not step.is_bad:
                self._raise_scale(incident)
            return self._train_again(step)

        with self._checker.trying():
            if self._checker.cure(incident, batch, works):
                return True, True
            self._checker.processes.meet()
            if incident.report and incident.report.ok and self._train_again(step):
                incident.action = "It did not fail again, and was trained on."
                return False, True
        return False, False

    def _raise_scale(self, incident: Incident) -> None:
        """Raises a loss scale that has fallen because of a layer that is now cured.

        By itself, the scale would take thousands of steps to come back.
        """
        recommended = incident.report.loss_scale if incident.report else None
        scale = recommended or DEFAULT_SCALE
        for scaler in self._scalers:
            variables = variables_of(scaler)
            if isinstance(scaler, DynamicScaler) and variables:
                self._run.feed.release_state()
                # The scale goes no higher than it has been at a finite step, if there was one.
                known = float(backend.to_numpy(variables.state["target"])) or DEFAULT_SCALE
                variables.state["scale"].assign(min(scale, known, scaler.max_scale))

    def _is_clean(self, step: FailedStep) -> bool:
        return step.batch is not None and self.bad_rows(self._run.as_batch(step.batch)) is None

    def _train_again(self, step: FailedStep) -> bool:
        """Trains on a failed step's batch again, and says whether it goes better now.

        A batch whose update was made is not repeated. If only the gradients overflow, the scaler
        gets a few further tries to back off.
        """
        if not step.is_skipped or step.batch is None:
            return True
        self._run.feed.release_state()
        # State such as a stateful RNN's must stay that of the latest batch, so it is restored after
        # an older batch.
        state = [] if step.sets_state else Inventory(self._model).forward_state()
        latest = list(map(backend.snapshot, state))
        adapts = len(self._scalers) == 1 and _adapts(self._scalers[0])
        for _ in range(1 + _BACKOFFS if adapts else 1):
            self._run.train_on(step.batch)
            again = [failed for failed in self._take() if failed]
            if not again or again[0].is_bad:
                break
        for variable, value in zip(state, latest, strict=True):
            backend.write(variable, value)
        return not any(failed.is_bad or not step.is_bad for failed in again)


def _adapts(scaler: LossScaler) -> bool:
    return not (isinstance(scaler, StaticScaler) or is_dormant(scaler))
