"""Finds the objects that a model's code can reach.

Keras's lists are not enough: they lack a stateful RNN's states, any variable of the framework's
own, and all optimizers but one. So this follows the model's attributes, into the user's own
objects, and from their code to the closures and globals that it loads.
"""

import contextlib
import dis
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

_LIBRARIES = {"jax", "jaxlib", "keras", "kerasmp", "numpy", "tensorflow", "torch"}
_OPEN = keras.Layer, keras.Loss, keras.Metric, keras.random.SeedGenerator, types.SimpleNamespace
MOST_ITEMS = 4096  # A longer container is data, such as a replay buffer.
_PLAIN = {type(None), bool, int, float, str, bytes}
_CLOSED = keras.optimizers.Optimizer, keras.callbacks.Callback


def objects(*roots: Any, inside: Callable[[Any], Iterable[Any]] | None = None) -> Iterator[Any]:
    """Each object once, without numbers and text. Optimizers and callbacks are not opened.
    `inside` takes the place of `contents`."""
    seen: dict[int, Any] = {}  # The values keep their ids taken.
    pending: list[Any] = list(reversed(roots))
    while pending:
        value = pending.pop()
        if type(value) not in _PLAIN and id(value) not in seen:
            seen[id(value)] = value
            yield value
            if not isinstance(value, _CLOSED) and (inside or not isinstance(value, type)):
                pending.extend((inside or contents)(value))  # `+=` would ask a proxy.


def _is_users(value: Any) -> bool:
    """Whether it is a function from outside the frameworks and the standard library."""
    return inspect.isfunction(value) and not is_library(value)


def contents(value: Any) -> Iterable[Any]:
    if isinstance(value, dict | list | tuple | set) and len(value) > MOST_ITEMS:
        return ()
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set):
        return value
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if hasattr(type(value), "__get__") and hasattr(value, "__wrapped__"):  # Such as `tf.function`.
        return [value.__wrapped__, *(_named_by(value) if _is_users(value) else ())]
    if inspect.isfunction(value):
        return _named_by(value) if _is_users(value) else []
    own_classes = [cls for cls in type(value).__mro__ if not is_library(cls)]
    if not (own_classes or isinstance(value, _OPEN)):
        return ()
    methods = filter(callable, (v for cls in own_classes for v in vars(cls).values()))
    return [*getattr(value, "__dict__", {}).values(), *methods]


def _named_by(function: Any) -> list[Any]:
    found = []
    for is_import, first, *attributes in _loaded_names(function.__code__):
        value = (sys.modules if is_import else function.__globals__).get(first)
        for name in attributes:
            value = vars(value).get(name) if inspect.ismodule(value) else value
        found.append(value)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It has no value yet.
            found.append(cell.cell_contents)
    return found


@functools.lru_cache(maxsize=4096)
def _loaded_names(code: types.CodeType) -> tuple[tuple[Any, ...], ...]:
    """For each global or module that it loads: whether that is imported, its name, and the
    attributes that are then taken. Also for the functions and comprehensions inside it."""
    found: list[tuple[Any, ...]] = []
    is_open = False
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "IMPORT_NAME"):
            found.append((step.opname == "IMPORT_NAME", step.argval))
            is_open = True
        elif is_open and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            found[-1] += (step.argval,)
        elif step.opname != "EXTENDED_ARG":
            is_open = False
    inner = (value for value in code.co_consts if isinstance(value, types.CodeType))
    return tuple(dict.fromkeys([*found, *(name for each in inner for name in _loaded_names(each))]))


def is_library(definition: Any) -> bool:
    package = (definition.__module__ or "builtins").partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names
