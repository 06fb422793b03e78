"""What a Keras layer keeps to itself: its children, its own weights, its policy and its graph."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasmp._keras import contract
from kerasmp._keras.interception import patched, variant

Functional = contract.imported("keras.src.models.functional", "Functional")
_to_snake_case = contract.imported("keras.src.utils.naming", "to_snake_case")


def default_name(cls: type) -> str:
    """The name that Keras numbers for unnamed instances: `dense`, for `dense_7`."""
    return _to_snake_case(cls.__name__)


def is_graph(layer: keras.Layer) -> bool:
    return isinstance(layer, (Functional, keras.Sequential))


def graph_of(layer: keras.Layer) -> Any:
    """The Functional model that does its work: itself, or a built Sequential's. Else None."""
    if isinstance(layer, keras.Sequential):
        return layer._functional
    return layer if isinstance(layer, Functional) else None


def is_saved_by_config(layer: keras.Layer) -> bool:
    """Whether the saved file lists this model's layers, names included."""
    return type(layer) in (Functional, keras.Sequential)


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    graph = graph_of(layer)
    tracked = [child for child in layer._layers if child is not graph]
    return list(dict.fromkeys([*layer.layers, *tracked] if is_graph(layer) else tracked))


def operation_nodes(layer: keras.Layer) -> list[keras.Operation]:
    """The `keras.ops` nodes of a Functional model."""
    operations = layer.operations if isinstance(layer, Functional) else []
    return [operation for operation in operations if not isinstance(operation, keras.Layer)]


def own_attributes(layer: keras.Layer) -> dict[str, Any]:
    """A layer's attributes, without the lists in which Keras and TensorFlow track its children."""
    books = ("_self_", "_layers", "_operations", "_nodes", "_functional", "_compiled_trainable")
    own = dict(vars(layer))
    own = own.pop("_modules", {}) | own  # PyTorch keeps the attributes that are layers there.
    return {name: value for name, value in own.items() if not name.startswith(books)}


@contextlib.contextmanager
def scratch_attributes(layer: keras.Layer) -> Iterator[None]:
    """Afterwards, the layer has the attributes that it had before, and TensorFlow tracks those."""
    own = vars(layer)
    before = dict(own)
    own.update(
        {name: copy.copy(value) for name, value in own.items() if name.startswith("_self_unc")}
    )
    if "_compile_config" in own:
        own["_compile_config"] = type(own["_compile_config"])(**own["_compile_config"].config)
    try:
        yield
    finally:
        own.clear()
        own.update(before)


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def has_lora(layer: keras.Layer) -> bool:
    """Whether it has LoRA's factors itself."""
    return bool(getattr(layer, "lora_enabled", False) and own_weights(layer))


def lora_factors(layer: keras.Layer) -> list[keras.Variable]:
    """A, then B."""
    return [weight for weight in own_weights(layer) if weight.name.startswith("lora_")]


def own_statistics(layer: keras.Layer) -> list[keras.Variable]:
    """The variables that a layer keeps up by itself: not its weights, even when they are frozen."""
    return list(layer._non_trainable_variables)


def own_parameters(layer: keras.Layer) -> list[keras.Variable]:
    """The weights that a layer made for training, even if they are frozen now."""
    return list(layer._trainable_variables)


def is_autocast(variable: Any) -> bool:
    """Whether a layer reads it in the layer's compute dtype."""
    return isinstance(variable, keras.Variable) and variable._autocast


def is_under_remat_scope(layer: keras.Operation) -> bool:
    return isinstance(layer, keras.Layer) and bool(layer._remat_mode)


