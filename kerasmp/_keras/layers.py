"""Reads and changes a layer's private state: its children, weights, policy and graph."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasmp._keras import contract
from kerasmp._keras.interception import patched, replace, variant

Functional = contract.imported("keras.src.models.functional", "Functional")
_to_snake_case = contract.imported("keras.src.utils.naming", "to_snake_case")


def default_name(cls: type) -> str:
    """Returns the name that Keras gives to unnamed instances, without its number: `dense`."""
    return _to_snake_case(cls.__name__)


def is_graph(layer: keras.Layer) -> bool:
    return isinstance(layer, (Functional, keras.Sequential))


def graph_of(layer: keras.Layer) -> Any:
    """Returns the Functional model that does a layer's work, or None if there is none.

    That is the layer itself, or the graph inside a built Sequential.
    """
    if isinstance(layer, keras.Sequential):
        return layer._functional
    return layer if isinstance(layer, Functional) else None


def is_saved_by_config(layer: keras.Layer) -> bool:
    """Says whether a saved file lists this model's layers with their names."""
    return type(layer) in (Functional, keras.Sequential)


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    graph = graph_of(layer)
    tracked = [child for child in layer._layers if child is not graph]
    return list(dict.fromkeys([*layer.layers, *tracked] if is_graph(layer) else tracked))


def operation_nodes(layer: keras.Layer) -> list[keras.Operation]:
    """Returns the `keras.ops` nodes of a Functional model, and nothing for any other layer."""
    operations = layer.operations if isinstance(layer, Functional) else []
    return [operation for operation in operations if not isinstance(operation, keras.Layer)]


def own_attributes(layer: keras.Layer) -> dict[str, Any]:
    """Returns a layer's attributes, without the lists in which Keras tracks its children."""
    tracking_lists = (
        "_self_",
        "_layers",
        "_operations",
        "_nodes",
        "_functional",
        "_compiled_trainable",
    )
    own = dict(vars(layer))
    # PyTorch moves the attributes that are layers into `_modules`.
    own = own.pop("_modules", {}) | own
    return {name: value for name, value in own.items() if not name.startswith(tracking_lists)}


@contextlib.contextmanager
def scratch_attributes(layer: keras.Layer) -> Iterator[None]:
    """Restores the layer's attributes, and TensorFlow's tracking of them, after the block."""
    own = vars(layer)
    before = dict(own)
    own.update(
        {name: copy.copy(value) for name, value in own.items() if name.startswith("_self_unc")}
    )
    try:
        yield
    finally:
        own.clear()
        own.update(before)


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def has_lora(layer: keras.Layer) -> bool:
    """Says whether the layer itself, and not just a child of it, has LoRA's factors."""
    return bool(getattr(layer, "lora_enabled", False) and own_weights(layer))


