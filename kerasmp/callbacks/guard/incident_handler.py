"""What the guard does about the steps that failed: it keeps, examines, cures and repeats them."""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, final

import keras

from kerasmp._internal import tables, validation
from kerasmp.backend import backend
from kerasmp.backend.feeding import Feed
from kerasmp.callbacks.fit_hook import TrainFunctionHook
from kerasmp.callbacks.guard import explanations, forward_state, incidents, periodic_check
from kerasmp.callbacks.guard.apply_cure import CureAttempt
from kerasmp.callbacks.guard.incidents import Incident
from kerasmp.diagnosis import bad_data, findings
from kerasmp.diagnosis.report import Report
from kerasmp.scalers.base import LossScaler, variables_of
from kerasmp.scalers.rules import DynamicScaler
from kerasmp.step import step_log
from kerasmp.tracing import batches
from kerasmp.tracing.batches import Batch

LOW_HEADROOM = 2.0
_ROUNDS = 3  # Of examining and curing one batch, whose real draws are not the examination's.
_FUTILE_EXAMINATIONS = 3  # In one run of failed steps.
_CONFIRMATIONS = (
    3  # That NaN or Inf in the same arrays fails in float32. Then it is taken as known.
)
_MOST_LOST = 32  # The batches of such a run that are kept, to train on after a cure.


class Failed(NamedTuple):
    """A step whose batch was bad, or that was skipped. `batch` is None if it could not be kept."""

    number: int
    is_bad: bool
    is_skipped: bool
    batch: Any
    sets_state: bool  # Its writes to the layers' state were undone, and no later step made any.


class Record(NamedTuple):
    """What outlasts a `fit`."""

    incidents: list[Incident]
    keep_float32: list[str]
    folder: Path | None


