"""Holds a run under the policy against the float32 run, and finds the first fault."""

import dataclasses
import math

from kerasmp._internal import formats
from kerasmp.diagnosis import findings
from kerasmp.diagnosis.findings import Finding
from kerasmp.diagnosis.runs import Run
from kerasmp.diagnosis.statistics import relative_error
from kerasmp.diagnosis.watcher import Call, Event

# How far the outputs (by their norm) and the loss may be off. Rounding alone stays well below.
TOLERANCES = {"float16": (0.03, 0.01), "bfloat16": (0.15, 0.05), "float32": (0.03, 0.01)}
_LOSS_FLOOR = 0.1  # A loss near 0 is held to the tolerance of a loss of this size.


@dataclasses.dataclass(frozen=True)
class Fault:
    """A finding, with the layer that the search for a cure should start from."""

    finding: Finding
    path: str
    makers: frozenset[str] = frozenset()  # The layers that feed the faulty op.


class RunComparator:
    """Compares runs with their `reference`: the same case in float32."""

    def __init__(self, format: formats.Format) -> None:
        self.noise = 0.0  # The `distance` of two float32 runs of a model that draws random numbers.
        self._format = format
        self._outputs, self._loss = TOLERANCES[format.name]

    def distance(self, run: Run, reference: Run) -> float:
        """How far a run is from its reference, in tolerances: at most 1 if it is close."""
        if not run.finite or first_nonfinite(run):
            return math.inf
        distance = (
            relative_error(run.outputs, reference.outputs, self._format.largest) / self._outputs
        )
        if run.loss is not None and reference.loss is not None:
            allowed = self._loss * max(abs(reference.loss), _LOSS_FLOOR)
            distance = max(distance, abs(run.loss - reference.loss) / allowed)
        return distance / (1 + 3 * self.noise)

    def fault(self, run: Run, reference: Run) -> Fault:
        """The first cause in a run that is not close."""
        errors = {
            key: relative_error(
                call.samples, reference.watcher.calls[key].samples, self._format.largest
            )
            for key, call in run.watcher.calls.items()
            if key in reference.watcher.calls
        }
        for key, call in run.watcher.calls.items():
            if call.harmful:
                return self._at(_origin(call), reference, hidden=False)
            # A mask's -Inf is in many a healthy layer, so a constant is not blamed for an error.
            suspects = [event for event in call.inside if event.source != "constant"]
            if suspects and errors.get(key, 0) > self._outputs:
                return self._at(suspects[0], reference, hidden=True)
        if event := findings.origin_of_nonfinite(run):
            return self._at(event, reference, hidden=False)
        for event in run.watcher.events:  # The samples can miss a few wrong values.
            if event.source != "constant":
                return self._at(event, reference, hidden=True)

        jumps, before = {}, 0.0
        for key, error in errors.items():
            jumps[key], before = min(error, 1.0) - before, min(error, 1.0)
        # The first large jump, since a later one may only amplify it.
        least = min(self._outputs, max(jumps.values()))
        key = next(key for key, jump in jumps.items() if jump >= least)
        call = run.watcher.calls[key]
        if call.inside:
            return self._at(call.inside[0], reference, hidden=True)
        finding = findings.precision_loss(call.path, errors[key], self._format)
        return Fault(finding, call.path, call.makers)

    def gradient_fault(self, run: Run, reference: Run, scale: float) -> Fault | None:
        if path := run.first_bad_gradient:
            return Fault(findings.gradient_overflows(path), path)
        # Random draws make the gradients of two runs incomparable.
        for path in () if self.noise else reference.gradient_peaks:
            norm = reference.weight_gradient_norms.get(path, 0.0)
            if norm and (left := run.weight_gradient_norms.get(path, 0.0) / norm) < 0.5:
                return Fault(findings.gradient_vanishes(path, left, scale), path)
        return None

    def _at(self, event: Event, reference: Run, *, hidden: bool) -> Fault:
        finding = findings.out_of_range(event, reference, self._format, hidden=hidden)
        return Fault(finding, event.path, event.makers)


def first_nonfinite(run: Run) -> str | None:
    """The layer in which the first Inf or NaN that left a layer was made."""
    return next((_origin(call).path for call in run.watcher.calls.values() if call.harmful), None)


def _origin(call: Call) -> Event:
    return min(call.escaped, key=lambda event: event.source == "constant")
