"""Shadows attributes of single objects, and tells whether someone else has."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.optimizers import Optimizer


@contextlib.contextmanager
def patched(target: Any, **attributes: Any) -> Iterator[None]:
    """Shadows attributes of one object, out of sight of Keras's tracking."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def wrap_method(
    target: Any, name: str, wrapper: Callable[..., Any], *, innermost: bool = False
) -> None:
    """From now on that method is `wrapper(target, method, ...)`. A second time does nothing.

    A wrapper that may do the method's work itself must be `innermost`, or others would not run.
    """
    method = getattr(target, name)
    if wrapper in (wrappers := getattr(method, "kerasmp_wrappers", [])):
        return
    if wrappers:
        wrappers.insert(0 if innermost else len(wrappers), wrapper)
        return
    wrappers = [wrapper]

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        call = method
        for each in wrappers:
            call = functools.partial(each, target, call)
        return call(*args, **kwargs)

    vars(wrapped).update(kerasmp_wrappers=wrappers, is_keras_s_own=not has_own(target, name))
    vars(target)[name] = wrapped


def wrap_call(layer: keras.Layer, wrapper: Callable[..., Any], *, innermost: bool = False) -> None:
    """`wrap_method` for both of the methods that may do a layer's work."""
    for name in ("call", "quantized_call"):
        wrap_method(layer, name, wrapper, innermost=innermost)


def overrides(optimizer: Optimizer, method: str) -> bool:
    inherited = getattr(Optimizer, method)
    return method in vars(optimizer) or getattr(type(optimizer), method) is not inherited


def has_replaced_methods(optimizer: Optimizer) -> bool:
    own = vars(optimizer).keys()
    shadowed = (
        vars(cls)[name] for cls in type(optimizer).__mro__ for name in own & vars(cls).keys()
    )
    return any(map(callable, shadowed))


def has_own(layer: keras.Layer, method: str) -> bool:
    """Whether the user's class or object replaces that method of `keras.Model`."""
    inherited = getattr(
        keras.Model if isinstance(layer, keras.Model) else keras.Layer, method, None
    )
    if method in vars(layer):
        return not getattr(vars(layer)[method], "is_keras_s_own", False)
    return getattr(type(layer), method, inherited) is not inherited
