"""Looks at a model in the middle of its training, within the memory that its step takes anyway.

A screening is two plain runs, in float32 and as the model is. Only if they differ are the ops
watched, and only a fault is then diagnosed. For a large model, 16-bit weights are widened one layer
at a time, and whatever takes gradients gets a quarter of the rows.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import keras
import numpy as np

from kerasmp._internal import formats
from kerasmp._internal.keras_private.layers import is_graph, symbolic_inputs
from kerasmp.backend import trainer
from kerasmp.conversion import layer_plan, weight_storage
from kerasmp.diagnosis import bad_data, cases, stages, tolerances
from kerasmp.diagnosis.findings import Finding
from kerasmp.diagnosis.recording.runs import Case, Run, Runner, unit_scale
from kerasmp.diagnosis.run_differences import PairedRun
from kerasmp.diagnosis.stages import Diagnosis
from kerasmp.scalers.rules import DEFAULT_SCALE, MAX_SCALE, MIN_SCALE
from kerasmp.tracing import batches, layer_paths
from kerasmp.tracing.batches import Batch
from kerasmp.tracing.dataflow import Flow
from kerasmp.tracing.sandbox import Sandbox, built_sandbox

_SMALL = 2**20  # In weights, and in bytes of a batch. Below it, memory is no concern.
_PIECES = 4
_HEADROOM = 4  # For the first scale, since the next batches have other gradients.


class CheckResult(NamedTuple):
    """What one watched forward pass in training mode shows."""

    fault: Finding | None
    headroom: dict[str, float]  # Of each 16-bit layer, in powers of two, the fullest first.


def differs(model: keras.Model, batch: Batch, turn: int) -> bool:
    """Screens the forward pass. `turn` chooses the rows."""
    pieces = _pieces(model, batch)
    with _runner(model, batch, gradients=False, screens=True) as runner:
        case = _training_case(runner, pieces[turn % len(pieces)])
        return _is_off(runner, case, runner.run_unwatched(case, runner.float32, None), None)


def screen_first_step(
    model: keras.Model, batch: Batch, scale: float | None
) -> tuple[bool, float | None]:
    """Screens a whole step at that loss scale, or for None at one that it looks for.

    Returns:
        Whether the step differs from float32's, and the scale if one was looked for and found.
    """
    batch, found = _pieces(model, batch)[0], None
    # float32's gradients would need float32 copies of all 16-bit weights at once.
    has_narrow = bool(weight_storage.narrow_weights(layer_paths.of(model)))
    is_lean = (has_narrow or _is_quantized(model)) and not _is_small(model, batch)
    with _runner(model, batch, gradients=not is_lean, screens=True) as runner:
        case = _training_case(runner, batch)
        reference = runner.run_unwatched(case, runner.float32, None if is_lean else unit_scale)
        if not reference.finite:
            return not bad_data.suspects(batch), None
        if is_lean and _is_off(runner, case, reference, None):
            return True, None
        if not is_lean:
            with contextlib.suppress(Exception):  # `_is_off` runs it again.
                found, run = (None, None) if scale else _fitting_scale(runner, case, has_narrow)
                if run:
                    return not _is_close(runner, case, run, reference), found
            return _is_off(runner, case, reference, scale or 1.0), found
    if scale is None:  # The model as it is, with its own weights.
        layers = layer_paths.of(model)
        runner = Runner(runner.sandbox, layers, layer_plan.LayerPlan.of(layers), runner.format)
        with contextlib.suppress(Exception):  # Then the real step raises too, and can be cured.
            found = _fitting_scale(runner, case, has_narrow)[0]
    return False, found


def check(model: keras.Model, batch: Batch) -> CheckResult:
    """Two watched runs in all, where the model is healthy."""
    with _runner(model, batch, gradients=False) as runner:
        case = _training_case(
            runner, _pieces(model, batch)[0] if runner.sandbox.has_own_step else batch
        )
        pair = PairedRun.of(case, runner, None)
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
        if not found.report.ok or weight_storage.narrow_weights(layer_paths.of(model)):
            return found
    found = stages.examine(sandbox, policy, pieces[0], pieces, compiles=compiles)
    for number, finding in enumerate(found.report.findings):  # As rows of the whole batch.
        rows = tuple(row + (finding.batch or 0) * pieces[0].size for row in finding.rows)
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
        return bad_data.culprits(batch, lambda b: runner.fails_in_float32(case._replace(batch=b)))


def _fitting_scale(runner: Runner, case: Case, has_narrow: bool) -> tuple[float | None, Run | None]:
    """The default scale, unless the gradients overflow near it or are far too small for it. If the
    model `has_narrow` weights, their gradients must fit even where the run had float32 copies."""
    trial = DEFAULT_SCALE * _HEADROOM
    while trial >= MIN_SCALE:
        run = runner.run_unwatched(case, runner.own, lambda _: trial)  # noqa: B023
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


def _is_off(runner: Runner, case: Case, reference: Run, scale: float | None) -> bool:
    try:
        run = runner.run_unwatched(case, runner.own, None if scale is None else lambda _: scale)
    except Exception:  # It ran in float32, so this is the policy's fault.
        return True
    return reference.finite and not _is_close(runner, case, run, reference)


def _is_close(runner: Runner, case: Case, run: Run, reference: Run) -> bool:
    gaps = tolerances.of_forward_pass(run, reference, runner.format)
    if run.gradients and not run.first_bad_gradient:  # An overflow is the scaler's to deal with.
        gaps |= tolerances.of_rest_of_step(run, reference, runner.format, case.batch.size)
    return run.finite and all(gap.ratio <= 1 for gap in gaps.values())


@contextlib.contextmanager
def _runner(
    model: keras.Model, batch: Batch, *, gradients: bool, screens: bool = False
) -> Iterator[Runner]:
    sandbox, layers = _sandbox(model, batch), layer_paths.of(model)
    sandbox.needs_outputs = not screens
    format = formats.of_policy(layer_plan.policy_of(model))
    copied = gradients or sandbox.has_own_step
    layer_plan.require_convertible(layers)
    with (
        layer_plan.experimenting(layers, copied=copied, lean=not copied) as own,
        np.errstate(all="ignore"),
    ):
        yield Runner(sandbox, layers, own, format)


def _sandbox(model: keras.Model, batch: Batch) -> Sandbox:
    sandbox = built_sandbox(model, batch)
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
    return any(layer.quantization_mode for layer in layer_paths.of(model).values())


def _is_small(model: keras.Model, batch: Batch) -> bool:
    weights = sum(math.prod(weight.shape) for weight in model.weights)
    return max(weights, batches.bytes_in(batch.data)) < _SMALL


def _pieces(model: keras.Model, batch: Batch) -> list[Batch]:
    inputs = keras.tree.flatten(symbolic_inputs(model))
    is_fixed = any(tensor is not None and tensor.shape[0] for tensor in inputs)
    if _is_small(model, batch) or is_fixed or not batch.has_rows:
        return [batch]
    rows, size = np.arange(batch.size), math.ceil(batch.size / _PIECES)
    return [batch.rows(rows[start : start + size]) for start in range(0, batch.size, size)]
