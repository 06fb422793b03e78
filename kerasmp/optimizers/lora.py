"""Notices LoRA weights that loading has emptied."""

import itertools
import warnings
from collections.abc import Sequence

from kerasmp._internal import validation
from kerasmp._internal.keras_private.variables import path_of
from kerasmp.backend import Variable, backend


def warn_if_emptied(variables: Sequence[Variable]) -> None:
    """Keras saves a kernel with LoRA's product added, and loads zeros into both factors. Neither
    has a gradient then."""
    pairs = (
        pair
        for pair in itertools.pairwise(variables)
        if all(v.name.startswith("lora_") for v in pair)
    )
    empty = [
        path_of(a)
        for a, b in pairs
        if a.name.endswith("_a") and not (backend.to_numpy(a).any() or backend.to_numpy(b).any())
    ]
    if empty:
        warnings.warn(
            f"Both LoRA factors are zero at {validation.listed(empty, 2)}, so neither has a "
            "gradient. Keras empties them in `load_weights` and `load_model`. To resume, assign "
            "saved values to the variables, as docs/keras-hub.md shows; to go on from the merged "
            "kernels, load first and call `enable_lora` afterwards.",
            stacklevel=3,
        )
