"""Reads JAX's arrays on the host."""

from typing import Any

import jax
import keras
import numpy as np


def on_host(array: Any) -> np.ndarray:
    """Returns an array's values as a NumPy array.

    JAX would cache that copy for as long as the array lives. So it is taken from a short-lived
    array that shares the same device memory.
    """
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        return np.asarray(array)
    if array.is_fully_addressable and [d.platform for d in array.devices()] != ["cpu"]:
        parts = [shard.data for shard in array.addressable_shards]
        array = jax.make_array_from_single_device_arrays(array.shape, array.sharding, parts)
    return np.asarray(array) if array.is_fully_addressable else keras.ops.convert_to_numpy(array)


def is_across_processes(array: Any) -> bool:
    return not (getattr(array, "is_fully_addressable", True) or array.is_fully_replicated)
