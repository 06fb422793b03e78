"""Finds the variables that a model's forward pass or its loss may write.

Keras's lists are not enough: they lack a stateful RNN's states, and any variable of the framework's
own. So this follows the model's attributes, into the user's own objects and closures too.
"""

import functools
import inspect
from collections.abc import Iterable
from typing import Any

import keras

from kerasmp._internal import keras_private
from kerasmp.backend import backend
from kerasmp.backend.interface import Variable

_LIBRARIES = {"builtins", "jax", "jaxlib", "keras", "kerasmp", "numpy", "tensorflow", "torch"}
# Seeds must move on, or a draw that gives NaN would come again at every step.
_LEFT_ALONE = (
    keras.random.SeedGenerator,
    keras.callbacks.Callback,
    keras.Metric,
    type,
)


def of(model: keras.Model) -> list[Variable]:
    found: list[Variable] = []
    constant: list[Variable] = [*model.trainable_variables, *model.metrics_variables]
    seen: dict[int, Any] = {}  # The values keep their ids taken.
    pending: list[Any] = [model]
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, _LEFT_ALONE):
            continue
        seen[id(value)] = value
        if backend.is_variable(value):
            found.append(value)
        elif isinstance(value, keras.optimizers.Optimizer):
            constant += value.variables  # On JAX, a second one's travel among the model's.
        else:
            found += backend.state_in(value)
            pending += _contents(value)
        if isinstance(value, keras.Layer):
            constant += _never_written(value)
    known = set(map(keras_private.variable_key, constant))
    distinct = {keras_private.variable_key(variable): variable for variable in found}
    return [variable for key, variable in distinct.items() if key not in known]


def _never_written(layer: keras.Layer) -> list[Variable]:
    """Weights, which may be large, that only an optimizer changes."""
    is_frozen = not layer.trainable and type(layer).__module__.startswith("keras.")
    if is_frozen or layer.quantization_mode:
        return keras_private.own_weights(layer)
    return keras_private.own_parameters(layer)


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set):
        return value
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return [value.__self__]
    if inspect.isfunction(value):
        return [] if _is_library(value) else inspect.getclosurevars(value).nonlocals.values()
    is_open = isinstance(value, keras.Layer | keras.Loss) or not _is_library(type(value))
    return getattr(value, "__dict__", {}).values() if is_open else ()


def _is_library(definition: Any) -> bool:
    return (definition.__module__ or "builtins").partition(".")[0] in _LIBRARIES
