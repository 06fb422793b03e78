"""Finds the common mistakes that show without any data, and words the advice for them."""

import contextlib
import math
from collections.abc import Iterable

import keras
import numpy as np

from kerasmp._internal import formats, validation
from kerasmp._keras import layer_tree
from kerasmp._keras.layer_tree import layer_paths
from kerasmp._keras.layers import is_graph, own_weights
from kerasmp._keras.records import record_of
from kerasmp._keras.stock_layers import is_keras_class
from kerasmp.backend import backend
from kerasmp.backend.errors import attempting
from kerasmp.fast_layers import attention_blocks
from kerasmp.plan import float32_rules, step_plan
from kerasmp.sandbox import tracing
from kerasmp.sandbox.batches import Batch
from kerasmp.sandbox.dataflow import Flow
from kerasmp.sandbox.sandbox import Sandbox


def flow_if_mixed(model: keras.Layer, batch: Batch | None = None) -> Flow:
    """Returns the model's flow in inference.

    The flow is empty if no layer is 16-bit, or if the model needs a batch and there is none.
    """
    layers = layer_paths(model)
    if any(formats.is_16_bit(layer.compute_dtype) for layer in layers.values()):
        with contextlib.suppress(tracing.NeedsBatchError):
            return tracing.trace_on_zeros_first(Sandbox(model), layers, batch, (False,))[0].flow
    return Flow()


def quadratic_layers(model: keras.Layer, batch: Batch) -> set[str]:
    """Returns the layers that hold all attention scores of a long sequence in training."""
    sizes = [math.prod(leaf.shape[1:]) for leaf in keras.tree.flatten(batch.x) if leaf is not None]
    if max(sizes, default=0) > attention_blocks.SHORT:
        with attempting():  # A model with a step of its own may not take these inputs.
            return tracing.flow_on_shapes(Sandbox(model), layer_paths(model), batch).quadratic
    return set()


def quadratic_advice(found: Iterable[str]) -> str:
    return (
        f"The attention of {validation.listed(sorted(found))} holds its scores for all pairs of "
        "positions, so its memory grows with the square of the length. With a wrapped optimizer, "
        "attention that calls `keras.ops.dot_product_attention` does not."
    )


def before_training(model: keras.Model, flow: Flow) -> list[str]:
    """Returns the advice that `summary` gives.

    Compiling with a wrapped optimizer fixes all of these mistakes, except a policy set too late.
    """
    softmaxes = narrow_probabilities(layer_paths(model), flow)
    penalised = [path for path, layer in layer_paths(model).items() if _has_16_bit_penalty(layer)]
    messages = [
        policy_set_too_late(model),
        probability_advice(softmaxes) if softmaxes else "",
        penalty_advice(penalised) if penalised else "",
    ]
    return [message for message in messages if message]


def trains_in(model: keras.Layer, dtype: str) -> bool:
    """Says whether any layer computes in that dtype inside the training step."""
    with step_plan.as_in_step(model):
        return _computes_in(model, dtype)


def _computes_in(model: keras.Layer, dtype: str) -> bool:
    return any(layer.compute_dtype == dtype for layer in layer_paths(model).values())


def policy_set_too_late(model: keras.Layer) -> str:
    policy = keras.config.dtype_policy()
    is_converted = any(record_of(x).reason is not None for x in layer_paths(model).values())
    # The model's dtypes were chosen on purpose.
    if is_converted or step_plan.origin_of(model):
        return ""
    if not formats.is_16_bit(policy.compute_dtype) or _computes_in(model, policy.compute_dtype):
        return ""
    return (
        f"The global policy is {policy.name}, but no layer of this model has it: a layer keeps the "
        f"policy that it was made under. Set the policy before you build the model, or call "
        f'`kerasmp.convert(model, "{policy.name}")`.'
    )


def narrow_probabilities(layers: layer_tree.Layers, flow: Flow) -> list[str]:
    """Returns the layers that compute a final softmax or sigmoid in 16 bits."""
    found = {
        node.owner
        for node in float32_rules.final_probabilities(flow)
        if formats.is_16_bit(node.dtype)
    }
    # A graph is only named if no layer is, since its own ops are mostly casts for its layers.
    inner = [path for path in layers if path in found and not is_graph(layers[path])]
    return inner or sorted(found)


def probability_advice(found: list[str]) -> str:
    return (
        f"The final softmax or sigmoid is computed in 16 bits, by {validation.listed(found)}. "
        "Small probabilities become 0, so a confident mistake can get a wrong loss and no "
        "gradient. Compile with `kerasmp.wrap(optimizer)`, or call `kerasmp.convert`."
    )


def penalty_advice(found: list[str]) -> str:
    return (
        f"The regularizer of {validation.listed(found)} gives a 16-bit penalty, which Keras "
        "cannot add to the loss. Compile with `kerasmp.wrap(...)`, or use `Float32Regularizer`."
    )


def is_plain_regularizer(regularizer: object) -> bool:
    """Says whether a regularizer is Keras's own, and so computes in the dtype of its input."""
    return is_keras_class(regularizer)


def nonfinite(model: keras.Layer, variables: Iterable[keras.Variable]) -> list[keras.Variable]:
    # On JAX, the variables of a second optimizer are among the model's. They are left out, because
    # its step log may hold a NaN.
    optimizers = [v for v in vars(model).values() if isinstance(v, keras.optimizers.Optimizer)]
    others = {id(variable) for optimizer in optimizers for variable in optimizer.variables}
    floats = [v for v in variables if formats.is_float(v.dtype) and id(v) not in others]
    return [v for v in floats if not np.isfinite(backend.gathered(backend.read(v))).all()]


def _has_16_bit_penalty(layer: keras.Layer) -> bool:
    penalties = [(layer.activity_regularizer, layer.compute_dtype)]
    penalties += [(w.regularizer, w.dtype) for w in own_weights(layer) if w.trainable]
    return any(is_plain_regularizer(r) and formats.is_16_bit(dtype) for r, dtype in penalties)
