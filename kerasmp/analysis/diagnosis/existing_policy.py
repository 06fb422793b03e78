"""Finds the faults of a model's present dtypes that `convert` would fix by itself."""

import dataclasses

from kerasmp._internal import formats
from kerasmp._keras.layers import is_graph
from kerasmp._keras.views import NO_GAIN
from kerasmp.analysis.diagnosis import findings
from kerasmp.analysis.diagnosis.findings import Finding
from kerasmp.analysis.diagnosis.recording.runs import RecordedRun, Runner, ScaleOf
from kerasmp.analysis.diagnosis.run_differences import PairedRun
from kerasmp.backend.errors import catching
from kerasmp.plan import dtype_mismatches, float32_rules, lint
from kerasmp.sandbox.dataflow import Flow


class ExistingPolicy:
    """Diagnoses a model with the dtypes that it has.

    Create it while the layers still have those.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        format = runner.format
        self._format = format
        layers = runner.layers
        self.narrow = {p for p, layer in layers.items() if layer.compute_dtype == format.name}
        self.has_policy = bool(self.narrow) and formats.is_16_bit(format.name)
        flow = lint.flow_if_mixed(runner.sandbox.model) if self.has_policy else Flow()
        self._softmax = lint.narrow_probabilities(layers, flow)
        self._penalised = [
            path
            for path, layer in layers.items()
            if lint.is_plain_regularizer(layer.activity_regularizer)
        ]
        self._raises = False

    def kept_by_hand(self, planned_wide: set[str]) -> set[str]:
        """Returns the layers that are float32 by the user's choice, and not the planner's."""
        if not self.has_policy:
            return set()
        layers = self._runner.layers
        own = self._runner.own
        # A layer with `NO_GAIN` is float32 only because it follows a layer that is kept.
        return {
            path
            for path in layers.keys() - self.narrow - planned_wide
            if own.compute_dtype(path) in formats.FORMATS and not is_graph(layers[path])
            if own.settings[path].reason != NO_GAIN
        }

    def diagnose(
        self, pair: PairedRun, flow: Flow, scale_of: ScaleOf
    ) -> tuple[list[Finding], RecordedRun | None]:
        """Runs the model with its present dtypes, and returns the findings and that run.

        The run is None if the model does not have the policy, or cannot be run under it.
        """
        case = pair.case
        found = self._without_a_run(pair, flow)
        if self._raises or not self.has_policy or any(f.kind == "regularizer" for f in found):
            return found, None
        with catching() as outcome:
            run = self._runner.run(case, self._runner.own, scale_of)
        if outcome.error:
            mismatches = self._mismatches(pair, flow, scale_of)
            if not mismatches:
                raise outcome.error
            self._raises = True
            return found + [
                findings.dtype_error(f, self._format, blocking=True) for f in mismatches
            ], None
        if run.narrow_loss_op:
            found.append(findings.narrow_loss(run.narrow_loss_op))
        fault = None
        # A gradient that overflows at a scale above 1 does not count, since a dynamic scaler would
        # lower the scale. The search for a cure tries that.
        if pair.distance(run, whole_step=not run.first_bad_gradient or run.scale <= 1) > 1:
            fault = pair.locate_fault(run).finding
        is_vague = fault is not None and fault.kind in ("precision_loss", "gradient_error")
        if self._softmax:
            advice = lint.probability_advice(self._softmax)
            softmax = Finding("loss_in_16_bits", self._softmax[0], None, advice, blocking=False)
            found.append(dataclasses.replace(softmax, blocking=is_vague and not found))
        if fault and not (is_vague and any(f.blocking for f in found)):
            found.append(fault)
        return found, run

    def _mismatches(
        self, pair: PairedRun, flow: Flow, scale_of: ScaleOf
    ) -> list[dtype_mismatches.DtypeMismatch]:
        runner = self._runner
        return dtype_mismatches.resolve(
            runner.layers, runner.own, flow, [runner.model_call(pair.case, scale_of)]
        )[1]

    def _without_a_run(self, pair: PairedRun, flow: Flow) -> list[Finding]:
        layers = self._runner.layers
        carriers = [
            path
            for path in float32_rules.id_carriers(layers, flow)
            if (path in self.narrow if self.has_policy else not is_graph(layers[path]))
        ]
        batch = pair.case.batch
        ids = findings.rounded_ids(batch, carriers, self._format, blocking=self.has_policy)
        found = [ids] if ids else []
        for path in self._penalised:
            if path in self.narrow or not self.has_policy:
                advice = lint.penalty_advice([path])
                advice += "" if self.has_policy else " Otherwise `convert` keeps it in float32."
                found.append(Finding("regularizer", path, None, advice, self.has_policy))
        return found
