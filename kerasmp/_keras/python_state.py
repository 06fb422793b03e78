"""Saves and restores the Python state that a call of layers can read or change.

That state lies in *holders*: objects with attributes, containers, closure cells, globals and random
generators.
"""

import contextlib
import contextvars
import copy
import dataclasses
import functools
import inspect
import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, final

import keras
import numpy as np

from kerasmp._keras import reachable, running
from kerasmp._keras.interception import for_this_thread
from kerasmp._keras.stock_layers import is_keras_class

# Attributes with these prefixes belong to Keras, a framework or kerasmp, and not to the user.
_INTERNAL_PREFIXES = (
    "_kerasmp",
    "_self_",
    "_torch_",
    "_build",
    "_called",
    "_parent_path",
    "_path",
    "_keras_",
)
_NOT_IN_A_CALL = "__init__", "build", "get_config", "from_config"
_GENERATORS = random.Random, np.random.RandomState, np.random.BitGenerator
# The functions of these packages keep no state between calls.
_STATELESS_PACKAGES = (
    "builtins",
    "math",
    "keras",
    "kerasmp",
    "jax",
    "tensorflow",
    "torch",
    "functools",
    "typing",
)
_SEQUENCES = list | set | deque
_GONE = object()

# A snapshot has one value for each holder.
Values = list[Any]
_OWN_GENERATORS = contextvars.ContextVar[tuple[Any, ...]]("own generators", default=())


@dataclasses.dataclass(eq=False)
class _Globals:
    """Stands for the global variables that one function names."""

    table: dict[str, Any]
    names: tuple[str, ...]


@final
class PythonState:
    """Takes a snapshot of all Python state that a call of these layers can reach.

    Create it before the call.

    Attributes:
        found: All the objects that the call can reach.
        has_foreign_code: Whether they include a library that may keep state out of sight.
    """

    def __init__(self, layers: Sequence[Any], arguments: Any = None) -> None:
        own = set(map(id, layers))

        def inside(value: Any) -> Iterable[Any]:
            # For a layer that is not being called, such as the parent, the attributes count but the
            # children do not.
            is_outside = isinstance(value, keras.Layer) and id(value) not in own
            parts = _inside(value)
            return (x for x in parts if not isinstance(x, keras.Layer)) if is_outside else parts

        self.found = list(reachable.objects(*layers, arguments, inside=inside))
        self.has_foreign_code = any(map(_is_foreign_code, self.found))
        self._holders = list(filter(_holds_state, self.found))
        self._before = self._read()
        self._changed: set[int] = set()

    def take_changes(self) -> list[Any]:
        """Returns the objects that the call has newly stored in attributes and containers."""
        left = []
        for holder, old, new in zip(self._holders, self._before, self._read(), strict=True):
            if _is_same(old, new):
                continue
            self._changed.add(id(holder))
            left += _left_in(holder, old)
        return left

    def put_back(self) -> None:
        """Restores the state from before the call.

        A random generator that the call has not used is left alone, since another thread may be
        drawing from it.
        """
        self._write(self._before)

    @contextlib.contextmanager
    def as_before(self) -> Iterator[None]:
        """Restores the state from before the call for one block, and then the present state."""
        now = self._read()
        self.put_back()
        try:
            yield
        finally:
            self._write(now)

    def _read(self) -> Values:
        return list(map(_value_of, self._holders))

    def _write(self, values: Values) -> None:
        for holder, value in zip(self._holders, values, strict=True):
            is_unused_generator = (
                isinstance(holder, _GENERATORS) and id(holder) not in self._changed
            )
            if is_unused_generator:
                continue
            now = _value_of(holder)
            if not _is_same(now, value):
                _set(holder, now, value)


