"""Readies a model for its wrapped optimizer: at `compile`, or if need be at its first batch.

A float32 model is converted if `wrap` was given a 16-bit policy. Any 16-bit model computes its
outputs and its penalties in float32.
"""

from typing import Any

import keras

from kerasmp._internal import formats, tables
from kerasmp._keras.calls import with_descendants
from kerasmp._keras.layer_tree import Layers, layer_paths
from kerasmp._keras.layers import is_under_remat_scope, replace_penalties
from kerasmp._keras.records import record_of
from kerasmp.analysis.diagnosis import findings
from kerasmp.backend.failures import catching
from kerasmp.plan import float32_outputs, layer_plan, model_optimizers, planner
from kerasmp.plan.layer_plan import plan_of
from kerasmp.regularizer import in_float32
from kerasmp.sandbox import batches
from kerasmp.sandbox.batches import Batch
from kerasmp.sandbox.sandbox import built_sandbox
from kerasmp.training.run import Run, give_plan, model_record


def prepare(model: keras.Model, batch: Batch | None) -> None:
    if policy := model_optimizers.awaited_policy(model):
        plan = planner.for_policy(
            built_sandbox(model, batch), policy, (), batch, cast_frozen=False
        )[0]
        give_plan(layer_paths(model), plan)
        planner.say_if_nothing_is_narrow(model, policy)
    model_optimizers.end_waiting(model)
    if layer_plan.policy_of(model) != "float32":
        layers = layer_paths(model)
        is_planned = all(record_of(layer).reason is not None for layer in layers.values())
        sandbox = None if is_planned else built_sandbox(model, batch)
        serve_layers(model)
        widen_penalties(layers := layer_paths(model))
        if sandbox:
            give_plan(layers, float32_outputs.plan_for(sandbox, batch))
    model_record(model).compilation.is_prepared = True


def in_fit(model: keras.Model, run: Run, data: Any) -> None:
    with catching(even_memory=True) as outcome:  # The step may still work.
        prepare(model, run.as_batch(data))
    if outcome.error:
        is_waiting = model_optimizers.awaited_policy(model)
        what = (
            f"{model.name} stays in float32"
            if is_waiting
            else f"The outputs of {model.name} keep their dtypes"
        )
        model_optimizers.end_waiting(model)
        model_record(model).compilation.is_prepared = True
        print(
            tables.printable(f"{what}: called alone, {findings.raises(outcome.error)}"), flush=True
        )


def outside_fit(model: keras.Model, given: dict[str, Any]) -> None:
    """With the arguments of `evaluate`, `predict` or a method for one batch. If those are at fault,
    Keras will say so."""
    with catching():
        data = map(given.get, ("x", "y", "sample_weight"))
        batch = batches.without_reading(model, *data, batch_size=given.get("batch_size") or 32)
        prepare(model, batch)


def serve_layers(model: keras.Model) -> None:
    """LoRA may be turned on, or a layer quantized, after `compile` too."""
    parts = with_descendants([model])
    if any(
        x.quantization_mode
        or getattr(x, "lora_enabled", False)
        or is_under_remat_scope(x)
        or record_of(x).keeps_lora
        for x in parts
    ):
        layers = layer_paths(model)
        give_plan(layers, plan_of(layers).served(layers))


def widen_penalties(layers: Layers) -> None:
    for layer in layers.values():
        replace_penalties(
            layer, lambda own, dtype: in_float32(own) if formats.is_16_bit(dtype) else own
        )
