"""Reads and sets the states of PyTorch's global random generators, by the kind of device.

A dropout without a seed of its own draws from the device's generator, and shuffling draws from the
CPU's.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, final

import numpy as np
import torch

from kerasmp._keras import running
from kerasmp.backend.torch import private

_OWN = contextvars.ContextVar[dict[str, torch.Generator] | None]("generators", default=None)
_with_generator = functools.cache(private.with_generator)


@final
class GlobalGenerators:
    """Gives access to the generators of the CPU and of the current device.

    PyTorch's `fork_rng` would cover only CUDA devices, and all of those. Inside `own_draws`, this
    thread's own generators take the place of the global ones.
    """

    def __init__(self) -> None:
        self._device = private.current_device()
        self._own = _OWN.get()

    def get(self) -> dict[str, torch.Tensor]:
        if self._own is not None:
            return {kind: generator.get_state() for kind, generator in self._own.items()}
        found = {"cpu": torch.get_rng_state()}
        kind = self._device.type
        if kind not in ("cpu", "meta"):
            found[kind] = torch.get_device_module(kind).get_rng_state(self._device)
        return found

    def set(self, states: dict[str, torch.Tensor]) -> None:
        for kind, state in states.items():
            if self._own is not None:
                self._own[kind].set_state(state)
            elif kind == "cpu":
                torch.set_rng_state(state)
            elif kind == self._device.type:
                torch.get_device_module(kind).set_rng_state(state, self._device)

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self._device.type != "cpu":
            torch.get_device_module(self._device).manual_seed(seed)


@contextlib.contextmanager
def own_draws(seed: int) -> Iterator[Callable[..., Any]]:
    """Yields a function that runs a random op as `draw(op, args, kwargs)`, on new generators."""
    device = private.current_device()
    shared = GlobalGenerators()
    devices = {"cpu": torch.device("cpu")}
    if device.type != "meta":
        devices[device.type] = device
    own = {kind: torch.Generator(each).manual_seed(seed) for kind, each in devices.items()}

    def draw(op: Any, args: Any, kwargs: Any) -> Any:
        place = kwargs.get("device") or getattr(args[0], "device", None) or "cpu"
        kind = torch.device(place).type
        if kwargs.get("generator") is not None or kind not in own:
            return op(*args, **kwargs)
        overload = _with_generator(op)
        if overload:
            return overload(*args, **kwargs | {"generator": own[kind]})
        # A fused kernel can only use the device's global generator, so that borrows this thread's
        # state.
        before = {kind: shared.get()[kind]}
        shared.set({kind: own[kind].get_state()})
        try:
            return op(*args, **kwargs)
        finally:
            own[kind].set_state(shared.get()[kind])
            shared.set(before)

    with running.setting(_OWN, own):
        yield draw


def states() -> dict[str, np.ndarray]:
    with private.without_modes():
        return {kind: state.numpy() for kind, state in GlobalGenerators().get().items()}


def set_states(states: dict[str, np.ndarray]) -> None:
    with private.without_modes():
        GlobalGenerators().set({kind: torch.tensor(s, device="cpu") for kind, s in states.items()})
