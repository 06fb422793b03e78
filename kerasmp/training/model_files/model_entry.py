"""Saves and loads a model's plan and its seeds.

`docs/files.md` gives the format.

Keras loads a model's own entry before those of its layers. So the weights already have their saved
dtypes when their values arrive.
"""

import json
from typing import Any

import keras
import numpy as np

from kerasmp._internal import formats
from kerasmp._keras.layer_tree import layer_paths
from kerasmp._keras.records import attach
from kerasmp._keras.saving import entry_beside
from kerasmp._keras.variables import global_seed
from kerasmp.backend import hardware, trainer
from kerasmp.plan import layer_plan, model_optimizers, saved_plan, step_plan, step_planner
from kerasmp.plan.layer_plan import LayerPlan, plan_of
from kerasmp.sandbox import sandbox
from kerasmp.training import draws
from kerasmp.training.run import current_run, give_plan, give_saved_step_plan
from kerasmp.transforms import lora_entry

FORMAT_VERSION = 1
_NAME = "_kerasmp"


def save(model: keras.Model, store: Any) -> None:
    """Writes the entry. Call it after the model's `save_own_variables`, with the same `store`."""
    entry = entry_beside(store, _NAME)
    if entry is None:
        return
    layers = layer_paths(model)
    attach(store, lora_entry.WholeModel())
    plan = {
        "policy": layer_plan.policy_of(model),
        "layers": saved_plan.to_json(plan_of(layers)),
        "step": step_planner.to_json(model),
    }
    entry["format_version"] = np.int64(FORMAT_VERSION)
    entry["plan"] = np.frombuffer(json.dumps(plan).encode(), np.uint8)
    seeds = sandbox.seeds_of(model)
    if seeds:
        entry["seeds"] = np.stack([seed.numpy() for seed in seeds]).astype("uint32")
        entry["global_seed"] = np.frombuffer(json.dumps(global_seed()).encode(), np.uint8)
        for name, state in draws.to_save(model).items():
            entry[f"generator.{name}"] = state


def load(model: keras.Model, store: Any, *, is_rebuilt: bool) -> bool:
    """Reads the entry after the model's `load_own_variables`, and says whether the plan changed.

    A model that `is_rebuilt` from this file gets the whole saved plan. A model that the user has
    built keeps its policy. It only gets the file's cure, if that is for the same 16-bit format.
    """
    entry = entry_beside(store, _NAME)
    if entry is None or "format_version" not in entry:
        return False
    saved = {key: np.asarray(entry[key]) for key in list(entry.keys())}
    if saved["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"The model's state has format version {saved['format_version']}, and this kerasmp "
            f"reads up to {FORMAT_VERSION}. Upgrade kerasmp, or load with `compile=False`."
        )
    layers = layer_paths(model)
    theirs = json.loads(saved["plan"].tobytes())
    # The saved model trained under its step's plan if it had one, and otherwise under its layers'.
    trained = theirs.get("step") or theirs
    before = plan_of(layers)
    plan = before
    if is_rebuilt:
        plan = saved_plan.whole(before, theirs["layers"])
    elif not model_optimizers.step_policy(model):
        plan = _with_saved_precision(model, before, trained)
    is_changed = saved_plan.to_json(plan) != saved_plan.to_json(before)
    if is_changed:
        give_plan(layers, plan)
    _load_step_plan(model, trained)
    _load_seeds(model, saved)
    return is_changed


def _with_saved_precision(model: keras.Model, own: LayerPlan, trained: dict[str, Any]) -> LayerPlan:
    """Returns the plan for a model that trains under its layers' own policies."""
    # A model that waits for its first batch to be converted counts as converted.
    awaited = model_optimizers.asked_policy(model)
    ours = formats.mixed_policy(awaited or layer_plan.policy_of(model))
    record = trained["layers"]
    if ours == formats.mixed_policy(trained["policy"]):
        return saved_plan.precision(own, record) if awaited else saved_plan.with_cure(own, record)
    if ours == formats.mixed_policy(saved_plan.cured_from(record)):
        if not hardware.has_bfloat16():
            record = saved_plan.without_bfloat16(record)
        return saved_plan.precision(own, record)
    return own


def _load_step_plan(model: keras.Model, trained: dict[str, Any]) -> None:
    asked = model_optimizers.step_policy(model)
    # A subclassed model may only now have got its 16-bit layers back, and then needs no step plan.
    if asked is None:
        step_plan.drop(model)
        return
    record = trained["layers"]
    began_in = formats.mixed_policy(saved_plan.cured_from(record) or trained["policy"])
    if began_in == asked:
        give_saved_step_plan(model, asked, record, is_whole=trained.get("is_settled", False))


def _load_seeds(model: keras.Model, saved: dict[str, np.ndarray]) -> None:
    """Restores the seeds of the random layers, and the states of the framework's generators."""
    seeds = sandbox.seeds_of(model)
    if len(seeds) != len(saved.get("seeds", ())):
        # The weights fit, but this model has other random layers than the saved one.
        return
    theirs = json.loads(saved["global_seed"].tobytes()) if "global_seed" in saved else global_seed()
    if global_seed() not in (None, theirs):
        # This script has set another seed, so it asks for other draws than the saved run's.
        return
    for seed, value in zip(seeds, saved.get("seeds", ()), strict=True):
        seed.assign(value.astype(seed.dtype))
    states = {
        key.removeprefix("generator."): state
        for key, state in saved.items()
        if key.startswith("generator.")
    }
    if current_run(model):
        trainer.set_generator_states(states)
    else:
        draws.note_loaded(model, states, theirs)
