"""Lends a model to a trial run: whatever that trains or converts, the model gets back.

`compare` measures each policy inside `lent`.
"""

import contextlib
from collections.abc import Iterator

import keras
from keras.optimizers import Optimizer

from kerasmp._internal.keras_private.layers import scratch_attributes
from kerasmp._internal.keras_private.optimizers import unbuilt_like
from kerasmp._internal.keras_private.trainer import replace_optimizer
from kerasmp._internal.keras_private.variables import storage_of
from kerasmp.backend import trainer
from kerasmp.conversion import layer_plan, model_optimizers
from kerasmp.memory import footprint
from kerasmp.optimizers.loss_scale_optimizer import LossScaleOptimizer, options_of
from kerasmp.optimizers.unwrapping import inner_of
from kerasmp.scalers.base import fresh
from kerasmp.tracing import layer_paths
from kerasmp.tracing.sandbox import Sandbox


@contextlib.contextmanager
def lent(model: keras.Model) -> Iterator[None]:
    """Inside, the model has copies of its variables, new optimizers, and no compiled functions.

    The originals are not touched, so no error and no interruption can spoil them.
    """
    sandbox, layers = Sandbox(model), layer_paths.of(model)
    with contextlib.ExitStack() as stack:
        stack.callback(layer_plan.apply, layers, layer_plan.LayerPlan.of(layers))
        for layer in layers.values():
            stack.enter_context(scratch_attributes(layer))
        stack.enter_context(sandbox.on_copies())
        new = {id(old): _new_like(old) for old in model_optimizers.optimizers_of(model)}
        for holder, name, old in list(model_optimizers.places(model)):
            replace_optimizer(holder, name, new[id(old)])
        model.train_function = None
        yield


def idle_bytes(model: keras.Model) -> int:
    """Those of the originals, which wait on the device meanwhile."""
    state = [
        variable for each in model_optimizers.optimizers_of(model) for variable in each.variables
    ]
    # PyTorch keeps the last step's gradients.
    graded = [v for v in model.variables if getattr(storage_of(v), "grad", None) is not None]
    return footprint.bytes_of([*model.variables, *state, *graded])


def _new_like(optimizer: Optimizer) -> Optimizer:
    inner = inner_of(optimizer)
    with trainer.replicas_of(inner).creating():
        new = unbuilt_like(inner)
        if not isinstance(optimizer, LossScaleOptimizer):
            return new
        scaler = fresh(optimizer.scaler)
        return LossScaleOptimizer(new, policy="float32", loss_scale=scaler, **options_of(optimizer))
