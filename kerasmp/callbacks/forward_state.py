"""Finds the variables that a model's forward pass or its loss may write.

Keras's lists are not enough: they lack a stateful RNN's states, and any variable of the framework's
own. So this follows the model's attributes, into the user's own objects, and from their code to the
closures and globals that it names.
"""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Iterable
from typing import Any

import keras

from kerasmp._internal import keras_private
from kerasmp.backend import backend
from kerasmp.backend.interface import Variable

_LIBRARIES = {"jax", "jaxlib", "keras", "kerasmp", "numpy", "tensorflow", "torch"}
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
            # On JAX, a second one's variables travel among the model's.
            trained = keras_private.built_on(getattr(value, "inner_optimizer", value))
            constant += [*value.variables, *trained]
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
        return [] if _is_library(value) else _named_by(value)
    own_classes = [cls for cls in type(value).__mro__ if not _is_library(cls)]
    if not (own_classes or isinstance(value, keras.Layer | keras.Loss | types.SimpleNamespace)):
        return ()
    methods = filter(inspect.isfunction, (v for cls in own_classes for v in vars(cls).values()))
    return [*getattr(value, "__dict__", {}).values(), *methods]


def _named_by(function: Any) -> list[Any]:
    names = function.__code__.co_names
    found = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It has no value yet.
            found.append(cell.cell_contents)
    return found


def _is_library(definition: Any) -> bool:
    package = (definition.__module__ or "builtins").partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names
