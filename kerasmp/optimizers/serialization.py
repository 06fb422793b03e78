"""Saves and loads the optimizer's entry in `.keras` and `.weights.h5` files.

`docs/files.md` gives the format. Keras would load the inner optimizer's variables by position, and
stop halfway at a wrong shape. Here they are part of the wrapper's entry, and all of them are
checked before any is assigned.
"""

import dataclasses
import itertools
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras.optimizers import Optimizer

from kerasmp._internal import formats, validation
from kerasmp._keras.optimizers import public_class
from kerasmp._keras.saving import saved_name
from kerasmp._keras.variables import path_of
from kerasmp.backend import Variable, backend, trainer
from kerasmp.optimizers.registry import OPTIMIZERS, class_named
from kerasmp.scalers.base import ScalerVariables
from kerasmp.scalers.rules import DynamicScaler, StaticScaler
from kerasmp.step.master_weights import MasterWeights

FORMAT_VERSION = 1

Arrays = dict[str, np.ndarray]


@dataclasses.dataclass
class Saved:
    """Holds an optimizer's state as read from a file, whether kerasmp or stock Keras wrote it."""

    # This is the name of the scaler's class, if there was a scaler.
    rule: str = ""
    # This is the `_family` of the inner optimizer, if it is known.
    family: str = ""
    scaler: Arrays = dataclasses.field(default_factory=dict)
    counters: Arrays = dataclasses.field(default_factory=dict)
    inner: Arrays = dataclasses.field(default_factory=dict)
    masters: Arrays = dataclasses.field(default_factory=dict)
    spikes: Arrays = dataclasses.field(default_factory=dict)
    window: Arrays = dataclasses.field(default_factory=dict)


_SECTIONS = ("scaler", "counters", "inner", "masters", "spikes", "window")


class StateSerializer:
    """Saves and loads the state of one wrapped optimizer."""

    def __init__(self, inner: Optimizer, scaler: ScalerVariables) -> None:
        self._inner = inner
        self._scaler = scaler
        self._masters: MasterWeights | None = None
        # This state was loaded before the optimizer was built, and waits for its slots.
        self._waiting: Saved | None = None
        # A part of the waiting state was assigned at once. These are the values that it replaced.
        self._replaced: list[tuple[keras.Variable, np.ndarray]] = []

    def save(self, store: Any) -> None:
        """Writes the optimizer's state into a store, including any loaded before `build`."""
        variables = self._scaler
        saved = Saved(type(self._scaler.scaler).__name__, _family(type(self._inner)))
        saved.scaler = _values(variables.state)
        saved.counters = _values(variables.counters)
        saved.spikes = _values(variables.spikes)
        saved.window = _values(variables.window)
        self._inner.save_own_variables(saved.inner)
        if self._waiting is not None:
            saved.inner = self._waiting.inner | saved.inner
            saved.masters = self._waiting.masters
        elif self._masters is not None:
            saved.masters = _values(self._masters.own)
        header = json.dumps({"rule": saved.rule, "family": saved.family})
        store["format_version"] = np.int64(FORMAT_VERSION)
        store["header"] = np.frombuffer(header.encode(), np.uint8)
        for section in _SECTIONS:
            for key, value in getattr(saved, section).items():
                store[f"{section}.{key}"] = value

    def load(self, store: Any) -> None:
        if not len(store.keys()):
            warnings.warn("The file has no optimizer state, so none was loaded.", stacklevel=2)
            return
        saved = _read(store, self._inner)
        if self._masters is None:
            mismatch = self._load_before_build(saved)
        else:
            mismatch = self._load_inner(saved, self._masters)
        if mismatch:
            _warn_afresh("The optimizer", mismatch)
            return
        mismatch = self._load_scaler(saved)
        if mismatch:
            _warn_afresh("Only the loss scale", mismatch)

    def finish_loading(self, masters: MasterWeights) -> None:
        """Puts a state that was loaded before the build into the slots that now exist.

        If it does not fit them, the part that was assigned at once is undone.
        """
        self._masters = masters
        saved = self._waiting
        self._waiting = None
        replaced = self._replaced
        self._replaced = []
        if saved is None:
            return
        # A callback may have changed the learning rate since it was loaded.
        now = _values(dict(enumerate(self._inner.variables[:2])))
        mismatch = self._load_inner(dataclasses.replace(saved, inner=saved.inner | now), masters)
        if mismatch:
            keys = {id(variable): str(i) for i, variable in enumerate(self._inner.variables[:2])}
            for variable, before in replaced:
                key = keys.get(id(variable))
                if key is None or now[key] == saved.inner[key]:
                    variable.assign(before)
            _warn_afresh("The optimizer", mismatch)

    def _load_scaler(self, saved: Saved) -> str:
        """Loads the counters and the scale.

        Returns why the scale does not fit, or "" if it does.
        """
        scaler = self._scaler.scaler
        variables = self._scaler
        for name, value in saved.counters.items():
            variables.counters[name].assign(value)
        # If the file has no statistics of spikes, the filter warms up again.
        for name, variable in variables.spikes.items():
            variable.assign(saved.spikes.get(name, 0.0))
        # If the file has no counts for the window, each of its micro-batches has the weight 1.
        for name, variable in variables.window.items():
            variable.assign(saved.window.get(name, 0.0))
        if not saved.rule:
            return ""
        ours = type(scaler).__name__
        if saved.rule != ours or set(saved.scaler) != set(variables.state):
            return f"It was saved with a {saved.rule}, and this optimizer has another: a {ours}."
        if isinstance(scaler, StaticScaler) and saved.scaler["scale"] != variables.current_scale():
            return f"It was saved with a static scale of {saved.scaler['scale']:g}, not {scaler}."
        if isinstance(scaler, DynamicScaler):  # Stock Keras's scale has no bounds.
            saved.scaler["scale"] = saved.scaler["scale"].clip(scaler.min_scale, scaler.max_scale)
        for name, value in saved.scaler.items():
            variables.state[name].assign(value)
        return ""

    def _load_before_build(self, saved: Saved) -> str:
        """Loads the step count and the learning rate, which callbacks read before any step."""
        early = {str(i): v for i, v in enumerate(self._inner.variables[:2])}
        mismatch = self._other_family(saved) or _misfit(early, saved.inner)
        if not mismatch:
            loaded = [*early.values(), *self._scaler.all(), *self._scaler.window.values()]
            self._replaced = self._replaced or [(v, np.array(v.numpy())) for v in loaded]
            self._waiting = saved
            for key, variable in early.items():
                variable.assign(saved.inner[key])
        return mismatch

    def _load_inner(self, saved: Saved, masters: MasterWeights) -> str:
        """Loads the slots and the masters. Returns why they do not fit, or "" if they do."""
        slots = {str(i): v for i, v in enumerate(self._inner.variables)}
        found = sum(key.isdigit() for key in saved.inner)
        if (
            found <= 2
            and not saved.inner.get("0")
            and not keras.ops.convert_to_numpy(self._inner.iterations)
        ):
            # Neither the saved optimizer nor this one has taken a step, so the new slots are right.
            saved.inner = _values(slots) | saved.inner
        elif found != len(slots):
            return self._other_family(saved) or (
                f"The saved optimizer has {found} variables and this one {len(slots)}: "
                "its options or its trainable weights differ."
            )
        mismatch = self._other_family(saved) or _misfit(slots, saved.inner)
        if mismatch:
            return mismatch
        self._inner.load_own_variables(saved.inner)
        _load_masters(saved.masters, masters)
        return ""

    def _other_family(self, saved: Saved) -> str:
        ours = _family(type(self._inner))
        if saved.family in ("", ours):
            return ""
        return f"It was saved by {saved.family}, and this optimizer is {ours}."


