"""The random generators that may shuffle the data: the global ones, and the data's own."""

import copy
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, final

import numpy as np

# Each generator's state as plain values, by the generator's name.
States = dict[str, Any]


class _Generator(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]


@final
class Generators:
    """Reads and sets the states of all the generators that `data` may draw from.

    `data` is what `fit` was given. Its attributes are searched, and their attributes too, because a
    `DataLoader` keeps its generator in its sampler.
    """

    def __init__(self, data: Any) -> None:
        torch = sys.modules.get("torch")  # A `DataLoader` can feed any backend.
        found = {"random": random, "numpy": np.random, "torch": torch and torch.default_generator}
        for name, value in getattr(data, "__dict__", {}).items():
            found[f"data.{name}"] = value
            found |= {f"data.{name}.{k}": v for k, v in getattr(value, "__dict__", {}).items()}
        distinct = {id(value): (name, value) for name, value in reversed(found.items())}
        self._all: dict[str, _Generator] = {}
        for name, value in distinct.values():
            generator = _as_generator(value, torch)
            if generator:
                self._all[name] = generator

    def states(self) -> States:
        return {name: generator.get() for name, generator in self._all.items()}

    def moved_since(self, before: States) -> States:
        """Returns the present states of the generators that have drawn since `before`."""
        return {name: state for name, state in self.states().items() if state != before[name]}

    def set(self, states: States) -> None:
        for name in states.keys() & self._all.keys():
            self._all[name].set(copy.deepcopy(states[name]))


def _as_generator(value: Any, torch: Any) -> _Generator | None:
    """Returns the getter and the setter of a random generator's state, or None for other values."""
    if value is random or type(value) is random.Random:
        return _Generator(value.getstate, value.setstate)
    if value is np.random or isinstance(value, np.random.RandomState):
        return _Generator(lambda: _plain(value.get_state(legacy=False)), value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator

        def set_state(state: Any) -> None:
            bits.state = state

        return _Generator(lambda: _plain(bits.state), set_state)
    if torch and isinstance(value, torch.Generator):
        return _Generator(
            lambda: value.get_state().numpy().tobytes(),
            lambda state: value.set_state(
                torch.tensor(list(state), dtype=torch.uint8, device="cpu")
            ),
        )
    return None


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
