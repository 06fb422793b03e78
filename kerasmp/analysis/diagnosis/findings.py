"""Defines `Finding`, and words the message for each kind of finding."""

import dataclasses
import math
import textwrap
from collections.abc import Iterable, Sequence

import keras
import numpy as np

from kerasmp._internal import formats, validation
from kerasmp._internal.validation import plain_message
from kerasmp.analysis.diagnosis.recording.range_watcher import LOSS, RangeViolation
from kerasmp.analysis.diagnosis.recording.runs import RecordedRun
from kerasmp.backend import inspector, structures
from kerasmp.plan.dtype_mismatches import DtypeMismatch
from kerasmp.sandbox.batches import Batch

_ERRORS = "dtype_error", "regularizer"
_SINGULAR_AT_ZERO = ("Rsqrt", "RealDiv", "Reciprocal", "Log")


@dataclasses.dataclass(frozen=True)
class Finding:
    """Describes one fault that a diagnosis has found.

    `docs/diagnosis.md` lists the kinds.

    Args:
        kind: The kind of fault, as a word for programs, such as "activation_overflow".
        layer: The path of the layer at fault, or None if no layer is.
        op: The op at fault, or None if no single op is. It has TensorFlow's name on all backends.
        message: What happens there, and what helps.
        blocking: False for a risk that does no harm on this data, or that kerasmp's defaults avoid.
        batch: The number of the first batch that shows the fault, counted from 0. It is None if the
            finding is about all the data.
        rows: The rows of that batch that show the fault, if only some rows do.

    >>> Finding("bad_input", None, None, "`x` holds a NaN.").blocking
    True
    """

    kind: str
    layer: str | None
    op: str | None
    message: str
    blocking: bool = True
    batch: int | None = None
    rows: tuple[int, ...] = ()


class FindingList:
    """Collects findings, and keeps the first one for each kind and layer."""

    def __init__(self) -> None:
        # This is the first layer that gave Inf or NaN.
        self.first_nonfinite: str | None = None
        self._found: dict[tuple[str, str | None], Finding] = {}
        self._batch: int | None = None
        self._rows: Sequence[int] | None = None
        self._incurable: set[tuple[str, str | None]] = set()

    @property
    def curable_count(self) -> int:
        """Returns the number of blocking findings that `convert` can help against."""
        return sum(f.blocking and key not in self._incurable for key, f in self._found.items())

    @property
    def has_blocking(self) -> bool:
        return any(finding.blocking for finding in self._found.values())

    @property
    def has_curable(self) -> bool:
        return self.curable_count > 0

    @property
    def has_error(self) -> bool:
        """Says whether the model raises under the policy."""
        return any(f.blocking and f.kind in _ERRORS for f in self._found.values())

    def note_nonfinite(self, layer: str | None) -> None:
        self.first_nonfinite = self.first_nonfinite or layer

    def move_to(self, batch: int | None, rows: Sequence[int] | None = None) -> None:
        """Sets the number of the batch that the next findings belong to.

        If only some rows of the user's batch are run, `rows` has their indices in it.
        """
        self._batch = batch
        self._rows = rows

    def add(self, finding: Finding, *, curable: bool = True) -> None:
        key = finding.kind, finding.layer
        if key not in self._found or finding.blocking > self._found[key].blocking:
            rows = tuple(self._rows[row] for row in finding.rows) if self._rows else finding.rows
            batch = self._batch if finding.batch is None else finding.batch
            self._found[key] = dataclasses.replace(finding, batch=batch, rows=rows)
            if not curable:
                self._incurable.add(key)

    def extend(self, findings: Iterable[Finding], *, curable: bool = True) -> None:
        for finding in findings:
            self.add(finding, curable=curable)

    def blocking_first(self) -> list[Finding]:
        return sorted(self._found.values(), key=lambda finding: not finding.blocking)


