"""Ends a diagnosis by choosing the cure, and by writing the `convert` call that applies it."""

import json
from typing import NamedTuple

from kerasmp._internal import formats
from kerasmp.analysis.diagnosis import findings
from kerasmp.analysis.diagnosis.findings import FindingList
from kerasmp.analysis.diagnosis.float32_search import Float32Search
from kerasmp.analysis.diagnosis.recording.runs import unit_scale
from kerasmp.analysis.diagnosis.run_differences import PairedRun
from kerasmp.backend import hardware

_BFLOAT16 = "it has float32's range, and was close on the batch that failed first."


class Cure(NamedTuple):
    """Holds the arguments with which `convert` cures a model."""

    policy: str
    keep_float32: list[str]


def recommend(
    search: Float32Search,
    pair: PairedRun,
    last: PairedRun,
    found: FindingList,
) -> tuple[Cure | None, list[str]]:
    """Returns the cure, or None if there is none, and notes on it.

    `pair` is the case of the first fault, and `last` is the last case of the diagnosis.
    """
    if not found.has_curable:
        return None, []
    if not (search.keep or search.failed):
        return Cure(search.policy, []), []
    run = search.run(pair.case)
    reference = pair.reference
    narrow, weighted = search.narrow_share()
    notes = ["No choice of float32 layers cures it."]
    if not search.failed:
        losses = [
            f"the loss is {loss:.4g} (float32: {reference.losses[name]:.4g}), and "
            for name, loss in run.losses.items()
        ]
        notes = [
            f"Checked by a run: {''.join(losses[:1])}{narrow} of the {weighted} layers with "
            f"weights still compute in {search.policy.removeprefix('mixed_')}."
        ]
    is_useful = bool(narrow) and not search.failed
    # If float16 is still useful, bfloat16 only gets a remark, and one case is enough for that.
    cases = [pair] if is_useful or last is pair else [pair, last]
    tries_bfloat16 = search.policy == "mixed_float16" and not hardware.lacks_bfloat16()
    other = _in_bfloat16(search, cases) if tries_bfloat16 else None
    if is_useful:
        if other == []:
            notes.append(f"mixed_bfloat16 needs no list: {_BFLOAT16}")
        return Cure(search.policy, search.entries()), notes
    if other is None:
        return None if search.failed else Cure("float32", []), notes
    message = f"The cure leaves nothing in float16, so only mixed_bfloat16 helps: {_BFLOAT16}"
    found.add(findings.Finding("needs_bfloat16", None, None, message))
    return Cure("mixed_bfloat16", other), []


def as_call(cure: Cure, *, needs_x: bool, is_pure: bool, casts_frozen: bool) -> str:
    """Returns the source code of the `convert` call that applies a cure.

    `is_pure` and `casts_frozen` keep the weights in the dtypes that the user has chosen.
    """
    policy = cure.policy.removeprefix("mixed_") if is_pure else cure.policy
    arguments = ["model", f'"{policy}"']
    if cure.keep_float32:
        lines = (f"    {json.dumps(entry, ensure_ascii=False)},\n" for entry in cure.keep_float32)
        arguments.append(f"keep_float32=[\n{''.join(lines)}]")
    if needs_x:
        arguments.append("x=x")
    if casts_frozen and policy.startswith("mixed_"):
        arguments.append("cast_frozen=True")
    return f"kerasmp.convert({', '.join(arguments)})"


def _in_bfloat16(search: Float32Search, pairs: list[PairedRun]) -> list[str] | None:
    """Returns the `keep_float32` that bfloat16 needs, or None if bfloat16 does not help."""
    other = search.for_policy("mixed_bfloat16")
    for pair in pairs:
        run = other.run(pair.case, unit_scale)
        if pair.for_format(formats.BFLOAT16).distance(run) > 1:
            return None
    other.finish(pairs[-1].case, unit_scale)
    return other.entries() if other.narrow_share()[0] or not other.keep else None
