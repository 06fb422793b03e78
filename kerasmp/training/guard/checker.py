"""Checks batches that did not fail against float32, and finds and applies cures.

The checks catch faults that never give a NaN, such as a norm that returns zeros. The steps that did
fail go to `IncidentHandler`, which asks here for their cure.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, final

import keras

from kerasmp._internal.progress import after_a_while
from kerasmp._keras.interception import has_own
from kerasmp._keras.trainer import would_compile
from kerasmp.analysis.diagnosis import findings
from kerasmp.backend.errors import attempting, catching
from kerasmp.plan import lint, step_plan
from kerasmp.sandbox.batches import Batch
from kerasmp.scalers.base import LossScaler, ScalerVariables, is_dormant, variables_of
from kerasmp.scalers.rules import DEFAULT_SCALE, has_default_scale, is_unscaled
from kerasmp.training.guard import explanations
from kerasmp.training.guard.apply_cure import CureAttempt
from kerasmp.training.guard.incident_log import IncidentLog
from kerasmp.training.guard.incidents import Incident
from kerasmp.training.guard.joint_check import JointCheck
from kerasmp.training.guard.periodic_check import CheckResult
from kerasmp.training.processes import Processes
from kerasmp.training.run import TrainingRun

LOW_HEADROOM = 2.0
# One batch is diagnosed and cured up to this many times, because the real step has other random
# draws than the diagnosis.
_ROUNDS = 3
# After this many failed checks in a row without a cure, the `fit` stops looking for one.
_FUTILE_CHECKS = 3
_DIVERGED = "the run has diverged, or the model has no finite value there."


@final
class Checker:
    """Makes the checks and the cures of one `fit`.

    All processes call the same methods in the same order, and get the same answers.

    Attributes:
        is_able: False once a check or a diagnosis has raised in any process.
        processes: The processes of the `fit`.
        run: The training run that the guard listens to.
        joint: Runs each check on all processes together.
    """

    def __init__(
        self,
        model: keras.Model,
        run: TrainingRun,
        scalers: Sequence[LossScaler],
        log: IncidentLog,
        *,
        cures: bool,
    ) -> None:
        self.is_able = True
        self.processes = Processes(model)
        self.joint = JointCheck(model, self.processes)
        self._model = model
        self.run = run
        self._scalers = scalers
        self._log = log
        self._cures = cures
        self._checks = 0
        self._futile = 0

    @property
    def can_cure(self) -> bool:
        return self._cures and self.is_able

    @property
    def _is_mixed(self) -> bool:
        return step_plan.training_policy(self._model) != "float32"

    def state(self) -> tuple[int, list[None]]:
        """Returns the state for a backup.

        The number of futile checks is stored as a list of that length.
        """
        return self._checks, [None] * self._futile

    def resume(self, state: tuple[int, list[Any]]) -> None:
        self._checks = state[0]
        self._futile = len(state[1])

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        """Runs a check, and turns its error into a message, since the `fit` may work without it."""
        job = "kerasmp is comparing a batch with float32" if self.run.is_verbose else None
        with catching(even_memory=True) as outcome, self.processes.together(), after_a_while(job):
            self.run.feed.release_state()
            yield
        # The user's warning filter has turned this warning into an error, so it is not swallowed.
        if isinstance(outcome.error, Warning):
            raise outcome.error
        if outcome.error:
            self.is_able = False
            what = f"The guard cannot examine {self._model.name}: {findings.raises(outcome.error)}"
            self._log.say_once(
                "unable", f"{what} It still undoes bad batches, and stops a stuck run."
            )

    def before_first_step(self, data: Any, *, is_new: bool) -> None:
        """Checks the first batch, and chooses the first loss scale.

        If the model `is_new` to its optimizers, the gradients are checked as well as the forward
        pass.
        """
        if not (self.can_cure and self._is_mixed):
            return
        with self.trying():
            batch = self.run.as_batch(data)
            is_whole = is_new and not self.joint.may_wait(batch)
            run_check = functools.partial(
                self._check_step if is_whole else self._check_forward, batch
            )
            scale = self._cure_if_it_helps(batch, self._log.steps(), run_check, run_check()).scale
            if scale is None:
                return
            for each in self._unset_scales():
                config = each.scaler.get_config()
                each.state["scale"].assign(
                    min(max(scale, config["min_scale"]), config["max_scale"])
                )

    def writes_weights(self, data: Any) -> bool:
        """Says whether the model's own step writes its trainable weights.

        If the trial run raises, the answer is yes, which only costs a copy of the weights.
        """
        if not has_own(self._model, "train_step"):
            return False
        with attempting(even_memory=True), self.processes.together():
            self.run.feed.release_state()
            return self.joint.writes_weights(self.run.as_batch(data))
        return True

    def is_unscaled(self) -> bool:
        """Says whether a model's own step leaves float16 gradients without a loss scale."""
        has_no_scale = any(is_dormant(each) or is_unscaled(each) for each in self._scalers)
        is_own = has_own(self._model, "train_step")
        return has_no_scale and is_own and lint.trains_in(self._model, "float16")

    def check_gradients(self, data: Any) -> None:
        """Checks the whole step, with its gradients, on the latest batch."""
        if self.can_cure:
            with self.trying():
                batch = self.run.as_batch(data)
                run_check = functools.partial(self._check_step, batch)
                self._check_and_respond(batch, self._log.steps() - 1, run_check)

    def after_first_step_raised(self, data: Any) -> bool:
        """Cures a model that only the compiler refuses, and says whether it did."""
        if self.can_cure and self._is_mixed and would_compile(self._model):
            # If this fails too, the user should see the step's own error and not this one.
            with attempting(even_memory=True), self.processes.together():
                return self._cure_unasked(self.run.as_batch(data), self._log.steps(), compiles=True)
        return False

    def check(self, data: Any, *, with_headroom: bool, is_first: bool) -> float | None:
        """Checks the latest batch, and returns the least headroom if that is wanted and known."""
        self._checks += 1
        if not (self.is_able and self._is_mixed):
            return None
        step = self._log.steps() - 1
        with self.trying():
            batch = self.run.as_batch(data)
            if self._cures and (self.is_unscaled() or (is_first and self.joint.may_wait(batch))):
                run_check = functools.partial(self._check_step, batch)
                self._cure_if_it_helps(batch, step, run_check, run_check())
            run_check = functools.partial(self._check_forward, batch, self._checks)
            is_off = self._check_and_respond(batch, step, run_check)
            return self._note_headroom(batch, step, is_off=is_off) if with_headroom else None
        return None

    def cure(
        self,
        incident: Incident,
        batch: Batch,
        works: Callable[[], bool],
        *,
        compiles: bool = False,
        is_asked: bool = True,
    ) -> bool:
        """Diagnoses the batch and applies cures until `works` is true.

        It returns whether that has succeeded.

        If it did not, the model is left as it was. `is_asked` is False if no real step has failed
        on the batch, in which case a cure that fails goes unreported.
        """
        attempt = CureAttempt(self._model, self.processes)
        has_failed = False
        try:
            with self.processes.together():
                for _ in range(_ROUNDS):
                    diagnosis = self.joint.diagnose(batch, compiles=compiles)
                    if incident.report is None:
                        explanations.fill(incident, diagnosis.report)
                    if not attempt.follow(diagnosis, batch):
                        break
                    self.processes.meet()
                    if works():
                        cause = explanations.cause(incident.report, attempt.was_float32)
                        self._conclude(incident, attempt, cause)
                        return True
                    has_failed = True
        except BaseException:
            attempt.undo()
            raise
        attempt.undo()
        if has_failed and is_asked:
            incident.action = "The cure failed, and the model is as it was: the batch failed again."
            self._log.say(incident, "", once="failed")
        elif incident.kind == "model" and incident.layer:
            cause = f"float32 fails too, in {incident.layer}: {_DIVERGED}"
            self._log.say(incident, f"{cause} {explanations.IF_DIVERGED}", once="model")
        return False

    def _check_and_respond(
        self, batch: Batch, step: int, run_check: Callable[[], CheckResult]
    ) -> bool:
        """Runs a check, cures or warns if the result is off, and says whether it was off."""
        before = run_check()
        if not before.is_off or self._futile >= _FUTILE_CHECKS:
            return before.is_off
        if self._cures:
            is_cured = self._cure_if_it_helps(batch, step, run_check, before) is not before
            self._futile = 0 if is_cured else self._futile + 1
        else:
            self._warn(batch, step)
        return True

    def _note_headroom(self, batch: Batch, step: int, *, is_off: bool) -> float | None:
        headroom = self.joint.headroom(batch) if self._is_mixed else {}
        low = [path for path, left in headroom.items() if left < LOW_HEADROOM]
        if low and not is_off:
            self._on_low_headroom(batch, step, low, headroom[low[0]])
        least = min(headroom.values(), default=None)
        if least is not None:
            self._log.annotate(step, "headroom", least)
        return least

    def _cure_if_it_helps(
        self, batch: Batch, step: int, run_check: Callable[[], CheckResult], before: CheckResult
    ) -> CheckResult:
        """Cures a fault that a check has shown, and returns the check's result afterwards.

        The cure is kept if the check then passes, or if its distance is at least halved.
        """
        latest = before

        def helps() -> bool:
            nonlocal latest
            latest = run_check()
            return not latest.is_off or latest.distance < before.distance / 2

        return latest if before.is_off and self._cure_unasked(batch, step, helps) else before

    def _check_forward(self, batch: Batch, turn: int = 0) -> CheckResult:
        return self.joint.check(batch, turn)

    def _check_step(self, batch: Batch) -> CheckResult:
        scales = [found.current_scale() for found in map(variables_of, self._scalers) if found]
        scale = None if self._unset_scales() else max(scales)
        return self.joint.check(batch, whole_step=True, scale=scale)

    def _unset_scales(self) -> list[ScalerVariables]:
        """Returns the scalers whose scale neither the user nor a step has chosen yet."""
        is_unused = self._log.steps() == 0 and lint.trains_in(self._model, "float16")
        variables = (found for found in map(variables_of, self._scalers) if found and is_unused)
        return [
            v
            for v in variables
            if has_default_scale(v.scaler) and v.current_scale() == DEFAULT_SCALE
        ]

    def _cure_unasked(
        self,
        batch: Batch,
        step: int,
        helps: Callable[[], bool] = lambda: True,
        *,
        compiles: bool = False,
    ) -> bool:
        """Cures a batch on which no step has failed.

        It only counts as an incident if that works.
        """
        incident = Incident(step, batch=self.joint.global_batch(batch))
        is_cured = self.cure(incident, batch, helps, compiles=compiles, is_asked=False)
        if is_cured:
            self._log.note(incident)
        return is_cured

    def _warn(self, batch: Batch, step: int) -> None:
        report = self.joint.diagnose(batch).report
        self._futile += 1
        if not report.ok and self._log.is_news("fault", report.findings[0].layer):
            incident = Incident(
                step, batch=self.joint.global_batch(batch), action="It warned, and changed nothing."
            )
            explanations.fill(incident, report)
            self._log.note(incident)
            warnings.warn(f"Step {step:,}: {explanations.advice(incident)}", stacklevel=2)

    def _on_low_headroom(self, batch: Batch, step: int, paths: list[str], left: float) -> None:
        cause = f"{paths[0]} is within a factor of {2**left:.1f} of overflowing."
        if self._cures:
            incident = Incident(
                step, "precision", layer=paths[0], batch=self.joint.global_batch(batch)
            )
            attempt = CureAttempt(self._model, self.processes)
            attempt.keep_also(paths, batch)
            self._conclude(incident, attempt, cause)
            self._log.note(incident)
        elif self._log.is_news("headroom", paths[0]):
            warnings.warn(
                f"Step {step:,}: {cause} Keep it in float32, or leave `cure` on.", stacklevel=2
            )

    def _conclude(self, incident: Incident, attempt: CureAttempt, cause: str) -> None:
        incident.action = attempt.in_words(incident.layer)
        self._log.note_cure(incident, attempt.keep_float32)
        self._log.say(incident, cause)