@final
class OwnAttributes:
    """Takes a snapshot of some objects' attributes, and of the containers and generators in them.

    It goes no deeper, since other threads may be writing to the objects beyond.
    """

    def __init__(self, owners: Sequence[Any]) -> None:
        values = [value for owner in owners for value in _attributes(owner).values()]
        values += [x.bit_generator for x in values if isinstance(x, np.random.Generator)]
        inner = [x for x in values if isinstance(x, (list, dict, set, *_GENERATORS))]
        self._before = [(x, _value_of(x)) for x in (*owners, *inner) if _holds_state(x)]

    def added(self) -> list[Any]:
        """Returns the objects that have been stored in the attributes and containers since."""
        return [value for holder, old in self._before for value in _left_in(holder, old)]

    def put_back(self, is_placeholder: Callable[[Any], bool]) -> None:
        """Restores the attributes and the random generators.

        A container is usually left alone, since there is no telling which thread has written to it.
        It is restored if it now holds a placeholder, because only a trace can have put that there.
        """
        for holder, old in self._before:
            is_container = isinstance(holder, list | dict | set)
            if is_container and not any(map(is_placeholder, _left_in(holder, old))):
                continue
            now = _value_of(holder)
            if not _is_same(now, old):
                _set(holder, now, old)


@contextlib.contextmanager
def own_generators(seed: int) -> Iterator[None]:
    """Gives this thread a `random` and an `np.random` of its own, from that seed, for one block."""
    with contextlib.ExitStack() as stack:
        generators = random.Random(seed), np.random.RandomState(seed)
        stack.enter_context(running.setting(_OWN_GENERATORS, generators))
        for module, own in zip((random, np.random), generators, strict=True):
            names = [name for name in dir(own) if name in module.__all__]
            stack.enter_context(
                for_this_thread(module, **{name: getattr(own, name) for name in names})
            )
        yield


def _left_in(holder: Any, old: Any) -> list[Any]:
    """Returns the objects that can be reached through the items that a holder has gained."""
    if isinstance(holder, _GENERATORS):
        return []
    known = set(map(id, _items(old)))
    new = [value for value in _items(_value_of(holder)) if id(value) not in known]
    return list(reachable.objects(*new, inside=_inside))


def _inside(value: Any) -> Iterable[Any]:
    """Returns the objects that a call could reach directly from `value`.

    - A stock Keras layer leads only to the functions that it was given, such as a `Lambda`'s.
    - A container leads to its items.
    - `random`, `np.random` and their functions lead to the generator that they draw from.
    - A user's function leads to its closure and to the globals that it names.
    - A user's object leads to its attributes, its classes, and the methods that a call may use.
    """
    if isinstance(value, keras.Layer) and is_keras_class(value):
        return [
            x for x in vars(value).values() if isinstance(x, types.FunctionType | functools.partial)
        ]
    if isinstance(value, deque) and _holds_state(value):
        return list(value)
    if isinstance(value, dict | _SEQUENCES | tuple):
        return reachable.contents(value)
    if isinstance(value, np.random.Generator):
        return [value.bit_generator]
    if value is random or value is np.random:
        return [value.random]
    method = inspect.unwrap(value) if inspect.isfunction(value) else value
    owner = getattr(method, "__self__", None)
    if isinstance(owner, (*_GENERATORS, np.random.Generator)):
        # A function that `own_generators` has wrapped draws from this thread's own generator.
        is_wrapped = method is not value
        own = (x for x in _OWN_GENERATORS.get() if is_wrapped and isinstance(owner, type(x)))
        return [next(own, owner)]
    if inspect.isfunction(value):
        return () if reachable.is_library(value) else _inside_function(value)
    if isinstance(value, type):
        return () if reachable.is_library(value) else _attributes(value).values()
    if not _is_users_object(value):
        is_closed = isinstance(value, keras.Metric | keras.random.SeedGenerator)
        return () if is_closed else reachable.contents(value)
    classes = [cls for cls in type(value).__mro__ if not reachable.is_library(cls)]
    members = [x for cls in classes for name, x in vars(cls).items() if name not in _NOT_IN_A_CALL]
    code = [getattr(x, "fget", None) or getattr(x, "__func__", x) for x in members]
    return [*_attributes(value).values(), *classes, *code]


def _inside_function(function: Any) -> list[Any]:
    named = _Globals(function.__globals__, reachable.names_in(function.__code__))
    return [*reachable.contents(function), *(function.__closure__ or ()), named]


def _is_users_object(value: Any) -> bool:
    if isinstance(value, type | types.ModuleType | keras.Metric) or not hasattr(value, "__dict__"):
        return False
    return isinstance(value, types.SimpleNamespace) or not reachable.is_library(type(value))