def keeping_losses(layer: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """Afterwards the layer has the added losses that it had before."""
    return patched(layer, _losses=[], _loss_ids=set(), _losses_override=[])


def casts_inputs(layer: keras.Layer) -> bool:
    """Whether its policy decides the dtype of its inputs. A graph has its Input's dtype instead."""
    return symbolic_inputs(layer) is None and layer.autocast and layer._convert_input_args


def policy_attribute(layer: keras.Layer) -> Any:
    """A map of policies is left to the layers that hand it on to their children."""
    policy = layer._dtype_policy
    is_map = isinstance(policy, keras.dtype_policies.DTypePolicyMap)
    return policy[layer.path] if is_map and layer.path and not layer._layers else policy


def set_policy(layer: keras.Layer, policy: keras.DTypePolicy) -> None:
    """Sets one layer's policy. The public setter of some KerasHub layers reaches their children."""
    vars(layer)["_dtype_policy"] = policy


def computing_in_float32(pure: keras.DTypePolicy) -> keras.DTypePolicy:
    """A policy that widens the 16-bit weights at each use, and is saved as `pure` itself."""
    policy = copy.copy(pure)
    policy._compute_dtype = "float32"
    return policy


def in_float32(layer: keras.Layer) -> keras.Layer:
    """A variant of it that computes in float32."""
    return variant(layer, _dtype_policy=keras.DTypePolicy("float32"))


def demands_flash_attention(layer: keras.Layer) -> bool:
    """Says whether it is an attention layer that raises where flash attention cannot run."""
    return vars(layer).get("_flash_attention") is True


def without_flash_attention(layer: keras.Layer) -> keras.Layer:
    """Returns a variant of such a layer that computes the plain attention."""
    return variant(layer, _flash_attention=False)


def set_symbolic_dtype(tensor: keras.KerasTensor, dtype: str) -> None:
    tensor._dtype = dtype
    operation = tensor._keras_history.operation
    if isinstance(operation, keras.layers.InputLayer):
        operation._dtype = dtype


def build_shapes(layer: keras.Layer) -> dict[str, Any]:
    """The shapes that it was built on, for each argument of `call` that held tensors."""
    return layer._build_shapes_dict or {}


def logits_of(tensor: Any) -> Any | None:
    """What cross-entropy reads in place of a softmax's or a sigmoid's output."""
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
    """A graph model's inputs, in the structure that it is called with. None for any other."""
    graph = graph_of(layer)
    return None if graph is None else graph._inputs_struct


def symbolic_outputs(layer: keras.Layer) -> list[keras.KerasTensor]:
    return [] if symbolic_inputs(layer) is None else list(layer.outputs)


def recompute_normalization(layer: keras.layers.Normalization) -> None:
    """Makes its mean and variance anew from their sources, in the layer's present dtype."""
    if layer.input_mean is None:
        layer.finalize_state()
    else:
        type(layer).build(layer, layer._build_input_shape)


def set_attribute(layer: keras.Layer, name: str, value: Any) -> None:
    """For a value that Keras need not track, such as a tensor that `build` has made."""
    if name not in vars(layer):
        raise contract.broken(layer, name)
    vars(layer)[name] = value


def replace_penalties(layer: keras.Layer, replace: Callable[[Any, str], Any]) -> None:
    """`replace` is given each regularizer of the layer, and the dtype that it computes in."""
    vars(layer)["activity_regularizer"] = replace(layer.activity_regularizer, layer.compute_dtype)
    for weight in own_weights(layer):
        weight.regularizer = replace(weight.regularizer, weight.dtype)


def drop_functions(layer: keras.Layer) -> None:
    """Its next `fit`, `evaluate`, `predict` or `generate` calls it as it is then."""
    if isinstance(layer, keras.Model):
        layer.train_function = layer.test_function = layer.predict_function = None
    if hasattr(layer, "generate_function"):  # KerasHub's.
        layer.generate_function = None


def set_trainable_alone(layer: keras.Layer, is_trainable: bool) -> None:
    """The public setter would also set its weights and its children."""
    vars(layer)["_trainable"] = is_trainable


def with_lora_added(layer: keras.Layer, kernel: Any) -> Any:
    """Returns a float32 kernel or table plus the layer's LoRA update, if the layer has LoRA."""
    if not layer.lora_enabled:
        return kernel
    a, b = (keras.ops.cast(factor, "float32") for factor in lora_factors(layer))
    return kernel + layer.lora_alpha / layer.lora_rank * keras.ops.matmul(a, b)
