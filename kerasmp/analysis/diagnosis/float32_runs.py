"""The first stage of a diagnosis: each batch is run in float32, for inference and for training.

What fails already there is the data's fault or the model's. The rest becomes the reference that the
runs under the policy are held against.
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
    """With `forward_only`, no gradients are taken unless the model has its own `train_step`.
    With `training_only`, inference is left out: a step's plan does not hold there.

    Attributes:
        tally: Each layer's statistics over all batches.
        notes: What could not be examined.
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
        self.tally: dict[str, LayerStatistics] = {}
        self._runner = runner
        self._found = found
        self._cases, self.notes = cases.choose(runner.sandbox, flow, first, runner.try_out)
        if training_only:
            self._cases = self._cases[-1:]
            self.notes.append(_ONLY_THE_STEP)
        if forward_only:
            self._cases = [case._replace(has_step=case.needs_step) for case in self._cases]

    def of_batch(self, batch: Batch, number: int) -> Iterator[PairedRun]:
        """The references of one batch that are sound."""
        runner = self._runner
        found = self._found
        last = self._cases[-1]
        found.move_to(number)
        culprits = bad_data.culprits(batch, functools.partial(runner.fails_in_float32, last))
        if culprits:
            finding = bad_data.finding(batch, culprits, number)
            found.add(finding, curable=False)
            batch, rows = bad_data.without_rows(batch, finding.rows)
            found.move_to(number, rows)
            if not rows:
                return
        for mode in range(len(self._cases)) if batch.size else ():
            case = self._cases[mode]._replace(batch=batch, seed=number)
            tally = self.tally if mode == len(self._cases) - 1 else None
            pair = PairedRun.with_reference(case, runner, unit_scale, tally)
            op = pair.reference.narrow_loss_op
            if op:
                found.add(findings.narrow_loss(op), curable=False)
                self._cases = [c._replace(with_loss=False, has_step=False) for c in self._cases]
                pair = PairedRun.with_reference(
                    case._replace(with_loss=False, has_step=False), runner, unit_scale
                )
            if self._is_sound(pair):
                yield pair
            notes = [_NOT_REPEATABLE] * (not pair.is_repeatable) + [_SENSITIVE] * pair.is_sensitive
            self.notes += [note for note in notes if note not in self.notes]

    def _is_sound(self, pair: PairedRun) -> bool:
        if not findings.float32_fails(pair.reference):
            return True
        # Again without a limit, or a value that is merely large would take the blame.
        reference = self._runner.run(pair.case, self._runner.float32, unit_scale)
        finding = findings.float32_fails(reference)
        if finding:
            self._found.add(finding, curable=False)
            self._found.note_nonfinite(None if reference.finite else finding.layer)
        return False
