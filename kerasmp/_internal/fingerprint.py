"""Computes cache keys that change whenever an object is modified in place."""

from collections.abc import Hashable
from typing import Any

import numpy as np


def of_value(value: Any) -> Hashable:
    """Returns a hashable key for a value.

    Numbers, strings, arrays and containers count by their contents. Other objects count by their
    identity.

    >>> steps = [1, 2]
    >>> before = of_value({"steps": steps})
    >>> steps[0] = 3
    >>> of_value({"steps": steps}) == before
    False
    """
    if isinstance(value, int | float | str | None):
        return repr(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.shape, value.tobytes()
    if isinstance(value, list | tuple):
        return tuple(map(of_value, value))
    if isinstance(value, dict):
        return tuple((key, of_value(item)) for key, item in value.items())
    return id(value)


def of_options(holder: Any) -> Hashable:
    """Returns a hashable key for an object's class and its public attributes."""
    attributes = getattr(holder, "__dict__", {})
    public = {name: value for name, value in attributes.items() if not name.startswith("_")}
    return id(type(holder)), of_value(public)
