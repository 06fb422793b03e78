"""Provides the only ways in which kerasmp changes an object of Keras or of a framework.

A method is changed by a *transform*, which is called as `transform(proceed, target, *args,
**kwargs)`. It calls `proceed(target, ...)` to run the rest of the method's *chain*, which ends in
the original method. A transform's place in the chain depends on its `Stage`, and never on when it
was added. Once the last transform is removed, the method is the original again.

A transform must not write to its target, because other threads may be using it. To run the method
with other attributes, it passes `proceed` a `variant` of the target.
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

# Keras calls one of these two methods to do a layer's work.
FORWARD = "call", "quantized_call"
_CHAINS = "_kerasmp_chains"
_LOCK = threading.RLock()


class Stage(enum.IntEnum):
    """Names the places in a chain, from the outermost to the innermost."""

    # A stand-in does the method's work itself, and never calls the original.
    STAND_IN = enum.auto()
    WATCH = enum.auto()
    FOREIGN_WRITES = enum.auto()

    # These stages are on a model's `fit`, `evaluate` and similar methods.
    CURE_VALIDATION = enum.auto()
    BACKUP = enum.auto()
    ENTRY = enum.auto()
    RUN = enum.auto()

    # These stages are on `train_step` and on the loss.
    RETRACE = enum.auto()  # It only makes the step a new function, which JAX must trace again.
    FAST_PRODUCTS = enum.auto()
    TIMING = enum.auto()
    UNDO = enum.auto()
    PARAM_NORM = enum.auto()
    COUNT = enum.auto()
    LINEAR_MEMORY = enum.auto()  # It is on `test_step` and `generate_step`.
    VIEW = enum.auto()  # It is also on the properties through which a layer reads its policy.
    CHUNK_MODEL = enum.auto()

    # These stages are on a layer's call. Any stage that changes the layer's numbers lies inside
    # `RECOMPUTE`, so that the second run repeats it.
    CHUNK_HEAD = enum.auto()
    WIDEN_ATTENTION = enum.auto()  # It is also on `jax.nn.dot_product_attention`.
    RECOMPUTE = enum.auto()
    WIDEN = enum.auto()
    FLASH = enum.auto()  # This and `FAST` are also on Keras's `dot_product_attention`.
    FAST = enum.auto()
    PRODUCT = enum.auto()
    SUM_LOOKUP = enum.auto()

    # These stages are on the methods that save and load.
    MARK_LORA = enum.auto()
    FILES = enum.auto()


class _Link(NamedTuple):
    stage: Stage
    transform: Transform
    # This token identifies the `with` block that added the link. It is None for a lasting link.
    block: object


@dataclasses.dataclass(frozen=True)
class _Chain:
    """Holds the transforms of one method.

    A chain is never modified. So a trace that holds its `entry` keeps the stages that it had.

    Attributes:
        links: The transforms, outermost first.
        foreign: What the target itself had under that name before, such as another library's patch.
            It is None if the method was only inherited.
        entry: The function or property that the target has under that name now.
        retire: Makes `entry` pass all further calls on without any transform.
    """

    links: tuple[_Link, ...]
    foreign: Any
    entry: Any
    retire: Callable[[], None]


def intercept(
    target: Any, methods: str | tuple[str, ...], stage: Stage, transform: Transform | None
) -> None:
    """Sets one stage of some methods of an object or a class, or clears it if `transform` is None.

    A property of a class can be intercepted too. The transform then surrounds its getter.

    Raises:
        ContractError: If the target has no such method.
    """
    added = [] if transform is None else [_Link(stage, transform, None)]

    def edit(links: tuple[_Link, ...]) -> list[_Link]:
        return [link for link in links if link.stage != stage or link.block] + added

    if isinstance(methods, str):
        methods = (methods,)
    for method in methods:
        if added or _CHAINS in vars(target):
            _change(target, method, edit)


@contextlib.contextmanager
def intercepting(
    target: Any, stage: Stage, *, own_thread: Any = False, **transforms: Transform
) -> Iterator[None]:
    """Adds a transform to each of the named methods, for the length of a `with` block.

    By default a transform applies in all threads, since a strategy runs its replicas in threads.
    With `own_thread`, or in `Stage.WATCH`, it applies only in the calling thread.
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
    """Replaces functions of a module or an object, for one block and in the calling thread only.

    Code may keep a reference to a replacement, as `from random import random` does. After the
    block, that reference calls the original function.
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
    """Returns a transform that calls `function` in place of the method, with the same arguments."""
    return lambda _proceed, _target, /, *args, **kwargs: function(*args, **kwargs)


def chains_of(target: Any) -> dict[str, list[str]]:
    """Returns the stages of each intercepted method of the target, outermost first.

    >>> layer = keras.layers.Dense(1)
    >>> for stage in (Stage.PRODUCT, Stage.RECOMPUTE):
    ...     intercept(layer, "call", stage, lambda proceed, *args: proceed(*args))
    >>> chains_of(layer)
    {'call': ['RECOMPUTE', 'PRODUCT']}
    """
    chains = sorted(_chains(target).items())
    return {method: [link.stage.name for link in chain.links] for method, chain in chains}


def variant(target: T, **attributes: Any) -> T:
    """Returns a shallow copy of the target with some attributes replaced.

    The copy shares the target's variables, and the target itself is not changed.
    """
    contract.require_patchable(target, attributes)
    twin = object.__new__(type(target))
    vars(twin).update(vars(target), **attributes)
    return twin


@contextlib.contextmanager
def patched(target: Any, **attributes: Any) -> Iterator[None]:
    """Gives attributes of an object or a module other values for the length of a `with` block.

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


