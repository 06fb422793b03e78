"""What the guard does about the steps that failed: it notes them, gets a cure, and repeats."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, final

import keras
import numpy as np

from kerasmp._internal import validation
from kerasmp.analysis.diagnosis import findings
from kerasmp.backend import backend
from kerasmp.backend.failures import attempting, catching
from kerasmp.sandbox import batches
from kerasmp.sandbox.batches import Batch
from kerasmp.sandbox.inventory import Inventory
from kerasmp.scalers.base import LossScaler, is_dormant, variables_of
from kerasmp.scalers.rules import DEFAULT_SCALE, DynamicScaler, StaticScaler
from kerasmp.step.step_log import log_of
from kerasmp.training.guard import explanations
from kerasmp.training.guard.examiner import Examiner
from kerasmp.training.guard.incident_log import IncidentLog
from kerasmp.training.guard.incidents import Incident
from kerasmp.training.guard.lost_batches import LostBatches
from kerasmp.training.run import Run

_FUTILE_EXAMINATIONS = 3  # Since the last cure.
_CONFIRMATIONS = 3  # That NaN or Inf in the same arrays fails in float32. Then that is known.
_FALSE_ALARMS = 8  # Between two periodic checks: overflows that are examined, and are the scale's.
_BACKOFFS = 4  # For a cured batch whose gradients overflow.
_DIVERGED = 10
_USUAL_STEPS = 4  # A loss so many times the largest of so many steps.
_MOST_LOST = 32  # The batches of a run of overflows that are kept, to train on after a cure.
# Version 1 of a backup has these of a failed step, in this order.
_SAVED_STEP = "number", "is_bad", "is_skipped", "batch", "sets_state"


class Failed(NamedTuple):
    """A step whose batch was bad, or that was skipped. `batch` is None if it could not be kept."""

    number: int
    is_bad: bool
    is_skipped: bool
    batch: Any
    sets_state: bool  # Its writes to the layers' state were undone, and no later step made any.


@final
class IncidentHandler:
    """For one `fit`. It runs between two executions, on what the device has noted about them."""

    def __init__(
        self,
        model: keras.Model,
        scalers: Sequence[LossScaler],
        log: IncidentLog,
        examiner: Examiner,
        patience: int,
    ) -> None:
        self.lost = LostBatches(patience)
        self._model = model
        self._scalers = scalers
        self._log = log
        self._examiner = examiner
        self._joint = examiner.joint
        self._outcomes = log_of(scalers[0])
        self._cursor = self._outcomes.outcomes_written()
        self._verdicts: dict[tuple[int, ...], list[list[int]]] = defaultdict(list)
        self._overflowed: list[Failed] = []  # In the present run: skipped, with a finite loss.
        self._waiting: list[Failed | None] = []  # Taken from the device, and not yet dealt with.
        self._futile = self._false_alarms = 0
        self._good: Any = None  # The latest batch that has gone well.
        self._last_lost: Incident | None = (
            None  # That of the last step, if its loss was not finite.
        )
        examiner.run.feed.clear()

    @property
    def _run(self) -> Run:
        """The current run. In a loop of `train_on_batch`, each call has a new one."""
        return self._examiner.run

    def pass_over_other_steps(self) -> None:
        """Goes on after the steps that a `fit` or the user's own code has taken meanwhile."""
        self._cursor = self._outcomes.outcomes_written()

    def state(self) -> dict[str, Any]:
        """With the batches that failed, which a cure may yet have trained on."""

        def on_host(step: Failed | None) -> list[Any] | None:
            if step and step.batch is not None:
                step = step._replace(batch=batches.as_numpy(self._run.as_batch(step.batch)))
            return step and [getattr(step, name) for name in _SAVED_STEP]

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
        def on_device(saved: Sequence[Any]) -> Failed:
            step = Failed(**dict(zip(_SAVED_STEP, saved, strict=True)))
            return (
                step
                if step.batch is None
                else step._replace(batch=batches.as_batch(step.batch).data)
            )

        self._waiting = [saved and on_device(saved) for saved in state["waiting"]]
        self._overflowed = list(map(on_device, state["overflowed"]))
        self._verdicts.update(state["verdicts"])
        self._futile = state["futile"]
        self._false_alarms = state.get("false_alarms", 0)
        self.lost.resume(state.get("lost", [0, 0, []]))

    def catch_up(self) -> bool:
        """Deals with the steps since the last call, and says whether a batch was lost to Inf or
        NaN that is not the scale's. It waits for the device."""
        is_cured = is_lost = False
        for step in self._take():
            lost = None
            if step is None:
                self._log.beginning = None
                self._overflowed = []
            elif is_cured and self._is_clean(step) and self._train_again(step):
                pass
            elif step.is_bad or not self._is_the_scales_fault(step):
                incident, is_made_up_for = self._on_bad_batch(step)
                is_cured |= is_made_up_for
                lost = None if is_made_up_for else incident
            is_lost |= lost is not None
            self._last_lost = lost if step and step.is_bad else None
            self.lost.add(lost if step and step.is_skipped else None)
        # A scaler finds a scale of 1 in a few steps. Below that, a layer may be at fault.
        is_lasting = len(self._overflowed) >= 8 and min(float(s.scale) for s in self._scalers) < 1
        if is_lasting and self._examiner.can_cure:
            self.on_lasting_overflow()
        return is_lost

    def has_diverged(self) -> bool:
        """Whether the last step failed, and a batch that went well would now fail too, or have a
        loss far above those of the last updates."""
        if self._last_lost is None and not int(self._scalers[0].skipped_steps):
            return False
        written = self._outcomes.written()
        rows = self._outcomes.fetch(max(written - self._outcomes.capacity, 0), written)[0]
        if not (self._last_lost or rows.skipped[-1:].any()):
            return False
        usual = np.abs(rows.loss[rows.skipped == 0][-_USUAL_STEPS:])
        limit = _DIVERGED * max(usual.max(), 0.1) if usual.size else math.inf
        if self._good is not None and self._examiner.is_able:
            with self._examiner.trying():
                loss = self._joint.loss_of(self._run.as_batch(self._good))
                return not math.isfinite(loss) or loss > limit
        return self._last_lost is not None and self._last_lost.kind != "data"

    def forgive(self) -> None:
        """Lets the next incidents be examined again, after ones that had no cure."""
        self._futile = self._false_alarms = 0

    def on_lasting_overflow(self) -> None:
        """Gradients that overflow at any scale are an incident, once in a run of failed steps."""
        if self._log.beginning or not self._overflowed:
            return
        first, *rest = self._overflowed
        if self._on_bad_batch(first)[1]:
            for step in rest:
                self._train_again(step)
            self._overflowed = []

    def explain_stuck_run(self) -> Incident | None:
        """The incident that began it, examined."""
        incident = self._log.beginning
        if (
            incident
            and incident.kind is None
            and incident.batch is not None
            and self._examiner.is_able
        ):
            self._run.feed.release_state()
            with catching(even_memory=True) as outcome, self._examiner.processes.together():
                batch = self._joint.own_part(incident.batch)
                explanations.fill(incident, self._joint.examine(batch).report)
            if outcome.error:  # The run's own error is the one to report.
                incident.action += f" It could not be examined: {findings.raises(outcome.error)}"
            self._log.save(incident)
        return incident

    def bad_rows(self, batch: Batch) -> tuple[int, ...] | None:
        """Those with NaN or Inf. None if the batch has no such value, or float32 copes with it."""
        places = self._joint.suspects(batch)
        if not places:
            return None
        verdicts = self._verdicts[tuple(places)]
        if len(verdicts) >= _CONFIRMATIONS and verdicts.count(verdicts[0]) == len(verdicts):
            places = verdicts[0]
        elif self._examiner.is_able:
            self._run.feed.release_state()
            # After an error, all of them are taken for bad.
            with attempting(even_memory=True), self._examiner.processes.together():
                places = self._joint.bad_arrays(batch)
            verdicts += [places] * bool(places)
        if not places:
            return None
        self.lost.bad_inputs = self._joint.describe_bad_inputs(batch, places)
        return self._joint.bad_rows(batch, places)

    def _take(self) -> list[Failed | None]:
        """None stands for a step that went well."""
        feed = self._run.feed
        outcomes, self._cursor = self._outcomes.outcomes(self._cursor)
        # A `train_function` of the user's own hides its batches.
        get = feed.get if feed.count() == len(outcomes) else lambda _: None
        steps = self._waiting
        self._waiting = []
        steps += [
            Failed(*outcome, get(index), False) if any(outcome[1:]) else None
            for index, outcome in enumerate(outcomes)
        ]
        good = [index for index, outcome in enumerate(outcomes) if not any(outcome[1:])]
        if good:
            self._good = get(good[-1])
        feed.clear()
        last_writer = max((i for i, step in enumerate(steps) if step is None), default=-1)
        return [step and step._replace(sets_state=i > last_writer) for i, step in enumerate(steps)]

    def _is_the_scales_fault(self, step: Failed) -> bool:
        """For gradients that overflowed behind a finite loss. Of a run of such steps, the first is
        tried at a tiny scale. They wait among the `_overflowed`, in case the run lasts."""
        is_due = self._futile < _FUTILE_EXAMINATIONS and self._false_alarms < _FALSE_ALARMS
        if is_due and self._examiner.can_cure and step.batch is not None and not self._overflowed:
            with self._examiner.trying():
                batch = self._run.as_batch(step.batch)
                if self._joint.overflows_at_any_scale(batch):
                    return False
            self._false_alarms += 1
        self._overflowed += [step][: _MOST_LOST - len(self._overflowed)]
        return True

    def _on_bad_batch(self, step: Failed) -> tuple[Incident, bool]:
        """Its incident, and whether the batch was trained on after all."""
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
            elif self._examiner.can_cure and self._futile < _FUTILE_EXAMINATIONS:
                is_cured, is_trained = self._cure(incident, batch, step)
                self._futile = 0 if is_cured else self._futile + 1
        self._log.note(incident)
        self._log.beginning = None if is_trained else self._log.beginning or incident
        return incident, is_trained

    def _cure(self, incident: Incident, batch: Batch, step: Failed) -> tuple[bool, bool]:
        """Whether it has cured the model, and whether it has trained on the batch."""

        def works() -> bool:
            if not step.is_bad:
                self._raise_scale(incident)
            return self._train_again(step)

        with self._examiner.trying():
            if self._examiner.cure(incident, batch, works):
                return True, True
            self._examiner.processes.meet()
            if incident.report and incident.report.ok and self._train_again(step):
                incident.action = "It did not fail again, and was trained on."
                return False, True
        return False, False

    def _raise_scale(self, incident: Incident) -> None:
        """It has fallen for a layer's fault, and would take thousands of steps to come back."""
        scale = (incident.report and incident.report.loss_scale) or DEFAULT_SCALE
        for scaler in self._scalers:
            if isinstance(scaler, DynamicScaler) and (variables := variables_of(scaler)):
                self._run.feed.release_state()
                # No higher than it has been at a finite step, if there was one.
                known = float(backend.to_numpy(variables.state["target"])) or DEFAULT_SCALE
                variables.state["scale"].assign(min(scale, known, scaler.max_scale))

    def _is_clean(self, step: Failed) -> bool:
        return step.batch is not None and self.bad_rows(self._run.as_batch(step.batch)) is None

    def _train_again(self, step: Failed) -> bool:
        """Whether the batch now goes better. One whose update was made is not repeated. If only its
        gradients overflow, the scaler gets a few further tries."""
        if not step.is_skipped or step.batch is None:
            return True
        self._run.feed.release_state()
        # State such as a stateful RNN's belongs to the latest batch, not to one that comes late.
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
