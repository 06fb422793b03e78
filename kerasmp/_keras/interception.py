"""The one way in which kerasmp changes an object of Keras or of a framework.

A method is changed by a *transform*: `transform(proceed, target, *args, **kwargs)`, which calls
`proceed(target, ...)` for the rest of the chain. Its place in the chain comes from its `Stage`, and
never from when it was added. A transform does not write to its target, which other threads may be
using: it hands `proceed` a `variant`. A method with no transform left is what it was before.
"""

import contextlib
import dataclasses
import enum
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, MappingProxyType
from typing import Any, NamedTuple, TypeVar

import keras

from kerasmp._keras import contract

T = TypeVar("T")
Transform = Callable[..., Any]

FORWARD = "call", "quantized_call"  # Either may do a layer's work.
_CHAINS = "_kerasmp_chains"
_LOCK = threading.RLock()


class Stage(enum.IntEnum):
    """The places in a chain, outermost first."""

    STAND_IN = enum.auto()  # Does the method's work itself, for a while.
    WATCH = enum.auto()
    FOREIGN_WRITES = enum.auto()

    # On a model's `fit`, `evaluate` and the like.
    CURE_VALIDATION = enum.auto()
    BACKUP = enum.auto()
    ENTRY = enum.auto()
    RUN = enum.auto()

    # On `train_step` and the loss.
    RETRACE = enum.auto()  # Does nothing, but makes the step a function that JAX has not seen.
    FAST_PRODUCTS = enum.auto()
    TIMING = enum.auto()
    UNDO = enum.auto()
    PARAM_NORM = enum.auto()
    COUNT = enum.auto()
    LINEAR_MEMORY = enum.auto()  # On `test_step` and `generate_step`.
    VIEW = enum.auto()  # Also on the properties of a layer that read its policy.
    CHUNK_MODEL = enum.auto()

    # On a layer's call. Whatever changes its numbers lies inside `RECOMPUTE`, to be repeated.
    CHUNK_HEAD = enum.auto()
    WIDEN_ATTENTION = enum.auto()  # Also on JAX's function.
    RECOMPUTE = enum.auto()
    WIDEN = enum.auto()
    FLASH = enum.auto()  # Also on `dot_product_attention`, as is the next.
    FAST = enum.auto()
    PRODUCT = enum.auto()
    SUM_LOOKUP = enum.auto()

    # On the methods that save and load.
    MARK_LORA = enum.auto()
    FILES = enum.auto()


class _Link(NamedTuple):
    stage: Stage
    transform: Transform
    block: object  # Tells apart those that last for a `with` block. None for a lasting one.


@dataclasses.dataclass(frozen=True)
class _Chain:
    """It is never changed: a trace that holds its `entry` keeps the stages that it had."""

    links: tuple[_Link, ...]
    foreign: Any  # What the target itself had in that place before, or None.
    entry: Any  # What the target has in that place now: a function, or a property.
    retire: Callable[[], None]  # From then on, `entry` only passes its calls on.


def intercept(
    target: Any, methods: str | tuple[str, ...], stage: Stage, transform: Transform | None
) -> None:
    """Sets that stage of an object's or a class's methods, or with None clears it.

    For a class's property, the method is its getter.

    Raises:
        ContractError: If the target has no such method.
    """
    added = [] if transform is None else [_Link(stage, transform, None)]

    def edit(links: tuple[_Link, ...]) -> list[_Link]:
        return [link for link in links if link.stage != stage or link.block] + added

    for method in (methods,) if isinstance(methods, str) else methods:
        if added or _CHAINS in vars(target):
            _change(target, method, edit)


