"""Checks a model in the middle of its training, within the memory that its step takes anyway.

A check is two plain runs, one in float32 and one as the model trains. `PairedRun` says whether they
are close. Only if they are not does a full diagnosis follow. For a large model, 16-bit weights are
widened one layer at a time, and `portions.py` cuts the batch into pieces.

The caller must have entered the view of the model's step.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasmp._internal import formats
from kerasmp._keras import running
from kerasmp._keras.layer_tree import Layers, layer_paths
from kerasmp._keras.layers import is_graph
from kerasmp._keras.records import attach, attached
from kerasmp._keras.trainer import would_compile
from kerasmp.analysis.diagnosis import bad_data, cases, pipeline
from kerasmp.analysis.diagnosis.pipeline import Diagnosis
from kerasmp.analysis.diagnosis.recording.runs import Case, RecordedRun, RunMode, Runner, unit_scale
from kerasmp.analysis.diagnosis.run_differences import PairedRun
from kerasmp.backend import inspector, trainer
from kerasmp.backend.errors import attempting, catching
from kerasmp.plan import layer_plan, lint, recompute, weight_storage
from kerasmp.plan.layer_plan import LayerPlan, plan_of
from kerasmp.sandbox.batches import Batch
from kerasmp.sandbox.dataflow import Flow
from kerasmp.sandbox.sandbox import Sandbox, built_sandbox
from kerasmp.scalers.rules import DEFAULT_SCALE, MAX_SCALE, MIN_SCALE
from kerasmp.training.guard import written_weights
from kerasmp.training.guard.portions import Portions, is_quick, is_small, within_memory
from kerasmp.training.run import model_record

_TINY = 2.0**-120
# The first loss scale leaves this factor of room, since the next batches have other gradients.
_HEADROOM = 4


class CheckResult(NamedTuple):
    """Holds a check's distance from float32 in tolerances, and a loss scale if it has found one."""

    distance: float
    scale: float | None

    @property
    def is_off(self) -> bool:
        return self.distance > 1


@dataclasses.dataclass
class _Kept:
    """Keeps a compiled model's sandbox and its programs, for as long as `key` stays the same."""

    sandbox: Sandbox
    key: Any


def check(
    model: keras.Model,
    batch: Batch,
    turn: int = 0,
    *,
    whole_step: bool = False,
    scale: float | None = None,
) -> CheckResult:
    """Compares the model with float32 on one piece of a batch.

    Args:
        model: The model.
        batch: The batch.
        turn: Chooses the piece, so that successive checks see different rows.
        whole_step: Whether to compare the gradients as well as the forward pass.
        scale: The loss scale for the gradients. If it is None, the check looks for a suitable one.
    """

    def attempt(portions: Portions) -> CheckResult:
        piece = portions.pieces[turn % len(portions.pieces)]
        mode = _way_to_run(model)
        check_with = functools.partial(
            _check_piece, model, piece, portions, whole_step=whole_step, scale=scale
        )
        if mode == "kept program":
            # If the compiler refuses the model, the real step will show that.
            with attempting():
                return check_with(mode)
        return check_with("unwatched")

    return within_memory(model, batch, attempt)


def _check_piece(
    model: keras.Model,
    batch: Batch,
    portions: Portions,
    mode: RunMode,
    *,
    whole_step: bool,
    scale: float | None,
) -> CheckResult:
    """Runs one piece of a batch in float32 and under the plan, and returns how far they differ.

    With `whole_step`, the gradients are compared too, if there is room for them. If `scale` is then
    None, this also looks for a loss scale at which the gradients fit.
    """
    found = None
    # The reference's gradients would need float32 copies of all 16-bit weights at once.
    has_narrow = bool(weight_storage.narrow_weights(layer_paths(model)))
    needs_copies = (has_narrow or _is_quantized(model)) and not is_small(model, batch)
    has_room = portions.with_gradients and not needs_copies
    # A kept program takes the gradients even where they are not compared. That way the later checks
    # can reuse the programs of the first.
    gradients = has_room and (whole_step or (mode == "kept program" and not may_wait(model, batch)))
    with _runner(
        model,
        batch,
        gradients=gradients,
        is_check=True,
        recomputes=gradients and portions.recomputes,
    ) as runner:
        case = _training_case(runner, batch)
        run = None
        pair = PairedRun.with_reference(case, runner, unit_scale if gradients else None, mode=mode)
        if not pair.reference.finite:
            # If float32 fails too, only a check of the whole step on clean data asks for a
            # diagnosis.
            needs_diagnosis = whole_step and not bad_data.nonfinite_arrays(batch)
            return CheckResult(math.inf if needs_diagnosis else 0, None)
        with catching() as outcome:
            if whole_step and gradients and scale is None:
                found, run = _fitting_scale(runner, case, has_narrow, mode)
            else:
                scale_of = (lambda _: scale or 1.0) if gradients else None
                run = runner.run(case, runner.own, scale_of, mode)
        if outcome.error and mode == "kept program":
            raise outcome.error
        # The model has just run in float32, so an error under its own plan is the policy's fault.
        distance = math.inf
        if run and not outcome.error:
            # An overflow of the gradients is the scaler's to deal with.
            has_gradients = bool(run.gradients) and not run.first_bad_gradient
            distance = pair.distance(run, whole_step=whole_step and has_gradients)
    if whole_step and not has_room and scale is None and distance <= 1:
        # If this raises, the real step will raise too, and can be cured then.
        with (
            attempting(even_memory=True),
            _plain_runner(model, batch, recomputes=portions.recomputes) as runner,
        ):
            found = _fitting_scale(runner, case, has_narrow, mode)[0]
    return CheckResult(distance, found)