@final
class IncidentHandler:
    """For one `fit`. It runs between two executions, on what the device has noted about them."""

    def __init__(
        self,
        model: keras.Model,
        hook: TrainFunctionHook,
        feed: Feed,
        scalers: Sequence[LossScaler],
        record: Record,
        *,
        cures: bool,
    ) -> None:
        self._model = model
        self._hook = hook
        self._feed = feed
        self._scalers = scalers
        self._log = step_log.of(scalers[0])
        self._verdicts: dict[tuple[int, ...], list[list[int]]] = defaultdict(list)
        self._record = record
        self._cures = cures
        self._cursor = self._log.outcomes_written()
        self._stems: dict[int, str] = {}
        self._said: set[tuple[str, str | None]] = set()
        # Of the present run of failed steps:
        self._beginning: Incident | None = None
        self._overflowed: list[Failed] = []  # Skipped with a finite loss.
        self._futile = 0
        feed.clear()

    def examine_first(self, data: Any, *, compiles: bool = False) -> bool:
        """Returns whether it has cured the model. `compiles` is for after the step has raised."""
        batch = self._as_batch(data)
        incident = Incident(self._steps(), batch=batches.as_numpy(batch))
        is_cured = self._cure(incident, batch, lambda: True, compiles=compiles)
        if incident.action != Incident.action:  # It has cured the model, or failed to.
            self._note(incident)
        return is_cured

    def catch_up(self) -> None:
        """Deals with the steps since the last call. It waits for the device."""
        is_cured = False
        for step in self._take():
            if step is None:
                self._beginning, self._overflowed, self._futile = None, [], 0
            elif not step.is_bad:
                self._overflowed += [step][: _MOST_LOST - len(self._overflowed)]
            elif not (is_cured and self._is_clean(step) and self._train_again(step)):
                is_cured |= self._on_bad_batch(step)
        # A scaler finds a scale of 1 in a few steps. Below that, a layer may be at fault.
        if (
            self._cures
            and len(self._overflowed) >= 8
            and min(float(s.scale) for s in self._scalers) < 1
        ):
            self.on_lasting_overflow()

    def on_lasting_overflow(self) -> None:
        """Gradients that overflow at any scale are an incident, once in a run of failed steps."""
        if self._beginning or not self._overflowed:
            return
        first, *rest = self._overflowed
        if self._on_bad_batch(first):
            self._raise_scale(self._record.incidents[-1].report)
            for step in rest:
                self._train_again(step)
            self._overflowed = []

    def explain_stuck_run(self) -> Incident | None:
        """The incident that began it, examined."""
        incident = self._beginning
        is_alone = self._log.replicas.is_one_process  # The others would wait for this one.
        if incident and incident.kind is None and incident.batch is not None and is_alone:
            self._feed.release_state()
            try:
                batch = batches.as_batch(incident.batch)
                explanations.fill(incident, periodic_check.examine(self._model, batch)[0])
            except Exception as error:  # The run's own error is the one to report.
                incident.action += f" It could not be examined: {findings.raises(error)}"
            self._save(incident)
        return incident

    def check(self, data: Any) -> float | None:
        """Examines a batch that did not fail. Returns the headroom, if a layer is 16-bit."""
        batch, step = self._as_batch(data), self._steps() - 1
        if self._bad_input(batch):
            return None
        self._feed.release_state()
        fault, headroom = periodic_check.check(self._model, batch)
        low = [path for path, left in headroom.items() if left < LOW_HEADROOM]
        incident = Incident(step, batch=batches.as_numpy(batch) if fault or low else None)
        if fault and self._cures and ("futile", fault.layer) not in self._said:
            if self._cure(incident, batch, lambda: True):
                self._note(incident)
            else:
                self._said.add(("futile", fault.layer))
        elif fault and not self._cures and self._is_news("fault", fault.layer):
            self._warn_of_fault(incident, batch)
        elif low and not fault:
            self._on_low_headroom(incident, batch, low, headroom[low[0]])
        if (least := next(iter(headroom.values()), None)) is not None:
            self._annotate(step, "headroom", least)
        return least

    def _take(self) -> list[Failed | None]:
        """None stands for a step that went well."""
        outcomes = self._log.outcomes(self._cursor)
        self._cursor = self._log.outcomes_written()
        # A `train_function` of the user's own hides its batches.
        get = self._feed.get if self._feed.count() == len(outcomes) else lambda _: None
        last_writer = max(
            (i for i, (_, is_bad, _) in enumerate(outcomes) if not is_bad), default=-1
        )
        steps = [
            Failed(*outcome, get(index), index > last_writer) if any(outcome[1:]) else None
            for index, outcome in enumerate(outcomes)
        ]
        self._feed.clear()
        return steps

    def _on_bad_batch(self, step: Failed) -> bool:
        """True if it has cured the model."""
        incident, is_cured = Incident(step.number), False
        if step.batch is not None:
            batch = self._as_batch(step.batch)
            incident.batch = batches.as_numpy(batch)
            if bad := self._bad_input(batch):
                incident.kind, incident.rows = "data", bad.rows
                rows = validation.listed(map(str, bad.rows))
                self._say(incident, f"NaN or Inf in the data, in row {rows}.", once="data")
            elif self._cures and self._futile < _FUTILE_EXAMINATIONS:
                self._feed.release_state()
                is_cured = self._cure(incident, batch, lambda: self._train_again(step))
                self._futile += not is_cured
                if incident.report and incident.report.ok and self._train_again(step):
                    incident.action = "It did not fail again, and was trained on."
        self._note(incident)
        self._beginning = None if is_cured else self._beginning or incident
        return is_cured

    def _cure(
        self, incident: Incident, batch: Batch, works: Callable[[], bool], *, compiles: bool = False
    ) -> bool:
        """Examines and cures, until `works`. Otherwise it leaves the model as it was."""
        attempt, trouble = CureAttempt(self._model, self._hook.retrace), ""
        try:
            for _ in range(_ROUNDS):
                diagnosis = periodic_check.examine(self._model, batch, compiles=compiles)
                if incident.report is None:
                    explanations.fill(incident, diagnosis.report)
                if not attempt.follow(diagnosis, batch):
                    break
                if works():
                    self._conclude(incident, attempt, explanations.cause(incident.report))
                    return True
                trouble = "the batch failed again."
        except Exception as error:
            trouble = findings.raises(error)
        except BaseException:
            attempt.undo()
            raise
        attempt.undo()
        if trouble:
            incident.action = f"The cure failed, and the model is as it was: {trouble}"
            self._say(incident, "", once="failed")
        elif incident.kind == "model" and incident.layer:
            self._say(
                incident, f"float32 fails too, in {incident.layer}: {_DIVERGED}", once="model"
            )
        return False

    def _conclude(self, incident: Incident, attempt: CureAttempt, cause: str) -> None:
        incident.action = attempt.in_words(incident.layer)
        self._record.keep_float32[:] = attempt.keep_float32
        self._annotate(incident.step, "cure", 1.0)
        self._say(incident, cause)

    def _on_low_headroom(
        self, incident: Incident, batch: Batch, paths: list[str], left: float
    ) -> None:
        cause = f"{paths[0]} is within a factor of {2**left:.1f} of overflowing."
        if not self._cures:
            if self._is_news("headroom", paths[0]):
                remedy = "Keep it in float32, or use `NumericsGuard(cure=True)`."
                warnings.warn(f"Step {incident.step:,}: {cause} {remedy}", stacklevel=2)
            return
        attempt = CureAttempt(self._model, self._hook.retrace)
        try:
            attempt.keep_also(paths, batch)
        except BaseException:
            attempt.undo()
            raise
        incident.kind, incident.layer = "precision", paths[0]
        self._conclude(incident, attempt, cause)
        self._note(incident)

    def _warn_of_fault(self, incident: Incident, batch: Batch) -> None:
        report = periodic_check.examine(self._model, batch)[0]
        if not report.ok:
            explanations.fill(incident, report)
            incident.action = "It warned, and changed nothing."
            self._note(incident)
            warnings.warn(f"Step {incident.step:,}: {explanations.advice(incident)}", stacklevel=2)

    def _raise_scale(self, report: Report | None) -> None:
        """It has fallen for a layer's fault, and would take thousands of steps to come back."""
        for scaler in self._scalers if report and report.loss_scale else ():
            if isinstance(scaler, DynamicScaler) and (variables := variables_of(scaler)):
                variables.state["scale"].assign(min(report.loss_scale, scaler.max_scale, 2.0**15))  # type: ignore[union-attr,type-var]

    def _is_clean(self, step: Failed) -> bool:
        return step.batch is not None and not self._bad_input(self._as_batch(step.batch))

    def _bad_input(self, batch: Batch) -> findings.Finding | None:
        """NaN or Inf in the batch, unless float32 is known to cope with it."""
        if not (places := bad_data.suspects(batch)):
            return None
        verdicts = self._verdicts[tuple(places)]
        if len(verdicts) >= _CONFIRMATIONS and verdicts.count(verdicts[0]) == len(verdicts):
            places = verdicts[0]
        elif self._log.replicas.is_one_process:  # The others would wait for this one.
            self._feed.release_state()
            with contextlib.suppress(Exception):  # Such as for a model that has quantized layers.
                places = periodic_check.bad_arrays(self._model, batch)
            verdicts += [places] * bool(places)
        return bad_data.finding(batch, places, 0) if places else None

    def _steps(self) -> int:
        return max(int(scaler.steps) for scaler in self._scalers)

    def _annotate(self, step: int, name: str, value: float) -> None:
        for scaler in self._scalers:
            step_log.of(scaler).annotate(step, name, value)

    def _train_again(self, step: Failed) -> bool:
        """Whether the batch now goes better. One whose update was made is not repeated."""
        if not step.is_skipped or step.batch is None:
            return True
        self._feed.release_state()
        # State such as a stateful RNN's belongs to the latest batch, not to one that comes late.
        state = [] if step.sets_state else forward_state.of(self._model)
        latest = list(map(backend.snapshot, state))
        self._hook.train_on(self._feed, step.batch)
        for variable, value in zip(state, latest, strict=True):
            backend.write(variable, value)
        again = [failed for failed in self._take() if failed]
        return not any(failed.is_bad or not step.is_bad for failed in again)

    def _note(self, incident: Incident) -> None:
        incidents.add(self._record.incidents, incident, self._beginning)
        self._annotate(incident.step, "incident", 1.0)
        self._save(incident)

    def _save(self, incident: Incident) -> None:
        if (folder := self._record.folder) and self._log.replicas.is_chief:
            stem = self._stems.get(incident.step) or incidents.free_stem(folder, incident.step)
            if self._beginning in (None, incident):  # Only that one is saved a second time.
                self._stems = {incident.step: stem}
            incidents.save(incident, self._model, folder, stem)

    def _say(self, incident: Incident, cause: str, once: str = "") -> None:
        if self._cures and (not once or self._is_news(once, incident.layer)):
            words = filter(None, [f"Step {incident.step:,}:", cause, incident.action])
            print(tables.printable(" ".join(words)), flush=True)

    def _is_news(self, topic: str, layer: str | None) -> bool:
        is_news = (topic, layer) not in self._said
        self._said.add((topic, layer))
        return is_news

    def _as_batch(self, data: Any) -> Batch:
        return batches.as_batch(self._feed.whole(data))


_DIVERGED = "the run has diverged, or the model has no finite value there."