def _holds_state(value: Any) -> bool:
    if isinstance(value, dict | _SEQUENCES):
        return len(value) <= reachable.MOST_ITEMS
    if isinstance(value, type):
        return not reachable.is_library(value)
    has_state = isinstance(value, (*_GENERATORS, types.CellType, _Globals))
    return (has_state and not isinstance(value, random.SystemRandom)) or _is_users_object(value)


def _is_foreign_code(value: Any) -> bool:
    """Says whether the value is a module, function or class whose state cannot be followed."""
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0] not in _STATELESS_PACKAGES
    if not (inspect.isroutine(value) or isinstance(value, type)):
        return False
    package = (getattr(value, "__module__", None) or "builtins").partition(".")[0]
    is_read = isinstance(value, types.FunctionType | type) and not reachable.is_library(value)
    return not (is_read or package in _STATELESS_PACKAGES)


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, _Globals):
        return {name: value.table[name] for name in value.names if name in value.table}
    if isinstance(value, type):
        return {
            name: x
            for name, x in vars(value).items()
            if not (name.startswith("__") or hasattr(x, "__get__"))
        }
    if not isinstance(value, keras.Layer):
        return dict(vars(value))
    own = vars(value)
    of_keras = _keras_attributes(isinstance(value, keras.Model))
    return {k: own[k] for k in own.keys() - of_keras if not k.startswith(_INTERNAL_PREFIXES)}


@functools.cache
def _keras_attributes(of_model: bool) -> frozenset[str]:
    """Returns the names of the attributes that Keras itself gives to every layer or model."""
    blank = keras.Model(name="blank") if of_model else keras.Layer(name="blank")
    return frozenset(vars(blank)) | {"call", "quantized_call", "add_loss", "rematerialized_call"}


def _value_of(holder: Any) -> Any:
    """Returns a shallow copy of a holder's present contents."""
    if isinstance(holder, random.Random):
        return holder.getstate()
    if isinstance(holder, np.random.RandomState):
        return (holder.get_state(legacy=False),)
    if isinstance(holder, np.random.BitGenerator):
        return (holder.state,)
    if isinstance(holder, types.CellType):
        with contextlib.suppress(ValueError):
            return [holder.cell_contents]
        return [_GONE]
    if isinstance(holder, _SEQUENCES):
        return list(holder)
    return dict(holder) if isinstance(holder, dict) else _attributes(holder)


def _set(holder: Any, now: Any, value: Any) -> None:
    """Gives a holder the contents `value`. `now` is what `_value_of` returns for it at present."""
    if isinstance(holder, random.Random):
        holder.setstate(value)
    elif isinstance(holder, np.random.RandomState):
        holder.set_state(copy.deepcopy(value[0]))
    elif isinstance(holder, np.random.BitGenerator):
        holder.state = copy.deepcopy(value[0])
    elif isinstance(holder, types.CellType):
        holder.cell_contents = value[0]
    elif isinstance(holder, list):
        # This uses the list's own method, since TensorFlow refuses to save a tracked list that was
        # changed behind its back.
        holder[:] = value
    elif isinstance(holder, set):
        set.clear(holder)
        set.update(holder, value)
    elif isinstance(holder, deque):
        holder.clear()
        holder.extend(value)
    elif isinstance(holder, type):
        for key in now.keys() - value.keys():
            delattr(holder, key)
        for key, each in value.items():
            setattr(holder, key, each)
    else:
        own = holder.table if isinstance(holder, _Globals) else holder
        table = own if isinstance(own, dict) else vars(own)
        for key in now.keys() - value.keys():
            del table[key]
        table.update(value)


def _items(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value


def _is_same(a: Any, b: Any) -> bool:
    """Says whether two results of `_value_of` hold the very same objects, or generator state."""
    if isinstance(a, tuple):
        is_from_numpy = len(a) == 1
        if is_from_numpy:
            return all(map(np.array_equal, keras.tree.flatten(a), keras.tree.flatten(b)))
        return a == b
    if len(a) != len(b):
        return False
    if isinstance(a, dict):
        return all(value is b.get(key, _GONE) for key, value in a.items())
    return all(x is y for x, y in zip(a, b, strict=True))