def may_wait(model: keras.Model, batch: Batch) -> bool:
    """Says whether the check of the model's gradients can wait until the first periodic check.

    In bfloat16, gradients have the range of float32 and need no loss scale. For a large model, to
    check them would take longer than everything else before the first step.
    """
    return not (is_quick(model, batch) or lint.trains_in(model, "float16"))


def overflows_at_any_scale(model: keras.Model, batch: Batch) -> bool:
    """Says whether the model has a gradient that is not finite even at a tiny loss scale."""

    def attempt(portions: Portions) -> bool:
        with _plain_runner(model, batch, recomputes=portions.recomputes) as runner:
            steps = (_training_case(runner, piece) for piece in portions.pieces)
            runs = (runner.run(c, runner.own, lambda _: _TINY, _way_to_run(model)) for c in steps)
            return portions.with_gradients and any(run.first_bad_gradient for run in runs)

    return within_memory(model, batch, attempt)


def writes_weights(model: keras.Model, batch: Batch) -> bool:
    """Says whether the model's own step can spoil a trainable weight while no optimizer acts."""

    def attempt(portions: Portions) -> bool:
        piece = portions.pieces[0]
        with _plain_runner(model, piece) as runner:
            runner.sandbox.prepare_step(piece)
            # The step runs op by op. Otherwise a function that the user has compiled would keep a
            # trace in which the optimizers are idle.
            with runner.sandbox.entered(), inspector.op_by_op():
                step = functools.partial(runner.sandbox.train, piece)
                return written_weights.are_written(model.trainable_weights, step)

    return within_memory(model, batch, attempt)


def loss_of(model: keras.Model, batch: Batch) -> float:
    """Returns the first loss that the model's step computes, or NaN if any loss is not finite."""

    def attempt(portions: Portions) -> float:
        with _plain_runner(model, batch) as runner:
            case = _training_case(runner, portions.pieces[0])
            losses = list(runner.run(case, runner.own, None, "unwatched").losses.values())
        return next(iter(losses), 0.0) if all(map(math.isfinite, losses)) else math.nan

    return within_memory(model, batch, attempt)


def headroom(model: keras.Model, batch: Batch) -> dict[str, float]:
    """Returns the powers of two that each 16-bit layer has left, from one watched forward pass."""

    def attempt(portions: Portions) -> dict[str, float]:
        with _plain_runner(model, batch) as runner:
            rows = portions.pieces[0] if runner.sandbox.has_own_step else portions.forward_pieces[0]
            run = runner.run(_training_case(runner, rows), runner.own)
        layers = {path for path, layer in runner.layers.items() if not is_graph(layer)}
        return {
            path: math.log2(runner.format.largest / peak)
            for path, peak in run.fullness.items()
            if path in layers and runner.own.is_narrow(path)
        }

    return within_memory(model, batch, attempt)


def diagnose(model: keras.Model, batch: Batch, *, compiles: bool = False) -> Diagnosis:
    """Diagnoses the model on one batch, in pieces that fit into memory.

    By default there is no compiled run, since the caller is about to take a real step.
    """
    sandbox = _sandbox(model, batch)
    policy = layer_plan.policy_of(model)

    def diagnosed(pieces: list[Batch], *, forward_only: bool) -> Diagnosis:
        found = pipeline.diagnose_batches(
            sandbox,
            policy,
            pieces[0],
            pieces,
            compiles=compiles,
            forward_only=forward_only,
            is_for_cure=True,
        )
        # Each finding counts its rows within one piece, but the user knows only the whole batch.
        for number, finding in enumerate(found.report.findings):
            start = sum(piece.size for piece in pieces[: finding.batch or 0])
            found.report.findings[number] = dataclasses.replace(
                finding,
                rows=tuple(start + row for row in finding.rows),
                batch=None if finding.batch is None else 0,
            )
        return found

    def attempt(portions: Portions) -> Diagnosis:
        is_large = not (is_small(model, batch) or sandbox.has_own_step)
        if is_large or not portions.with_gradients:
            found = diagnosed(portions.forward_pieces, forward_only=True)
            has_narrow = weight_storage.narrow_weights(layer_paths(model))
            if not found.report.ok or has_narrow or not portions.with_gradients:
                return found
        return diagnosed(portions.pieces, forward_only=False)

    return within_memory(model, batch, attempt)