def _load_masters(saved: Arrays, masters: MasterWeights) -> None:
    """Loads each master separately, since other weights may be 16-bit now than in the file.

    A master that the file lacks starts from its weight, which was then saved in float32.
    """
    misfits = []
    for key, value in saved.items():
        target = masters.targets[int(key)] if int(key) < len(masters.targets) else None
        if target is None or _misfit({key: target}, saved):
            misfits.append(f"number {key}" if target is None else path_of(target))
        elif int(key) in masters.own:
            target.assign(value)
        elif target.dtype == "float32":
            # This weight was 16-bit when it was saved. It gets its master's digits, if its loaded
            # value is that master rounded.
            now = backend.to_numpy(target)
            with np.errstate(over="ignore"):
                if any((value.astype(dtype) == now).all() for dtype in ("float16", "bfloat16")):
                    target.assign(value)
    if misfits:
        warnings.warn(
            f"The saved masters of {validation.listed(misfits)} have other shapes than their "
            "weights, and start from those. All the rest was loaded.",
            stacklevel=3,
        )


def _read(store: Any, inner: Optimizer) -> Saved:
    arrays = {key: np.asarray(store[key]) for key in list(store.keys())}
    if "format_version" not in arrays:
        return _read_stock(arrays, store, inner)
    if arrays["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"The optimizer state has format version {arrays['format_version']}, and this kerasmp "
            f"reads up to {FORMAT_VERSION}. Upgrade kerasmp, or load with `compile=False`."
        )
    saved = Saved(**json.loads(arrays["header"].tobytes()))
    for name, value in arrays.items():
        section, _, key = name.partition(".")
        if section in _SECTIONS:
            getattr(saved, section)[key] = value
    return saved


def _read_stock(arrays: Arrays, store: Any, inner: Optimizer) -> Saved:
    """Reads the state of a stock optimizer, bare or inside Keras's own `LossScaleOptimizer`.

    The stock wrapper saves two unused variables first. If it was built, the growth count and the
    scale follow. The inner optimizer's variables come last.
    """
    head = [arrays[key] for key in "01234" if key in arrays]
    # Each letter is "t" for a tensor, "i" for an integer scalar, or "f" for a float scalar.
    kinds = "".join("t" if value.ndim else value.dtype.kind for value in head)
    inner_name = saved_name(store, "inner_optimizer")
    # A bare MultiOptimizer starts with the same two unused variables.
    looks_wrapped = kinds.startswith("ifi") and not head[1] and not hasattr(inner, "optimizers")
    if not (inner_name or looks_wrapped):
        return Saved(family=_family_named(saved_name(store)), inner=arrays)
    start = 4 if kinds == "ififi" else 2
    saved = Saved(family=_family_named(inner_name))
    saved.inner = {str(i - start): arrays[str(i)] for i in range(start, len(arrays))}
    saved.counters = {"steps": saved.inner["0"]}
    if start == 4:
        state = DynamicScaler().initial_state() | {"finite_steps": head[2], "scale": head[3]}
        saved.rule = DynamicScaler.__name__
        saved.scaler = {name: np.asarray(value) for name, value in state.items()}
    return saved


