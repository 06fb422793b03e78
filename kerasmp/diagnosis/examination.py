"""The course of a diagnosis. For each batch: float32, the forward pass, the rest of the step.

The data is read once. The cure only grows, so it also holds for the batches that came before.
"""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import keras
import numpy as np

from kerasmp._internal import formats, keras_private
from kerasmp.conversion import layer_paths, narrowing, probes, storage, wrapping
from kerasmp.conversion.assignment import Assignment
from kerasmp.conversion.batches import Batch
from kerasmp.conversion.sandbox import Sandbox
from kerasmp.diagnosis import bad_data, cases, findings, verdict
from kerasmp.diagnosis.comparator import RunComparator, first_nonfinite
from kerasmp.diagnosis.existing_policy import ExistingPolicy
from kerasmp.diagnosis.findings import FindingList
from kerasmp.diagnosis.float32_search import Float32Search
from kerasmp.diagnosis.loss_scales import LossScales
from kerasmp.diagnosis.lost_updates import LostUpdates
from kerasmp.diagnosis.progress import Progress
from kerasmp.diagnosis.report import Report
from kerasmp.diagnosis.runs import Case, Run, Runner, unit_scale
from kerasmp.diagnosis.statistics import LayerStatistics
from kerasmp.optimizers.loss_scale_optimizer import LossScaleOptimizer

_NOT_REPEATABLE = "Its random draws cannot be repeated, so only large errors would show."
_SENSITIVE = (
    "In training, rounding the input alone moves float32's outputs about as far as the policy "
    "does, so only large errors would show. Normalizing by a small batch does this."
)


class _Stored(NamedTuple):
    """What must be noted of the weights before they are seen as float32."""

    lost: LostUpdates
    has_narrow_frozen: bool


@contextlib.contextmanager
def examining(
    sandbox: Sandbox, policy: str, first: Batch, *, compiles: bool = True
) -> Iterator["Examination"]:
    """An examination, after which the layers have their own policies again."""
    layers = layer_paths.of(sandbox.model)
    stored = _Stored(LostUpdates(sandbox.model, layers), storage.has_narrow_frozen(layers))
    with (
        storage.as_float32(layers, copied=True),
        contextlib.closing(Progress("diagnose")) as progress,
        np.errstate(all="ignore"),
    ):
        assignment = Assignment(sandbox.model)
        try:
            yield Examination(
                sandbox, assignment, policy, first, progress, stored, compiles=compiles
            )
        finally:
            assignment.undo()


