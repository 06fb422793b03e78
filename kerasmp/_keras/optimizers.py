"""What a Keras optimizer keeps to itself: its slots, its counter and its tables of variables."""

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
    """The same for a Keras variable, the `tf.Variable` behind it, and each replica's copy."""
    # Keras would ask for its `value`, which is a mere tensor while it is being cast or widened.
    stored = storage_of(variable)
    return Optimizer._var_key(None, stored if _IS_TENSORFLOW and stored is not None else variable)


def built_on(optimizer: Optimizer) -> list[Any]:
    return list(optimizer._trainable_variables)


def unbuilt_like(optimizer: Optimizer) -> Optimizer:
    """A new optimizer with the same settings. A learning rate that is code is shared."""
    with patched(
        optimizer, **{"_learning_rate": 0.0} if (schedule := schedule_of(optimizer)) else {}
    ):
        config = optimizer.get_config()
    new = type(optimizer).from_config(config | ({"learning_rate": schedule} if schedule else {}))
    excluded = {k: v for k, v in vars(optimizer).items() if k.startswith("_exclude_from_weight")}
    vars(new).update({name: copy.copy(value) for name, value in excluded.items()})
    return new


def repoint(optimizer: Optimizer, old: Sequence[Any], new: Sequence[Any]) -> None:
    """Makes the slots and the settings that a built optimizer has for `old` those of `new`."""
    pairs = list(zip(old, new, strict=True))
    heirs = {id(a): b for a, b in pairs}
    keys = {variable_key(a): variable_key(b) for a, b in pairs}
    changed: dict[str, Any] = {
        "_trainable_variables": [heirs.get(id(v), v) for v in optimizer._trainable_variables]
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
    """The count behind `iterations`, before it is divided by the accumulation window."""
    return optimizer._iterations


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that do the work: a `MultiOptimizer`'s, or just this one."""
    return list(getattr(optimizer, "optimizers", [optimizer]))


def accumulator_slots(optimizer: Optimizer) -> list[keras.Variable]:
    return list(contract.once_made(optimizer, "_accumulated_gradients") or ())


def average_slots(optimizer: Optimizer) -> Any:
    return contract.once_made(optimizer, "_model_variables_moving_average")


def replace_averages(optimizer: Optimizer, stand_in: Any) -> None:
    optimizer.__dict__["_model_variables_moving_average"] = stand_in


def slots_of(optimizer: Optimizer, variable: Any) -> list[keras.Variable]:
    """Adam's moments, or SGD's velocity if it has one."""
    if isinstance(optimizer, keras.optimizers.SGD):
        slots = [optimizer.momentums] if optimizer.momentum else []
    else:
        slots = [optimizer._momentums, optimizer._velocities]
        slots += [optimizer._velocity_hats] if optimizer.amsgrad else []
    return [slot[slot_index(optimizer, variable)] for slot in slots]


def schedule_of(optimizer: Optimizer) -> Any:
    """The schedule or function behind the learning rate, or None for a plain number."""
    return optimizer._learning_rate if callable(optimizer._learning_rate) else None


def without_accumulation(optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
    """Inside, the optimizer applies at once, at the learning rate that it has now."""
    if schedule_of(optimizer) is None:
        return patched(optimizer, gradient_accumulation_steps=None)
    rate = optimizer.learning_rate
    return patched(optimizer, gradient_accumulation_steps=None, _learning_rate=lambda: rate)


def is_decayed(optimizer: Optimizer, variable: Any) -> bool:
    """Before Keras 3.16, exclusions by name are matched against a `tf.Variable`'s own name."""
    return optimizer._use_weight_decay(storage_of(variable) if _IS_TENSORFLOW else variable)


def inherit_decay_exclusion(optimizer: Optimizer, original: Any, heir: Any) -> None:
    excluded = contract.once_made(optimizer, "_exclude_from_weight_decay") or set()
    if optimizer._var_key(original) in excluded:
        excluded.add(optimizer._var_key(heir))


def public_class(optimizer: Optimizer) -> type:
    """Its class; but on PyTorch, where `Adam()` makes an object of a hidden subclass, `Adam`."""
    cls = type(optimizer)
    is_hidden = cls.__module__.startswith("keras.src.backend.")
    return getattr(keras.optimizers, cls.__name__, cls) if is_hidden else cls


def has_own_clipping(optimizer: Optimizer) -> bool:
    """Whether a subclass may change the gradients before they are clipped, or clips its own way."""
    methods = "apply", "apply_gradients", "_backend_apply_gradients", "_clip_gradients"
    return any(overrides(optimizer, method) for method in (*methods, "_clip_by_norm"))


def drop_missing_gradients(
    optimizer: Optimizer, grads: Sequence[Any], variables: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """Drops the pairs whose gradient is None, with Keras's own warning and error."""
    return optimizer._filter_empty_gradients(grads, variables)


def without_options(optimizer: Optimizer, *names: str) -> contextlib.AbstractContextManager[None]:
    """Inside, these options are off."""
    return patched(optimizer, **dict.fromkeys(names))


def set_option(optimizer: Optimizer, name: str, value: Any) -> None:
    setattr(optimizer, name, value)


def overrides(optimizer: Optimizer, method: str) -> bool:
    inherited = getattr(Optimizer, method)
    return method in vars(optimizer) or getattr(type(optimizer), method) is not inherited


def has_replaced_methods(optimizer: Optimizer) -> bool:
    own = vars(optimizer).keys()
    shadowed = (
        vars(cls)[name] for cls in type(optimizer).__mro__ for name in own & vars(cls).keys()
    )
    return any(map(callable, shadowed))