def float32_fails(reference: RecordedRun) -> Finding | None:
    if not reference.finite:
        violation = origin_of_nonfinite(reference)
        layer, op = (violation.path, violation.op) if violation else (None, None)
        message = (
            f"{op or 'The model'} gives Inf or NaN in float32 too, so precision is not the cause. "
            "Look for a log or root of a negative number, a division by zero, or bad weights."
        )
        return Finding("float32_nan", layer, op, message, rows=violation.rows if violation else ())
    if reference.first_bad_gradient:
        message = (
            "The loss is finite, but this gradient is Inf or NaN in float32 too. Look for an "
            "infinite derivative, such as that of the root or the norm of 0."
        )
        return Finding("float32_nan", reference.first_bad_gradient, None, message)
    return None


def origin_of_nonfinite(run: RecordedRun) -> RangeViolation | None:
    ranked = sorted(run.at_the_end, key=lambda violation: math.isfinite(violation.peak))
    return ranked[0] if ranked else None


def out_of_range(
    violation: RangeViolation, reference: RecordedRun, format: formats.Format, *, hidden: bool
) -> Finding:
    """Returns the finding for an op whose result has left the format's range.

    `hidden` says that the layer's output is in range all the same. The message takes the size of
    the value from the reference run, since in 16 bits it is only Inf.
    """
    reached = [e for e in reference.violations if violation.path in e.touched]
    alike = [e for e in reached if e.source == violation.source]
    counterparts = (
        [e for e in reached if (e.path, e.op) == (violation.path, violation.op)] or alike or reached
    )
    size = max((e.peak for e in counterparts if math.isfinite(e.peak)), default=None)
    beyond = f"beyond {format.name}'s largest number, {format.largest:,.6g}"
    if size:
        beyond = f"{size:,.0f}, {beyond}" if size < 1e8 else f"{size:.3g}, {beyond}"
    tiny = reference.tiny_constants.get(violation.path)
    if tiny and (size is None or violation.op in _SINGULAR_AT_ZERO):
        kind = "constant_out_of_range"
        message = f"The constant {tiny:.3g} rounds to 0, and {violation.op} then gives Inf or NaN."
    elif size is None and violation.source == "activation":
        kind = "activation_underflow"
        message = (
            f"{violation.op} gives Inf or NaN where float32 stays in range: its input has been "
            "rounded to 0, or onto another point where the op has no value."
        )
    elif violation.source == "activation":
        kind = "activation_overflow"
        subject = "Its input" if violation.op == "Cast" else violation.op
        message = f"{subject} reaches {beyond}."
    else:
        kind = f"{violation.source}_out_of_range"
        subjects = {
            "constant": f"A constant of {violation.op}",
            "weight": "A weight",
            "input": "The input",
        }
        message = f"{subjects[violation.source]} has a magnitude of {beyond}."
        if math.isnan(violation.peak):
            message += " It becomes Inf, and the op then gives NaN, as 0 * Inf does."
    if hidden:
        message += " The layer's output is still finite, but wrong."
    return Finding(kind, violation.path, violation.op, message, rows=violation.rows)


def precision_loss(
    path: str, error: float, format: formats.Format, rows: tuple[int, ...]
) -> Finding:
    message = (
        f"Nothing overflows, but the result is {error:.1%} off float32's from here on: "
        f"{format.name} has too few digits for it, or its values underflow."
    )
    return Finding("precision_loss", path, None, message, rows=rows)


def state_error(path: str, violation: RangeViolation | None, format: formats.Format) -> Finding:
    cause = f"{violation.op} overflows" if violation else f"it has too few digits in {format.name}"
    message = f"Its outputs are right, but what it writes into its own state is not: {cause}."
    return Finding("state_error", path, violation.op if violation else None, message)


def metric_error(name: str, found: float, expected: float) -> Finding:
    message = f"The metric {name!r} reads {found:.4g}, and {expected:.4g} in float32."
    return Finding("metric_error", None, None, message)


def raises(error: Exception) -> str:
    first_line = plain_message(error).partition("\n")[0].rstrip(".")
    return f"it raises {type(error).__name__}: {textwrap.shorten(first_line, 240)}."


