"""The faults of a model as it stands, which `convert` would put right by itself."""

import dataclasses

from kerasmp._internal import formats, keras_private
from kerasmp.conversion import lint, plan
from kerasmp.conversion.assignment import Assignment
from kerasmp.conversion.dataflow import Flow
from kerasmp.diagnosis import findings
from kerasmp.diagnosis.comparator import RunComparator
from kerasmp.diagnosis.findings import Finding
from kerasmp.diagnosis.runs import Case, Run, Runner
from kerasmp.policy import Policy


class ExistingPolicy:
    """Notes the policies that a model came with, so it must be made before they are changed."""

    def __init__(self, assignment: Assignment, policy: Policy) -> None:
        self._assignment = assignment
        self._format = formats.FORMATS[policy.compute_dtype]
        layers = assignment.layers
        self._narrow = {
            p for p, layer in layers.items() if layer.compute_dtype == self._format.name
        }
        self._has_policy = bool(self._narrow) and formats.is_16_bit(self._format.name)
        self._softmax = lint.narrow_probabilities(assignment.model)
        self._penalised = [
            path
            for path, layer in layers.items()
            if lint.is_plain_regularizer(layer.activity_regularizer)
        ]

    def kept_by_hand(self, flow: Flow) -> set[str]:
        """The float32 layers that a `convert` without a list would not keep."""
        if not self._has_policy:
            return set()
        layers = self._assignment.layers
        wide = {path for path, layer in layers.items() if layer.compute_dtype in formats.FORMATS}
        wide -= self._narrow | set(plan.float32_layers(layers, flow, ()))
        return {path for path in wide if not keras_private.is_graph(layers[path])}

    def examine(
        self, case: Case, reference: Run, flow: Flow, runner: Runner, comparator: RunComparator
    ) -> tuple[list[Finding], Run | None]:
        """The findings, and the run as it stands, if it has the policy and can be run."""
        carriers = plan.id_carriers(self._assignment.layers, flow)
        if self._has_policy:
            carriers = [path for path in carriers if path in self._narrow]
        else:
            carriers = [
                p for p in carriers if not keras_private.is_graph(self._assignment.layers[p])
            ]
        ids = findings.rounded_ids(case.batch, carriers, self._format, blocking=self._has_policy)
        found = [ids] if ids else []
        for path in self._penalised:
            if path in self._narrow or not self._has_policy:
                advice = lint.penalty_advice([path])
                advice += "" if self._has_policy else " Otherwise `convert` keeps it in float32."
                found.append(Finding("regularizer", path, None, advice, self._has_policy))
        if not self._has_policy or any(finding.kind == "regularizer" for finding in found):
            return found, None

        self._assignment.undo()
        run = runner.run(case)
        is_off = comparator.distance(run, reference) > 1
        if run.watcher.narrow_loss_op:
            found.append(findings.narrow_loss(run.watcher.narrow_loss_op))
        fault = comparator.fault(run, reference).finding if is_off else None
        if self._softmax:
            advice = lint.probability_advice(self._softmax)
            softmax = Finding("loss_in_16_bits", self._softmax[0], None, advice, blocking=False)
            explains = fault is not None and fault.kind == "precision_loss" and not found
            found.append(dataclasses.replace(softmax, blocking=explains))
        if fault and not (fault.kind == "precision_loss" and any(f.blocking for f in found)):
            found.append(fault)
        return found, run
