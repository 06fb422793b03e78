"""Runs each case under the policy, compares it with its reference run, and extends the cure."""

import math

from kerasmp._internal import formats
from kerasmp._keras.layers import is_graph
from kerasmp.analysis.diagnosis import findings
from kerasmp.analysis.diagnosis.existing_policy import ExistingPolicy
from kerasmp.analysis.diagnosis.findings import FindingList
from kerasmp.analysis.diagnosis.float32_search import Float32Search
from kerasmp.analysis.diagnosis.loss_scales import LossScales
from kerasmp.analysis.diagnosis.recording.runs import RecordedRun, Runner, unit_scale
from kerasmp.analysis.diagnosis.run_differences import PairedRun, first_nonfinite
from kerasmp.optimizers.loss_scale_optimizer import LossScaleOptimizer, does_without_scaling
from kerasmp.plan import model_optimizers
from kerasmp.sandbox.tracing import ModelTrace


class PolicyRuns:
    """Makes the runs under the policy for one diagnosis.

    The cure only grows from one case to the next, so it also holds for the earlier cases.

    Attributes:
        search: The search, which has the cure so far.
        scales: The loss scale to recommend.
        existing: The diagnosis of the model with its present dtypes.
        last: The latest case.
        first_fault: The first case that showed a curable fault.
        fails_in_step: Whether that fault only shows after the forward pass.
    """

    def __init__(
        self,
        runner: Runner,
        trace: ModelTrace,
        existing: ExistingPolicy,
        policy: str,
        extra_narrow: set[str],
        found: FindingList,
    ) -> None:
        self.existing = existing
        self.scales = LossScales(runner.sandbox.model, runner.format)
        self.search = Float32Search(
            runner, trace, formats.mixed_policy(policy), extra_narrow, found
        )
        self.search.keep = existing.kept_by_hand(self.search.wide)
        self.last: PairedRun | None = None
        self.first_fault: PairedRun | None = None
        self.fails_in_step = False
        self._runner = runner
        self._flow = trace.flow
        self._found = found
        self._loss_errors: list[float] = []
        # This has the largest activation of each 16-bit layer.
        self._peaks: dict[str, float] = {}

    def diagnose(self, pair: PairedRun) -> None:
        """Runs one case under the policy, notes its findings, and extends the cure to cover it."""
        self.last = pair
        self._note_unscaled_steps(pair.reference)
        self.scales.update(pair.reference, self.wide())
        search = self.search
        faults = self._found.curable_count
        if search.failed:
            return
        run = search.run(pair.case, self.scales.converted)
        if self._is_off_by_chance(pair, run):
            return
        found, as_it_stands = self.existing.diagnose(pair, self._flow, self.scales.as_it_is)
        self._found.extend(found)
        self._found.note_nonfinite(first_nonfinite(as_it_stands or run))
        self._note_margins(as_it_stands or run, pair.reference)
        is_forward_off = pair.distance(as_it_stands or run, whole_step=False) > 1
        self._cure(pair, run)
        if self.first_fault is None and self._found.curable_count > faults:
            self.first_fault = pair
            self.fails_in_step = not is_forward_off

    def wide(self) -> set[str]:
        """Returns the layers whose gradients are float32.

        Graph models count among them, since a graph's output is only that of its last layer.
        """
        graphs = {path for path, layer in self._runner.layers.items() if is_graph(layer)}
        return graphs | self.search.wide

    def evidence(self) -> str:
        """Describes the evidence for a safe verdict: the loss's error and the least headroom."""
        format = self._runner.format
        notes = []
        if self._loss_errors:
            notes.append(f"The loss is at most {100 * max(self._loss_errors):.2g}% off float32's.")
        path = max(self._peaks, key=self._peaks.__getitem__, default=None)
        if path:
            room = math.log2(format.largest / self._peaks[path])
            notes.append(
                f"The least headroom is in {path}: it reaches {self._peaks[path]:,.4g}, and "
                f"{format.name} holds 2**{room:.1f} times that."
            )
        return " ".join(notes)

    def _cure(self, pair: PairedRun, run: RecordedRun) -> None:
        """Cures the forward pass, then finds a loss scale, and then cures the rest of the step."""
        search = self.search
        scales = self.scales
        if pair.distance(run, whole_step=False) > 1:
            search.cure(pair, run, None)
            scales.update(pair.reference, self.wide())
            run = search.run(pair.case, scales.converted)
        if run.first_bad_gradient and run.finite:
            for _ in scales.lowering():
                lower = search.run(pair.case, scales.converted)
                if not lower.first_bad_gradient:
                    run = lower
                    break
        if pair.distance(run) > 1:
            search.cure(pair, run, scales.converted)

    def _note_margins(self, run: RecordedRun, reference: RecordedRun) -> None:
        for name in run.losses.keys() & reference.losses.keys():
            exact = reference.losses[name]
            self._loss_errors.append(abs(run.losses[name] - exact) / (abs(exact) or 1))
        narrow = self._runner.layers.keys() - self.wide()
        # The layers are taken in running order, so that the first of two equal ones is reported.
        for path, peak in run.fullness.items():
            if path in narrow:
                self._peaks[path] = max(peak, self._peaks.get(path, 0.0))

    def _is_off_by_chance(self, pair: PairedRun, run: RecordedRun) -> bool:
        """Says whether the run differs only because of its random draws.

        A rounded draw can fall on the other side of a threshold, and so drop another sample. The
        test is whether the same batch is close to float32 with other draws.
        """
        has_cause = any(violation.source != "constant" for violation in run.violations)
        if has_cause or not 1 < pair.distance(run) < math.inf or not pair.depends_on_draws():
            return False
        others = (
            PairedRun.with_reference(case, self._runner, unit_scale)
            for case in pair.with_other_draws()
        )
        return any(o.distance(self.search.run(o.case, self.scales.converted)) <= 1 for o in others)

    def _note_unscaled_steps(self, reference: RecordedRun) -> None:
        unaware = reference.stand_ins.unaware if reference.stand_ins else ()
        for optimizer in self._runner.sandbox.optimizers:
            if id(optimizer) in unaware:
                is_harmful = model_optimizers.fixed_scale(optimizer) != 1
                if isinstance(optimizer, LossScaleOptimizer) and does_without_scaling(optimizer):
                    is_harmful = False
                if is_harmful or self._runner.format is formats.FLOAT16:
                    finding = findings.loss_not_scaled(blocking=is_harmful)
                    self._found.add(finding, curable=not isinstance(optimizer, LossScaleOptimizer))
