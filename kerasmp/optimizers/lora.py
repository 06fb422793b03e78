"""Lets LoRA learn again after Keras has loaded zeros into both of its factors.

`LossScaleOptimizer` calls it when it is built and when it is loaded.
"""

import itertools
from collections.abc import Sequence

import keras

from kerasmp.backend import Variable, backend


def restart_if_emptied(variables: Sequence[Variable]) -> None:
    """Neither factor has a gradient then. The first gets new values, as from `enable_lora`, and
    since the second is zero the model's outputs stay the same."""
    for number, (a, b) in enumerate(itertools.pairwise(variables)):
        is_pair = (
            a.name.startswith("lora_") and a.name.endswith("_a") and b.name == f"{a.name[:-1]}b"
        )
        if is_pair and not (backend.to_numpy(a).any() or backend.to_numpy(b).any()):
            # With a fixed seed, all processes draw the same.
            values = keras.initializers.HeUniform(seed=number)(a.shape, "float32")
            a.assign(keras.ops.cast(values, a.dtype))