def lora_factors(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the layer's two LoRA factors, A and then B."""
    return [weight for weight in own_weights(layer) if weight.name.startswith("lora_")]


def own_statistics(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the variables that the layer made as non-trainable. Frozen weights do not count."""
    return list(layer._non_trainable_variables)


def own_parameters(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the weights that the layer made as trainable, even if they are frozen now."""
    return list(layer._trainable_variables)


def is_autocast(variable: Any) -> bool:
    """Says whether Keras casts the variable to a layer's compute dtype when the layer reads it."""
    return isinstance(variable, keras.Variable) and variable._autocast


def is_under_remat_scope(layer: keras.Operation) -> bool:
    return isinstance(layer, keras.Layer) and bool(layer._remat_mode)


def keeping_losses(layer: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """Discards the losses that the layer adds inside the block, and restores its earlier ones."""
    return patched(layer, _losses=[], _loss_ids=set(), _losses_override=[])


def casts_inputs(layer: keras.Layer) -> bool:
    """Says whether Keras casts the layer's inputs to its compute dtype.

    A Functional or Sequential model casts them to the dtype of its `Input` instead.
    """
    return symbolic_inputs(layer) is None and layer.autocast and layer._convert_input_args


def policy_attribute(layer: keras.Layer) -> Any:
    """Returns the layer's own policy, whatever view is active.

    A `DTypePolicyMap` is resolved to one policy, except in a layer that hands it to its children.
    """
    policy = layer._dtype_policy
    is_map = isinstance(policy, keras.dtype_policies.DTypePolicyMap)
    return policy[layer.path] if is_map and layer.path and not layer._layers else policy


def set_policy(layer: keras.Layer, policy: keras.DTypePolicy) -> None:
    """Sets the policy of this layer alone.

    The public setter will not do, because in some KerasHub layers it also sets the children's.
    """
    vars(layer)["_dtype_policy"] = policy


def computing_in_float32(pure: keras.DTypePolicy) -> keras.DTypePolicy:
    """Returns a policy that stores 16-bit weights, computes in float32, and is saved as `pure`."""
    policy = copy.copy(pure)
    policy._compute_dtype = "float32"
    return policy


def in_float32(layer: keras.Layer) -> keras.Layer:
    """Returns a variant of the layer that computes in float32."""
    return variant(layer, _dtype_policy=keras.DTypePolicy("float32"))


def demands_flash_attention(layer: keras.Layer) -> bool:
    """Says whether the layer is an attention layer that raises if flash attention cannot run."""
    return vars(layer).get("_flash_attention") is True


def without_flash_attention(layer: keras.Layer) -> keras.Layer:
    """Returns a variant of an attention layer that does not use flash attention."""
    return variant(layer, _flash_attention=False)


def set_symbolic_dtype(tensor: keras.KerasTensor, dtype: str) -> None:
    tensor._dtype = dtype
    operation = tensor._keras_history.operation
    if isinstance(operation, keras.layers.InputLayer):
        operation._dtype = dtype


def build_shapes(layer: keras.Layer) -> dict[str, Any]:
    """Returns the shapes that the layer was built on, by the names of the arguments of `call`."""
    return layer._build_shapes_dict or {}


def logits_of(tensor: Any) -> Any | None:
    """Returns the logits that Keras has attached to a softmax's or a sigmoid's output, or None.

    Keras's cross-entropy reads them in place of the output itself.
    """
    return contract.once_made(tensor, "_keras_logits")


def with_attachments(new: Any, old: Any) -> Any:
    """Gives `new` the mask and the logits that Keras has attached to `old`."""
    for name in ("_keras_mask", "_keras_logits"):
        if contract.once_made(old, name) is not None and contract.once_made(new, name) is None:
            setattr(new, name, getattr(old, name))
    return new


def attach_logits(tensor: Any, logits: Any) -> None:
    tensor._keras_logits = logits


def symbolic_inputs(layer: keras.Layer) -> Any:
    """Returns a graph model's inputs in the structure that it takes, or None for other layers."""
    graph = graph_of(layer)
    return None if graph is None else graph._inputs_struct


def symbolic_outputs(layer: keras.Layer) -> list[keras.KerasTensor]:
    return [] if symbolic_inputs(layer) is None else list(layer.outputs)


def recompute_normalization(layer: keras.layers.Normalization) -> None:
    """Computes the layer's mean and variance again from their sources, in its present dtype."""
    if layer.input_mean is None:
        layer.finalize_state()
    else:
        type(layer).build(layer, layer._build_input_shape)


def set_attribute(layer: keras.Layer, name: str, value: Any) -> None:
    """Replaces an attribute that Keras need not track, such as a tensor that `build` has made."""
    if name not in vars(layer):
        raise contract.broken(layer, name)
    vars(layer)[name] = value


def replace_penalties(layer: keras.Layer, change: Callable[[Any, str], Any]) -> None:
    """Replaces each regularizer of the layer by `change(regularizer, dtype_of_its_input)`."""
    vars(layer)["activity_regularizer"] = change(layer.activity_regularizer, layer.compute_dtype)
    for weight in own_weights(layer):
        weight.regularizer = change(weight.regularizer, weight.dtype)


def drop_functions(layer: keras.Layer) -> None:
    """Drops a model's compiled functions, so that its next call of any kind is traced again."""
    if isinstance(layer, keras.Model):
        replace(layer, train_function=None, test_function=None, predict_function=None)
    # KerasHub's text generators keep a function of their own.
    if hasattr(layer, "generate_function"):
        replace(layer, generate_function=None)


def set_trainable_alone(layer: keras.Layer, is_trainable: bool) -> None:
    """Sets the layer's `trainable` flag. The public setter would also set its children's."""
    vars(layer)["_trainable"] = is_trainable


def with_lora_added(layer: keras.Layer, kernel: Any) -> Any:
    """Returns a float32 kernel or table plus the layer's LoRA update, if the layer has LoRA."""
    if not layer.lora_enabled:
        return kernel
    a, b = (keras.ops.cast(factor, "float32") for factor in lora_factors(layer))
    return kernel + layer.lora_alpha / layer.lora_rank * keras.ops.matmul(a, b)
