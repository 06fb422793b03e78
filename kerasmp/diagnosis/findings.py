"""What can be wrong, and the words for it."""

import dataclasses
import math

import keras
import numpy as np

from kerasmp._internal import formats, validation
from kerasmp.conversion import calls
from kerasmp.conversion.batches import Batch
from kerasmp.diagnosis.runs import Run
from kerasmp.diagnosis.statistics import as_numpy
from kerasmp.diagnosis.watcher import LOSS, Event

_SINGULAR_AT_ZERO = ("Rsqrt", "RealDiv", "Reciprocal", "Log")


@dataclasses.dataclass(frozen=True)
class Finding:
    """One thing that is wrong. `docs/diagnosis.md` lists the kinds.

    Args:
        kind: A word for programs, such as "activation_overflow".
        layer: The layer's path, or None where no layer is at fault.
        op: The TensorFlow op, or None where no single one is.
        message: What happens there, and what helps.
        blocking: False for a risk that does no harm on this data, or that kerasmp's defaults avoid.

    >>> Finding("bad_input", None, None, "`x` holds a NaN.").blocking
    True
    """

    kind: str
    layer: str | None
    op: str | None
    message: str
    blocking: bool = True


def bad_input(batch: Batch, number: int) -> Finding | None:
    for name, part in batch._asdict().items():
        for tensor in calls.floats_in(part):
            bad = ~np.isfinite(as_numpy(tensor))
            if bad.any():
                where = f"first in sample {np.argwhere(bad)[0][0]}" if bad.ndim else "a scalar"
                message = (
                    f"`{name}` holds {bad.sum()} NaN or Inf value(s) in batch {number} ({where}). "
                    "No dtype can help: clean the data."
                )
                return Finding("bad_input", None, None, message)
    return None


def float32_fails(reference: Run) -> Finding | None:
    if not reference.finite:
        event = origin_of_nonfinite(reference)
        layer, op = (event.path, event.op) if event else (None, None)
        message = (
            f"{op or 'The model'} gives Inf or NaN in float32 too, so precision is not the cause. "
            "Look for a log or root of a negative number, a division by zero, or bad weights."
        )
        return Finding("float32_nan", layer, op, message)
    if reference.first_bad_gradient:
        message = (
            "The loss is finite, but this gradient is Inf or NaN in float32 too. Look for an "
            "infinite derivative, such as that of the root or the norm of 0."
        )
        return Finding("float32_nan", reference.first_bad_gradient, None, message)
    return None


def origin_of_nonfinite(run: Run) -> Event | None:
    ranked = sorted(run.at_the_end, key=lambda event: math.isfinite(event.peak))
    return ranked[0] if ranked else None


def out_of_range(event: Event, reference: Run, format: formats.Format, *, hidden: bool) -> Finding:
    """The finding for an op whose result left the range. If `hidden`, the layer's did not."""
    reached = [e for e in reference.watcher.events if event.path in e.touched]
    twins = [e for e in reached if (e.path, e.op) == (event.path, event.op)] or reached
    size = max((e.peak for e in twins if math.isfinite(e.peak)), default=None)
    beyond = f"beyond {format.name}'s largest number, {format.largest:,.6g}"
    if size:
        beyond = f"{size:,.0f}, {beyond}" if size < 1e8 else f"{size:.3g}, {beyond}"
    tiny = reference.watcher.tiny_constants.get(event.path)
    if tiny and (size is None or event.op in _SINGULAR_AT_ZERO):
        kind = "constant_out_of_range"
        message = f"The constant {tiny:.3g} rounds to 0, and {event.op} then gives Inf or NaN."
    elif size is None and event.source == "activation":
        kind = "activation_underflow"
        message = (
            f"{event.op} gives Inf or NaN where float32 stays in range: its input has been rounded "
            "to 0, or onto another point where the op has no value."
        )
    elif event.source == "activation":
        kind = "activation_overflow"
        subject = "Its input" if event.op == "Cast" else event.op
        message = f"{subject} reaches {beyond}."
    else:
        kind = f"{event.source}_out_of_range"
        subjects = {
            "constant": f"A constant of {event.op}",
            "weight": "A weight",
            "input": "The input",
        }
        message = f"{subjects[event.source]} has a magnitude of {beyond}."
        if math.isnan(event.peak):
            message += " It becomes Inf, and the op then gives NaN, as 0 * Inf does."
    if hidden:
        message += " The layer's output is still finite, but wrong."
    return Finding(kind, event.path, event.op, message)


def precision_loss(path: str, error: float, format: formats.Format) -> Finding:
    message = (
        f"Nothing overflows, but the result is {error:.1%} off float32's from here on: "
        f"{format.name} has too few digits for it, or its values underflow."
    )
    return Finding("precision_loss", path, None, message)


def narrow_loss(op: str) -> Finding:
    message = (
        f"The loss is computed in 16 bits ({op}), where it overflows and small gradients vanish. "
        "Leave the loss object's `dtype` at float32, and cast the predictions in a custom loss."
    )
    return Finding("loss_in_16_bits", LOSS, op, message)


def rounded_ids(
    batch: Batch, carriers: list[str], format: formats.Format, *, blocking: bool
) -> Finding | None:
    for tensor in calls.floats_in(batch.x) if carriers else ():
        ids, rounded = (
            as_numpy(tensor),
            as_numpy(keras.ops.cast(tensor, format.name)).astype(np.float32),
        )
        wrong = (ids == np.round(ids)) & (rounded != ids)
        if wrong.any():
            message = (
                f"Ids travel as floats through {validation.listed(carriers)}, where {format.name} "
                f"turns {ids[wrong][0]:.0f} into {rounded[wrong][0]:.0f}. Feed them as integers, "
                "or use `kerasmp.convert`, which keeps those layers in float32."
            )
            return Finding("ids_rounded", carriers[-1], "Cast", message, blocking)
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


def gradient_overflows(path: str) -> Finding:
    message = "Its gradient is Inf or NaN at every loss scale tried, and finite in float32."
    return Finding("gradient_overflow", path, None, message)


def gradient_vanishes(path: str, left: float, scale: float) -> Finding:
    message = (
        f"Only {left:.0%} of its weights' gradient is left, even at a loss scale of {scale:g}."
    )
    return Finding("gradient_underflow", path, None, message)
