"""The model's part of a backup: its plan, and the variables that training has changed.

For any other variable, the backup holds only a checksum. Each backup checks again whether such a
variable has changed, since a step or a callback can write a frozen weight too. Variables are
identified by their position, because the names that Keras numbers differ when a notebook's cell
runs again.
"""

import collections
import itertools
import math
import re
import zlib
from typing import Any, final

import keras
import numpy as np

from kerasmp._internal import formats, validation
from kerasmp._internal.interrupts import uninterrupted
from kerasmp._keras import int4_layouts
from kerasmp._keras.layer_tree import layer_paths
from kerasmp._keras.layers import own_parameters, own_weights, set_trainable_alone
from kerasmp._keras.optimizers import variable_key
from kerasmp._keras.trainer import build_metrics
from kerasmp._keras.variables import global_seed_state
from kerasmp.backend import Variable, backend
from kerasmp.backend.errors import attempting
from kerasmp.optimizers.loss_scale_optimizer import LossScaleOptimizer
from kerasmp.optimizers.unwrapping import inner_of
from kerasmp.plan import layer_plan, model_optimizers, saved_plan, step_plan, step_planner
from kerasmp.plan.layer_plan import LayerPlan, plan_of
from kerasmp.sandbox import batches, sandbox
from kerasmp.sandbox.inventory import Inventory
from kerasmp.scalers.base import is_dormant, variables_of
from kerasmp.step import master_weights
from kerasmp.step.step_log import log_of
from kerasmp.training.backup import frozen
from kerasmp.training.backup.backup_file import Backup, Checksum, checksum
from kerasmp.training.backup.replica_state import Copies
from kerasmp.training.run import give_plan, give_saved_step_plan

Variables = dict[str, Variable]
# A variable with at most this many elements is cheap enough to be written in any case.
_SMALL = 2**12


class MisfitError(Exception):
    """The model does not fit the backup. The exception's argument says how the two differ."""


