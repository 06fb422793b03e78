"""The end of a diagnosis: the cure to recommend, and the `convert` call that applies it."""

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
    """The arguments for `convert`."""

    policy: str
    keep_float32: list[str]


def recommend(
    search: Float32Search,
    pair: PairedRun,
    last: PairedRun,
    found: FindingList,
) -> tuple[Cure | None, list[str]]:
    """The cure, if there is one, and notes on it.

    `pair` is that of the first fault, and `last` that of the last training step.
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
    # For a mere aside, one case is enough.
    cases = [pair] if is_useful or last is pair else [pair, last]
    tries_bfloat16 = search.policy == "mixed_float16" and not hardware.lacks_bfloat16()
    other = _in_bfloat16(search, cases) if tries_bfloat16 else None
    if is_useful:
        notes += [f"mixed_bfloat16 needs no list: {_BFLOAT16}"] if other == [] else []
        return Cure(search.policy, search.entries()), notes
    if other is None:
        return None if search.failed else Cure("float32", []), notes
    message = f"The cure leaves nothing in float16, so only mixed_bfloat16 helps: {_BFLOAT16}"
    found.add(findings.Finding("needs_bfloat16", None, None, message))
    return Cure("mixed_bfloat16", other), []


def as_call(cure: Cure, *, needs_x: bool, is_pure: bool, casts_frozen: bool) -> str:
    """The flags keep the weights stored as they are, or as the user asked."""
    policy = cure.policy.removeprefix("mixed_") if is_pure else cure.policy
    keep = cure.keep_float32
    entries = "".join(f"    {json.dumps(entry, ensure_ascii=False)},\n" for entry in keep)
    arguments = f", keep_float32=[\n{entries}]" * bool(keep) + ", x=x" * needs_x
    arguments += ", cast_frozen=True" * (casts_frozen and policy.startswith("mixed_"))
    return f'kerasmp.convert(model, "{policy}"{arguments})'


def _in_bfloat16(search: Float32Search, pairs: list[PairedRun]) -> list[str] | None:
    """The `keep_float32` that bfloat16 needs, or None if it does not help."""
    other = search.for_policy("mixed_bfloat16")
    for pair in pairs:
        run = other.run(pair.case, unit_scale)
        if pair.for_format(formats.BFLOAT16).distance(run) > 1:
            return None
    other.finish(pairs[-1].case, unit_scale)
    return other.entries() if other.narrow_share()[0] or not other.keep else None
