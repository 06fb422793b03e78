"""Gives a model and its layers their fast stages.

A layer's stage takes a call only where it belongs, such as in a 16-bit training step, and passes
any other call on. Only Keras's own classes get a stage, since a user's subclass may compute
anything.
"""

import inspect
from typing import Any

import keras
from keras import layers

from kerasmp._keras import attention as stock
from kerasmp._keras.calls import with_descendants
from kerasmp._keras.interception import FORWARD, Stage, Transform, chains_of, intercept, is_replaced
from kerasmp._keras.layers import policy_attribute
from kerasmp._keras.stock_layers import is_keras_class
from kerasmp.backend import layer_kernels, trainer
from kerasmp.backend.interfaces.inspection import Context
from kerasmp.fast_layers import activations, attention_dropout, long_attention, norms, recurrent

_BY_CLASS: dict[type, tuple[str, Transform]] = {
    layers.BatchNormalization: ("call", norms.batch_norm),
    layers.GroupNormalization: ("call", norms.group_norm),
    layers.LayerNormalization: ("call", norms.layer_norm),
    layers.RMSNormalization: ("call", norms.rms_norm),
    layers.LSTM: ("inner_loop", recurrent.inner_loop),
    layers.GRU: ("inner_loop", recurrent.inner_loop),
}


def serve_16_bit_step(model: keras.Model) -> None:
    """Adds the stages that make a 16-bit training step faster."""
    intercept(model, "train_step", Stage.FAST_PRODUCTS, layer_kernels.with_fast_products())
    for layer in with_descendants([model]):
        if type(layer) in _BY_CLASS and _takes_the_same_arguments(type(layer)):
            _add(layer, *_BY_CLASS[type(layer)])
        elif activations.gains(layer):
            for method in FORWARD:
                _add(layer, method, activations.call)


def serve_attention(model: keras.Model) -> None:
    """Adds the stages with which long attention takes linear memory, in any dtype.

    The training step needs no stage here, since that of its plan enters `in_linear_memory`.
    """
    intercept(model, "test_step", Stage.LINEAR_MEMORY, _test_step)
    if hasattr(model, "generate_step"):
        intercept(model, "generate_step", Stage.LINEAR_MEMORY, _generate_step)
    for layer in with_descendants([model]):
        if stock.spells_out_for_dropout(layer):
            _add(layer, stock.COMPUTE, attention_dropout.compute_attention)
        elif stock.asks_for_a_kernel(layer):
            _add(layer, stock.COMPUTE, long_attention.take_fused_path)


def attention_as_in_steps(model: keras.Layer) -> Context:
    """Has this thread's attention run as in a 16-bit step of that model, for one block."""
    is_served = Stage.LINEAR_MEMORY.name in chains_of(model).get("test_step", ())
    return long_attention.in_linear_memory() if is_served else layer_kernels.compilable_attention()


def release(model: keras.Model) -> None:
    """Takes the stages off the model's steps. The layers' stages stay, but then do nothing."""
    intercept(model, "train_step", Stage.FAST_PRODUCTS, None)
    intercept(model, ("test_step", "generate_step"), Stage.LINEAR_MEMORY, None)


def follow_own_dtype(layer: keras.Layer) -> None:
    """Makes attention compile in a layer that is float16 itself, in any call such as `predict`."""
    if layer_kernels.breaks_float16_attention:
        is_container = isinstance(layer, keras.Model)
        may_attend = is_container or hasattr(layer, stock.COMPUTE) or not is_keras_class(layer)
        is_needed = may_attend and policy_attribute(layer).compute_dtype == "float16"
        intercept(layer, FORWARD, Stage.WIDEN_ATTENTION, _compilable if is_needed else None)


def _takes_the_same_arguments(cls: type) -> bool:
    """Says whether the stage knows all arguments of Keras's method, which may gain new ones."""
    method, transform = _BY_CLASS[cls]
    _, *of_keras = inspect.signature(getattr(cls, method)).parameters
    _, _, *of_stage = inspect.signature(transform).parameters
    return of_keras == of_stage


def _add(layer: keras.Layer, method: str, transform: Transform) -> None:
    if not is_replaced(layer, method):
        intercept(layer, method, Stage.FAST, transform)


_test_step = trainer.around_step(lambda _: long_attention.in_linear_memory())


def _generate_step(proceed: Any, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    with long_attention.in_linear_memory():
        return proceed(model, *args, **kwargs)


def _compilable(proceed: Any, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
    with layer_kernels.compilable_attention():
        return proceed(layer, *args, **kwargs)
