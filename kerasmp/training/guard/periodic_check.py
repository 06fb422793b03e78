"""Looks at a model in the middle of its training, within the memory that its step takes anyway.

A screening is two plain runs, in float32 and as the model is. If they differ, a third shows how far
mere rounding of the weights moves float32. Only a difference beyond that has the ops watched, and
only a fault is then diagnosed. For a large model, 16-bit weights are widened one layer at a time,
and whatever takes gradients gets a quarter of the rows.
"""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasmp._internal import formats
from kerasmp._keras.layer_tree import layer_paths
from kerasmp._keras.layers import is_graph, symbolic_inputs
from kerasmp._keras.records import attach, attached
from kerasmp._keras.trainer import would_compile
from kerasmp.analysis.diagnosis import bad_data, cases, stages, tolerances
from kerasmp.analysis.diagnosis.findings import Finding
from kerasmp.analysis.diagnosis.recording.runs import Case, How, Run, Runner, unit_scale
from kerasmp.analysis.diagnosis.run_differences import PairedRun
from kerasmp.analysis.diagnosis.stages import Diagnosis
from kerasmp.backend import inspector, trainer
from kerasmp.backend.failures import catching
from kerasmp.plan import layer_plan, lint, weight_storage
from kerasmp.plan.layer_plan import plan_of
from kerasmp.sandbox import batches
from kerasmp.sandbox.batches import Batch
from kerasmp.sandbox.dataflow import Flow
from kerasmp.sandbox.sandbox import Sandbox, built_sandbox
from kerasmp.scalers.rules import DEFAULT_SCALE, MAX_SCALE, MIN_SCALE
from kerasmp.training.run import model_record

_SMALL = 2**20  # In weights, and in bytes of a batch. Below it, memory is no concern.
_PIECES = 4
_MOVEMENTS_ALLOWED = 3
_TINY = 2.0**-120
_HEADROOM = 4  # For the first scale, since the next batches have other gradients.


class Screening(NamedTuple):
    """How far the model is from float32's, in tolerances, and a loss scale if it has found one."""

    distance: float
    scale: float | None

    @property
    def is_off(self) -> bool:
        return self.distance > 1


@dataclasses.dataclass
class _Kept:
    """A compiled model's sandbox, with its programs. It holds while the model stays as it is."""

    sandbox: Sandbox
    key: Any


class CheckResult(NamedTuple):
    """What one watched forward pass in training mode shows."""

    fault: Finding | None
    headroom: dict[str, float]  # Of each 16-bit layer, in powers of two, the fullest first.


def screen(
    model: keras.Model,
    batch: Batch,
    turn: int = 0,
    *,
    whole_step: bool = False,
    scale: float | None = None,
) -> Screening:
    """Screens the forward pass, on the rows that `turn` chooses. Or a `whole_step`, at that loss
    scale, or for None at one that it looks for."""
    pieces = _pieces(model, batch)
    piece, how = pieces[turn % len(pieces)], _way_to_run(model)
    if how == "kept program":
        with catching():  # What only the compiler refuses, the real step will show.
            return _screen(model, piece, how, whole_step, scale)
    return _screen(model, piece, "unwatched", whole_step, scale)


def _screen(
    model: keras.Model, batch: Batch, how: How, whole_step: bool, scale: float | None
) -> Screening:
    found = None
    # float32's gradients would need float32 copies of all 16-bit weights at once.
    has_narrow = bool(weight_storage.narrow_weights(layer_paths(model)))
    needs_copies = (has_narrow or _is_quantized(model)) and not _is_small(model, batch)
    # The first step's programs serve the later screenings too.
    gradients = (
        whole_step or (how == "kept program" and not may_wait(model, batch))
    ) and not needs_copies
    with _runner(model, batch, gradients=gradients, screens=True) as runner:
        case, run = _training_case(runner, batch), None
        exact = functools.partial(
            runner.run, case, runner.float32, unit_scale if gradients else None, how
        )
        if not (reference := exact()).finite:
            return Screening(math.inf if whole_step and not bad_data.suspects(batch) else 0, None)
        with catching() as outcome:
            if whole_step and gradients and scale is None:
                found, run = _fitting_scale(runner, case, has_narrow, how)
            else:
                run = runner.run(
                    case, runner.own, (lambda _: scale or 1.0) if gradients else None, how
                )
        if outcome.error and how == "kept program":
            raise outcome.error
        # What runs in float32 and raises as the model is, is the policy's fault.
        distance = math.inf
        if run and not outcome.error:
            distance = _distance(
                runner, case, run, reference, lambda: exact(shakes=True), whole_step
            )
    if whole_step and needs_copies and scale is None and distance <= 1:
        with catching(even_memory=True):  # Then the real step raises too, and can be cured.
            found = _fitting_scale(_plain_runner(model, batch), case, has_narrow, how)[0]
    return Screening(distance, found)


