"""Finds the objects that a model's code can reach.

Keras's own lists are not enough. They lack the states of a stateful RNN, the framework's own
variables, and all optimizers but one. So this follows the model's attributes into the user's own
objects, and from their code to the closures and globals that the code names.
"""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import keras

_LIBRARIES = {"jax", "jaxlib", "keras", "kerasmp", "numpy", "tensorflow", "torch"}
# The search looks inside objects of these library classes. It stops at other library objects.
_OPEN = keras.Layer, keras.Loss, keras.Metric, keras.random.SeedGenerator, types.SimpleNamespace
# A container with more items than this is taken for data, such as a replay buffer.
MOST_ITEMS = 4096
_PLAIN = {type(None), bool, int, float, str, bytes}
_CLOSED = keras.optimizers.Optimizer, keras.callbacks.Callback


def objects(*roots: Any, inside: Callable[[Any], Iterable[Any]] | None = None) -> Iterator[Any]:
    """Yields each object that can be reached from the roots once, leaving out numbers and text.

    The search does not look inside optimizers and callbacks.

    Args:
        *roots: The objects to start from.
        inside: Returns the objects that one object leads to. By default that is `contents`.
    """
    # The objects are kept alive, so that Python cannot reuse their ids.
    seen: dict[int, Any] = {}
    pending: list[Any] = list(reversed(roots))
    while pending:
        value = pending.pop()
        if type(value) not in _PLAIN and id(value) not in seen:
            seen[id(value)] = value
            yield value
            if not isinstance(value, _CLOSED) and (inside or not isinstance(value, type)):
                # With `+=`, a proxy object would be asked for its `__radd__`.
                pending.extend((inside or contents)(value))


def _is_users(value: Any) -> bool:
    """Says whether the value is a function from outside the frameworks and the standard library."""
    return inspect.isfunction(value) and not is_library(value)


def contents(value: Any) -> Iterable[Any]:
    """Returns the objects that a container, a function or a user's object refers to directly."""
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
    # This is a decorated function, such as a `tf.function`.
    if hasattr(type(value), "__get__") and hasattr(value, "__wrapped__"):
        return [value.__wrapped__, *(_named_by(value) if _is_users(value) else ())]
    if inspect.isfunction(value):
        return _named_by(value) if _is_users(value) else []
    own_classes = [cls for cls in type(value).__mro__ if not is_library(cls)]
    if not (own_classes or isinstance(value, _OPEN)):
        return ()
    attributes = getattr(value, "__dict__", {})
    found = list(attributes.values())
    for member in filter(callable, (v for cls in own_classes for v in vars(cls).values())):
        is_plain = _is_users(member) and not hasattr(member, "__wrapped__")
        # In a method, the name `optimizer` means `self.optimizer`, and not a global of that name.
        found += _named_by(member, ignored=attributes) if is_plain else [member]
    return found


def _named_by(function: Any, ignored: Container[str] = ()) -> list[Any]:
    """Returns the values in a function's closure, and the globals and modules that it names.

    The globals whose names are in `ignored` are left out.
    """
    names = names_in(function.__code__)
    found = [function.__globals__.get(name) for name in names if name not in ignored]
    # An import inside the function leaves no global behind.
    imported = (sys.modules.get(name) for name in names if name not in function.__globals__)
    modules = [each for each in found if inspect.ismodule(each)]
    modules += [each for each in imported if each and not _is_library_name(each.__name__)]
    # A module is returned as a whole only if the code names nothing inside it.
    found = [x for x in found if not inspect.ismodule(x) or vars(x).keys().isdisjoint(names)]
    found += _members(modules, names)
    for cell in function.__closure__ or ():
        # An empty cell raises a `ValueError`.
        with contextlib.suppress(ValueError):
            found.append(cell.cell_contents)
    return found


def _members(modules: list[types.ModuleType], names: tuple[str, ...]) -> list[Any]:
    """Returns the members with these names in the modules, and in submodules with these names."""
    found = []
    seen = set(modules)
    pending = list(modules)
    while pending:
        table = vars(pending.pop())
        for member in (table[name] for name in names if name in table):
            if not inspect.ismodule(member):
                found.append(member)
            elif member not in seen:
                seen.add(member)
                pending.append(member)
    return found


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    """Returns the globals, attributes and modules that the code, or code inside it, names."""
    inner = (value for value in code.co_consts if isinstance(value, types.CodeType))
    return tuple(dict.fromkeys([*code.co_names, *(n for each in inner for n in names_in(each))]))


def is_library(definition: Any) -> bool:
    return _is_library_name(definition.__module__ or "builtins")


def _is_library_name(module: str) -> bool:
    package = module.partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names