def _family(cls: type) -> str:
    """Returns the name of the base class that defines an optimizer's slots: "Adam" for AdamW."""
    ours = [own for own in OPTIMIZERS if issubclass(cls, own)]
    if ours:
        return ours[0].__name__
    lineage = [c for c in cls.__mro__ if issubclass(c, Optimizer) and c is not Optimizer]
    return lineage[-1].__name__ if lineage else ""


def _family_named(name: str) -> str:
    """Guesses the family from a default name such as `adamax_1`.

    A stock file does not name the optimizer's class.
    """
    cls = class_named(re.sub(r"_\d+$", "", name))
    return _family(cls) if cls else ""


def _misfit(variables: Mapping[str, keras.Variable], values: Arrays) -> str:
    """Describes the first value that does not fit its variable, or returns "" if all fit."""
    for key, variable in variables.items():
        if key not in values:
            return f"There is no value for {variable.path}."
        value = values[key]
        if tuple(value.shape) != tuple(variable.shape) or (
            formats.is_float(value.dtype) != formats.is_float(variable.dtype)
        ):
            return (
                f"{variable.path} is {variable.dtype} of shape {tuple(variable.shape)}, and the "
                f"value in its place is {value.dtype} of shape {tuple(value.shape)}."
            )
    return ""


def _values(variables: Mapping[Any, keras.Variable]) -> Arrays:
    return {str(key): np.array(variable.numpy()) for key, variable in variables.items()}


def _warn_afresh(subject: str, reason: str) -> None:
    warnings.warn(
        f"{subject} starts afresh, since the saved state does not fit. {reason}", stacklevel=3
    )


def assign_all(variables: Sequence[keras.Variable], values: Sequence[Any]) -> None:
    arrays = {
        str(i): value if keras.ops.is_tensor(value) else np.asarray(value)
        for i, value in enumerate(values)
    }
    mismatch = _misfit({str(i): variable for i, variable in enumerate(variables)}, arrays)
    if mismatch or len(values) != len(variables):
        raise ValueError(
            f"`weights` must match `optimizer.variables`, of which there are {len(variables)}. "
            f"Received {len(values)} values. {mismatch}"
        )
    for variable, value in zip(variables, arrays.values(), strict=True):
        variable.assign(value)


def config_of(inner: Optimizer) -> dict[str, Any]:
    """Returns the inner optimizer's config, with its public class in place of PyTorch's subclass.

    No other backend could import that subclass.
    """
    config = keras.saving.serialize_keras_object(inner)
    if public_class(inner) is not type(inner):
        config |= {"module": "keras.optimizers", "registered_name": None}
    return config


def name_for_checkpoints(owner: Optimizer, variables: ScalerVariables) -> None:
    """Names the scaler's variables for `tf.train.Checkpoint`.

    Variables that mean the same as in stock Keras get Keras's names. The others are named after the
    scaler's class, so that the state of another kind of scaler cannot be loaded into them.
    """
    scaler = variables.scaler
    stock = {"scale": "dynamic_scale", "finite_steps": "step_counter"}
    stock = stock if isinstance(scaler, DynamicScaler) else {}
    for key, variable in variables.state.items():
        trainer.checkpoint_as(owner, stock.get(key, f"{type(scaler).__name__}_{key}"), variable)
    for key, variable in variables.counters.items():
        trainer.checkpoint_as(owner, f"scaler_{key}", variable)
    for key, variable in variables.spikes.items():
        trainer.checkpoint_as(owner, f"spikes_{key}", variable)
    version = keras.Variable(FORMAT_VERSION, dtype=backend.count_dtype, trainable=False, name="v")
    trainer.checkpoint_as(owner, "_format_version", version)


def restart_emptied_lora(variables: Sequence[Variable]) -> None:
    """Initializes LoRA's first factor again wherever both factors are zero.

    Keras loads zeros into both factors, and neither has a gradient then. The first gets new values,
    as it does from `enable_lora`. The outputs stay the same, since the second is still zero.
    """
    for number, (a, b) in enumerate(itertools.pairwise(variables)):
        is_pair = (
            a.name.startswith("lora_") and a.name.endswith("_a") and b.name == f"{a.name[:-1]}b"
        )
        if is_pair and not (backend.to_numpy(a).any() or backend.to_numpy(b).any()):
            # With a fixed seed, all processes draw the same.
            values = keras.initializers.HeUniform(seed=number)(a.shape, "float32")
            a.assign(keras.ops.cast(values, a.dtype))