def may_wait(model: keras.Model, batch: Batch) -> bool:
    """Whether its gradients are first screened at a periodic check. In bfloat16 they have float32's
    range and need no scale, and a large model's would take longer than all else at the start."""
    return not (_is_small(model, batch) or lint.computes_in(model, "float16"))


def overflows_at_any_scale(model: keras.Model, batch: Batch) -> bool:
    """Whether the model as it is has a gradient that is not finite even at a tiny loss scale."""
    runner = _plain_runner(model, batch)
    steps = (_training_case(runner, piece) for piece in _pieces(model, batch))
    return any(
        runner.run(case, runner.own, lambda _: _TINY, _way_to_run(model)).first_bad_gradient
        for case in steps
    )


def loss_of(model: keras.Model, batch: Batch) -> float:
    """The first that its step computes, in training mode; NaN if any is not finite."""
    runner = _plain_runner(model, batch)
    case = _training_case(runner, _pieces(model, batch)[0])
    losses = list(runner.run(case, runner.own, None, "unwatched").losses.values())
    return next(iter(losses), 0.0) if all(map(math.isfinite, losses)) else math.nan


def check(model: keras.Model, batch: Batch) -> CheckResult:
    """Two watched runs in all, where the model is healthy."""
    with _runner(model, batch, gradients=False) as runner:
        case = _training_case(
            runner, _pieces(model, batch)[0] if runner.sandbox.has_own_step else batch
        )
        pair = PairedRun.with_reference(case, runner, None)
        run = runner.run(case, runner.own)
        is_off = pair.reference.finite and pair.distance(run, whole_step=False) > 1
        fault = pair.fault(run).finding if is_off else None
    narrow = {
        p for p, layer in runner.layers.items() if runner.own.is_narrow(p) and not is_graph(layer)
    }
    fullest = sorted(run.fullness.items(), key=lambda item: -item[1])
    return CheckResult(
        fault, {p: math.log2(runner.format.largest / peak) for p, peak in fullest if p in narrow}
    )


def examine(model: keras.Model, batch: Batch, *, compiles: bool = False) -> Diagnosis:
    """`diagnose`, by default without its compiled run: the caller is about to make a real one."""
    sandbox = _sandbox(model, batch)
    policy = layer_plan.policy_of(model)
    pieces = _pieces(model, batch)
    if not (_is_small(model, batch) or sandbox.has_own_step):
        found = stages.examine(
            sandbox, policy, batch, [batch], compiles=compiles, forward_only=True
        )
        if not found.report.ok or weight_storage.narrow_weights(layer_paths(model)):
            return found
    found = stages.examine(sandbox, policy, pieces[0], pieces, compiles=compiles)
    for number, finding in enumerate(found.report.findings):  # As rows of the whole batch.
        start = sum(piece.size for piece in pieces[: finding.batch or 0])
        rows = tuple(start + row for row in finding.rows)
        found.report.findings[number] = dataclasses.replace(
            finding, rows=rows, batch=finding.batch and 0
        )
    return found


def bad_arrays(model: keras.Model, batch: Batch) -> list[int]:
    """`bad_data.culprits`. For a large model, the forward pass decides."""
    with _runner(
        model, batch, gradients=(is_small := _is_small(model, batch)), screens=True
    ) as runner:
        case = _training_case(runner, batch)
        case = case._replace(has_step=case.has_step and is_small)
        return bad_data.culprits(
            batch,
            lambda b: (
                runner.run(
                    case._replace(batch=b), runner.float32, unit_scale, "unwatched"
                ).is_spoiled
            ),
        )


def _fitting_scale(
    runner: Runner, case: Case, has_narrow: bool, how: How
) -> tuple[float | None, Run | None]:
    """The default scale, unless the gradients overflow near it or are far too small for it. If the
    model `has_narrow` weights, their gradients must fit even where the run had float32 copies."""
    trial = DEFAULT_SCALE * _HEADROOM
    while trial >= MIN_SCALE:
        run = runner.run(case, runner.own, lambda _: trial, how)  # noqa: B023
        if not (run.finite and run.stand_ins and run.stand_ins.scaling):
            return None, run
        peak = max((gradient.peak for gradient in run.gradients), default=0.0)
        if not (run.first_bad_gradient or (has_narrow and peak * trial > runner.format.largest)):
            # Raised only as far as leaves the largest gradient a thousandfold room.
            ample = 2.0 ** math.floor(math.log2(runner.format.largest / 1024 / peak)) if peak else 0
            is_tiny = trial > DEFAULT_SCALE and ample > DEFAULT_SCALE
            return min(ample, MAX_SCALE) if is_tiny else max(trial / _HEADROOM, MIN_SCALE), run
        trial /= 8
    return None, run


