"""Implements `merge`, which turns layers with LoRA or quantized weights into plain ones."""

import glob
from typing import Any, TypeVar

import keras
from keras import ops

from kerasmp._internal import formats, validation
from kerasmp._internal.interrupts import uninterrupted
from kerasmp._keras import layer_tree, quantized
from kerasmp._keras.calls import Surroundings
from kerasmp._keras.layer_tree import layer_paths
from kerasmp._keras.layers import has_lora, own_weights, with_lora_added
from kerasmp._keras.stock_layers import has_stock_method
from kerasmp._keras.trainer import finish_compile_again
from kerasmp.backend import backend
from kerasmp.plan import layer_plan, raw_inputs, step_plan
from kerasmp.plan.convert import give_policy
from kerasmp.plan.float32_rules import KEPT
from kerasmp.plan.layer_plan import plan_of
from kerasmp.plan.model_optimizers import renew_optimizers
from kerasmp.policy import Policy, resolved

M = TypeVar("M", bound=keras.Layer)
# A quantized table is dequantized in parts of this size.
_ELEMENTS_AT_ONCE = 2**24


def merge(model: M, policy: Policy | str = "float32") -> M:
    """Turns each layer with LoRA or quantized weights into a plain one that computes the same.

    The model is first converted as `convert` would do it, and its layers are then merged one at a
    time. Afterwards it can be saved, exported or made into a preset without kerasmp. Its optimizers
    start afresh, since the weights that they trained are gone.

    Args:
        model: Any Keras model. It is changed in place.
        policy: The policy of the merged model. Under a pure 16-bit one, the merged weights are
            rounded to that format. Layers that a cure or `keep_float32` has made float32 stay so.

    Returns:
        The model.

    Raises:
        ValueError: In the cases in which `convert` raises, if a quantized layer has a `build` of
            its own, or if a cure has moved the whole model out of the policy's format. The model is
            then unchanged.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, use_bias=False)])
    >>> model.set_weights([ops.ones((2, 1))])
    >>> model.layers[0].enable_lora(1, a_initializer="ones", b_initializer="ones")
    >>> [weight.tolist() for weight in merge(model).get_weights()]
    [[[2.0], [2.0]]]
    """
    policy = resolved(policy)
    layers = layer_paths(layer_tree.require_model(model))
    parts = {
        path: layer
        for path, layer in layers.items()
        if has_lora(layer) or (layer.quantization_mode and own_weights(layer))
    }
    own = [p for p, x in parts.items() if x.quantization_mode and not has_stock_method(x, "build")]
    if own:
        expected = "one whose quantized layers are Keras's own; merge the others yourself"
        raise validation.invalid("model", validation.listed(own), expected)
    give_policy(
        model,
        policy,
        _to_keep(model, policy),
        None,
        cast_frozen=False,
        lasting=True,
    )
    with uninterrupted(), Surroundings(with_policy=False).entered():
        for layer in parts.values():
            is_narrow = layer.compute_dtype == policy.compute_dtype
            _merge(layer, keras.DTypePolicy(policy.name if is_narrow else "float32"))
        if parts:
            renew_optimizers(model)
        layer_plan.apply(layers, plan_of(layers).served(layers), lasting=True)
    finish_compile_again(model)
    return model


def _to_keep(model: keras.Layer, policy: Policy) -> list[str]:
    """Returns the patterns of the layers that the user, a cure or the data have kept in float32."""
    if policy.name == "float32":
        return []
    plan = step_plan.training_plan(layer_paths(model))
    former = formats.mixed_policy(plan.settings[layer_tree.ROOT].cured_from or "float32")
    now = formats.mixed_policy(step_plan.training_policy(model))
    has_left_format = now != former
    if has_left_format and formats.mixed_policy(policy.name) == former:
        expected = f'"float32" or {now!r}, since a cure has moved the whole model out of {former}'
        raise validation.invalid("policy", policy.name, expected)
    kept = KEPT, raw_inputs.REASON
    return [glob.escape(path) for path, reason in plan.reasons.items() if reason in kept and path]


def _merge(layer: keras.Layer, policy: keras.DTypePolicy) -> None:
    """Turns one layer into a plain float layer, whose kernel includes LoRA's update."""
    is_table = isinstance(layer, keras.layers.Embedding)
    others: dict[str, Any] = {}
    if not layer.quantization_mode:
        kernel = _wide(quantized.kernel_under_lora(layer))
    elif is_table:
        kernel = _table(layer, reverse=False)
        if not getattr(layer, "tie_weights", True):
            others["reverse_embeddings"] = ops.transpose(_table(layer, reverse=True))
    else:
        kernel = quantized.float32_kernel(layer)
        others = {} if layer.bias is None else {"bias": _wide(layer.bias)}
    kernel = with_lora_added(layer, kernel)
    if layer.quantization_mode:
        quantized.rebuild_as_float(layer, policy)
    else:
        quantized.drop_lora(layer)
    pairs = [(getattr(layer, name), value) for name, value in others.items()]
    for weight, value in [(quantized.kernel_under_lora(layer), kernel), *pairs]:
        weight.assign(ops.cast(value, weight.dtype))
        weight.trainable = layer.trainable


def _wide(weight: keras.Variable) -> Any:
    return ops.cast(backend.snapshot(weight), "float32")


def _table(layer: keras.Layer, *, reverse: bool) -> Any:
    table = quantized.table_of(layer, reverse=reverse)
    count = max(_ELEMENTS_AT_ONCE // layer.output_dim, 1)
    parts = (slice(start, start + count) for start in range(0, layer.input_dim, count))
    return ops.concatenate([quantized.float32_rows(layer, table, part) for part in parts])
