"""The course of a diagnosis: float32 first, then the forward pass, then the gradients."""

import math
from collections.abc import Callable, Iterator

import keras
import numpy as np

from kerasmp._internal import formats, keras_private
from kerasmp.backend.interface import Tensor
from kerasmp.conversion import calls, dataflow, layer_paths
from kerasmp.conversion.assignment import Assignment
from kerasmp.conversion.batches import Batch, Batches
from kerasmp.diagnosis import findings
from kerasmp.diagnosis.comparator import RunComparator, first_nonfinite
from kerasmp.diagnosis.existing_policy import ExistingPolicy
from kerasmp.diagnosis.float32_search import Float32Search, narrow_share
from kerasmp.diagnosis.progress import Progress
from kerasmp.diagnosis.report import Report
from kerasmp.diagnosis.runs import Case, Run, Runner
from kerasmp.diagnosis.statistics import LayerStatistics, as_numpy
from kerasmp.policy import Policy
from kerasmp.scalers.rules import MAX_SCALE, MIN_SCALE

_HEADROOM = 8  # Between the largest scaled gradient seen and the format's largest number.
_KEPT_CASES = 4  # Those that needed a cure are kept, to check a smaller one against.


class Examination:
    """One call of `diagnose`."""

    def __init__(
        self,
        assignment: Assignment,
        policy: Policy,
        loss: Callable[..., Tensor] | None,
        progress: Progress,
    ) -> None:
        self._assignment = assignment
        self._policy = policy
        self._progress = progress
        self._format = formats.FORMATS[policy.compute_dtype]
        self._runner = Runner(assignment.model, assignment.layers, self._format)
        self._runner.loss = loss
        self._comparator = RunComparator(self._format)
        self._tally: dict[str, LayerStatistics] = {}
        self._gradient_peaks: dict[str, float] = {}
        self._first_nonfinite: str | None = None
        self._notes: list[str] = []
        self._hard: list[tuple[Case, Run]] = []
        self._scale: float | None = None

    def report(self, data: Batches) -> Report:
        self._prepare(next(iter(data)))
        healthy: list[tuple[Case, Run]] = []
        for case in self._cases(data, "comparing with float32"):
            if reference := self._forward(case):
                healthy = [*healthy[:_KEPT_CASES], (case, reference)]
        self._progress.stage = "making the cure smaller"
        if self._hard:
            self._search.prune(self._hard)
            self._search.round_up()
        if healthy and self._policy.name != "float32":
            self._recommend_scale()
            if self._hard or self._runner.loss:
                self._confirm(healthy if len(healthy) <= _KEPT_CASES else self._again(data))
            self._advise(*(self._hard or healthy)[0])
        found = sorted(self._search.findings, key=lambda finding: not finding.blocking)
        return Report(
            model=self._assignment.model.name,
            policy=self._policy.name,
            findings=found,
            first_nonfinite=self._first_nonfinite,
            keep_float32=[] if self._search.failed else self._search.entries(),
            loss_scale=self._scale,
            layers=self._tally,
            notes=self._notes,
        )

    def _prepare(self, first: Batch) -> None:
        assignment = self._assignment
        self._existing = ExistingPolicy(assignment, self._policy)
        assignment.set_float32()
        self._flow = dataflow.trace(
            assignment.model, assignment.layers, dataflow.Probe(assignment.model, first.x)
        )
        self._search = self._new_search(self._policy.name, self._comparator)
        self._search.keep = self._existing.kept_by_hand(self._flow)
        if first.y is not None and self._runner.loss is None:
            self._notes.append("There are targets but no loss, so gradients were not examined.")

    def _new_search(self, policy: str, comparator: RunComparator) -> Float32Search:
        return Float32Search(
            self._assignment, self._flow, policy, self._runner, comparator, self._progress.tick
        )

    def _cases(self, data: Batches, stage: str) -> Iterator[Case]:
        # BatchNormalization computes other things in training; dropout is always off.
        layers = self._assignment.layers.values()
        trains = self._runner.loss is not None and any(map(layer_paths.statistics_of, layers))
        self._modes = [False, True] if trains else [False]
        for number, batch in enumerate(data):
            self._progress.stage = f"{stage}, batch {number + 1} of {data.count}"
            if finding := findings.bad_input(batch, number):
                self._search.note(finding)
                batch = _finite_rows(batch)
            if keras.tree.flatten(batch.x)[0].shape[0] != 0:
                yield from (Case(batch, training) for training in self._modes)

    def _again(self, data: Batches) -> Iterator[tuple[Case, Run]]:
        for case in self._cases(data, "confirming"):
            if not findings.float32_fails(reference := self._in_float32(case)):
                yield case, reference

    def _in_float32(self, case: Case, tally: dict[str, LayerStatistics] | None = None) -> Run:
        self._progress.tick()
        self._assignment.set_float32()
        scale = 1.0 if case.training == self._modes[-1] else None
        return self._runner.run(case, limit=self._format.largest, scale=scale, tally=tally)

    def _forward(self, case: Case) -> Run | None:
        """Examines and cures one case. Returns its float32 run, if that is sound."""
        search = self._search
        reference = self._in_float32(
            case, self._tally if case.training == self._modes[-1] else None
        )
        if reference.watcher.narrow_loss_op:
            search.note(findings.narrow_loss(reference.watcher.narrow_loss_op))
            self._runner.loss, self._modes = None, [False]
            reference = self._in_float32(case)
        if findings.float32_fails(reference):
            # Again without a limit, or a value that is merely large would take the blame.
            reference = self._runner.run(case, scale=1.0)
            if finding := findings.float32_fails(reference):
                search.note(finding)
            self._first_nonfinite = self._first_nonfinite or (
                finding.layer if finding and not reference.finite else None
            )
            return None
        for path, size in reference.gradient_peaks.items():
            self._gradient_peaks[path] = max(size, self._gradient_peaks.get(path, 0.0))
        if reference.watcher.saw_random_ops and not self._comparator.noise:
            self._comparator.noise = self._comparator.distance(self._in_float32(case), reference)
        if self._policy.name == "float32" or search.failed:
            return reference

        self._progress.tick()
        found, existing = self._existing.examine(
            case, reference, self._flow, self._runner, self._comparator
        )
        for finding in found:
            search.note(finding)
        run = search.run(case)
        self._first_nonfinite = self._first_nonfinite or first_nonfinite(existing or run)
        if self._comparator.distance(run, reference) > 1:
            search.treat(case, reference, run)
            self._hard = [*self._hard[: _KEPT_CASES - 1], (case, reference)]
        return reference

    def _recommend_scale(self) -> None:
        if self._runner.loss is None:
            return
        if self._format is not formats.FLOAT16:
            self._scale = 1.0
            return
        wide = self._search.keep | set(self._assignment.reasons)
        # A model's output, and so its gradient, is that of its last layer.
        wide |= {
            path for path, layer in self._assignment.layers.items() if keras_private.is_graph(layer)
        }
        peaks = {path: size for path, size in self._gradient_peaks.items() if path not in wide}
        room = self._format.largest / _HEADROOM / max([1e-30, *peaks.values()])
        self._scale = min(max(2.0 ** math.floor(math.log2(room)), MIN_SCALE), MAX_SCALE)
        for path, size in peaks.items():
            if size > self._format.largest:
                self._search.note(findings.gradient_needs_small_scale(path, size, self._scale))
                break
        for path in peaks:
            grads = self._tally[path].gradients
            if grads.underflow > 0.5 and grads.peak < self._format.smallest_normal:
                self._search.note(findings.gradient_needs_scale(path, grads.underflow, self._scale))
                break

    def _confirm(self, cases: Iterator[tuple[Case, Run]] | list[tuple[Case, Run]]) -> None:
        """Runs the cure on all the data, now with gradients, and adds to it where it must."""
        search = self._search
        self._progress.stage = "confirming"
        for case, reference in cases:
            while not search.failed:
                scale = self._scale if reference.gradient_peaks else None
                run = search.run(case, scale=scale)
                if self._comparator.distance(run, reference) > 1:
                    search.keep_more(self._comparator.fault(run, reference), reference)
                elif scale is None or not (
                    fault := self._comparator.gradient_fault(run, reference, scale)
                ):
                    break
                elif not (run.first_bad_gradient and self._lower_scale(case, reference, scale)):
                    search.keep_more(fault, reference)

    def _lower_scale(self, case: Case, reference: Run, scale: float) -> bool:
        """Tries smaller loss scales, and recommends the first that works. False if none does.

        A gradient inside a layer can be larger than any that was seen between layers.
        """
        lower = [scale / 16**n for n in (1, 2, 3)] if self._format is formats.FLOAT16 else []
        for attempt in (max(attempt, MIN_SCALE) for attempt in lower):
            if not self._comparator.gradient_fault(
                self._search.run(case, scale=attempt), reference, attempt
            ):
                self._scale = attempt
                return True
        return False

    def _advise(self, case: Case, reference: Run) -> None:
        search = self._search
        if not (search.keep or search.failed) or not any(f.blocking for f in search.findings):
            return
        run = search.run(case)
        narrow, weighted = narrow_share(self._assignment.layers, self._assignment.reasons)
        if search.failed:
            self._notes.append("No choice of float32 layers cures it.")
        else:
            losses = (
                ""
                if run.loss is None
                else f"the loss is {run.loss:.4g} (float32: {reference.loss:.4g}), and "
            )
            self._notes.append(
                f"Checked by a run: {losses}{narrow} of the {weighted} layers with weights still "
                f"compute in {self._format.name}."
            )
        if self._format is not formats.FLOAT16:
            return
        self._progress.stage = "trying bfloat16"
        comparator = RunComparator(formats.BFLOAT16)
        comparator.noise = self._comparator.noise
        if (
            comparator.distance(self._new_search("mixed_bfloat16", comparator).run(case), reference)
            > 1
        ):
            return
        advice = "it has float32's range, and was close on the batch that failed first."
        if narrow and not search.failed:
            self._notes.append(f"mixed_bfloat16 needs no list: {advice}")
        else:
            message = f"The cure leaves nothing in float16, so only mixed_bfloat16 helps: {advice}"
            search.note(findings.Finding("needs_bfloat16", None, None, message))


def _finite_rows(batch: Batch) -> Batch:
    """The batch without its rows of bad data, since the rest can still show other faults."""
    floats = [np.isfinite(as_numpy(tensor)) for tensor in calls.floats_in(batch)]
    good = np.all([finite.reshape(len(finite), -1).all(1) for finite in floats], 0)
    rows = np.flatnonzero(good)
    return keras.tree.map_structure(
        lambda t: None if t is None else keras.ops.take(t, rows, axis=0), batch
    )
