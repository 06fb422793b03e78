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
from kerasmp._keras.stock_layers import has_stock_method
from kerasmp.transforms import lora_entry


@contextlib.contextmanager
def comparing_shapes(model: keras.Model) -> Iterator[None]:
    """Has loading only compare shapes for one block, without reading or assigning any value.

    The user's own code for loading is left out, since it must run only once.
    """
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        # The real load will give the same warnings.
        warnings.simplefilter("ignore")
        for value in reachable.objects(model):
            methods: dict[str, Any] = {}
            if isinstance(value, keras.Variable):
                methods["assign"] = _compare
            elif isinstance(value, keras.Layer | keras.Metric | keras.optimizers.Optimizer):
                methods = {
                    name: _idle
                    for name in ("load_own_variables", "load_assets")
                    if hasattr(value, name)
                }
            if isinstance(value, keras.Layer) and has_stock_method(value, "load_own_variables"):
                methods["load_own_variables"] = instead(
                    functools.partial(lora_entry.compare_shapes, value)
                )
            stack.enter_context(intercepting(value, Stage.STAND_IN, **methods))
        yield


def _idle(*_: Any) -> None:
    pass


def _compare(_proceed: Any, variable: keras.Variable, value: Any) -> None:
    shape = tuple(getattr(value, "shape", variable.shape))
    if shape != tuple(variable.shape):
        raise ValueError(
            f"{variable.path} has the shape {tuple(variable.shape)}, and the file's value {shape}. "
            "Nothing was loaded. To load what fits, pass `skip_mismatch=True`."
        )
