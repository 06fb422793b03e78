"""Lets one call see layers in other dtypes than their own, while all other code does not.

A *view* gives layers another `Precision` for the thread that has entered it. The training step has
one, and so has each trial run of the planner and the guard. The layers themselves are not changed,
so there is nothing to undo. `calls.Surroundings` carries a view into a recomputed block's second
run, which may be in another thread.
"""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, final

import keras

from kerasmp._keras.interception import Stage, intercept
from kerasmp._keras.layers import policy_attribute
from kerasmp._keras.records import record_of


class _Thread(threading.local):
    """`torch.compile` can follow a read of this, and not one of a context variable."""

    view: "View | None" = None


_THREAD = _Thread()

NO_GAIN = "no gain"  # The reason of a layer that is float32 since 16 bits would not pay in it.


class Precision(NamedTuple):
    """The part of a layer's setting that a view can replace. `LayerSetting` explains each field."""

    policy: keras.DTypePolicy
    reason: str | None
    widens_result: bool
    result_dtype: str | None
    cured_from: str | None


@final
class View:
    """The precision of some layers. It holds none of them, since a compiler's cache may keep it.

    Attributes:
        key: A hashable value that two views share if their layers compute alike.
        is_trial: Whether it is one in which the planner or the guard tries a plan.
    """

    def __init__(
        self, precisions: Iterable[tuple[keras.Layer, Precision]] = (), *, is_trial: bool = False
    ) -> None:
        self.is_trial = is_trial
        self._table = {_identity(layer): precision for layer, precision in precisions}
        self.key = frozenset(
            (identity, each.policy.compute_dtype, each.widens_result, each.result_dtype)
            for identity, each in self._table.items()
        )
        for name, transform in _GETTERS.items() if self._table else ():
            intercept(keras.Layer, name, Stage.VIEW, transform)

    def get(self, layer: keras.Layer) -> Precision | None:
        return self._table.get(_identity(layer))


def current() -> View | None:
    """Returns the view that this thread has entered, if any."""
    return _THREAD.view


@contextlib.contextmanager
def entered(view: View | None) -> Iterator[None]:
    """Inside, this thread sees the layers through `view`. With None, it sees them as they are."""
    outer = _THREAD.view
    _THREAD.view = view
    try:
        yield
    finally:
        _THREAD.view = outer


def replace_entered(view: View) -> None:
    """Has this thread see `view` for the rest of its innermost `entered` block."""
    _THREAD.view = view


def is_in_view(layer: keras.Layer) -> bool:
    """Says whether this thread's view decides the layer's precision."""
    return _viewed(layer) is not None


def precision_of(layer: keras.Layer) -> Precision:
    """Returns the layer's precision as this thread sees it."""
    viewed = _viewed(layer)
    if viewed is not None:
        return viewed
    record = record_of(layer)
    return Precision(
        policy_attribute(layer),
        record.reason,
        record.widens_result,
        record.result_dtype,
        record.cured_from,
    )


def _viewed(layer: keras.Layer) -> Precision | None:
    view = current()
    return None if view is None else view.get(layer)


def _identity(layer: keras.Layer) -> int:
    """Returns a number that a layer shares with its variants, and with no other layer."""
    return id(layer._tracker)


def _read(name: str, proceed: Any, layer: keras.Layer) -> Any:
    """Gets one of the properties through which Keras, and a layer's own code, read its policy."""
    viewed = _viewed(layer)
    if viewed is None or isinstance(viewed.policy, keras.dtype_policies.DTypePolicyMap):
        return proceed(layer)  # A view has a map of policies only if that is the layer's own.
    return viewed.policy if name == "dtype_policy" else getattr(viewed.policy, name)


_GETTERS = {
    name: functools.partial(_read, name)
    for name in ("dtype_policy", "compute_dtype", "variable_dtype")
}
