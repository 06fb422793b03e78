"""A key that changes whenever an object is changed in place.

The step keys its traces and routes by it, so that an option which the user sets later counts.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np


def of(value: Any) -> Hashable:
    """Numbers, strings, arrays and containers count by their contents, and the rest by identity.

    >>> steps = [1, 2]
    >>> before = of({"steps": steps})
    >>> steps[0] = 3
    >>> of({"steps": steps}) == before
    False
    """
    if isinstance(value, int | float | str | None):
        return repr(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.shape, value.tobytes()
    if isinstance(value, list | tuple):
        return tuple(map(of, value))
    if isinstance(value, dict):
        return tuple((key, of(item)) for key, item in value.items())
    return id(value)


def of_options(holder: Any) -> Hashable:
    """`of` for an object's class and public attributes."""
    options = getattr(holder, "__dict__", {})
    return id(type(holder)), of(
        {name: v for name, v in options.items() if not name.startswith("_")}
    )