def bad_arrays(model: keras.Model, batch: Batch) -> list[int]:
    """Returns the places of the arrays that make float32 fail.

    For a large model, only the forward pass is run to decide that.
    """
    with_gradients = is_small(model, batch)
    with _runner(model, batch, gradients=with_gradients, is_check=True) as runner:
        case = _training_case(runner, batch)
        case = case._replace(has_step=case.has_step and with_gradients)
        return bad_data.bad_arrays(batch, functools.partial(runner.fails_in_float32, case))


def _fitting_scale(
    runner: Runner, case: Case, has_narrow: bool, mode: RunMode
) -> tuple[float | None, RecordedRun | None]:
    """Looks for a loss scale at which the batch does not overflow, and returns it with its run.

    That is the default scale, unless the gradients overflow near it, or are far too small for it.
    The scale is None if none works. If the model `has_narrow` weights, their gradients must fit 16
    bits, although this run had float32 copies of them.
    """
    trial = DEFAULT_SCALE * _HEADROOM
    while trial >= MIN_SCALE:
        run = runner.run(case, runner.own, lambda _: trial, mode)  # noqa: B023
        if not (run.finite and run.stand_ins and run.stand_ins.scaling):
            return None, run
        peak = max((gradient.peak for gradient in run.gradients), default=0.0)
        if not (run.first_bad_gradient or (has_narrow and peak * trial > runner.format.largest)):
            # A scale above the default must leave the largest gradient room to grow a thousandfold.
            ample = 2.0 ** math.floor(math.log2(runner.format.largest / 1024 / peak)) if peak else 0
            is_tiny = trial > DEFAULT_SCALE and ample > DEFAULT_SCALE
            if is_tiny:
                return min(ample, MAX_SCALE), run
            return max(trial / _HEADROOM, MIN_SCALE), run
        trial /= 8
    return None, run


def _way_to_run(model: keras.Model) -> RunMode:
    return "kept program" if inspector.compiles_each_op and would_compile(model) else "unwatched"


@contextlib.contextmanager
def _runner(
    model: keras.Model,
    batch: Batch,
    *,
    gradients: bool,
    is_check: bool = False,
    recomputes: bool = False,
) -> Iterator[Runner]:
    """Yields a runner for the model with its weights in float32, as a reference run needs."""
    sandbox = _sandbox(model, batch, is_check=is_check)
    layers = layer_paths(model)
    format = formats.of_policy(layer_plan.policy_of(model))
    copied = gradients or sandbox.has_own_step
    layer_plan.require_convertible(layers)
    with (
        layer_plan.experimenting(layers, copied=copied, without_gradients=not copied) as own,
        np.errstate(all="ignore"),
        _recomputing(layers, own, is_wanted=recomputes) as plan,
    ):
        yield Runner(sandbox, layers, plan, format)


@contextlib.contextmanager
def _plain_runner(
    model: keras.Model, batch: Batch, *, recomputes: bool = False
) -> Iterator[Runner]:
    """Yields a runner for the model as it is, with its own weights."""
    sandbox = _sandbox(model, batch, is_check=True)
    layers = layer_paths(model)
    format = formats.of_policy(layer_plan.policy_of(model))
    with (
        layer_plan.trying_plans(layers),
        _recomputing(layers, plan_of(layers), is_wanted=recomputes) as plan,
    ):
        yield Runner(sandbox, layers, plan, format)


@contextlib.contextmanager
def _recomputing(layers: Layers, own: LayerPlan, *, is_wanted: bool) -> Iterator[LayerPlan]:
    """Yields the layers' plan, with their blocks recomputed if that is wanted.

    If the user has already chosen layers to recompute, that choice stays.
    """
    is_added = is_wanted and not any(setting.recomputed for setting in own.settings.values())
    if is_added:
        # A `ValueError` means that the model has no blocks.
        with contextlib.suppress(ValueError):
            own = recompute.plan_for(layers)
    with running.setting(running.RECOMPUTING_UNASKED, is_added):
        yield own


def _sandbox(model: keras.Model, batch: Batch, *, is_check: bool = False) -> Sandbox:
    """Returns a sandbox for the model. A check reuses the last one while the model is unchanged."""
    compilation = model_record(model).compilation
    layers = layer_paths(model)
    trains = [layer.trainable for layer in layers.values()], list(map(id, model.trainable_weights))
    kept = attached(compilation, _Kept)
    key = (plan_of(layers), trains)
    if is_check and kept and kept.key == key:
        sandbox = kept.sandbox
    else:
        sandbox = built_sandbox(model, batch)
        sandbox.is_exact = False
        sandbox.needs_outputs = not is_check
        if is_check:
            attach(compilation, _Kept(sandbox, key))
    # A model's own step may accumulate into the gradients that PyTorch has kept.
    if not sandbox.has_own_step:
        trainer.release_gradients(model)
    return sandbox


def _training_case(runner: Runner, batch: Batch) -> Case:
    if runner.sandbox.has_own_step:
        return cases.choose(runner.sandbox, Flow(), batch, runner.try_out)[0][-1]
    # Keras's own step is known to run on this batch, so there is nothing to try out.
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
