"""Decides when a fast layer takes a call, and when it leaves the call to Keras."""

from typing import Any

import keras

from kerasmp._internal import formats
from kerasmp._keras import running, views
from kerasmp.backend import devices, inspector
from kerasmp.backend.slicing import as_on_a_cpu


def is_in_16_bit_step(layer: keras.Layer) -> bool:
    """Says whether the layer runs in a 16-bit training step, or in a trial of such a step.

    That includes a layer that is float32 only because 16 bits would gain it nothing. A layer that a
    cure has made float32 is computed by Keras, and so is every layer of a reference run.
    """
    if views.current() is None:
        return False
    precision = views.precision_of(layer)
    return formats.is_16_bit(layer.compute_dtype) or precision.reason == views.NO_GAIN


def is_in_linear_memory() -> bool:
    """Says whether long attention should run in blocks now.

    A view alone is enough for that. On PyTorch, a recomputed block may run again in another thread,
    which has the view but not the context variable.
    """
    return views.current() is not None or running.IN_LINEAR_MEMORY.get()


def trains_on_a_cpu() -> bool:
    """Says whether the layers should take their form for a CPU, and not that for an accelerator."""
    return as_on_a_cpu(not devices.accelerators())


def is_plain(x: Any) -> bool:
    """Says whether `x` is a dense float tensor of at most 32 bits, with a known last axis.

    A tensor that is known to be empty does not count, since the kernels disagree about those.
    """
    if not (inspector.is_dense(x) and formats.dtype_name(x.dtype) in formats.FORMATS):
        return False
    return bool(x.ndim) and x.shape[-1] is not None and 0 not in tuple(x.shape)