@final
class ModelState:
    """Collects and restores the model's state for one `fit`.

    Start with `begin` for a new run, or with `restore` for a resumed one.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._policy = model_optimizers.step_policy(model) or layer_plan.policy_of(model)
        self._at_start: dict[str, Checksum] = {}
        # The names of the optimizers that never scale their loss, and whose scale of 1 the backup
        # holds in the layout of a static scaler.
        self._static: set[str] = set()
        self._for_epoch: list[tuple[Variable, list[np.ndarray]]] = []

    def begin(self) -> None:
        """Notes the checksums of the variables that no optimizer trains."""
        trained = self._trained()
        self._at_start = {
            key: checksum(variable, formats.dtype_name(variable.dtype))
            for key, variable in self._of_model().items()
            if variable_key(variable) not in trained
        }

    def collect(self) -> tuple[dict[str, Any], Variables, dict[str, str]]:
        """Gathers what a backup needs from the model.

        Returns:
            The state as plain values, the variables to write, and the names of the variables that
            must be finite, by their keys.
        """
        own = self._of_model()
        trained = self._trained()
        # Small state, such as moving statistics, is always written. It may first change after this
        # backup, and must not then look like the sign of another model.
        small = {variable_key(v) for v in Inventory(self._model).forward_state() if _is_small(v)}
        changed = {
            key: variable
            for key, variable in own.items()
            if variable_key(variable) in trained
            or variable_key(variable) in small
            or not self._is_as_at_start(key, variable)
        }
        keys = {variable_key(variable): key for key, variable in own.items()}
        state = {
            "policies": [self._policy, step_plan.training_policy(self._model)],
            "plan": saved_plan.to_json(plan_of(layer_paths(self._model))),
            "step_plan": step_planner.to_json(self._model),
            "weights": self._outline(),
            "trainable": list(frozen.flags_of(self._model)),
            "checksums": {key: list(found) for key, found in self._at_start.items()},
            "optimizers": {
                name: [
                    _kind(optimizer, name in self._static),
                    [keys.get(variable_key(v)) for v in _built_on(optimizer)],
                ]
                for name, optimizer in self._optimizers().items()
            },
        }
        of_optimizers = self._of_optimizers()
        finite = {
            key: _name(variable)
            for key, variable in (changed | of_optimizers).items()
            if ".scaler." not in key
            and (key not in self._at_start or self._at_start[key].is_finite)
        }
        others = self._of_metrics() | _global_seed(create=False)
        return state, changed | of_optimizers | others, finite

    def restore(self, backup: Backup, batch: Any, copies: Copies) -> None:
        """Gives the model the plan, the optimizer state and the values in a backup.

        `batch` holds the shapes of one batch, with which to build what the first step would have
        built. `copies` holds this process's values wherever they differ from the file's.

        Raises:
            MisfitError: If the backup is of another model. No value has changed then.
        """
        state = backup.state["model"]
        model = self._model
        if not all(layer.built for layer in layer_paths(model).values()):
            # If the build fails, the model has too few weights, and the error below says so.
            with attempting():
                sandbox.built_sandbox(
                    model, batches.as_batch(keras.tree.map_structure(_blank, batch))
                )
        self._at_start = {key: Checksum(*found) for key, found in state["checksums"].items()}
        repacked = self._adopt_earlier_int4(state)
        self._require_same_model(state, backup)
        self._policy = state["policies"][0]
        layers = layer_paths(model)
        before = plan_of(layers)
        flags = frozen.flags_of(model)
        saved_step = state.get("step_plan")
        asked = model_optimizers.step_policy(model)
        record = saved_step["layers"] if saved_step else state["plan"]
        if asked is None:
            self._give(saved_plan.precision(before, record))
        self._freeze_as(state)
        try:
            self._build_optimizers(state["optimizers"], backup)
        except MisfitError:
            self._give(before)
            frozen.set_flags(model, flags)
            raise
        if asked:
            give_saved_step_plan(model, asked, record, is_whole=bool(saved_step))
        metrics = {
            k: shape for k, (_, shape) in backup.variables.items() if k.startswith("metric.")
        }
        if _shapes(self._of_metrics()) != metrics:
            with attempting():  # A model with its own step may have no `call`.
                build_metrics(model, batch)
        targets = self._of_model() | self._of_optimizers()
        targets |= _global_seed(create="global_seed" in backup.variables)
        of_metrics = self._of_metrics() if _shapes(self._of_metrics()) == metrics else {}
        trained = self._trained()
        with uninterrupted():
            for key, value in backup.values():
                variable = of_metrics.get(key, targets.get(key))
                if variable is None or key in repacked:
                    continue
                values = copies.get(key, [value])
                _assign(variable, values)
                if key in of_metrics or (
                    _is_small(value) and variable_key(variable) not in trained
                ):
                    self._for_epoch.append((variable, values))

    def resume_epoch(self) -> None:
        """Restores the metrics and the small state once more, after the resumed epoch has begun.

        The start of an epoch resets the metrics, and a callback may then set the learning rate or a
        layer's state. In a resumed epoch, all of that had already happened before the backup.
        """
        for variable, values in self._for_epoch:
            _assign(variable, values)

    def of_each_replica(self, variables: Variables) -> Variables:
        """Returns those of the variables from `collect` that may differ between replicas."""
        trained = self._trained()
        return {
            key: variable
            for key, variable in variables.items()
            if backend.own_copies(variable)[0] is not variable
            or not (key.startswith("optimizer") or variable_key(variable) in trained)
        }

    def positions_of_changed(self, variables: Variables) -> set[int]:
        """Returns the positions in `model.weights` of the variables from `collect`."""
        changed = set(map(id, variables.values()))
        return {index for index, weight in enumerate(self._model.weights) if id(weight) in changed}

    def _adopt_earlier_int4(self, state: dict[str, Any]) -> set[str]:
        """Finds the int4 weights that an earlier Keras held with the same values in another layout.

        It returns their keys, and changes `state` so that the backup counts as having them in the
        present layout.
        """
        ours = self._outline()
        theirs = state["weights"]
        found = set[str]()
        pairs = list(zip(self._weights(), ours, theirs, strict=False))
        for layer in {layer for (layer, _), our, their in pairs if our != their}:
            earlier = int4_layouts.as_earlier(layer)
            for number, ((_, weight), our, _) in enumerate(pairs):
                key = f"weight.{number}"
                known = self._at_start.get(key)
                if (
                    known
                    and id(weight) in earlier
                    and known.crc == zlib.crc32(earlier[id(weight)].data)
                ):
                    self._at_start[key] = checksum(weight, known.dtype)
                    theirs[number] = our
                    found.add(key)
        return found

    def _require_same_model(self, state: dict[str, Any], backup: Backup) -> None:
        """Raises unless the weights' shapes, the policy and the frozen values are the backup's."""
        ours = self._outline()
        theirs = state["weights"]
        if len(ours) != len(theirs):
            raise MisfitError(f"it has {len(theirs)} weights, and this model {len(ours)}")
        own = self._of_model()
        for (key, variable), our, their in zip(own.items(), ours, theirs, strict=False):
            # A callback may have frozen or unfrozen the weight during the run. Only a weight that
            # was frozen at the start has a checksum.
            kind = "a frozen" if key in self._at_start else "a trainable"
            if our not in (their, re.sub(r"^a \w+", kind, their)):
                raise MisfitError(f"{_name(variable)} is {our} here, and {their} there")
        if self._policy not in state["policies"]:
            raise MisfitError(f"its policy is {state['policies'][0]}, and not {self._policy}")
        others = [
            _name(variable)
            for key, variable in own.items()
            if key.startswith("weight.") and key not in backup.variables
            if not self._is_as_at_start(key, variable)
        ]
        if others:
            raise MisfitError(f"the frozen weights {validation.listed(others)} have other values")

    def _freeze_as(self, state: dict[str, Any]) -> None:
        """Sets the `trainable` flags to those of the backup."""
        flags = frozen.Trainable(*state.get("trainable", ([], [])))
        if list(map(len, flags)) == list(map(len, frozen.flags_of(self._model))):
            return frozen.set_flags(self._model, flags)
        # An older backup has no flags, so they are inferred from its weights. A layer was frozen or
        # unfrozen if all of its weights were.
        changed = {
            id(weight): their.startswith("a trainable")
            for (_, weight), our, their in zip(
                self._weights(), self._outline(), state["weights"], strict=True
            )
            if our != their
        }
        for layer in layer_paths(self._model).values():
            own = own_parameters(layer)
            if own and all(id(weight) in changed for weight in own):
                set_trainable_alone(layer, changed[id(own[0])])
            for weight in own:
                weight.trainable = changed.get(id(weight), weight.trainable)

    def _build_optimizers(self, saved: dict[str, Any], backup: Backup) -> None:
        """Builds the optimizers on the variables that they had, and checks that the state fits."""
        optimizers = self._optimizers()
        own = self._of_model()
        self._static = {
            name
            for name, (kind, _) in saved.items()
            if kind.endswith("StaticScaler")
            and is_dormant(getattr(optimizers.get(name), "scaler", None))
        }
        ours = [_kind(optimizer, name in self._static) for name, optimizer in optimizers.items()]
        theirs = [kind for kind, _ in saved.values()]
        if ours != theirs:
            raise MisfitError(f"its optimizer is {' and '.join(theirs)}, not {' and '.join(ours)}")
        for name, (_, keys) in saved.items():
            if keys and not optimizers[name].built and set(keys) <= own.keys():
                optimizers[name].build([own[key] for key in keys])
            shapes = _shapes(_state_of(name, optimizers[name], name in self._static))
            found = {k: s for k, (_, s) in backup.variables.items() if k.startswith(f"{name}.")}
            needed = {key for key in shapes if ".window." not in key}
            if not found.items() <= shapes.items() or (keys and not needed <= found.keys()):
                raise MisfitError("its optimizer has other options, and with them another state")

    def _give(self, plan: LayerPlan) -> None:
        layers = layer_paths(self._model)
        if saved_plan.to_json(plan) != saved_plan.to_json(plan_of(layers)):
            give_plan(layers, plan)

    def _is_as_at_start(self, key: str, variable: Variable) -> bool:
        known = self._at_start.get(key)
        return known is not None and known == checksum(variable, known.dtype)

    def _weights(self) -> list[tuple[keras.Layer, Variable]]:
        layers = layer_paths(self._model).values()
        return list({id(w): (layer, w) for layer in layers for w in own_weights(layer)}.values())

    def _outline(self) -> list[str]:
        """Returns a description of each weight, such as "a frozen (3, 4) in Dense"."""
        kinds = dict.fromkeys(map(id, self._model.trainable_variables), "trainable")
        return [
            f"a {kinds.get(id(weight), 'frozen')} {tuple(weight.shape)} in {type(layer).__name__}"
            for layer, weight in self._weights()
        ]

    def _of_model(self) -> Variables:
        """Returns the model's weights, its seeds, and any other variable that its code can reach.

        An RNN's state is an example of the last kind.
        """
        found = {f"weight.{number}": w for number, (_, w) in enumerate(self._weights())}
        found |= {f"seed.{n}": seed for n, seed in enumerate(sandbox.seeds_of(self._model))}
        known = set(map(variable_key, [*found.values(), *self._of_optimizers().values()]))
        others = {variable_key(v): v for v in Inventory(self._model).without_metrics()}
        counts: collections.Counter[str] = collections.Counter()
        for key, variable in sorted(others.items(), key=lambda item: _numbers_in(_name(item[1]))):
            if key not in known:
                name = re.sub(r"_[0-9]+", "", _name(variable))
                kind = f"{name}{tuple(variable.shape)}"
                counts[kind] += 1
                found[f"state.{kind}.{counts[kind]}"] = variable
        return found

    def _trained(self) -> set[Any]:
        built_on = (v for optimizer in self._optimizers().values() for v in _built_on(optimizer))
        return set(map(variable_key, [*self._model.trainable_variables, *built_on]))

    def _optimizers(self) -> dict[str, keras.optimizers.Optimizer]:
        found = model_optimizers.all_optimizers(self._model).values()
        return {f"optimizer{number}": optimizer for number, optimizer in enumerate(found)}

    def _of_optimizers(self) -> Variables:
        optimizers = self._optimizers().items()
        return {
            k: v
            for name, optimizer in optimizers
            for k, v in _state_of(name, optimizer, name in self._static).items()
        }

    def _of_metrics(self) -> Variables:
        return {f"metric.{n}": v for n, v in enumerate(self._model.metrics_variables)}


def _state_of(name: str, optimizer: keras.optimizers.Optimizer, as_static: bool) -> Variables:
    """Returns an optimizer's variables by their keys in a backup. The step log is left out."""
    scaler: list[Variable] = []
    log: list[Variable] = []
    window: list[Variable] = []
    found = variables_of(optimizer.scaler) if isinstance(optimizer, LossScaleOptimizer) else None
    if found:
        scaler = found.all()
        log = log_of(optimizer.scaler).variables
        window = list(found.window.values())
    apart = set(map(id, scaler + log + window))
    rest = [variable for variable in optimizer.variables if id(variable) not in apart]
    if as_static and found:
        scaler = [found.state["scale"], *scaler[len(found.state) :]]
    parts = {"scaler": scaler, "window": window, "inner": rest}
    return {f"{name}.{part}.{n}": v for part in parts for n, v in enumerate(parts[part])}


