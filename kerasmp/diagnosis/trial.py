"""Lends a model to a trial run: whatever that trains or converts, the model gets back."""

import contextlib
from collections.abc import Iterator

import keras
from keras.optimizers import Optimizer

from kerasmp._internal import keras_private
from kerasmp.backend import backend
from kerasmp.conversion import footprint, layer_paths, wrapping
from kerasmp.conversion.assignment import Assignment
from kerasmp.conversion.sandbox import Sandbox
from kerasmp.optimizers.loss_scale_optimizer import LossScaleOptimizer, options_of, wrap
from kerasmp.optimizers.unwrapping import inner_of
from kerasmp.scalers.base import fresh


@contextlib.contextmanager
def lent(model: keras.Model) -> Iterator[None]:
    """Inside, the model has copies of its variables, new optimizers, and no compiled functions.

    The originals are not touched, so no error and no interruption can spoil them.
    """
    sandbox = Sandbox(model)
    with contextlib.ExitStack() as stack:
        stack.callback(Assignment(model).undo)
        for layer in layer_paths.of(model).values():
            stack.enter_context(keras_private.scratch_attributes(layer))
        stack.enter_context(sandbox.on_copies())
        new = {id(old): _new_like(old) for old in wrapping.optimizers_of(model)}
        for holder, name, old in list(wrapping.places(model)):
            keras_private.replace_optimizer(holder, name, new[id(old)])
        model.train_function = None
        yield


def idle_bytes(model: keras.Model) -> int:
    """Those of the originals, which wait on the device meanwhile."""
    state = [variable for each in wrapping.optimizers_of(model) for variable in each.variables]
    # PyTorch keeps the last step's gradients.
    graded = [
        v for v in model.variables if getattr(keras_private.storage(v), "grad", None) is not None
    ]
    return footprint.bytes_of([*model.variables, *state, *graded])


def _new_like(optimizer: Optimizer) -> Optimizer:
    inner = inner_of(optimizer)
    with backend.replicas_of(inner).creating():
        new = keras_private.unbuilt_like(inner)
        if not isinstance(optimizer, LossScaleOptimizer):
            return new
        scaler = fresh(optimizer.scaler)
        return wrap(new, policy="float32", loss_scale=scaler, **options_of(optimizer))
