"""Runs each batch in float32, for inference and for training.

This starts a diagnosis.

What fails even in float32 is the fault of the data or of the model. Every other run becomes the
reference with which the runs under the policy are compared.
"""

import functools
from collections.abc import Iterator

from kerasmp.analysis.diagnosis import bad_data, cases, findings
from kerasmp.analysis.diagnosis.findings import FindingList
from kerasmp.analysis.diagnosis.recording.runs import Runner, unit_scale
from kerasmp.analysis.diagnosis.recording.statistics import LayerStatistics
from kerasmp.analysis.diagnosis.run_differences import PairedRun
from kerasmp.sandbox.batches import Batch
from kerasmp.sandbox.dataflow import Flow

_NOT_REPEATABLE = "Its random draws cannot be repeated, so only large errors would show."
_ONLY_THE_STEP = "Only the training step was examined, since only that has the policy."
_SENSITIVE = (
    "In training, rounding the weights alone moves float32's outputs about as far as the policy "
    "does, so only large errors would show. Normalizing by a small batch does this."
)


class Float32Runs:
    """Makes the reference runs of one diagnosis.

    With `forward_only`, no gradients are taken, unless the model has its own `train_step`. With
    `training_only`, inference is left out, since a step's plan does not hold there.

    Attributes:
        layer_statistics: Each layer's statistics over all batches.
        notes: What could not be diagnosed.
    """

    def __init__(
        self,
        runner: Runner,
        flow: Flow,
        first: Batch,
        found: FindingList,
        *,
        forward_only: bool,
        training_only: bool,
    ) -> None:
        self.layer_statistics: dict[str, LayerStatistics] = {}
        self._runner = runner
        self._found = found
        self._cases, self.notes = cases.choose(runner.sandbox, flow, first, runner.try_out)
        if training_only:
            self._cases = self._cases[-1:]
            self.notes.append(_ONLY_THE_STEP)
        if forward_only:
            self._cases = [case._replace(has_step=case.needs_step) for case in self._cases]

    def of_batch(self, batch: Batch, number: int) -> Iterator[PairedRun]:
        """Yields the reference runs of one batch, and reports those that fail as findings."""
        runner = self._runner
        found = self._found
        last = self._cases[-1]
        found.move_to(number)
        bad_arrays = bad_data.bad_arrays(batch, functools.partial(runner.fails_in_float32, last))
        if bad_arrays:
            finding = bad_data.finding(batch, bad_arrays, number)
            found.add(finding, curable=False)
            batch, rows = bad_data.without_rows(batch, finding.rows)
            found.move_to(number, rows)
            if not rows:
                return
        if not batch.size:
            return
        for index in range(len(self._cases)):
            case = self._cases[index]._replace(batch=batch, seed=number)
            layer_statistics = self.layer_statistics if index == len(self._cases) - 1 else None
            pair = PairedRun.with_reference(case, runner, unit_scale, layer_statistics)
            op = pair.reference.narrow_loss_op
            if op:
                found.add(findings.narrow_loss(op), curable=False)
                self._cases = [c._replace(with_loss=False, has_step=False) for c in self._cases]
                pair = PairedRun.with_reference(
                    case._replace(with_loss=False, has_step=False), runner, unit_scale
                )
            if self._is_sound(pair):
                yield pair
            if not pair.is_repeatable:
                self._add_note(_NOT_REPEATABLE)
            if pair.is_sensitive:
                self._add_note(_SENSITIVE)

    def _add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _is_sound(self, pair: PairedRun) -> bool:
        if not findings.float32_fails(pair.reference):
            return True
        # The run is repeated without the format's limit on values. Otherwise a value that is merely
        # large would be blamed for the NaN.
        reference = self._runner.run(pair.case, self._runner.float32, unit_scale)
        finding = findings.float32_fails(reference)
        if finding:
            self._found.add(finding, curable=False)
            self._found.note_nonfinite(None if reference.finite else finding.layer)
        return False
