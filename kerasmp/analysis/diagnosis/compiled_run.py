"""Confirms a diagnosis with a run that is compiled as in `fit`, and cures what fails only there."""

from kerasmp.analysis.diagnosis import findings
from kerasmp.analysis.diagnosis.findings import FindingList
from kerasmp.analysis.diagnosis.policy_runs import PolicyRuns
from kerasmp.analysis.diagnosis.recording.runs import Runner, ScaleOf
from kerasmp.analysis.diagnosis.run_differences import PairedRun
from kerasmp.backend import inspector
from kerasmp.backend.errors import catching
from kerasmp.plan.layer_plan import LayerPlan

_NOT_CLOSE = "it is not."
_CLOSE_IF_COMPILED = (
    "Compiled, as `fit` runs it, the model is close to float32 on the batch that failed first. "
    "The fault shows op by op, as in a plain call; a compiler may skip a rounding."
)


def confirm(runner: Runner, runs: PolicyRuns, last: PairedRun, found: FindingList) -> list[str]:
    """Runs the model compiled, extends the cure if it must, and returns notes for the report.

    The verdict is about the model without the cure, so that is what runs first.
    """
    search = runs.search
    scales = runs.scales
    has_fault = runs.first_fault is not None

    def fault_with(keep: set[str]) -> str | None:
        return _fault(runner, last, search.plan_with(keep), scales.converted)

    if runs.existing.has_policy:
        plan = runner.own
        scale_of = scales.as_it_is
    else:
        plan = search.plan_with(set())
        scale_of = scales.converted
    # To confirm a fault in the forward pass, only that is compiled, which is much faster.
    steps = runs.fails_in_step or not has_fault
    fault = _fault(runner, runs.first_fault or last, plan, scale_of if steps else None)
    if fault is None:
        return []
    if not fault:
        return [_CLOSE_IF_COMPILED] if has_fault else []
    if has_fault and (fault == _NOT_CLOSE or search.failed or not fault_with(search.keep)):
        return []
    in_float32 = _fault(runner, last, runner.float32, scales.converted)
    if in_float32:
        return [f"No compiled run confirms this: in float32 too, {in_float32}"]
    needed = search.keep_what_it_takes(lambda keep: not fault_with(keep))
    found.add(findings.compiled_differs(fault, needed))
    return []


def _fault(
    runner: Runner, pair: PairedRun, plan: LayerPlan, scale_of: ScaleOf | None
) -> str | None:
    """Describes what is wrong with the compiled run, or returns "" if nothing is.

    It returns None if there is no telling. That happens if the run is finite, but its random draws
    are not those of the reference run.
    """
    with catching() as outcome:
        run = runner.run(pair.case, plan, scale_of, "compiled")
    # The error may be the compiler's, or come from the user's code.
    if outcome.error:
        return findings.raises(outcome.error)
    if inspector.compiles_same_draws or not pair.depends_on_draws():
        return "" if pair.distance(run) <= 1 else _NOT_CLOSE
    return None if run.finite and not run.first_bad_gradient else _NOT_CLOSE
