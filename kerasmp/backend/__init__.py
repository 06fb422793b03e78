"""All that differs between the frameworks. `interface.py` and `inspection.py` list it."""

import importlib

import keras

from kerasmp.backend.inspection import Inspector
from kerasmp.backend.interface import Backend

if keras.backend.backend() not in ("tensorflow", "jax", "torch"):
    raise ImportError(
        "kerasmp needs a Keras backend that can train. "
        f"Received: backend={keras.backend.backend()!r}. "
        "Set KERAS_BACKEND to tensorflow, jax or torch before Keras is imported."
    )

_FOLDER = f"{__name__}.{keras.backend.backend()}"
backend: Backend = importlib.import_module(f"{_FOLDER}.core").BACKEND
inspector: Inspector = importlib.import_module(f"{_FOLDER}.inspector").INSPECTOR