def replace(target: Any, **attributes: Any) -> None:
    """Gives attributes of an object other values for good, without Keras tracking them.

    Raises:
        ContractError: If the object has no such attribute.
    """
    contract.require_patchable(target, attributes)
    vars(target).update(attributes)


def decorating(attribute: str, decorate: Callable[[Any, Any], Any]) -> Transform:
    """Returns a transform for a method that stores a new function in an attribute of its object.

    `make_train_function` is such a method. Whenever it has stored a function, the transform
    replaces that by `decorate(target, function)`.
    """

    def transform(proceed: Any, target: Any, /, *args: Any, **kwargs: Any) -> None:
        before = getattr(target, attribute)
        proceed(target, *args, **kwargs)
        function = getattr(target, attribute)
        if function is not before:
            replace(target, **{attribute: decorate(target, function)})

    return transform


def observe_assignments(cls: type, name: str, observer: Callable[[Any], None]) -> None:
    """Calls `observer(instance)` after each assignment of that attribute, from now on.

    An attribute has one observer, so a second call for it changes nothing.
    """
    contract.require_patchable(cls, [name])

    def get(instance: Any) -> Any:
        if name not in vars(instance):
            raise AttributeError(name)
        return vars(instance)[name]

    def set(instance: Any, value: Any) -> None:
        vars(instance)[name] = value
        observer(instance)

    with _LOCK:
        if name not in vars(cls):
            _set(cls, name, property(get, set))


def has_own(layer: keras.Layer, method: str) -> bool:
    """Says whether the user's class or object overrides a method of `keras.Model` or `Layer`."""
    base = keras.Model if isinstance(layer, keras.Model) else keras.Layer
    inherited = getattr(base, method, None)
    is_overridden = getattr(type(layer), method, inherited) is not inherited
    return is_overridden or is_replaced(layer, method)


def is_replaced(target: Any, method: str) -> bool:
    """Says whether code other than kerasmp's has replaced the method on the object itself."""
    return _foreign(target, method) is not None


def _chains(target: Any) -> Mapping[str, _Chain]:
    return vars(target).get(_CHAINS, {})


def _foreign(target: Any, method: str) -> Any:
    """Returns what the target itself has under that name, leaving kerasmp's own chain aside."""
    own = vars(target).get(method)
    chain = _chains(target).get(method)
    return chain.foreign if chain and own is chain.entry else own


def _change(target: Any, method: str, edit: Callable[[tuple[_Link, ...]], list[_Link]]) -> None:
    """Rebuilds a method's chain with the links that `edit` makes of the present ones."""
    with _LOCK:
        chains = dict(_chains(target))
        old = chains.pop(method, None)
        links = tuple(sorted(edit(old.links if old else ()), key=lambda link: link.stage))
        is_outermost = old is not None and vars(target).get(method) is old.entry
        is_unchanged = (links == old.links and is_outermost) if old else not links
        if is_unchanged:
            return
        foreign = _foreign(target, method)
        if links:
            contract.require_patchable(target, [method])
            chains[method] = _new_chain(target, method, links, foreign)
        if old and not is_outermost:
            # Other code has wrapped the old chain since. The new chain goes around that wrapper,
            # so the old one must no longer apply its transforms.
            old.retire()
        _set(target, method, chains[method].entry if links else foreign)
        _set(target, _CHAINS, MappingProxyType(chains) if chains else None)


def _new_chain(target: Any, method: str, links: tuple[_Link, ...], foreign: Any) -> _Chain:
    """Builds the function that runs a method's stages, and then the method itself.

    `target` is a class or a single object. `foreign` is what `target` itself held under that name
    before kerasmp did: its own method or property, another library's patch, or None if it only
    inherits the method.
    """
    is_class = isinstance(target, type)

    def own_method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(foreign, property):
            return foreign.fget(owner)  # type: ignore[misc]
        if foreign is not None:
            return (foreign.__get__(owner, type(owner)) if is_class else foreign)(*args, **kwargs)
        # The method is looked up at each call, so that a later patch of the class by another
        # library takes effect.
        if is_class:
            return getattr(super(target, owner), method)(*args, **kwargs)
        for cls in type(owner).__mro__:
            found = vars(cls).get(method)
            if isinstance(found, FunctionType):
                # The function is called unbound. `torch.compile` would mistake a bound method for
                # the object's own attribute, which is `entry`.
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
    """Wraps the entry of a method such as `predict`, so that it pickles as a bound method does."""

    def __init__(self, entry: Callable[..., Any], target: Any, name: str) -> None:
        self._entry = entry
        self.__self__ = target
        self._name = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._entry(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, self._name)


def _set(target: Any, name: str, value: Any) -> None:
    """Sets an attribute, or removes it if the value is None, without Keras tracking it."""
    if isinstance(target, type):
        if value is None:
            delattr(target, name)
        else:
            setattr(target, name, value)
    elif value is None:
        vars(target).pop(name, None)
    else:
        vars(target)[name] = value
