"""Writes a `LayerPlan` as JSON, and merges such a saved plan into a model's present one."""

from typing import Any

import keras

from kerasmp._internal import formats
from kerasmp._keras import quantized
from kerasmp._keras.layer_tree import ROOT
from kerasmp._keras.layers import computing_in_float32
from kerasmp._keras.views import NO_GAIN
from kerasmp.plan.float32_rules import KEPT
from kerasmp.plan.layer_plan import LayerPlan, LayerSetting

# A saved plan has one entry for each layer, by its path.
SavedPlan = dict[str, dict[str, Any]]
# This maps the fields of a setting to their keys in a file, which must never change. An entry also
# has the keys `policy`, `compute_dtype`, `stored` and `narrow_tensors`.
_KEYS = {
    "reason": "reason",
    "logits_dtype": "logits_dtype",
    "is_tied": "is_tied",
    "widens_result": "widens_result",
    "result_dtype": "result_dtype",
    "recomputed": "recomputed",
    "chunk_rows": "chunk_rows",
    "is_chunked_head": "is_chunked_head",
    "is_factored": "is_lean",
    "cured_from": "cured_from",
}
_NOT_IN_EVERY_FILE = {"cured_from": None, "result_dtype": None}

_SAVINGS = "recomputed", "chunk_rows", "is_chunked_head", "is_factored"


def to_json(plan: LayerPlan) -> SavedPlan:
    return {
        path: {
            "policy": quantized.plain_name(own.policy),
            "compute_dtype": own.policy.compute_dtype,
            "stored": own.stored,
            "narrow_tensors": own.narrow_tensors,
            **{key: getattr(own, field) for field, key in _KEYS.items()},
        }
        for path, own in plan.settings.items()
    }


def whole(plan: LayerPlan, record: SavedPlan) -> LayerPlan:
    """Returns a plan with the saved setting in each layer whose weights match the saved ones.

    Layers are matched by their position if there are equally many, as Keras matches weights. Their
    names would not do, since Keras numbers them anew each time that a model is built.
    """
    if len(plan.settings) == len(record):
        record = dict(zip(plan.settings, record.values(), strict=True))

    def change(path: str, own: LayerSetting) -> LayerSetting:
        saved = record.get(path, {})
        is_same = list(map(formats.is_float, own.stored)) == list(
            map(formats.is_float, saved.get("stored", ()))
        )
        # Keras itself saves and restores a map of policies.
        is_map = hasattr(own.policy, "default_policy")
        return (
            _setting(_NOT_IN_EVERY_FILE | saved, own) if saved and is_same and not is_map else own
        )

    return plan.changing(change)


def precision(plan: LayerPlan, record: SavedPlan) -> LayerPlan:
    """Returns what `whole` does, but keeps the model's present ways of saving memory."""
    return whole(plan, record).changing(
        lambda path, own: own._replace(
            **{name: getattr(plan.settings[path], name) for name in _SAVINGS}
        )
    )


def with_cure(plan: LayerPlan, record: SavedPlan) -> LayerPlan:
    """Returns a plan that takes over only the saved float32 layers, and makes no weight 16-bit."""
    saved = precision(plan, record)
    # A cured layer's result may be too large for 16 bits. So with a cure, the layers that the
    # planner has left float32 after it must be taken over as well.
    has_cure = KEPT in saved.reasons.values()

    def change(path: str, own: LayerSetting) -> LayerSetting:
        theirs = saved.settings[path]
        has_16_bits = plan.is_narrow(path) or any(map(formats.is_16_bit, own.stored))
        narrows = any(
            formats.is_16_bit(new) and new != old
            for old, new in zip(own.stored, theirs.stored, strict=True)
        )
        has_reason = theirs.reason and (has_cure or theirs.reason != NO_GAIN)
        if has_16_bits and has_reason and not (saved.is_narrow(path) or narrows):
            return theirs
        return own._replace(
            cured_from=theirs.cured_from or own.cured_from,
            result_dtype=(theirs.result_dtype if has_cure else None) or own.result_dtype,
        )

    return plan.changing(change)


def cured_from(record: SavedPlan) -> str:
    """Returns the policy that the saved model had before its cure, or "" if it was not cured."""
    return record[ROOT].get("cured_from") or ""


def without_bfloat16(record: SavedPlan) -> SavedPlan:
    """Returns the saved plan with float32 in the place of bfloat16."""

    def widened(value: Any) -> Any:
        return "float32" if value in ("bfloat16", "mixed_bfloat16") else value

    return keras.tree.map_structure(widened, record)


def _setting(saved: dict[str, Any], own: LayerSetting) -> LayerSetting:
    policy = quantized.policy_like(own.policy, saved["policy"])
    if saved["compute_dtype"] != policy.compute_dtype:
        policy = computing_in_float32(policy)
    return own._replace(
        **{field: saved[key] for field, key in _KEYS.items()},
        policy=policy,
        stored=tuple(saved["stored"]),
        narrow_tensors=tuple(map(tuple, saved["narrow_tensors"])),
    )
