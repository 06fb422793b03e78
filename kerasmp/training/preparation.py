"""Prepares a model for its wrapped optimizer, at `compile` or else at its first batch.

A mixed policy that `wrap` was given becomes the plan of the training step. A pure one converts the
model. If the model's layers are 16-bit, its outputs and penalties are made float32.
"""

import functools
from typing import Any

import keras

from kerasmp._internal import formats, tables
from kerasmp._keras.calls import with_descendants
from kerasmp._keras.interception import has_own
from kerasmp._keras.layer_tree import Layers, layer_paths
from kerasmp._keras.layers import demands_flash_attention, is_under_remat_scope, replace_penalties
from kerasmp._keras.records import record_of
from kerasmp.analysis.diagnosis import findings
from kerasmp.backend.errors import attempting, catching
from kerasmp.fast_layers import serving
from kerasmp.plan import (
    float32_outputs,
    layer_plan,
    model_optimizers,
    planner,
    step_plan,
    step_planner,
)
from kerasmp.plan.layer_plan import plan_of
from kerasmp.regularizer import in_float32
from kerasmp.sandbox import batches
from kerasmp.sandbox.batches import Batch
from kerasmp.sandbox.sandbox import built_sandbox
from kerasmp.training.processes import Processes
from kerasmp.training.run import Listener, TrainingRun, give_plan, model_record, retrace


def listen(model: keras.Model, run: TrainingRun) -> None:
    """Asks the run for its first batch, if the model needs one to be prepared."""
    compilation = model_record(model).compilation
    if compilation.is_prepared and compilation.has_trained:
        return
    if model_optimizers.asked_policy(model) or not compilation.is_prepared:
        run.listen(listen, Listener(before_first=functools.partial(_at_first_batch, model, run)))
    else:
        compilation.has_trained = True


def follow_optimizers(model: keras.Model) -> None:
    """Drops the step's plan before `fit`, if the optimizer has been replaced since `compile`."""
    origin = step_plan.origin_of(model)
    policy = model_optimizers.step_policy(model)
    planned = origin.asked if origin else None
    if policy != planned:
        step_plan.drop(model)
        model_record(model).compilation.has_trained = False
        retrace(model)


def at_compile(model: keras.Model) -> None:
    """Does the preparation that needs no data.

    If that fails, it is tried again at the first batch.
    """
    policy = model_optimizers.step_policy(model)
    step_planner.start_again(model, policy)
    # A model with its own step may compute with its parts' results, which only a batch shows.
    if not model.built or has_own(model, "train_step"):
        return
    with attempting():
        _prepare_layers(model, None)
        # The draft waits if a file is about to bring its own plan, or if the model's own
        # `compute_loss` needs a batch.
        waits = model_record(model).compilation.is_loading or has_own(model, "compute_loss")
        if policy and not waits:
            step_planner.draft(model, policy, None)


def outside_fit(model: keras.Model, given: dict[str, Any]) -> None:
    """Prepares the layers, given the arguments of `evaluate`, `predict` or a one-batch method.

    Errors are ignored here. If the arguments are at fault, Keras will say so.
    """
    with attempting():
        data = map(given.get, ("x", "y", "sample_weight"))
        batch = batches.without_reading(model, *data, batch_size=given.get("batch_size") or 32)
        _prepare_layers(model, batch)


def serve_layers(model: keras.Model) -> None:
    """Adds the stages that the layers need now.

    It is called again before each `fit`, since LoRA may be enabled or a layer quantized after
    `compile`.
    """
    parts = with_descendants([model])
    if any(
        x.quantization_mode
        or getattr(x, "lora_enabled", False)
        or is_under_remat_scope(x)
        or demands_flash_attention(x)
        or record_of(x).keeps_lora
        for x in parts
    ):
        layers = layer_paths(model)
        give_plan(layers, plan_of(layers).served(layers))
    serving.serve_attention(model)
    if step_plan.training_policy(model) != "float32":
        serving.serve_16_bit_step(model)


def widen_penalties(layers: Layers) -> None:
    for layer in layers.values():
        replace_penalties(
            layer, lambda own, dtype: in_float32(own) if formats.is_16_bit(dtype) else own
        )


def _at_first_batch(model: keras.Model, run: TrainingRun, data: Any) -> None:
    """Prepares the layers and the step's plan on the first batch, or says why it could not."""
    compilation = model_record(model).compilation
    # If the preparation fails, the step may still work without it.
    with catching(even_memory=True) as outcome:
        batch = run.as_batch(data)
        if not compilation.is_prepared:
            _prepare_layers(model, batch)
        _prepare_step(model, batch)
    compilation.is_prepared = True
    compilation.has_trained = True
    if outcome.error is None:
        return
    if model_optimizers.asked_policy(model):
        what = f"{model.name} trains in the dtypes that its layers have"
        model_optimizers.forget_policies(model)
        step_plan.drop(model)
        retrace(model)
    else:
        what = f"The outputs of {model.name} keep their dtypes"
    print(tables.printable(f"{what}: called alone, {findings.raises(outcome.error)}"), flush=True)


def _prepare_layers(model: keras.Model, batch: Batch | None) -> None:
    """Converts the model under a pure policy, and gives 16-bit layers float32 outputs."""
    policy = model_optimizers.asked_policy(model)
    if policy and formats.is_16_bit(policy):
        sandbox = built_sandbox(model, batch)
        plan = planner.for_policy(sandbox, policy, (), batch, cast_frozen=False)[0]
        give_plan(layer_paths(model), plan)
        planner.say_if_nothing_is_narrow(model, policy)
        model_optimizers.forget_policies(model)
    if layer_plan.policy_of(model) != "float32":
        layers = layer_paths(model)
        is_planned = all(record_of(layer).reason is not None for layer in layers.values())
        unplanned = None if is_planned else built_sandbox(model, batch)
        serve_layers(model)
        layers = layer_paths(model)
        widen_penalties(layers)
        if unplanned:
            give_plan(layers, float32_outputs.plan_for(unplanned, batch))
    model_record(model).compilation.is_prepared = True


def _prepare_step(model: keras.Model, batch: Batch) -> None:
    policy = model_optimizers.step_policy(model)
    if policy is None:
        return
    processes = Processes(model)
    with processes.together():
        step_planner.settle(
            model, policy, batch, lambda found: set().union(*processes.gather(found))
        )
    # The layers may only just have been built.
    serve_layers(model)
    retrace(model)
    planner.say_if_nothing_is_narrow(model, policy)
