"""How far each thing that a run produces is from float32's, and how far it may be."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from kerasmp._internal import formats
from kerasmp.analysis.diagnosis.recording.runs import Run
from kerasmp.analysis.diagnosis.recording.statistics import relative_error


class Tolerances(NamedTuple):
    """Relative errors. Rounding alone stays well below them."""

    outputs: float
    loss: float
    change: float  # Of a weight's gradient, and of what a layer adds to its state.
    negligible: float  # An error in one gradient, as a share of the global norm.


_HALF = Tolerances(0.03, 0.01, 0.1, 0.01)
TOLERANCES = {"float16": _HALF, "float32": _HALF, "bfloat16": Tolerances(0.15, 0.05, 0.3, 0.05)}
_NUMBER_FLOOR = 0.1  # A loss or a metric near 0 is held to the tolerance of one of this size.
_ADAMS_EPSILON = 1e-7  # Adam moves a weight by a gradient above this, however small its share.


class Gap(NamedTuple):
    """An error, and the largest that counts as close."""

    error: float
    allowed: float

    @property
    def ratio(self) -> float:
        return self.error / max(self.allowed, 1e-45) if self.error < math.inf else math.inf


# By the kind of thing, and its name or number.
Gaps = dict[tuple[str, object], Gap]
OUTPUTS = "outputs", 0


def of_forward_pass(run: Run, reference: Run, format: formats.Format) -> Gaps:
    allowed = TOLERANCES[format.name]
    expected = reference.outputs[: len(run.outputs)]
    error = relative_error(run.outputs, expected, format.largest)
    gaps: Gaps = {OUTPUTS: Gap(error, allowed.outputs)}
    for name in run.losses.keys() & reference.losses.keys():
        room = allowed.loss * max(abs(reference.losses[name]), _NUMBER_FLOOR)
        gaps["loss", name] = Gap(abs(run.losses[name] - reference.losses[name]), room)
    return gaps | _of_state(run, reference, format)


def of_rest_of_step(run: Run, reference: Run, format: formats.Format, rows: int) -> Gaps:
    allowed, gaps = TOLERANCES[format.name], Gaps()
    for name, expected in reference.metrics.items():
        if math.isfinite(expected) and name in run.metrics:
            room = allowed.outputs * max(abs(expected), _NUMBER_FLOOR)
            # A share, such as an accuracy, jumps when a sample or two lie on a threshold.
            room += 2 / rows if 0 <= expected <= 1 else 0
            gaps["metric", name] = Gap(abs(run.metrics[name] - expected), room)
    squares: dict[int, float] = defaultdict(float)
    for grad in reference.gradients:
        squares[grad.update] += _norm(grad.sketch) ** 2
    for number, (found, grad) in enumerate(zip(run.gradients, reference.gradients, strict=False)):
        norm = _norm(grad.sketch)
        room = allowed.change * norm + allowed.negligible * math.sqrt(squares[grad.update])
        if _norm(found.sketch) < norm / 2 and norm > _ADAMS_EPSILON * math.sqrt(grad.size):
            room = min(room, norm / 2)
        gaps["gradient", number] = Gap(_norm(found.sketch - grad.sketch), room)
    return gaps


def _of_state(run: Run, reference: Run, format: formats.Format) -> Gaps:
    """A layer's variables are judged together: a moving mean's true change may be zero."""
    squares: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
    for key, change in reference.state.items():
        if key in run.state and np.isfinite(change.sketch).all():
            # What is read in float32 is off by no more than the rounding of the layer's input.
            floor = change.size * (1e-6 if change.is_autocast else format.epsilon / 10)
            error = _norm(run.state[key].sketch - change.sketch)
            squares[change.path] += np.square([error, _norm(change.sketch), floor])
    gaps = Gaps()
    for path, (error, change, floor) in ((p, np.sqrt(s)) for p, s in squares.items()):
        room = TOLERANCES[format.name].change * change + floor
        gaps["state", path] = Gap(error, room)
    return gaps


def _norm(values: np.ndarray) -> float:
    return float(np.linalg.norm(values))
