"""A key that changes whenever an object is changed in place."""

from collections.abc import Hashable
from typing import Any

import numpy as np


def of_value(value: Any) -> Hashable:
    """Numbers, strings, arrays and containers count by their contents, and the rest by identity.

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
    """`of_value` for an object's class and public attributes."""
    options = getattr(holder, "__dict__", {})
    return id(type(holder)), of_value(
        {name: v for name, v in options.items() if not name.startswith("_")}
    )
