"""Makes the `LayerPlan` for a policy, by running the model in a sandbox."""

import collections
import warnings
from collections.abc import Collection, Iterable
from typing import Any

import keras

from kerasmp._internal import formats, tables, validation
from kerasmp._keras import layer_tree, views
from kerasmp._keras.interception import has_own
from kerasmp._keras.layer_tree import Layers, layer_paths
from kerasmp._keras.layers import own_weights
from kerasmp._keras.views import NO_GAIN, precision_of
from kerasmp.plan import (
    dtype_mismatches,
    float32_rules,
    layer_plan,
    narrowing,
    paying_layers,
    raw_inputs,
    step_plan,
    weight_storage,
)
from kerasmp.plan.float32_rules import KEPT, Reasons
from kerasmp.plan.layer_plan import LayerPlan, LayerSetting
from kerasmp.sandbox import tracing
from kerasmp.sandbox.batches import Batch
from kerasmp.sandbox.dataflow import Flow
from kerasmp.sandbox.sandbox import Sandbox
from kerasmp.sandbox.tracing import ModelTrace


def for_policy(
    sandbox: Sandbox,
    policy: str,
    keep_float32: Any,
    batch: Batch | None,
    *,
    cast_frozen: bool,
    inputs: Any = None,
) -> tuple[LayerPlan, ModelTrace | None]:
    """Returns the plan that `convert` applies, and the trace behind it, which is None for float32.

    The model is run on `batch`. If that has too few rows to show what varies in the inputs,
    `inputs` can supply more.
    """
    layers = layer_paths(sandbox.model)
    is_pure = formats.is_16_bit(policy)
    layer_plan.require_convertible(layers)
    kept = _as_kept(layer_tree.matching(layers, keep_float32))
    narrows = is_pure or cast_frozen
    already = set(map(id, weight_storage.narrow_weights(layers)))
    # A model's own step takes gradients, which needs real float32 copies of the weights.
    copied = sandbox.has_own_step and policy != "float32"
    with layer_plan.experimenting(layers, copied=copied, without_gradients=narrows) as own:
        own = _afresh(own)
        if policy == "float32":
            return own.float32(), None
        layer_plan.try_out(layers, own.float32())
        trace = tracing.trace_model(sandbox, layers, batch)
        if batch is not None:
            readers = raw_inputs.readers_of(layers, trace.flow)
            at_risk = raw_inputs.at_risk(readers, batch.x if inputs is None else inputs, policy)
            kept = dict.fromkeys(at_risk, raw_inputs.REASON) | kept
        extra_narrow = set[str]()
        if narrows:
            own = own.tying(narrowing.tied_embeddings(layers, trace.flow, frozen_only=not is_pure))
            extra_narrow = narrowing.tables(layers, frozen_only=not is_pure)
        plan = runnable(layers, own, formats.mixed_policy(policy), trace, kept, extra_narrow)
        chosen = (
            narrowing.choose(layers, trace.model_calls, frozen_only=not is_pure) if narrows else []
        )
        if sandbox.has_own_step and chosen and not (batch and trace.step):
            _warn_of_unseen_step(sandbox.model.name)
            chosen = [pair for pair in chosen if id(pair[0]) in already]
        elif batch:
            chosen = _unwritten(sandbox, batch, chosen)
    plan = plan.storing(layers, {id(weight): dtype for weight, dtype in chosen})
    return narrowing.pure(layers, plan) if is_pure else plan, trace


def for_step(
    sandbox: Sandbox, policy: str, kept: Reasons, batch: Batch | None
) -> tuple[LayerPlan, raw_inputs.Readers]:
    """Returns the plan of a training step, and the layers that first read each input."""
    layers = layer_paths(sandbox.model)
    layer_plan.require_convertible(layers)
    with layer_plan.experimenting(layers, copied=sandbox.has_own_step) as own:
        own = _afresh(own)
        if policy == "float32":
            return own.float32(), {}
        layer_plan.try_out(layers, own.float32())
        trace = tracing.trace_step(sandbox, layers, batch)
        plan = runnable(layers, own, policy, trace, kept, ())
    return plan, raw_inputs.readers_of(layers, trace.flow)


