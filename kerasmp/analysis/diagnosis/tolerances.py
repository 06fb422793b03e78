"""Measures how far a run's results are from float32's, and says how far they may be."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

import numpy as np

from kerasmp._internal import formats
from kerasmp.analysis.diagnosis.recording.runs import RecordedRun
from kerasmp.analysis.diagnosis.recording.statistics import relative_error


class Tolerances(NamedTuple):
    """Holds the relative errors that count as close.

    Rounding alone stays well below them.

    Attributes:
        outputs: For the outputs and the metrics.
        loss: For the losses.
        change: For a weight's gradient, and for what a layer adds to its state.
        negligible: The further error allowed in one gradient, as a share of the global norm.
    """

    outputs: float
    loss: float
    change: float
    negligible: float


_HALF = Tolerances(0.03, 0.01, 0.1, 0.01)
TOLERANCES = {"float16": _HALF, "float32": _HALF, "bfloat16": Tolerances(0.15, 0.05, 0.3, 0.05)}
# A loss or a metric below this size is allowed the absolute error of one of this size.
_NUMBER_FLOOR = 0.1
# However sensitive a model is, its loss may be worse by no more than this share. That holds from
# `_ENOUGH_ROWS` rows on. The mean of fewer rows scatters more, so the share grows with the root of
# the shortfall.
_WORSE_LOSS_SHARE = 0.05
_ENOUGH_ROWS = 64
# Rounding counts as the floor of a loss if rounding the weights adds this share to it on average.
_FLOOR_SHARE = 0.02
# Such a loss will fall further after its cure, so the cure must come much closer than usual.
_TOLERANCE_AT_A_FLOOR = 0.001
_MOVEMENTS_ALLOWED = 3
# Adam gives a gradient above this a full-sized update, however small its share of the norm is.
_ADAMS_EPSILON = 1e-7


class Gap(NamedTuple):
    """Holds an error, and the largest error that counts as close."""

    error: float
    allowed: float

    @property
    def ratio(self) -> float:
        return self.error / max(self.allowed, 1e-45) if self.error < math.inf else math.inf


# A gap's key is the kind of result, such as "loss", and its name or number.
Gaps = dict[tuple[str, object], Gap]
OUTPUTS = "outputs", 0
# A model's sensitivity never excuses these two kinds of gap.
WORSE_LOSS = "worse loss"
LOSS_FLOOR = "loss floor"


def of_forward_pass(
    run: RecordedRun, reference: RecordedRun, format: formats.Format, rows: int
) -> Gaps:
    allowed = TOLERANCES[format.name]
    expected = reference.outputs[: len(run.outputs)]
    error = relative_error(run.outputs, expected, format.largest)
    gaps: Gaps = {OUTPUTS: Gap(error, allowed.outputs)}
    for name in run.losses.keys() & reference.losses.keys():
        found = run.losses[name]
        exact = reference.losses[name]
        size = max(abs(exact), _NUMBER_FLOOR)
        gaps["loss", name] = Gap(abs(found - exact), allowed.loss * size)
        scatter = math.sqrt(_ENOUGH_ROWS / min(rows, _ENOUGH_ROWS))
        gaps[WORSE_LOSS, name] = Gap(max(found - exact, 0.0), _WORSE_LOSS_SHARE * scatter * size)
    return gaps | _of_state(run, reference, format)


def losses_at_a_floor(
    run: RecordedRun,
    reference: RecordedRun,
    format: formats.Format,
    perturbed_runs: Callable[[], list[RecordedRun]],
) -> set[str]:
    """Returns the names of the small losses that rounding keeps from falling further.

    `of_forward_pass` lets a loss near 0 be off by a fixed amount. But near the minimum of a squared
    error, rounding can be most of the loss that is left. Training then fits the rounded weights in
    place of the real ones. The sign of this is that rounding adds to the loss in both directions.

    `perturbed_runs` returns two float32 runs whose weights are perturbed in opposite directions. It
    is only called if a small loss differs.
    """
    found = set()
    for name in run.losses.keys() & reference.losses.keys():
        exact = reference.losses[name]
        differs = abs(run.losses[name] - exact) > TOLERANCES[format.name].loss * exact
        if 0 < exact < _NUMBER_FLOOR and differs:
            added = statistics.fmean(each.losses[name] for each in perturbed_runs()) - exact
            if added > _FLOOR_SHARE * exact:
                found.add(name)
    return found


def of_loss_floors(run: RecordedRun, reference: RecordedRun, names: Iterable[str]) -> Gaps:
    """Returns the gaps of the named losses, with the stricter tolerance for a loss at a floor."""
    gaps = Gaps()
    for name in filter(run.losses.__contains__, names):
        exact = reference.losses[name]
        gaps[LOSS_FLOOR, name] = Gap(abs(run.losses[name] - exact), _TOLERANCE_AT_A_FLOOR * exact)
    return gaps


def allowing_for(gaps: Gaps, movements: Gaps, strict: Container[str] = ()) -> Gaps:
    """Returns the gaps with room for how far another float32 run lies from the reference.

    A single number may by chance have moved little, so all gaps of one kind get the room of the one
    that moved most. The kinds in `strict` get no room.
    """
    moved: dict[str, float] = defaultdict(float)
    for (kind, _), gap in movements.items():
        moved[kind] = max(moved[kind], gap.ratio if gap.ratio < math.inf else 0)
    for kind in "loss", WORSE_LOSS, LOSS_FLOOR, "metric":
        moved[kind] = max(moved[kind], moved["loss"], moved["outputs"])

    def widened(kind: str, gap: Gap) -> Gap:
        factor = 1 if kind in strict else 1 + _MOVEMENTS_ALLOWED * moved[kind]
        return gap._replace(allowed=gap.allowed * factor)

    return {key: widened(key[0], gap) for key, gap in gaps.items()}


def of_rest_of_step(
    run: RecordedRun, reference: RecordedRun, format: formats.Format, rows: int
) -> Gaps:
    """Returns the gaps of the metrics and of each weight's gradient."""
    allowed = TOLERANCES[format.name]
    gaps = Gaps()
    for name, expected in reference.metrics.items():
        if math.isfinite(expected) and name in run.metrics:
            room = allowed.outputs * max(abs(expected), _NUMBER_FLOOR)
            # A share, such as an accuracy, jumps when a sample or two lie on a threshold.
            if 0 <= expected <= 1:
                room += 2 / rows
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


def _of_state(run: RecordedRun, reference: RecordedRun, format: formats.Format) -> Gaps:
    """Returns the gaps of what each layer wrote into its state.

    A layer's variables are judged together, since the true change of a moving mean may be zero.
    """
    squares: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
    for key, change in reference.state.items():
        if key in run.state and np.isfinite(change.sketch).all():
            # A variable that is read in float32 may still be off by the rounding of the layer's
            # input.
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
