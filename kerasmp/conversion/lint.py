"""Common mistakes that show without running the model."""

from collections.abc import Iterable

import keras
import numpy as np

from kerasmp._internal import formats, keras_private, validation
from kerasmp.backend import backend
from kerasmp.conversion import layer_paths

_PROBABILITIES = (keras.activations.softmax, keras.activations.sigmoid)


def before_training(model: keras.Model) -> list[str]:
    softmaxes = narrow_probabilities(model)
    penalised = [
        path for path, layer in layer_paths.of(model).items() if _has_16_bit_penalty(layer)
    ]
    messages = [
        policy_set_too_late(model),
        probability_advice(softmaxes) if softmaxes else "",
        penalty_advice(penalised) if penalised else "",
    ]
    return [message for message in messages if message]


def computes_in(model: keras.Layer, dtype: str) -> bool:
    return any(layer.compute_dtype == dtype for layer in layer_paths.of(model).values())


def policy_set_too_late(model: keras.Layer) -> str:
    policy = keras.config.dtype_policy()
    if not formats.is_16_bit(policy.compute_dtype) or computes_in(model, policy.compute_dtype):
        return ""
    remedy = "Set the policy before you build the model"
    if policy.variable_dtype == "float32":
        remedy += f', or call `kerasmp.convert(model, "{policy.name}")`'
    return (
        f"The global policy is {policy.name}, but no layer of this model has it: a layer keeps the "
        f"policy that it was made under. {remedy}."
    )


def narrow_probabilities(model: keras.Layer) -> list[str]:
    """The layers that compute a final softmax or sigmoid in 16 bits."""
    last = {id(layer) for layer in last_layers(model) if _gives_probabilities(layer)}
    layers = layer_paths.of(model).items()
    return [
        p for p, layer in layers if id(layer) in last and formats.is_16_bit(layer.compute_dtype)
    ]


def probability_advice(found: list[str]) -> str:
    return (
        f"The final softmax or sigmoid is computed in 16 bits, by {validation.listed(found)}. "
        "Small probabilities become 0, so a confident mistake can get a wrong loss and no "
        'gradient. Give that layer `dtype="float32"`, or call `kerasmp.convert`.'
    )


def penalty_advice(found: list[str]) -> str:
    return (
        f"The regularizer of {validation.listed(found)} gives a 16-bit penalty, which Keras "
        "cannot add to the loss. Wrap it: `kerasmp.Float32Regularizer(regularizer)`."
    )


def is_plain_regularizer(regularizer: object) -> bool:
    """Whether it is one of Keras's own, which compute in the dtype that they are given."""
    return type(regularizer).__module__.startswith("keras.")


def spoiled_statistics(model: keras.Layer) -> str:
    statistics = {p: layer_paths.statistics_of(layer) for p, layer in layer_paths.of(model).items()}
    spoiled = set(map(id, nonfinite(model, keras.tree.flatten(statistics))))
    found = [path for path, own in statistics.items() if spoiled & set(map(id, own))]
    if not found:
        return ""
    return (
        f"The moving statistics of {validation.listed(found)} are not finite, so validation and "
        "`predict` give NaN while training looks fine. One bad batch does this for good. Reload "
        "the weights, and train with `kerasmp.NumericsGuard()`."
    )


def nonfinite(model: keras.Layer, variables: Iterable[keras.Variable]) -> list[keras.Variable]:
    # On JAX, a second optimizer's variables are among the model's, and its log may hold a NaN.
    optimizers = [v for v in vars(model).values() if isinstance(v, keras.optimizers.Optimizer)]
    others = {id(variable) for optimizer in optimizers for variable in optimizer.variables}
    floats = [v for v in variables if formats.is_float(v.dtype) and id(v) not in others]
    return [v for v in floats if not np.isfinite(backend.to_numpy(v)).all()]


def _has_16_bit_penalty(layer: keras.Layer) -> bool:
    penalties = [(layer.activity_regularizer, layer.compute_dtype)]
    penalties += [(w.regularizer, w.dtype) for w in keras_private.own_weights(layer) if w.trainable]
    return any(is_plain_regularizer(r) and formats.is_16_bit(dtype) for r, dtype in penalties)


def _gives_probabilities(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.layers.Softmax):
        return True
    return any(getattr(layer, "activation", None) is function for function in _PROBABILITIES)


def last_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layers that compute the outputs. A subclassed model has no graph: its last one serves."""
    outputs = keras_private.symbolic_outputs(layer)
    if not outputs:
        inside = layer_paths.children(layer)
        return [layer, *(last_layers(inside[-1]) if inside else ())]
    found, pending = [], list(outputs)
    while pending:
        operation, inputs = keras_private.producer(pending.pop())
        if isinstance(operation, keras.Layer):
            found += last_layers(operation)
        computes = getattr(operation, "weights", None) or _gives_probabilities(operation)
        if len(inputs) == 1 and not computes:
            pending += inputs
    return found