def _distance(
    runner: Runner,
    case: Case,
    run: Run,
    reference: Run,
    shaken: Callable[[], Run],
    whole_step: bool,
) -> float:
    def gaps(run: Run) -> tolerances.Gaps:
        found = tolerances.of_forward_pass(run, reference, runner.format)
        # An overflow of the gradients is the scaler's to deal with.
        if whole_step and run.gradients and not run.first_bad_gradient:
            found |= tolerances.of_rest_of_step(run, reference, runner.format, case.batch.size)
        return found

    found = gaps(run)
    distance = max(gap.ratio for gap in found.values()) if run.finite else math.inf
    if not 1 < distance < math.inf:
        return distance
    # An untrained network with BatchNormalization amplifies any rounding, and trains all the same.
    # One number, such as the loss, may by chance have moved little: each kind moves as its worst.
    moved: dict[str, float] = collections.defaultdict(float)
    for (kind, _), gap in gaps(shaken()).items():
        moved[kind] = max(moved[kind], gap.ratio if gap.ratio < math.inf else 0)
    for kind in "loss", "metric":
        moved[kind] = max(moved[kind], moved["outputs"])
    return max(
        gap.ratio / (1 + _MOVEMENTS_ALLOWED * moved[kind]) for (kind, _), gap in found.items()
    )


def _way_to_run(model: keras.Model) -> How:
    return "kept program" if inspector.compiles_each_op and would_compile(model) else "unwatched"


@contextlib.contextmanager
def _runner(
    model: keras.Model, batch: Batch, *, gradients: bool, screens: bool = False
) -> Iterator[Runner]:
    sandbox, layers = _sandbox(model, batch, screens=screens), layer_paths(model)
    format = formats.of_policy(layer_plan.policy_of(model))
    copied = gradients or sandbox.has_own_step
    layer_plan.require_convertible(layers)
    with (
        layer_plan.experimenting(layers, copied=copied, without_gradients=not copied) as own,
        np.errstate(all="ignore"),
    ):
        yield Runner(sandbox, layers, own, format)


def _plain_runner(model: keras.Model, batch: Batch) -> Runner:
    """For the model as it is, with its own weights."""
    sandbox, layers = _sandbox(model, batch, screens=True), layer_paths(model)
    return Runner(sandbox, layers, plan_of(layers), formats.of_policy(layer_plan.policy_of(model)))


def _sandbox(model: keras.Model, batch: Batch, *, screens: bool = False) -> Sandbox:
    compilation, layers = model_record(model).compilation, layer_paths(model)
    trains = [layer.trainable for layer in layers.values()], list(map(id, model.trainable_weights))
    kept, key = attached(compilation, _Kept), (plan_of(layers), trains)
    if screens and kept and kept.key == key:
        sandbox = kept.sandbox
    else:
        sandbox = built_sandbox(model, batch)
        sandbox.is_exact, sandbox.needs_outputs = False, not screens
        if screens:
            attach(compilation, _Kept(sandbox, key))
    if not sandbox.has_own_step:  # Its own step may add to them.
        trainer.release_gradients(model)
    return sandbox


def _training_case(runner: Runner, batch: Batch) -> Case:
    if runner.sandbox.has_own_step:
        return cases.choose(runner.sandbox, Flow(), batch, runner.try_out)[0][-1]
    # Keras's own step runs on this batch, so there is nothing to try out.
    runner.sandbox.prepare_step(batch)
    return Case(
        batch,
        True,
        0,
        with_loss=True,
        has_step=bool(runner.sandbox.model.trainable_weights),
        needs_step=False,
    )


def _is_quantized(model: keras.Model) -> bool:
    return any(layer.quantization_mode for layer in layer_paths(model).values())


def _is_small(model: keras.Model, batch: Batch) -> bool:
    weights = sum(math.prod(weight.shape) for weight in model.weights)
    return max(weights, batches.bytes_in(batch.data)) < _SMALL


def _pieces(model: keras.Model, batch: Batch) -> list[Batch]:
    inputs = keras.tree.flatten(symbolic_inputs(model))
    is_fixed = any(tensor is not None and tensor.shape[0] for tensor in inputs)
    if _is_small(model, batch) or is_fixed or not batch.has_rows:
        return [batch]
    # A single row has no statistics, and some kernels fail on it where the real step does not.
    count = max(min(_PIECES, batch.size // 2), 1)
    return list(map(batch.rows, np.array_split(np.arange(batch.size), count)))