class Examination:
    """One call of `diagnose`. It changes the layers' policies; `assignment` can undo that."""

    def __init__(
        self,
        sandbox: Sandbox,
        assignment: Assignment,
        policy: str,
        first: Batch,
        progress: Progress,
        stored: _Stored,
        *,
        compiles: bool,
    ) -> None:
        self.cure: verdict.Cure | None = None
        self._compiles = compiles
        self._sandbox = sandbox
        self._assignment = assignment
        self._policy = policy
        self._progress = progress
        self._lost, self._casts_frozen = stored
        self._format = formats.of_policy(policy)
        self._runner = Runner(sandbox, assignment.layers, self._format, progress.tick)
        self._existing = ExistingPolicy(assignment, self._format, self._runner)
        self._scales = LossScales(sandbox.model, self._format)
        self._found = FindingList()
        self._loss_error: float | None = None
        self._fullness: dict[str, float] = {}
        self._tally: dict[str, LayerStatistics] = {}
        self._first_nonfinite: str | None = None
        self._last: RunComparator | None = None  # Of a case that was sound in float32.
        self._first_fault: RunComparator | None = None
        self._fails_in_step = False  # Whether that fault lies behind the forward pass.
        assignment.set_float32()
        # As `convert` will, so that the layers are planned as it will plan them.
        self._survey, self.needs_x = probes.survey_as_without_x(sandbox, assignment.layers, first)
        self._search = Float32Search(
            assignment, self._survey, formats.mixed_policy(policy), self._runner, self._found
        )
        self._search.keep = self._existing.kept_by_hand(self._survey.flow)
        self._cases, self._notes = cases.choose(
            sandbox, self._survey.flow, first, self._runner.try_out
        )

    def report(self, data: Iterable[Batch], most: int, length: int | None) -> Report:
        """`data` yields `most` batches at most, of `length` if that is known."""
        count = 0
        for count, batch in enumerate(data, 1):
            total = most if length is None else min(most, length)
            self._progress.stage = f"batch {count} of {total}"
            self._examine_batch(batch, count - 1)
        if count == most != length:
            rest = "the data may have more" if length is None else f"it has {length}"
            self._notes.append(f"It stopped after {count} batches, and {rest}: see `max_batches`.")
        cure = self._conclude(self._first_fault or self._last, self._last) if self._last else ""
        return Report(
            model=self._sandbox.model.name,
            policy=self._policy,
            findings=self._found.blocking_first(),
            first_nonfinite=self._first_nonfinite,
            keep_float32=[] if self._search.failed else self._search.entries(),
            loss_scale=self._scales.recommended,
            layers=self._tally,
            notes=self._notes,
            batches=count,
            cure=cure,
            needs_convert=not self._existing.has_policy and self._policy != "float32",
        )

    def _conclude(self, comparator: RunComparator, last: RunComparator) -> str:
        self._progress.stage = "confirming"
        search, found, scales = self._search, self._found, self._scales
        found.move_to(None)
        found.extend(scales.findings(self._tally, self._wide()), curable=False)
        found.extend(self._lost.of_weights(last.reference.gradients) + self._lost.of_statistics())
        if last.case.needs_step:
            self._assignment.set_float32()
            written = functools.partial(narrowing.written_by_step, self._sandbox, last.case.batch)
            found.extend(self._lost.of_written(written))
            # `convert` makes such a model's weights 16-bit only if it can run the step.
            self.needs_x |= self._casts_frozen or formats.is_16_bit(self._policy)
        narrow = [path for path in self._assignment.layers if path not in search.wide]
        found.extend(self._lost.of_lora(narrow, self._format))
        if not search.failed:
            search.finish(last.case, scales.converted)
        model = self._sandbox.model
        compiles = self._compiles and isinstance(model, keras.Model) and not found.has_error
        confirmation = (
            self._confirm_compiled(comparator, last)
            if compiles and keras_private.would_compile(model)
            else []
        )
        self.cure, notes = verdict.recommend(search, comparator, last, found)
        self._notes = (
            ([] if found.has_blocking else self._evidence()) + notes + confirmation + self._notes
        )
        if self.cure is None:
            return ""
        is_pure = formats.is_16_bit(self._policy)
        return verdict.as_call(
            self.cure, needs_x=self.needs_x, is_pure=is_pure, casts_frozen=self._casts_frozen
        )

    def _confirm_compiled(self, first: RunComparator, last: RunComparator) -> list[str]:
        """Runs the model as `fit` compiles it, and extends the cure to what fails only then."""
        search, has_fault, has_policy = (
            self._search,
            self._first_fault is not None,
            self._existing.has_policy,
        )

        def fault_with(keep: set[str]) -> str | None:
            search.assign(keep)
            return verdict.compiled_fault(self._runner, last, self._scales.converted)

        self._assignment.undo() if has_policy else search.assign(set())
        scale_of = self._scales.as_it_is if has_policy else self._scales.converted
        # For a fault in the forward pass that is enough, and it compiles much faster.
        steps = self._fails_in_step or not has_fault
        fault = verdict.compiled_fault(self._runner, first, scale_of if steps else None)
        if not fault:
            return [verdict.CLOSE_IF_COMPILED] * (has_fault and fault is not None)
        if has_fault and (
            fault == verdict.NOT_CLOSE or search.failed or not fault_with(search.keep)
        ):
            return []
        if in_float32 := fault_with(set(self._assignment.layers)):
            return [f"No compiled run confirms this: in float32 too, {in_float32}"]
        needed = search.keep_what_it_takes(lambda keep: not fault_with(keep))
        self._found.add(findings.compiled_differs(fault, needed))
        return []

    def _examine_batch(self, batch: Batch, number: int) -> None:
        self._found.move_to(number)
        if culprits := bad_data.culprits(batch, self._fails_in_float32):
            self._found.add(finding := bad_data.finding(batch, culprits, number), curable=False)
            batch, rows = bad_data.without_rows(batch, finding.rows)
            self._found.move_to(number, rows)
            if not rows:
                return
        for mode in range(len(self._cases)) if batch.size else ():
            is_last = mode == len(self._cases) - 1
            case = self._cases[mode]._replace(batch=batch, seed=number)
            comparator = self._comparator(case, self._tally if is_last else None)
            if op := comparator.reference.narrow_loss_op:
                self._found.add(findings.narrow_loss(op), curable=False)
                self._cases = [c._replace(with_loss=False, has_step=False) for c in self._cases]
                comparator = self._comparator(case._replace(with_loss=False, has_step=False))
            if self._is_sound(comparator) and self._policy != "float32":
                self._last = comparator
                self._examine_case(comparator)
            notes = [_NOT_REPEATABLE] * (not comparator.is_repeatable)
            notes += [_SENSITIVE] * comparator.is_sensitive
            self._notes += [note for note in notes if note not in self._notes]

    def _fails_in_float32(self, batch: Batch) -> bool:
        self._assignment.set_float32()
        return self._runner.fails(self._cases[-1]._replace(batch=batch))

    def _examine_case(self, comparator: RunComparator) -> None:
        self._note_unscaled_steps(comparator.reference)
        search, case, faults = self._search, comparator.case, self._found.curable_count
        search.assign()
        self._scales.update(comparator.reference, self._wide())
        if search.failed:
            return
        run = search.run(case, self._scales.converted)
        if self._is_off_by_chance(comparator, run):
            return
        found, existing = self._existing.examine(
            comparator, self._survey.flow, self._scales.as_it_is
        )
        self._found.extend(found)
        self._first_nonfinite = self._first_nonfinite or first_nonfinite(existing or run)
        self._note_margins(existing or run, comparator.reference)
        is_forward_off = comparator.distance(existing or run, whole_step=False) > 1
        if comparator.distance(run, whole_step=False) > 1:
            search.treat(comparator, run, None)
            self._scales.update(comparator.reference, self._wide())
            run = search.run(case, self._scales.converted)
        for _ in self._scales.lowering() if run.first_bad_gradient and run.finite else ():
            if not (lower := search.run(case, self._scales.converted)).first_bad_gradient:
                run = lower
                break
        if comparator.distance(run) > 1:
            search.treat(comparator, run, self._scales.converted)
        if self._first_fault is None and self._found.curable_count > faults:
            self._first_fault, self._fails_in_step = comparator, not is_forward_off

    def _note_margins(self, run: Run, reference: Run) -> None:
        for name in run.losses.keys() & reference.losses.keys():
            error = abs(run.losses[name] - reference.losses[name]) / (
                abs(reference.losses[name]) or 1
            )
            self._loss_error = max(self._loss_error or 0.0, error)
        wide = self._wide()
        for path, peak in run.fullness.items():
            if path in self._assignment.layers and path not in wide:
                self._fullness[path] = max(peak, self._fullness.get(path, 0.0))

    def _evidence(self) -> list[str]:
        """What a safe verdict rests on."""
        notes = []
        if self._loss_error is not None:
            notes.append(f"The loss is at most {100 * self._loss_error:.2g}% off float32's.")
        if path := max(self._fullness, key=self._fullness.__getitem__, default=None):
            peak = self._fullness[path]
            notes.append(
                f"The least headroom is in {path}: it reaches {peak:,.4g}, and {self._format.name} "
                f"holds 2**{math.log2(self._format.largest / peak):.1f} times that."
            )
        return [" ".join(notes)] * bool(notes)

    def _is_off_by_chance(self, comparator: RunComparator, run: Run) -> bool:
        """A rounded draw can fall on the other side of a threshold, and drop another sample."""
        has_cause = any(event.source != "constant" for event in run.events)
        if has_cause or not 1 < comparator.distance(run) < math.inf:
            return False
        return comparator.depends_on_draws() and any(
            other.distance(self._search.run(other.case, self._scales.converted)) <= 1
            for other in map(self._comparator, comparator.with_other_draws())
        )

    def _is_sound(self, comparator: RunComparator) -> bool:
        if not findings.float32_fails(comparator.reference):
            return True
        # Again without a limit, or a value that is merely large would take the blame.
        self._assignment.set_float32()
        reference = self._runner.run(comparator.case, unit_scale, is_reference=True)
        if finding := findings.float32_fails(reference):
            self._found.add(finding, curable=False)
            self._first_nonfinite = self._first_nonfinite or (
                None if reference.finite else finding.layer
            )
        return False

    def _note_unscaled_steps(self, reference: Run) -> None:
        unaware = reference.stand_ins.unaware if reference.stand_ins else ()
        for optimizer in self._sandbox.optimizers:
            if id(optimizer) in unaware:
                is_harmful = wrapping.fixed_scale(optimizer) != 1
                if is_harmful or self._format is formats.FLOAT16:
                    finding = findings.loss_not_scaled(blocking=is_harmful)
                    self._found.add(finding, curable=not isinstance(optimizer, LossScaleOptimizer))

    def _comparator(
        self, case: Case, tally: dict[str, LayerStatistics] | None = None
    ) -> RunComparator:
        return RunComparator.of(
            case, self._assignment, self._runner, self._format, unit_scale, tally
        )

    def _wide(self) -> set[str]:
        """The layers whose gradients are float32. A model's output is that of its last layer."""
        layers = self._assignment.layers
        return {p for p in layers if p in self._search.wide or keras_private.is_graph(layers[p])}
