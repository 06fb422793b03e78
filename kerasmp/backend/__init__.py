"""All that differs between TensorFlow, JAX and PyTorch. `interface.py` lists it."""

import importlib

import keras

from kerasmp.backend.interface import Backend

if keras.backend.backend() not in ("tensorflow", "jax", "torch"):
    raise ImportError(
        "kerasmp needs a Keras backend that can train. "
        f"Received: backend={keras.backend.backend()!r}. "
        "Set KERAS_BACKEND to tensorflow, jax or torch before Keras is imported."
    )

backend: Backend = importlib.import_module(f"{__name__}.{keras.backend.backend()}.core").BACKEND