def for_cure(sandbox: Sandbox, policy: str, keep_float32: Any, batch: Batch) -> LayerPlan:
    """Returns the plan of a cure in the middle of `fit`.

    It only moves layers to float32 and makes no weight 16-bit, so it can be undone exactly.
    """
    layers = layer_paths(sandbox.model)
    kept = _as_kept(layer_tree.matching(layers, keep_float32))
    extra_narrow = narrow_by_choice(layers)
    is_pure = formats.is_16_bit(layer_plan.policy_of(sandbox.model))
    stored = {id(weight): weight.dtype for weight in weight_storage.narrow_weights(layers)}
    is_for_step = views.is_in_view(sandbox.model)
    with layer_plan.experimenting(
        layers, copied=sandbox.has_own_step, without_gradients=True
    ) as own:
        layer_plan.try_out(layers, own.float32())
        trace = tracing.trace_as_planned(sandbox, layers, batch, is_for_step=is_for_step)[0]
        plan = runnable(layers, own, policy, trace, kept, extra_narrow)
        chosen = _unwritten(sandbox, batch, narrowing.still_fitting(layers, stored))
    plan = plan.storing(layers, {id(weight): dtype for weight, dtype in chosen})
    return narrowing.pure(layers, plan) if is_pure else plan


def narrow_by_choice(layers: Layers) -> set[str]:
    """Returns the 16-bit layers that a cure leaves 16-bit even if they run no product.

    Those are the embeddings, and the layers that the user has created with a 16-bit policy.
    """
    return {
        path
        for path, layer in layers.items()
        if formats.is_16_bit(layer.compute_dtype)
        if precision_of(layer).reason is None or isinstance(layer, keras.layers.Embedding)
    }


def by_rules(
    layers: Layers,
    own: LayerPlan,
    policy: str,
    flow: Flow,
    kept: Reasons,
    extra_narrow: Collection[str],
) -> LayerPlan:
    """Returns the plan with a mixed policy where that pays, and float32 everywhere else.

    Args:
        layers: The model's layers.
        own: The plan that the layers have now.
        policy: The name of the mixed policy.
        flow: The model's flow in float32.
        kept: Layers that stay float32, with the reasons.
        extra_narrow: Layers that are 16-bit although they may run no product.
    """
    tied = {path for path, setting in own.settings.items() if setting.is_tied}
    large = float32_rules.large_outputs(layers, flow) - tied
    reasons = float32_rules.float32_layers(layers, flow, kept, large | tied)
    narrow = paying_layers.choose(layers, flow, reasons, extra_narrow)
    reasons = {path: NO_GAIN for path in layers if path not in narrow} | reasons

    def finish(path: str, setting: LayerSetting) -> LayerSetting:
        # A layer that keeps the user's own policy keeps a reason of None, so that the next cure
        # recognizes it too.
        is_the_users = path in extra_narrow and path in narrow and own.settings[path].reason is None
        return setting._replace(
            widens_result=path in large and path in narrow,
            reason=None if is_the_users else setting.reason,
        )

    plan = own.mixed(policy, reasons).changing(finish)
    return paying_layers.with_result_casts(layers, flow, plan)


def runnable(
    layers: Layers,
    own: LayerPlan,
    policy: str,
    trace: ModelTrace,
    kept: Reasons,
    extra_narrow: Collection[str],
) -> LayerPlan:
    """Returns the plan of `by_rules`, after moving to float32 whatever raises under it.

    Call it inside `layer_plan.experimenting`. It leaves the returned plan in force there.
    """
    plan = by_rules(layers, own, policy, trace.flow, kept, extra_narrow)
    return dtype_mismatches.resolve(layers, plan, trace.flow, trace.model_calls)[0]


def _as_kept(paths: Iterable[str]) -> Reasons:
    return dict.fromkeys(paths, KEPT)


def _afresh(own: LayerPlan) -> LayerPlan:
    """Clears what `compile` or a cure has left in a plan, so that it cannot affect the new one."""
    return own.changing(lambda _, x: x._replace(reason="", widens_result=False, cured_from=None))


def _unwritten(
    sandbox: Sandbox, batch: Batch, chosen: weight_storage.Dtypes
) -> weight_storage.Dtypes:
    """Returns those of the chosen weights that the model's own step does not write.

    A weight that it does write, such as a moving average, would stall in 16 bits.
    """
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


def say_if_nothing_is_narrow(model: keras.Layer, policy: str) -> None:
    """Prints the reasons if the policy has reached no layer that has weights."""
    layers = layer_paths(model)
    plan = step_plan.training_plan(layers)
    weighted = [path for path, layer in layers.items() if own_weights(layer)]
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
