"""Reads and changes an optimizer's private state: its slots, counter and tables of variables."""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

import keras
from keras.optimizers import Optimizer

from kerasmp._keras import contract
from kerasmp._keras.interception import patched
from kerasmp._keras.variables import path_of, storage_of

_IS_TENSORFLOW = keras.backend.backend() == "tensorflow"
_untracked = contract.imported("keras.src.utils.tracking", "DotNotTrackScope")


def variable_key(variable: Any) -> Any:
    """Returns a key that a Keras variable shares with its `tf.Variable` and its replicas."""
    # Keras's own key uses `value`, which is only a tensor while the variable is being cast.
    stored = storage_of(variable)
    return Optimizer._var_key(None, stored if _IS_TENSORFLOW and stored is not None else variable)


def built_on(optimizer: Optimizer) -> list[Any]:
    return list(optimizer._trainable_variables)


def unbuilt_like(optimizer: Optimizer) -> Optimizer:
    """Returns a new optimizer with the same settings. A learning-rate schedule is shared."""
    schedule = schedule_of(optimizer)
    if schedule:
        # A user's schedule may have no config, so it is hidden from `get_config`.
        with patched(optimizer, _learning_rate=0.0):
            config = optimizer.get_config() | {"learning_rate": schedule}
    else:
        config = optimizer.get_config()
    new = type(optimizer).from_config(config)
    excluded = {k: v for k, v in vars(optimizer).items() if k.startswith("_exclude_from_weight")}
    vars(new).update({name: copy.copy(value) for name, value in excluded.items()})
    return new


def repoint(optimizer: Optimizer, old: Sequence[Any], new: Sequence[Any]) -> None:
    """Transfers a built optimizer's slots and settings from the `old` variables to the `new`."""
    pairs = list(zip(old, new, strict=True))
    replacements = {id(a): b for a, b in pairs}
    keys = {variable_key(a): variable_key(b) for a, b in pairs}
    changed: dict[str, Any] = {
        "_trainable_variables": [replacements.get(id(v), v) for v in optimizer._trainable_variables]
    }
    for name, table in vars(optimizer).items():
        if isinstance(table, set) and keys.keys() & table:
            changed[name] = {keys.get(key, key) for key in table}
        elif isinstance(table, dict) and keys.keys() & table.keys():
            changed[name] = {keys.get(key, key): value for key, value in table.items()}
    with _untracked():
        for name, value in changed.items():
            setattr(optimizer, name, value)


def slot_index(optimizer: Optimizer, variable: Any) -> int:
    return optimizer._get_variable_index(variable)


def slot_name(variable: Any, slot: str) -> str:
    return f"{path_of(variable).replace('/', '_').replace(':', '_')}_{slot}"


def micro_batches(optimizer: Optimizer) -> keras.Variable:
    """Returns the variable that counts micro-batches, of which `iterations` counts the windows."""
    return optimizer._iterations


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    """Returns the optimizers inside a `MultiOptimizer`, or a list of just this optimizer."""
    return list(getattr(optimizer, "optimizers", [optimizer]))


def accumulator_slots(optimizer: Optimizer) -> list[keras.Variable]:
    return list(contract.once_made(optimizer, "_accumulated_gradients") or ())


def average_slots(optimizer: Optimizer) -> Any:
    return contract.once_made(optimizer, "_model_variables_moving_average")


def replace_averages(optimizer: Optimizer, stand_in: Any) -> None:
    optimizer.__dict__["_model_variables_moving_average"] = stand_in


def slots_of(optimizer: Optimizer, variable: Any) -> list[keras.Variable]:
    """Returns a variable's Adam moments, or its SGD velocity if it has one."""
    if isinstance(optimizer, keras.optimizers.SGD):
        slots = [optimizer.momentums] if optimizer.momentum else []
    else:
        slots = [optimizer._momentums, optimizer._velocities]
        if optimizer.amsgrad:
            slots.append(optimizer._velocity_hats)
    return [slot[slot_index(optimizer, variable)] for slot in slots]


def schedule_of(optimizer: Optimizer) -> Any:
    """Returns the schedule or function behind the learning rate, or None for a plain number."""
    return optimizer._learning_rate if callable(optimizer._learning_rate) else None


def without_accumulation(optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
    """Turns gradient accumulation off for one block, and keeps the present learning rate."""
    if schedule_of(optimizer) is None:
        return patched(optimizer, gradient_accumulation_steps=None)
    rate = optimizer.learning_rate
    return patched(optimizer, gradient_accumulation_steps=None, _learning_rate=lambda: rate)


def is_decayed(optimizer: Optimizer, variable: Any) -> bool:
    """Says whether the optimizer applies weight decay to the variable.

    Before Keras 3.16, exclusions by name are matched against the name of the `tf.Variable`.
    """
    return optimizer._use_weight_decay(storage_of(variable) if _IS_TENSORFLOW else variable)


def inherit_decay_exclusion(optimizer: Optimizer, original: Any, replacement: Any) -> None:
    excluded = contract.once_made(optimizer, "_exclude_from_weight_decay") or set()
    if optimizer._var_key(original) in excluded:
        excluded.add(optimizer._var_key(replacement))


def public_class(optimizer: Optimizer) -> type:
    """Returns the optimizer's public class.

    On PyTorch that differs from its type, since `Adam()` returns an object of a hidden subclass.
    """
    cls = type(optimizer)
    is_hidden = cls.__module__.startswith("keras.src.backend.")
    return getattr(keras.optimizers, cls.__name__, cls) if is_hidden else cls


def has_own_clipping(optimizer: Optimizer) -> bool:
    """Says whether a subclass clips in its own way, or may change gradients before clipping."""
    methods = "apply", "apply_gradients", "_backend_apply_gradients", "_clip_gradients"
    return any(overrides(optimizer, method) for method in (*methods, "_clip_by_norm"))


def drop_missing_gradients(
    optimizer: Optimizer, grads: Sequence[Any], variables: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """Drops the pairs whose gradient is None, with Keras's own warning and error."""
    return optimizer._filter_empty_gradients(grads, variables)


def without_options(optimizer: Optimizer, *names: str) -> contextlib.AbstractContextManager[None]:
    """Sets the named options of the optimizer to None for one block."""
    return patched(optimizer, **dict.fromkeys(names))


def set_option(optimizer: Optimizer, name: str, value: Any) -> None:
    setattr(optimizer, name, value)


def overrides(optimizer: Optimizer, method: str) -> bool:
    inherited = getattr(Optimizer, method)
    return method in vars(optimizer) or getattr(type(optimizer), method) is not inherited


def has_replaced_methods(optimizer: Optimizer) -> bool:
    """Says whether any method was replaced on the optimizer object itself."""
    own = vars(optimizer).keys()
    shadowed = (
        vars(cls)[name] for cls in type(optimizer).__mro__ for name in own & vars(cls).keys()
    )
    return any(map(callable, shadowed))
