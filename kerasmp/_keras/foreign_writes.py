"""Preserves what other threads write to layers and variables while a check runs.

A check ends by restoring the attributes and variables that it found. Meanwhile another thread may
have assigned a variable, or a signal handler may have set `stop_training`. Such foreign writes are
noted as they happen, and are repeated once the check has restored everything.
"""

import contextlib
import functools
import inspect
import signal
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

import keras

from kerasmp._keras.interception import Stage, intercepting


@contextlib.contextmanager
def keeping_foreign_writes(
    layers: Iterable[keras.Layer], variables: Iterable[Any], copy_of: Callable[[Any], Any]
) -> Iterator[None]:
    """Repeats the foreign writes to these layers and variables after the block has ended.

    Args:
        layers: The layers whose attributes the block restores.
        variables: The variables that the block restores.
        copy_of: Copies an assigned value, so that later writes to its variable do not change it. It
            returns None for a value that only exists in a trace.
    """
    thread = threading.get_ident()
    handlers = _signal_handlers()
    watched = {id(each) for each in (*layers, *variables)}
    repeats: dict[Any, Callable[[], Any]] = {}

    def is_foreign(target: Any) -> bool:
        if id(target) not in watched:
            return False
        if threading.get_ident() != thread:
            return True
        frames = traceback.walk_stack(inspect.currentframe()) if handlers else ()
        return any(frame.f_code in handlers for frame, _ in frames)

    def set_attribute(proceed: Any, layer: keras.Layer, name: str, value: Any) -> None:
        proceed(layer, name, value)
        if is_foreign(layer) and name in vars(layer):
            repeats[id(layer), name] = functools.partial(
                vars(layer).update, {name: vars(layer)[name]}
            )

    def assign(proceed: Any, variable: keras.Variable, value: Any) -> None:
        proceed(variable, value)
        if not is_foreign(variable):
            return
        copy = copy_of(value)
        if copy is not None:
            repeats[id(variable)] = functools.partial(variable.assign, copy)

    try:
        with (
            intercepting(keras.Layer, Stage.FOREIGN_WRITES, __setattr__=set_attribute),
            intercepting(keras.Variable, Stage.FOREIGN_WRITES, _direct_assign=assign),
        ):
            yield
    finally:
        for repeat in list(repeats.values()):
            repeat()


def _signal_handlers() -> set[CodeType]:
    """Returns the code objects of the installed signal handlers that are written in Python."""
    found = set()
    for number in signal.Signals:
        handler: Any = signal.getsignal(number)
        handler = handler.func if isinstance(handler, functools.partial) else handler
        if callable(handler):
            function = handler if inspect.isroutine(handler) else handler.__call__
            found.add(getattr(function, "__code__", None))
    return {code for code in found if code}
