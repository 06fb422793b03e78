"""Runs a diagnosis from start to end, for `diagnose`, `compare` and the guard.

- `float32_runs.py` makes a reference run of each batch.
- `policy_runs.py` runs the batch under the policy, and `run_differences.py` compares the two.
- `float32_search.py` searches for the layers to keep in float32.
- `compiled_run.py` confirms the result, and `recommendation.py` chooses the cure.
"""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import keras
import numpy as np

from kerasmp._internal import formats
from kerasmp._keras import views
from kerasmp._keras.layer_tree import layer_paths
from kerasmp._keras.trainer import would_compile
from kerasmp.analysis.diagnosis import compiled_run, recommendation
from kerasmp.analysis.diagnosis.existing_policy import ExistingPolicy
from kerasmp.analysis.diagnosis.findings import FindingList
from kerasmp.analysis.diagnosis.float32_runs import Float32Runs
from kerasmp.analysis.diagnosis.lost_updates import LostUpdates
from kerasmp.analysis.diagnosis.policy_runs import PolicyRuns
from kerasmp.analysis.diagnosis.recommendation import Cure
from kerasmp.analysis.diagnosis.recording.runs import Runner
from kerasmp.analysis.diagnosis.report import Report
from kerasmp.analysis.diagnosis.run_differences import PairedRun
from kerasmp.plan import layer_plan, narrowing, planner, weight_storage
from kerasmp.sandbox import tracing
from kerasmp.sandbox.batches import Batch
from kerasmp.sandbox.sandbox import Sandbox


class Diagnosis(NamedTuple):
    """Holds a report, its cure as arguments, and whether `convert` needs a batch to apply that."""

    report: Report
    cure: Cure | None
    needs_x: bool


def diagnose_batches(
    sandbox: Sandbox,
    policy: str,
    first: Batch,
    batches: Iterable[Batch],
    *,
    compiles: bool,
    forward_only: bool = False,
    is_for_cure: bool = False,
    show: Callable[[str], None] = lambda _: None,
) -> Diagnosis:
    """Diagnoses a model on some batches, and leaves the model as it was.

    Args:
        sandbox: The sandbox of the built model.
        policy: The name of the policy to diagnose.
        first: The first of the batches.
        batches: All the batches. They are read once.
        compiles: Whether a compiled run confirms the verdict, if `fit` would compile the step.
        forward_only: Whether to leave the gradients out. 16-bit weights are then widened one at a
            time, which takes less memory.
        is_for_cure: Whether the guard will apply the result, in place of `convert`. A layer that
            the user has made 16-bit then stays so, unless it is at fault.
        show: Receives the name of each phase, for a progress line.
    """
    model = sandbox.model
    layers = layer_paths(sandbox.model)
    found = FindingList()
    layer_plan.require_convertible(layers)
    lost = LostUpdates(model, layers)
    casts_frozen = weight_storage.has_narrow_frozen(layers)
    is_pure = formats.is_16_bit(policy)
    without_copies = forward_only and not sandbox.has_own_step
    is_for_step = views.is_in_view(model)
    if is_for_cure:
        extra_narrow = planner.narrow_by_choice(layers)
    elif is_pure or casts_frozen:
        extra_narrow = narrowing.tables(layers, frozen_only=not is_pure)
    else:
        extra_narrow = set()
    with (
        layer_plan.experimenting(
            layers, copied=not without_copies, without_gradients=without_copies
        ) as own,
        np.errstate(all="ignore"),
    ):
        runner = Runner(sandbox, layers, own, formats.of_policy(policy))
        existing = ExistingPolicy(runner)
        layer_plan.try_out(layers, runner.float32)
        # The model is traced as the planner will trace it, so that both arrive at the same plan.
        trace, needs_x = tracing.trace_as_planned(sandbox, layers, first, is_for_step=is_for_step)
        references = Float32Runs(
            runner, trace.flow, first, found, forward_only=forward_only, training_only=is_for_step
        )
        runs = PolicyRuns(runner, trace, existing, policy, extra_narrow, found)

        count = 0
        for count, batch in enumerate(batches, 1):
            show(f"batch {count}")
            for pair in references.of_batch(batch, count - 1):
                if policy != "float32":
                    runs.diagnose(pair)

        show("confirming")
        cure = None
        notes = list[str]()
        last = runs.last
        if last:
            found.move_to(None)
            found.extend(
                runs.scales.findings(references.layer_statistics, runs.wide()), curable=False
            )
            _find_lost_updates(lost, runner, last, found)
            cure, notes = _conclude(runner, runs, last, found, compiles=compiles)
            # `convert` makes such a model's weights 16-bit only if it can run the step.
            needs_x |= last.case.needs_step and (casts_frozen or is_pure)

    call = ""
    if cure:
        call = recommendation.as_call(
            cure, needs_x=needs_x, is_pure=is_pure, casts_frozen=casts_frozen
        )
    # A cure that moves the model to bfloat16 or float32 needs no loss scale for float16.
    leaves_format = cure is not None and cure.policy != formats.mixed_policy(policy)
    report = Report(
        model=model.name,
        policy=policy,
        findings=found.blocking_first(),
        first_nonfinite=found.first_nonfinite,
        keep_float32=[] if runs.search.failed else runs.search.entries(),
        loss_scale=None if leaves_format else runs.scales.recommended,
        layers=references.layer_statistics,
        notes=notes + references.notes,
        batches=count,
        cure=call,
        evidence="" if found.has_blocking else runs.evidence(),
        needs_convert=not existing.has_policy and policy != "float32",
    )
    return Diagnosis(report, cure, needs_x)


def _find_lost_updates(
    lost: LostUpdates, runner: Runner, last: PairedRun, found: FindingList
) -> None:
    found.extend(lost.of_weights(last.reference.gradients) + lost.of_statistics())
    if last.case.needs_step:
        layer_plan.try_out(runner.layers, runner.float32)
        written = functools.partial(narrowing.written_by_step, runner.sandbox, last.case.batch)
        found.extend(lost.of_written(written))


def _conclude(
    runner: Runner, runs: PolicyRuns, last: PairedRun, found: FindingList, *, compiles: bool
) -> tuple[Cure | None, list[str]]:
    model = runner.sandbox.model
    confirmation = []
    if not runs.search.failed:
        runs.search.finish(last.case, runs.scales.converted)
    if compiles and not found.has_error and isinstance(model, keras.Model) and would_compile(model):
        confirmation = compiled_run.confirm(runner, runs, last, found)
    cure, notes = recommendation.recommend(runs.search, runs.first_fault or last, last, found)
    return cure, notes + confirmation
