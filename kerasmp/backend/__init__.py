"""Hides everything that differs between the frameworks behind five objects.

They are `backend`, `trainer`, `devices`, `inspector` and `layer_kernels`. `interfaces/` says what
each of them does, and each framework's folder has one file for each.
"""

import importlib
from typing import Any

import keras

from kerasmp.backend.interfaces.devices import Devices
from kerasmp.backend.interfaces.inspection import Inspector
from kerasmp.backend.interfaces.layer_kernels import LayerKernels
from kerasmp.backend.interfaces.ops import Gate, Gradient, Ops, Tensor, Variable
from kerasmp.backend.interfaces.training import Training

__all__ = [
    "Gate",
    "Gradient",
    "Tensor",
    "Variable",
    "backend",
    "devices",
    "inspector",
    "layer_kernels",
    "trainer",
]

if keras.backend.backend() not in ("tensorflow", "jax", "torch"):
    raise ImportError(
        "kerasmp needs a Keras backend that can train. "
        f"Received: backend={keras.backend.backend()!r}. "
        "Set KERAS_BACKEND to tensorflow, jax or torch before Keras is imported."
    )


def _file(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{keras.backend.backend()}.{name}")


backend: Ops = _file("ops").OPS
trainer: Training = _file("training").TRAINING
devices: Devices = _file("devices").DEVICES
inspector: Inspector = _file("inspection").INSPECTOR
layer_kernels: LayerKernels = _file("layer_kernels").LAYER_KERNELS
