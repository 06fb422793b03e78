"""The states of PyTorch's global random generators, by the kind of device.

A dropout without a seed of its own draws from the device's, and shuffling from the CPU's.
"""

from typing import final

import numpy as np
import torch

from kerasmp.backend.torch import private


@final
class GlobalGenerators:
    """The CPU's and the current device's. `fork_rng` would cover CUDA's only, and all of them."""

    def __init__(self) -> None:
        self._device = private.current_device()

    def get(self) -> dict[str, torch.Tensor]:
        found = {"cpu": torch.get_rng_state()}
        if (kind := self._device.type) not in ("cpu", "meta"):
            found[kind] = torch.get_device_module(kind).get_rng_state(self._device)
        return found

    def set(self, states: dict[str, torch.Tensor]) -> None:
        for kind, state in states.items():
            if kind == "cpu":
                torch.set_rng_state(state)
            elif kind == self._device.type:
                torch.get_device_module(kind).set_rng_state(state, self._device)

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self._device.type != "cpu":
            torch.get_device_module(self._device).manual_seed(seed)


def states() -> dict[str, np.ndarray]:
    with private.without_modes():
        return {kind: state.numpy() for kind, state in GlobalGenerators().get().items()}


def set_states(states: dict[str, np.ndarray]) -> None:
    with private.without_modes():
        GlobalGenerators().set({kind: torch.tensor(s, device="cpu") for kind, s in states.items()})
