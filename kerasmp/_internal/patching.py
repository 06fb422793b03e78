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


def wrap_call(layer: keras.Layer, wrapper: Callable[..., Any]) -> None:
    """From now on the layer's `call` is `wrapper(layer, call, ...)`. A second time does nothing."""
    call = layer.call
    if wrapper not in (wrappers := getattr(call, "kerasmp_wrappers", ())):

        @functools.wraps(call)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(layer, call, *args, **kwargs)

        vars(wrapped)["kerasmp_wrappers"] = (*wrappers, wrapper)
        vars(layer)["call"] = wrapped


def overrides(optimizer: Optimizer, method: str) -> bool:
    inherited = getattr(Optimizer, method)
    return method in vars(optimizer) or getattr(type(optimizer), method) is not inherited


def has_replaced_methods(optimizer: Optimizer) -> bool:
    return any(callable(getattr(type(optimizer), name, None)) for name in vars(optimizer))


def has_own(layer: keras.Layer, method: str) -> bool:
    """Whether the user's class or object replaces that method of `keras.Model`."""
    inherited = getattr(
        keras.Model if isinstance(layer, keras.Model) else keras.Layer, method, None
    )
    return method in vars(layer) or getattr(type(layer), method, inherited) is not inherited
