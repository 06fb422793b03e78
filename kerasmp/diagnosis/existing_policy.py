"""The faults of a model as it stands, which `convert` would put right by itself."""

import dataclasses

from kerasmp._internal import formats, keras_private
from kerasmp.conversion import lint, mending, plan
from kerasmp.conversion.assignment import Assignment
from kerasmp.conversion.dataflow import Flow
from kerasmp.diagnosis import findings
from kerasmp.diagnosis.comparator import RunComparator
from kerasmp.diagnosis.findings import Finding
from kerasmp.diagnosis.runs import Run, Runner, ScaleOf


class ExistingPolicy:
    """Notes the policies that a model came with, so it must be made before they are changed."""

    def __init__(self, assignment: Assignment, format: formats.Format, runner: Runner) -> None:
        self._assignment = assignment
        self._format = format
        self._runner = runner
        layers = assignment.layers
        self.narrow = {p for p, layer in layers.items() if layer.compute_dtype == format.name}
        self.has_policy = bool(self.narrow) and formats.is_16_bit(format.name)
        flow = lint.flow_if_mixed(assignment.model) if self.has_policy else Flow()
        self._softmax = lint.narrow_probabilities(layers, flow)
        self._penalised = [
            path
            for path, layer in layers.items()
            if lint.is_plain_regularizer(layer.activity_regularizer)
        ]
        self._raises = False

    def kept_by_hand(self, flow: Flow) -> set[str]:
        """The float32 layers that a `convert` without a list would not keep."""
        if not self.has_policy:
            return set()
        layers = self._assignment.layers
        wide = {path for path, layer in layers.items() if layer.compute_dtype in formats.FORMATS}
        wide -= self.narrow | set(plan.float32_layers(layers, flow, (), self._assignment.tied))
        return {path for path in wide if not keras_private.is_graph(layers[path])}

    def examine(
        self, comparator: RunComparator, flow: Flow, scale_of: ScaleOf
    ) -> tuple[list[Finding], Run | None]:
        """The findings, and the run as it stands, if it has the policy and can be run."""
        case, found = comparator.case, self._without_a_run(comparator, flow)
        if self._raises or not self.has_policy or any(f.kind == "regularizer" for f in found):
            return found, None
        self._assignment.undo()
        try:
            run = self._runner.run(case, scale_of)
            failures = self._mend(comparator, flow, scale_of) if self._runner.has_remat else []
        except Exception:
            if not (failures := self._mend(comparator, flow, scale_of)):
                raise
        if failures:
            self._raises = True
            return found + [findings.fails(f, self._format, blocking=True) for f in failures], None
        if run.narrow_loss_op:
            found.append(findings.narrow_loss(run.narrow_loss_op))
        fault = None
        # A dynamic scaler would lower its scale; the search for a cure tries that.
        if comparator.distance(run, whole_step=not run.first_bad_gradient or run.scale <= 1) > 1:
            fault = comparator.fault(run).finding
        is_vague = fault is not None and fault.kind in ("precision_loss", "gradient_error")
        if self._softmax:
            advice = lint.probability_advice(self._softmax)
            softmax = Finding("loss_in_16_bits", self._softmax[0], None, advice, blocking=False)
            found.append(dataclasses.replace(softmax, blocking=is_vague and not found))
        if fault and not (is_vague and any(f.blocking for f in found)):
            found.append(fault)
        return found, run

    def _mend(
        self, comparator: RunComparator, flow: Flow, scale_of: ScaleOf
    ) -> list[mending.Failure]:
        return mending.mend(self._assignment, flow, [self._runner.probe(comparator.case, scale_of)])

    def _without_a_run(self, comparator: RunComparator, flow: Flow) -> list[Finding]:
        layers = self._assignment.layers
        carriers = [
            path
            for path in plan.id_carriers(layers, flow)
            if (
                path in self.narrow if self.has_policy else not keras_private.is_graph(layers[path])
            )
        ]
        batch = comparator.case.batch
        ids = findings.rounded_ids(batch, carriers, self._format, blocking=self.has_policy)
        found = [ids] if ids else []
        for path in self._penalised:
            if path in self.narrow or not self.has_policy:
                advice = lint.penalty_advice([path])
                advice += "" if self.has_policy else " Otherwise `convert` keeps it in float32."
                found.append(Finding("regularizer", path, None, advice, self.has_policy))
        return found
