"""Plans a model's training step: a draft at `compile`, and the final plan at the first batch."""

from collections.abc import Callable
from typing import Any

import keras

from kerasmp._internal import formats
from kerasmp._keras.layer_tree import ROOT, Layers, layer_paths
from kerasmp.backend import hardware
from kerasmp.plan import planner, raw_inputs, saved_plan, step_plan
from kerasmp.plan.float32_rules import KEPT, Reasons
from kerasmp.plan.layer_plan import LayerSetting, plan_of
from kerasmp.plan.step_plan import Origin
from kerasmp.sandbox.batches import Batch
from kerasmp.sandbox.sandbox import built_sandbox


def draft(model: keras.Layer, asked: str, batch: Batch | None) -> None:
    """Plans the step without looking at any values. It keeps the cure of the plan that it replaces.

    Raises:
        NeedsBatchError: If the model cannot be called without a batch, and there is none.
    """
    _plan(model, asked, batch, {}, is_settled=False)


def settle(
    model: keras.Layer, asked: str, batch: Batch, agree: Callable[[set[str]], set[str]]
) -> None:
    """Finishes the plan at the first batch, which shows what the raw inputs are like.

    `agree` joins this process's layers at risk with those of the other processes.
    """
    origin = step_plan.origin_of(model)
    if origin and origin.is_settled:
        return
    if origin is None or origin.readers is None:
        origin = _plan(model, asked, batch, {}, is_settled=False)
    layers = layer_paths(model)
    plan = step_plan.training_plan(layers)
    policy = step_plan.training_policy(model)
    found = agree(raw_inputs.at_risk(origin.readers or {}, batch.x, policy))
    if any(map(plan.is_narrow, found)):
        _plan(model, asked, batch, dict.fromkeys(found, raw_inputs.REASON), is_settled=True)
    else:
        step_plan.give(layers, plan, Origin(asked, is_settled=True))


def start_again(model: keras.Layer, asked: str | None) -> None:
    """Resets the step's plan after `compile`.

    If the same policy is asked for again, the plan is kept for its cure. Otherwise it is dropped.
    """
    origin = step_plan.origin_of(model)
    if origin and origin.asked == asked:
        layers = layer_paths(model)
        step_plan.give(layers, step_plan.training_plan(layers), Origin(asked, is_settled=False))
    else:
        step_plan.drop(model)


def to_json(model: keras.Layer) -> dict[str, Any] | None:
    """Returns the saved form of the step's plan, or None if the step has none of its own."""
    origin = step_plan.origin_of(model)
    if origin is None:
        return None
    return {
        "policy": step_plan.training_policy(model),
        "layers": saved_plan.to_json(step_plan.training_plan(layer_paths(model))),
        "is_settled": origin.is_settled,
    }


def take_over(layers: Layers, asked: str, record: saved_plan.SavedPlan, *, is_whole: bool) -> bool:
    """Gives the step a saved plan, and says whether the step now computes differently.

    If `is_whole` is False, the saved plan was made for layers that were 16-bit themselves, or
    before any batch was seen. The next batch then replaces it, and keeps only its cure.
    """
    if saved_plan.cured_from(record) and asked != "mixed_bfloat16" and not hardware.has_bfloat16():
        record = saved_plan.without_bfloat16(record)

    def mixed(_: str, setting: LayerSetting) -> LayerSetting:
        name = formats.mixed_policy(setting.policy.compute_dtype)
        return setting.under(name, setting.reason)

    plan = saved_plan.precision(plan_of(layers), record).changing(mixed)
    return step_plan.give(layers, plan, Origin(asked, is_settled=is_whole))


def _plan(
    model: keras.Layer, asked: str, batch: Batch | None, kept: Reasons, *, is_settled: bool
) -> Origin:
    sandbox = built_sandbox(model, batch)
    layers = layer_paths(model)
    policy = asked
    cured_from = None
    if step_plan.origin_of(model):
        former = step_plan.training_plan(layers)
        kept = kept | {path: KEPT for path, reason in former.reasons.items() if reason == KEPT}
        cured_from = former.settings[ROOT].cured_from
        policy = step_plan.training_policy(model) if cured_from else asked
    plan, readers = planner.for_step(sandbox, policy, kept, batch)
    origin = Origin(asked, is_settled, readers)
    step_plan.give(layers, plan.cured(cured_from), origin)
    return origin
