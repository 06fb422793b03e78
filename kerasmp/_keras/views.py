"""Lets one thread see layers in other dtypes than their own, while all other code does not.

A *view* gives layers another `Precision` in the thread that has entered it. The training step has a
view, and so has each trial of the planner and the guard. The layers themselves are not changed, so
there is nothing to undo. `calls.Surroundings` carries a view into the second run of a recomputed
block, which may be in another thread.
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
    """Holds each thread's view. `torch.compile` can trace this, but not a context variable."""

    view: "View | None" = None


_THREAD = _Thread()

# This is the reason given for a layer that stays float32 because 16 bits would not pay in it.
NO_GAIN = "no gain"


class Precision(NamedTuple):
    """Holds the fields of a `LayerSetting` that a view can replace. That class explains them."""

    policy: keras.DTypePolicy
    reason: str | None
    widens_result: bool
    result_dtype: str | None
    cured_from: str | None


@final
class View:
    """Maps layers to the precision that they have inside the view.

    It refers to no layer, because a compiler's cache may keep the view alive.

    Attributes:
        key: A hashable value that is equal for two views in which the layers compute alike.
        is_trial: Whether the planner or the guard uses the view to try a plan.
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
        if self._table:
            for name, transform in _GETTERS.items():
                intercept(keras.Layer, name, Stage.VIEW, transform)

    def get(self, layer: keras.Layer) -> Precision | None:
        return self._table.get(_identity(layer))


def current() -> View | None:
    """Returns the view that this thread has entered, if any."""
    return _THREAD.view


@contextlib.contextmanager
def entered(view: View | None) -> Iterator[None]:
    """Has this thread see the layers through `view` for one block, or as they are if it is None."""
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
        # A view holds a map of policies only where the layer has that map itself.
        return proceed(layer)
    return viewed.policy if name == "dtype_policy" else getattr(viewed.policy, name)


_GETTERS = {
    name: functools.partial(_read, name)
    for name in ("dtype_policy", "compute_dtype", "variable_dtype")
}