def _built_on(optimizer: keras.optimizers.Optimizer) -> list[Variable]:
    inner = inner_of(optimizer)
    return master_weights.variables_of(inner) if inner.built else []


def _kind(optimizer: keras.optimizers.Optimizer, as_static: bool) -> str:
    inner = inner_of(optimizer)
    scaler = getattr(optimizer, "scaler", None)
    bits = f" in {inner.bits} bits" if hasattr(inner, "bits") else ""
    rule = "StaticScaler" if as_static else type(scaler).__name__
    return type(inner).__name__ + bits + (f" with a {rule}" if scaler else "")


def _global_seed(*, create: bool) -> Variables:
    state = global_seed_state(create=create)
    return {} if state is None else {"global_seed": state}


def _assign(variable: Variable, values: list[np.ndarray]) -> None:
    """Assigns one value to each replica's copy of a variable, or the same value to all."""
    for copy, value in zip(backend.own_copies(variable), itertools.cycle(values)):
        tensor = keras.ops.convert_to_tensor(value, formats.dtype_name(variable.dtype))
        # `assign` also gives each mirror or shard its part.
        if hasattr(copy, "assign"):
            copy.assign(tensor)
        else:
            backend.write(copy, tensor)


def _blank(tensor: keras.KerasTensor | None) -> np.ndarray | None:
    if tensor is None:
        return None
    shape = [size or 1 for size in tensor.shape]
    return np.full(shape, "") if tensor.dtype == "string" else np.zeros(shape, tensor.dtype)


def _shapes(variables: Variables) -> dict[str, tuple[int, ...]]:
    return {key: tuple(variable.shape) for key, variable in variables.items()}


def _is_small(variable: Variable) -> bool:
    return math.prod(variable.shape) <= _SMALL


def _name(variable: Variable) -> str:
    return getattr(variable, "path", None) or getattr(variable, "name", None) or "a buffer"


def _numbers_in(name: str) -> list[int]:
    """Returns the numbers in a name, which tell in which order Keras created the variables."""
    return [int(number) for number in re.findall(r"_([0-9]+)", name)]
