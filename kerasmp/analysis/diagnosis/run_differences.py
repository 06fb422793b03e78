"""Compares a run under the policy with the float32 reference run, and locates the first fault."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kerasmp._internal import formats
from kerasmp.analysis.diagnosis import findings, tolerances
from kerasmp.analysis.diagnosis.findings import Finding
from kerasmp.analysis.diagnosis.recording.range_watcher import LOSS, Call, RangeViolation
from kerasmp.analysis.diagnosis.recording.runs import (
    Case,
    RecordedRun,
    RunMode,
    Runner,
    ScaleOf,
    Watched,
)
from kerasmp.analysis.diagnosis.recording.statistics import LayerStatistics, relative_error
from kerasmp.analysis.diagnosis.tolerances import Gaps

# A layer makes an error jump if it multiplies the error by more than this.
_JUMP = 10


@dataclasses.dataclass(frozen=True)
class LocatedFinding:
    """Pairs a finding with the place where the search for a cure should start.

    Attributes:
        finding: The finding.
        path: The layer to start from.
        makers: The layers that feed the faulty op.
        is_backward: Whether the fault is in the backward pass.
    """

    finding: Finding
    path: str
    makers: frozenset[str] = frozenset()
    is_backward: bool = False


class PairedRun:
    """Compares the runs of one case with its `reference`, which is the same case in float32.

    This is the one place that decides what is close to float32, for `diagnose` and for the guard.
    `rerun(case, perturbation)` makes another float32 run, as `Runner.run` does.

    Attributes:
        is_repeatable: False once two float32 runs have differed, because the model draws random
            numbers that the sandbox cannot seed.
        is_sensitive: True once the outputs have passed only because float32 itself moves as far
            when its weights are perturbed.
    """

    def __init__(
        self,
        case: Case,
        reference: RecordedRun,
        format: formats.Format,
        rerun: Callable[[Case, int], RecordedRun],
    ) -> None:
        self.case = case
        self.reference = reference
        self.is_repeatable = True
        self.is_sensitive = False
        self._format = format
        self._allowed = tolerances.TOLERANCES[format.name]
        self._rerun = rerun
        self._floors: set[str] = set()

    @classmethod
    def with_reference(
        cls,
        case: Case,
        runner: Runner,
        scale_of: ScaleOf | None,
        layer_statistics: dict[str, LayerStatistics] | None = None,
        mode: RunMode | None = None,
    ) -> "PairedRun":
        """Makes the reference run for a case, and returns the pair.

        With `scale_of` it runs the whole step, and otherwise the forward pass. Its ops are watched
        unless `mode` says otherwise.
        """

        def run(case: Case, perturbation: int, layer_statistics: Any = None) -> RecordedRun:
            watched = Watched(runner.format.largest, layer_statistics)
            return runner.run(
                case, runner.float32, scale_of, mode or watched, perturbation=perturbation
            )

        return cls(case, run(case, 0, layer_statistics), runner.format, functools.cache(run))

    def for_format(self, format: formats.Format) -> "PairedRun":
        return PairedRun(self.case, self.reference, format, self._rerun)

    def distance(self, run: RecordedRun, *, whole_step: bool = True) -> float:
        """Returns how far a run is from the reference, in tolerances. A close run has 1 or less."""
        if not run.finite or first_nonfinite(run):
            return math.inf
        distance = max(gap.ratio for gap in self._gaps(run, self._forward_gaps).values())
        if distance > 1 or not whole_step:
            return distance
        return max([distance, *(gap.ratio for gap in self._gaps(run, self._step_gaps).values())])

    def depends_on_draws(self) -> bool:
        return _differs(self._forward_gaps(self._rerun(self.with_other_draws()[0], 0)))

    def with_other_draws(self) -> list[Case]:
        return [self.case._replace(seed=self.case.seed + offset) for offset in (10_007, 10_009)]

    def locate_fault(self, run: RecordedRun) -> LocatedFinding:
        """Locates the first fault in a run that is not close to the reference."""
        if self.distance(run, whole_step=False) > 1:
            return self._forward_fault(run)
        path = run.first_bad_gradient
        if path:
            return LocatedFinding(
                findings.gradient_overflows(path, run.scale), path, is_backward=True
            )
        off = [key for key, gap in self._gaps(run, self._step_gaps).items() if gap.ratio > 1]
        numbers = [int(str(name)) for kind, name in off if kind == "gradient"]
        if numbers:
            return self._gradient_fault(run, numbers)
        name = str(off[0][1])
        finding = findings.metric_error(name, run.metrics[name], self.reference.metrics[name])
        return LocatedFinding(finding, LOSS)

    def _forward_gaps(self, run: RecordedRun) -> Gaps:
        return tolerances.of_forward_pass(run, self.reference, self._format, self.case.batch.size)

    def _step_gaps(self, run: RecordedRun) -> Gaps:
        return tolerances.of_rest_of_step(run, self.reference, self._format, self.case.batch.size)

    def _gaps(self, run: RecordedRun, measure: Callable[[RecordedRun], Gaps]) -> Gaps:
        """Measures a run's gaps, and widens their tolerances by how far float32 itself moves.

        That takes further runs, so it is only done if a gap is too large without it.
        """
        found = measure(run)
        is_forward = tolerances.OUTPUTS in found
        if is_forward:
            found |= self._floor_gaps(run)
        gaps = found
        # The statistics of a small batch can amplify any rounding, a little at each layer. No cure
        # helps against that, so it is excused. A single layer that loses the digits is not excused,
        # since it can be cured.
        if _is_off(gaps) and not (is_forward and self._has_jump(run)):
            strict = {tolerances.WORSE_LOSS, tolerances.LOSS_FLOOR}
            if not self.case.training:
                strict.add("outputs")
            gaps = tolerances.allowing_for(gaps, measure(self._rerun(self.case, 1)), strict)
        # Random draws that the sandbox cannot seed make any two runs differ.
        if _is_off(gaps):
            noise = measure(self._rerun(self.case, 0))
            self.is_repeatable &= not _differs(noise)
            gaps = tolerances.allowing_for(gaps, noise)
        if is_forward and found[tolerances.OUTPUTS].ratio > 1 >= gaps[tolerances.OUTPUTS].ratio:
            self.is_sensitive |= self.is_repeatable
        return gaps

    def _floor_gaps(self, run: RecordedRun) -> Gaps:
        """Returns the stricter gaps of the losses that rounding keeps from falling further.

        Once one run has shown such a floor in a loss, all later runs of the case are held to it.
        """

        def perturbed_runs() -> list[RecordedRun]:
            return [self._rerun(self.case, 1), self._rerun(self.case, -1)]

        # A cross-entropy has no such floor: it goes on falling as the logits grow.
        if not self.reference.has_cross_entropy:
            self._floors |= tolerances.losses_at_a_floor(
                run, self.reference, self._format, perturbed_runs
            )
        return tolerances.of_loss_floors(run, self.reference, self._floors)

    def _layer_errors(self, run: RecordedRun) -> dict[tuple[str, int], float]:
        expected = self.reference.calls
        limit = self._format.largest
        return {
            key: relative_error(call.samples, expected[key].samples, limit)
            for key, call in run.calls.items()
            if key in expected
        }

    def _has_jump(self, run: RecordedRun) -> bool:
        """Says whether one layer turns a small error into a large one. It needs a watched run."""
        before = self._format.epsilon / 4
        for error in self._layer_errors(run).values():
            if error > max(self._allowed.outputs, _JUMP * before):
                return True
            before = max(before, error)
        return False

    def _forward_fault(self, run: RecordedRun) -> LocatedFinding:
        """Locates the first fault in the forward pass, trying the clearest signs first."""
        errors = self._layer_errors(run)
        for key, call in run.calls.items():
            if call.harmful:
                return self._at(_origin(call), hidden=False)
            # Many a healthy layer holds a mask's -Inf, so a constant is not blamed for an error.
            candidates = [violation for violation in call.inside if violation.source != "constant"]
            if candidates and errors.get(key, 0) > self._allowed.outputs:
                return self._at(candidates[0], hidden=True)
        violation = findings.origin_of_nonfinite(run)
        if violation:
            return self._at(violation, hidden=False)
        candidates = [violation for violation in run.violations if violation.source != "constant"]
        off = [key for key, gap in self._gaps(run, self._forward_gaps).items() if gap.ratio > 1]
        if off and all(kind == "state" for kind, _ in off):
            path = str(off[0][1])
            violation = next(
                (violation for violation in candidates if path in violation.touched), None
            )
            return LocatedFinding(findings.state_error(path, violation, self._format), path)
        # The layers' errors come from samples, which can miss a few wrong values.
        if candidates:
            return self._at(candidates[0], hidden=True)
        if max(errors.values(), default=0) < self._allowed.outputs:
            # Every layer's output is right, so the loss may use a gradient that is wrong.
            jump = self._jump_in_backward_pass(run, inner=True)
            if jump:
                finding = findings.inner_gradient_error(jump[0])
                return LocatedFinding(finding, jump[0], frozenset(jump), is_backward=True)
        return self._precision_fault(run, errors)

    def _precision_fault(
        self, run: RecordedRun, errors: dict[tuple[str, int], float]
    ) -> LocatedFinding:
        """Finds the layer to blame for a result that is finite but wrong.

        `errors` holds the error of each layer's output, in the order of the calls. The blame goes
        to the first call at which the error jumps. If a value overflowed inside that call without
        reaching its output, the finding names that overflow.
        """
        jumps = {}
        before = 0.0
        for key, error in errors.items():
            jumps[key] = min(error, 1.0) - before
            before = min(error, 1.0)
        if not jumps:
            return LocatedFinding(findings.precision_loss(LOSS, math.inf, self._format, ()), LOSS)
        # The first large jump is blamed, since a later one may only amplify it.
        least = min(self._allowed.outputs, max(jumps.values()))
        key = next(key for key, jump in jumps.items() if jump >= least)
        call = run.calls[key]
        # Some non-finite values occur in float32 too, and do no harm. One is the NaN with which JAX
        # fills the branch of a `where` that is not taken.
        usual = {(e.path, e.op) for e in self.reference.violations if not math.isfinite(e.peak)}
        unusual = [
            violation for violation in call.inside if (violation.path, violation.op) not in usual
        ]
        if unusual:
            return self._at(unusual[0], hidden=True)
        finding = findings.precision_loss(call.path, errors[key], self._format, self._rows(run))
        return LocatedFinding(finding, call.path, call.makers)

    def _gradient_fault(self, run: RecordedRun, numbers: list[int]) -> LocatedFinding:
        places = {
            gradient.path: place for place, gradient in enumerate(run.layer_gradients.values())
        }
        number = min(numbers, key=lambda n: places.get(run.gradients[n].path, len(places)))
        found = run.gradients[number]
        expected = self.reference.gradients[number]
        norm = float(np.linalg.norm(expected.sketch)) or 1e-30
        error = float(np.linalg.norm(found.sketch - expected.sketch)) / norm
        left = float(np.linalg.norm(found.sketch)) / norm
        jump = self._jump_in_backward_pass(run, inner=False)
        if not jump or places[jump[1]] > places.get(found.path, len(places)):
            jump = found.path, found.path
        finding = findings.gradient_error(found.path, error, left, run.scale)
        return LocatedFinding(finding, jump[0], frozenset([jump[1], found.path]), is_backward=True)

    def _jump_in_backward_pass(self, run: RecordedRun, *, inner: bool) -> tuple[str, str] | None:
        """Finds where a gradient first goes wrong in the backward pass.

        It returns the layer that passes the wrong gradient on, and the layer that receives it.
        """
        before = None
        for key, gradient in run.layer_gradients.items():
            if key in self.reference.layer_gradients and not (inner and gradient.is_scaled):
                expected = self.reference.layer_gradients[key].sample
                if relative_error([gradient.sample], [expected], math.inf) > self._allowed.change:
                    return before or gradient.path, gradient.path
                before = gradient.path
        return None

    def _rows(self, run: RecordedRun) -> tuple[int, ...]:
        """Returns the rows whose outputs are wrong, relative to the outputs' typical size."""
        rows: set[int] = set()
        for found, expected in zip(run.outputs, self.reference.outputs, strict=False):
            if found.shape == expected.shape and len(found) == self.case.batch.size:
                usual = np.linalg.norm(expected) / math.sqrt(len(expected))
                errors = np.linalg.norm(found - expected, axis=1)
                rows.update(np.flatnonzero(errors > self._allowed.outputs * usual).tolist())
        return tuple(sorted(rows))

    def _at(self, violation: RangeViolation, *, hidden: bool) -> LocatedFinding:
        finding = findings.out_of_range(violation, self.reference, self._format, hidden=hidden)
        return LocatedFinding(finding, violation.path, violation.makers)


def first_nonfinite(run: RecordedRun) -> str | None:
    """Returns the layer that made the first Inf or NaN to appear in any layer's output."""
    return next((_origin(call).path for call in run.calls.values() if call.harmful), None)


def _is_off(gaps: Gaps) -> bool:
    return any(1 < gap.ratio < math.inf for gap in gaps.values())


def _differs(of_float32: Gaps) -> bool:
    return any(gap.ratio > 0.1 for gap in of_float32.values())


def _origin(call: Call) -> RangeViolation:
    return min(call.escaped, key=lambda violation: violation.source == "constant")
