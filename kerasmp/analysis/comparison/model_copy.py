"""Lets `compare` train and convert a model, and restores the model afterwards."""

import contextlib
from collections.abc import Iterator

import keras

from kerasmp._keras.layer_tree import layer_paths
from kerasmp._keras.layers import scratch_attributes
from kerasmp._keras.trainer import with_train_function
from kerasmp._keras.variables import storage_of
from kerasmp.analysis import footprint
from kerasmp.plan import layer_plan, model_optimizers
from kerasmp.plan.layer_plan import plan_of
from kerasmp.sandbox.sandbox import Sandbox


@contextlib.contextmanager
def on_copies(model: keras.Model) -> Iterator[None]:
    """Gives the model copies of its variables, new optimizers and no train function, for a block.

    The originals are not touched, so no error and no interruption can spoil them.
    """
    sandbox = Sandbox(model)
    layers = layer_paths(model)
    with contextlib.ExitStack() as stack:
        stack.callback(layer_plan.apply, layers, plan_of(layers))
        for layer in layers.values():
            stack.enter_context(scratch_attributes(layer))
        stack.enter_context(sandbox.on_copies())
        model_optimizers.renew_optimizers(model)
        stack.enter_context(with_train_function(model, None))
        yield


def idle_bytes(model: keras.Model) -> int:
    """Returns the bytes of the original weights and optimizers, which stay on the device."""
    state = [
        variable for each in model_optimizers.optimizers_of(model) for variable in each.variables
    ]
    # PyTorch keeps the last step's gradients.
    graded = [v for v in model.variables if getattr(storage_of(v), "grad", None) is not None]
    return footprint.bytes_of([*model.variables, *state, *graded])