def dtype_error(mismatch: DtypeMismatch, format: formats.Format, *, blocking: bool) -> Finding:
    if mismatch.error is None:
        what = "It adds a 16-bit loss, which can overflow, and which TensorFlow cannot add up."
    else:
        what = f"In {format.name} {raises(mismatch.error)}"
    cause = {
        "call": "Look for a float32 constant or `dtype`, or an op with no 16-bit kernel here.",
        "step": "The loss or the `train_step` computes with its 16-bit result.",
        "loss": "Cast its operands to float32.",
    }[mismatch.cause]
    moved = validation.listed(mismatch.moved)
    cure = f"It works with {moved} in float32" + ("." if blocking else ", as `convert` leaves it.")
    return Finding("dtype_error", mismatch.path, None, f"{what} {cause} {cure}", blocking)


def compiled_differs(what: str, needed: list[str]) -> Finding:
    message = f"Op by op the model is close to float32. But compiled, as `fit` runs it, {what} "
    message += (
        f"It works with {validation.listed(needed)} in float32."
        if needed
        else "It works as `convert` leaves it."
    )
    return Finding("compiled_differs", next(iter(needed), None), None, message)


def loss_not_scaled(*, blocking: bool) -> Finding:
    effect = "so small gradients can round to 0; it was examined without a loss scale"
    if blocking:
        effect = "but its optimizer divides the gradients by the scale, so it barely learns"
    message = (
        f"The `train_step` does not call `scale_loss`, {effect}. "
        "Take the gradients of `optimizer.scale_loss(loss)`."
    )
    return Finding("loss_not_scaled", None, None, message, blocking)


def narrow_loss(op: str) -> Finding:
    message = (
        f"The loss is computed in 16 bits ({op}), where it overflows and small gradients vanish. "
        "Leave the loss object's `dtype` at float32, and cast the predictions in a custom loss."
    )
    return Finding("loss_in_16_bits", LOSS, op, message)


def rounded_ids(
    batch: Batch, carriers: list[str], format: formats.Format, *, blocking: bool
) -> Finding | None:
    if not carriers:
        return None
    for tensor in structures.floats_in(batch.x):
        ids = inspector.as_numpy(tensor)
        rounded = inspector.as_numpy(keras.ops.cast(tensor, format.name)).astype(np.float32)
        wrong = (ids == np.round(ids)) & (rounded != ids)
        if wrong.any():
            message = (
                f"Ids travel as floats through {validation.listed(carriers)}, where {format.name} "
                f"turns {ids[wrong][0]:.0f} into {rounded[wrong][0]:.0f}. Feed them as integers, "
                "or use `kerasmp.convert`, which keeps those layers in float32."
            )
            rows = tuple(np.unique(np.nonzero(wrong)[0]).tolist())
            return Finding("ids_rounded", carriers[-1], "Cast", message, blocking, rows=rows)
    return None


def gradient_needs_small_scale(path: str, size: float, scale: float) -> Finding:
    message = (
        f"Its gradient reaches {size:,.3g} before any scaling, so the loss scale must be about "
        f"{scale:g}. A dynamic scaler gets there by skipping steps; smaller inputs or targets "
        "are the better cure."
    )
    return Finding("gradient_overflow", path, None, message)


def gradient_needs_scale(path: str, share: float, scale: float) -> Finding:
    message = (
        f"Without a loss scale, {share:.0%} of its gradients would round to 0. "
        f"Train with `kerasmp.wrap`; a scale of about {scale:,.0f} suits this data."
    )
    return Finding("gradient_underflow", path, None, message, blocking=False)


def gradient_overflows(path: str, scale: float) -> Finding:
    message = f"Its gradient is finite in float32, but Inf or NaN at a loss scale of {scale:,g}."
    return Finding("gradient_overflow", path, None, message)


def gradient_error(path: str, error: float, left: float, scale: float) -> Finding:
    if left < 0.05:
        message = f"Only {left:.0%} of its weights' gradient is left at a loss scale of {scale:,g}."
        return Finding("gradient_underflow", path, None, message)
    message = (
        f"Its weights' gradient is {error:.0%} off float32's at a loss scale of {scale:,g}, more "
        "than rounding the weights explains. A long sum in 16 bits does this, or an underflow."
    )
    return Finding("gradient_error", path, None, message)


def inner_gradient_error(path: str) -> Finding:
    message = (
        "The loss is off because a gradient that it is computed from goes wrong here, as in a "
        "gradient penalty. No loss scale protects such an inner gradient."
    )
    return Finding("gradient_error", path, None, message)