@contextlib.contextmanager
def intercepting(
    target: Any, stage: Stage, *, own_thread: Any = False, **transforms: Transform
) -> Iterator[None]:
    """Adds a transform to each of these methods, for one block.

    A watcher sees only the calling thread, as does any transform with `own_thread`. The others see
    all threads, since a strategy runs its replicas in threads.
    """
    block = object()
    thread = threading.get_ident()

    def on_own_thread(transform: Transform, proceed: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return transform(proceed, *args, **kwargs)
        return proceed(*args, **kwargs)

    try:
        for method, transform in transforms.items():
            if own_thread or stage is Stage.WATCH:
                transform = functools.partial(on_own_thread, transform)
            link = _Link(stage, transform, block)
            _change(target, method, lambda links: [link, *links])  # noqa: B023
        yield
    finally:
        for method in transforms:
            _change(target, method, lambda links: [x for x in links if x.block is not block])


@contextlib.contextmanager
def for_this_thread(target: Any, **functions: Callable[..., Any]) -> Iterator[None]:
    """Inside, this thread finds these functions in a module or an object. The others do not.

    Code that takes one of them meanwhile, as `from random import random` does, has the target's own
    again once the block has ended.
    """
    is_open = True

    def call(function: Any, proceed: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if is_open else proceed(owner, *args, **kwargs)

    transforms = {name: functools.partial(call, each) for name, each in functions.items()}
    try:
        with intercepting(target, Stage.STAND_IN, own_thread=True, **transforms):
            yield
    finally:
        is_open = False


def instead(function: Callable[..., Any]) -> Transform:
    """A transform that calls `function` with the arguments, and leaves the method out."""
    return lambda _proceed, _target, /, *args, **kwargs: function(*args, **kwargs)


def chains_of(target: Any) -> dict[str, list[str]]:
    """The stages of each method that has any, outermost first.

    >>> layer = keras.layers.Dense(1)
    >>> for stage in (Stage.PRODUCT, Stage.RECOMPUTE):
    ...     intercept(layer, "call", stage, lambda proceed, *args: proceed(*args))
    >>> chains_of(layer)
    {'call': ['RECOMPUTE', 'PRODUCT']}
    """
    chains = sorted(_chains(target).items())
    return {method: [link.stage.name for link in chain.links] for method, chain in chains}


def variant(target: T, **attributes: Any) -> T:
    """A twin with the same variables and other attributes. The target is not touched."""
    contract.require_patchable(target, attributes)
    twin = object.__new__(type(target))
    vars(twin).update(vars(target), **attributes)
    return twin


@contextlib.contextmanager
def patched(target: Any, **attributes: Any) -> Iterator[None]:
    """Gives an object or a module other values for one block, out of sight of Keras's tracking.

    Raises:
        ContractError: If it has no such attribute.
    """
    contract.require_patchable(target, attributes)
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def has_own(layer: keras.Layer, method: str) -> bool:
    """Whether the user's class or object replaces that method of `keras.Model`."""
    base = keras.Model if isinstance(layer, keras.Model) else keras.Layer
    inherited = getattr(base, method, None)
    is_overridden = getattr(type(layer), method, inherited) is not inherited
    return is_overridden or is_replaced(layer, method)


def is_replaced(target: Any, method: str) -> bool:
    """Says whether other code than kerasmp's has replaced that method on the object itself."""
    return _foreign(target, method) is not None


def _chains(target: Any) -> Mapping[str, _Chain]:
    return vars(target).get(_CHAINS, {})


def _foreign(target: Any, method: str) -> Any:
    own = vars(target).get(method)
    chain = _chains(target).get(method)
    return chain.foreign if chain and own is chain.entry else own


def _change(target: Any, method: str, edit: Callable[[tuple[_Link, ...]], list[_Link]]) -> None:
    with _LOCK:
        chains = dict(_chains(target))
        old = chains.pop(method, None)
        links = tuple(sorted(edit(old.links if old else ()), key=lambda link: link.stage))
        is_outermost = old is not None and vars(target).get(method) is old.entry
        if (links == old.links and is_outermost) if old else not links:
            return
        foreign = _foreign(target, method)
        if links:
            contract.require_patchable(target, [method])
            chains[method] = _new_chain(target, method, links, foreign)
        if (
            old and not is_outermost
        ):  # Someone has wrapped it since. The new chain goes around that.
            old.retire()
        _set(target, method, chains[method].entry if links else foreign)
        _set(target, _CHAINS, MappingProxyType(chains) if chains else None)


def _new_chain(target: Any, method: str, links: tuple[_Link, ...], foreign: Any) -> _Chain:
    is_class = isinstance(target, type)

    def own_method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(foreign, property):
            return foreign.fget(owner)  # type: ignore[misc]
        if foreign is not None:
            return (foreign.__get__(owner, type(owner)) if is_class else foreign)(*args, **kwargs)
        # It is looked up at each call, so that another library's later patch of the class counts.
        if is_class:
            return getattr(super(target, owner), method)(*args, **kwargs)
        for cls in type(owner).__mro__:
            found = vars(cls).get(method)
            if isinstance(found, FunctionType):
                # Bound here, `torch.compile` would take it for the object's own, which is `entry`.
                return found(owner, *args, **kwargs)
            if found is not None:
                return found.__get__(owner, type(owner))(*args, **kwargs)

    run: Callable[..., Any] = own_method
    for link in reversed(links):
        run = functools.partial(link.transform, run)

    def entry(*args: Any, **kwargs: Any) -> Any:
        return run(*args, **kwargs) if is_class else run(target, *args, **kwargs)

    def retire() -> None:
        nonlocal run
        run = own_method

    if isinstance(foreign, property):
        return _Chain(links, foreign, property(entry, foreign.fset, doc=foreign.__doc__), retire)
    original = getattr(target, method)
    old = _chains(target).get(method)
    if old and original is old.entry:
        original = vars(original)["__wrapped__"]
    is_public = not is_class and any(link.stage is Stage.ENTRY for link in links)
    wrapper = _PublicMethod(entry, target, method) if is_public else entry
    return _Chain(links, foreign, functools.update_wrapper(wrapper, original), retire)


class _PublicMethod:
    """The entry of a method such as `predict`, which pickles as a bound method does."""

    def __init__(self, entry: Callable[..., Any], target: Any, name: str) -> None:
        self._entry = entry
        self.__self__ = target
        self._name = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._entry(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, self._name)


def _set(target: Any, name: str, value: Any) -> None:
    """None removes it. An object's own `__setattr__` would track the value."""
    if isinstance(target, type):
        delattr(target, name) if value is None else setattr(target, name, value)
    elif value is None:
        vars(target).pop(name, None)
    else:
        vars(target)[name] = value
