"""Checks arguments, with messages that give the argument, the value received and the remedy."""

import difflib
import importlib
import math
import numbers
import re
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

_FLOAT32_RANGE = (2.0**-126, 3.4e38)


def invalid(name: str, value: Any, expected: str, choices: Iterable[str] = ()) -> ValueError:
    """Returns the error for a bad argument, and suggests the nearest of `choices` in it."""
    hint = suggestion(value, choices) if isinstance(value, str) else ""
    return ValueError(f"`{name}` must be {expected}. Received: {name}={value!r}.{hint}")


def suggestion(word: str, choices: Iterable[str], most: int = 1) -> str:
    near = difflib.get_close_matches(word, sorted(set(choices)), n=most)
    return f" Did you mean {quoted(near)}?" if near else ""


def quoted(words: Iterable[str]) -> str:
    *first, last = [f'"{word}"' for word in words]
    return f"{', '.join(first)} or {last}" if first else last


def listed(names: Iterable[str], most: int = 5) -> str:
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def plural(count: int, singular: str, several: str) -> str:
    """Returns the form of a noun that suits the count."""
    return singular if count == 1 else several


def one_of(name: str, value: Any, choices: Iterable[str]) -> str:
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        raise invalid(name, value, quoted(choices), choices)
    return value


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def between(name: str, value: Any, low: float, high: float = math.inf) -> float:
    """Returns `value` as a float, and raises unless it lies strictly between the bounds."""
    if not is_number(value) or not low < value < high:
        upper = f" and below {high:g}" if high < math.inf else ""
        raise invalid(name, value, f"a finite number above {low:g}{upper}")
    return float(value)


def positive(name: str, value: Any) -> float:
    if not is_number(value) or not _FLOAT32_RANGE[0] <= value <= _FLOAT32_RANGE[1]:
        raise invalid(name, value, "a positive number that float32 can hold, such as 2**15")
    return float(value)


def count(name: str, value: Any) -> int:
    if not is_number(value) or not 1 <= value < math.inf or value != int(value):
        raise invalid(name, value, "a whole number, 1 or more")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise invalid(name, value, "True or False")
    return value


def shapes_agree(a: Sequence[int | None], b: Sequence[int | None]) -> bool:
    """Says whether two shapes can be the same, where None stands for any size."""
    if len(a) != len(b):
        return False
    return all(x is None or y is None or x == y for x, y in zip(a, b, strict=True))


def optional_import(module: str, *, extra: str, feature: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{feature} needs {module.split('.')[0]}, which comes with the extra kerasmp[{extra}]. "
            f'In a clone of kerasmp, run: pip install ".[{extra}]"'
        ) from error


def plain_message(error: BaseException) -> str:
    """Returns an error's own text, without the configs and arguments that Keras adds to it."""
    text = re.split(r"Exception encountered(?:: | when calling .*\n)", str(error))[-1]
    text = re.split(r"Full object config|\n\nconfig=|\n\nArguments received by", text)[0]
    return re.sub(r"\x1b\[\dm|\{\{.*?\}\} ?", "", text).strip()
