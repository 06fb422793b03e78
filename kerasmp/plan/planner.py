"""Makes the `LayerPlan` for a policy. It runs the model to do so, and leaves it as it was."""

import collections
import warnings
from collections.abc import Iterable
from typing import Any

import keras

from kerasmp._internal import formats, tables, validation
from kerasmp._internal.interrupts import uninterrupted
from kerasmp._keras import layer_tree
from kerasmp._keras.interception import has_own
from kerasmp._keras.layer_tree import Layers, layer_paths
from kerasmp._keras.layers import own_weights
from kerasmp.plan import (
    dtype_mismatches,
    float32_rules,
    layer_plan,
    model_optimizers,
    narrowing,
    weight_storage,
)
from kerasmp.plan.layer_plan import LayerPlan, plan_of
from kerasmp.policy import Policy
from kerasmp.sandbox import probes
from kerasmp.sandbox.batches import Batch
from kerasmp.sandbox.dataflow import Flow
from kerasmp.sandbox.probes import Survey
from kerasmp.sandbox.sandbox import Sandbox, built_sandbox


def for_policy(
    sandbox: Sandbox, policy: str, keep_float32: Any, batch: Batch | None, *, cast_frozen: bool
) -> tuple[LayerPlan, Survey | None]:
    """The plan that `convert` applies, and the survey behind it. float32 needs none."""
    layers, is_pure = layer_paths(sandbox.model), formats.is_16_bit(policy)
    layer_plan.require_convertible(layers)
    kept, narrows = layer_tree.matching(layers, keep_float32), is_pure or cast_frozen
    already = set(map(id, weight_storage.narrow_weights(layers)))
    # A model's own step needs its weights' gradients.
    copied = sandbox.has_own_step and policy != "float32"
    with layer_plan.experimenting(layers, copied=copied, without_gradients=narrows) as own:
        # So that the result is the same whether or not `compile` or a cure came first.
        own = own.changing(lambda _, x: x._replace(widens_result=False, cured_from=None))
        if policy == "float32":
            return own.float32(), None
        layer_plan.apply(layers, own.float32())
        survey = probes.survey(sandbox, layers, batch)
        if narrows:
            own = own.tying(narrowing.tied_embeddings(layers, survey.flow, frozen_only=not is_pure))
        plan = runnable(layers, own, formats.mixed_policy(policy), survey, kept)
        chosen = narrowing.choose(layers, survey.probes, frozen_only=not is_pure) if narrows else []
        if sandbox.has_own_step and chosen and not (batch and survey.step):
            _warn_of_unseen_step(sandbox.model.name)
            chosen = [pair for pair in chosen if id(pair[0]) in already]
        elif batch:
            chosen = _unwritten(sandbox, batch, chosen)
    plan = plan.storing(layers, {id(weight): dtype for weight, dtype in chosen})
    return narrowing.pure(layers, plan) if is_pure else plan, survey


def for_cure(sandbox: Sandbox, policy: str, keep_float32: Any, batch: Batch) -> LayerPlan:
    """The same in the middle of `fit`. It makes no weight 16-bit, so it can be undone exactly."""
    layers = layer_paths(sandbox.model)
    kept = layer_tree.matching(layers, keep_float32)
    is_pure = formats.is_16_bit(layer_plan.policy_of(sandbox.model))
    stored = {id(weight): weight.dtype for weight in weight_storage.narrow_weights(layers)}
    with layer_plan.experimenting(
        layers, copied=sandbox.has_own_step, without_gradients=True
    ) as own:
        layer_plan.apply(layers, own.float32())
        survey = probes.survey_as_without_x(sandbox, layers, batch)[0]
        plan = runnable(layers, own, policy, survey, kept)
        chosen = _unwritten(sandbox, batch, narrowing.still_fitting(layers, stored))
    plan = plan.storing(layers, {id(weight): dtype for weight, dtype in chosen})
    return narrowing.pure(layers, plan) if is_pure else plan


def by_rules(
    layers: Layers, own: LayerPlan, policy: str, flow: Flow, kept: Iterable[str]
) -> LayerPlan:
    """A mixed policy in all layers but the `kept` ones and those that `float32_rules` names."""
    return own.mixed(
        policy, float32_rules.float32_layers(layers, flow, kept, own.with_float32_results)
    )


def runnable(
    layers: Layers, own: LayerPlan, policy: str, survey: Survey, kept: Iterable[str]
) -> LayerPlan:
    """`by_rules`, and with float32 in what then fails to run. The layers are left with it."""
    plan = by_rules(layers, own, policy, survey.flow, kept)
    return dtype_mismatches.resolve(layers, plan, survey.flow, survey.probes)[0]


def _unwritten(
    sandbox: Sandbox, batch: Batch, chosen: weight_storage.Dtypes
) -> weight_storage.Dtypes:
    """Those that the model's own step does not write: a moving average would stall in 16 bits."""
    if not (sandbox.has_own_step and chosen):
        return chosen
    sandbox.prepare_step(batch)
    written = narrowing.written_by_step(sandbox, batch, [weight for weight, _ in chosen])
    return [pair for pair in chosen if id(pair[0]) not in written]


def _warn_of_unseen_step(model: str) -> None:
    warnings.warn(
        f"No weight of {model!r} was made 16-bit, since its own `train_step` may write some, as "
        "it does a moving average. Let `convert` run that step: pass `x`, or a dataset if the "
        "step needs targets.",
        stacklevel=5,
    )


def give_policy(
    model: keras.Layer,
    policy: Policy,
    keep_float32: Any,
    batch: Batch | None,
    *,
    wrapper: type,
    cast_frozen: bool,
    lasting: bool,
) -> None:
    """Makes the plan, applies it, and puts the optimizers in that `wrapper`."""
    sandbox = built_sandbox(model, batch)
    plan, survey = for_policy(sandbox, policy.name, keep_float32, batch, cast_frozen=cast_frozen)
    with uninterrupted():
        layer_plan.apply(layer_paths(model), plan, lasting=lasting)
        if survey:
            weight_storage.give_masters(model)
            model_optimizers.wrap_optimizers(model, wrapper, policy, survey.step)
        model_optimizers.end_waiting(model)


def say_if_nothing_is_narrow(model: keras.Layer, policy: str) -> None:
    layers = layer_paths(model)
    plan, weighted = plan_of(layers), [path for path, layer in layers.items() if own_weights(layer)]
    if policy == "float32" or any(map(plan.is_narrow, weighted)) or len(weighted) < 3:
        return
    by_reason = collections.defaultdict(list)
    for path in weighted:
        by_reason[plan.reasons.get(path, "its own dtype")].append(path)
    reasons = "; ".join(f"{validation.listed(paths)} ({why})" for why, paths in by_reason.items())
    what = f"No layer of {model.name} that has weights computes in {policy}."
    advice = (
        " `convert` runs its own step only if it is given `x`."
        if has_own(model, "train_step")
        else ""
    )
    print(tables.printable(f"{what} These stay float32: {reasons}.{advice}"), flush=True)
