"""Has `load_weights` find out that a file does not fit before it changes anything.

Keras assigns layer by layer, and raises at the end for those that did not fit.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import keras

from kerasmp._keras import reachable
from kerasmp._keras.interception import Stage, instead, intercepting
from kerasmp._keras.layer_tree import layer_paths
from kerasmp.plan import model_optimizers
from kerasmp.transforms import lora_entry


@contextlib.contextmanager
def rehearsing(model: keras.Model) -> Iterator[None]:
    """Inside, loading only compares shapes, for which it need not read the values."""
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The real load will give them.
        for layer in layer_paths(model).values():  # Without kerasmp's own entries.
            own = instead(functools.partial(lora_entry.compare_shapes, layer))
            stack.enter_context(intercepting(layer, Stage.STAND_IN, load_own_variables=own))
        for optimizer in model_optimizers.all_optimizers(model).values():
            stack.enter_context(
                intercepting(optimizer, Stage.STAND_IN, load_own_variables=lambda *_: None)
            )
        for value in reachable.objects(model):
            if isinstance(value, keras.Variable):
                stack.enter_context(intercepting(value, Stage.STAND_IN, assign=_compare))
        yield


def _compare(_proceed: Any, variable: keras.Variable, value: Any) -> None:
    if (shape := tuple(getattr(value, "shape", variable.shape))) != tuple(variable.shape):
        raise ValueError(
            f"{variable.path} has the shape {tuple(variable.shape)}, and the file's value {shape}. "
            "Nothing was loaded. To load what fits, pass `skip_mismatch=True`."
        )
