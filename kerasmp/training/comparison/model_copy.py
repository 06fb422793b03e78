"""Lends a model to a trial, and restores whatever that trial trains or converts."""

import contextlib
from collections.abc import Iterator

import keras
from keras.optimizers import Optimizer

from kerasmp._keras.layer_tree import layer_paths
from kerasmp._keras.layers import scratch_attributes
from kerasmp._keras.optimizers import unbuilt_like
from kerasmp._keras.trainer import replace_optimizer, set_function
from kerasmp._keras.variables import storage_of
from kerasmp.analysis import footprint
from kerasmp.backend import trainer
from kerasmp.optimizers.loss_scale_optimizer import forget_policy, options_of
from kerasmp.optimizers.unwrapping import inner_of
from kerasmp.plan import layer_plan, model_optimizers
from kerasmp.plan.layer_plan import plan_of
from kerasmp.sandbox.sandbox import Sandbox
from kerasmp.scalers.base import fresh, is_dormant, variables_of
from kerasmp.training.optimizer import LossScaleOptimizer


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
        renew_optimizers(model)
        set_function(model, "train_function", None)
        yield


def renew_optimizers(model: keras.Layer) -> None:
    """Replaces each of the model's optimizers by a new one with the same settings."""
    new = {id(old): _new_like(old) for old in model_optimizers.optimizers_of(model)}
    for holder, name, old in list(model_optimizers.places(model)):
        replace_optimizer(holder, name, new[id(old)])


def idle_bytes(model: keras.Model) -> int:
    """Returns the bytes of the original weights and optimizers, which stay on the device."""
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
        new = LossScaleOptimizer(new, policy="float32", loss_scale=scaler, **options_of(optimizer))
    forget_policy(new)
    state = variables_of(scaler)
    if state:
        state.is_dormant = is_dormant(optimizer.scaler)
    return new
