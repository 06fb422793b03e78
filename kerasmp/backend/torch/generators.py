"""The states of PyTorch's global random generators, by the kind of device.

A dropout without a seed of its own draws from the device's, and shuffling from the CPU's.
"""

import numpy as np
import torch

from kerasmp.backend.torch import private


def states() -> dict[str, np.ndarray]:
    with private.without_modes():
        found = {"cpu": torch.get_rng_state()}
        if (device := private.current_device()).type not in ("cpu", "meta"):
            found[device.type] = torch.get_device_module(device).get_rng_state(device)
        return {kind: state.numpy() for kind, state in found.items()}


def set_states(states: dict[str, np.ndarray]) -> None:
    with private.without_modes():
        device = private.current_device()
        for kind in states.keys() & {"cpu", device.type}:
            state = torch.tensor(states[kind], device="cpu")
            if kind == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)
