"""Puts a built model under another policy, in place."""

import weakref
from typing import Any, TypeVar

import keras

from kerasmp._internal import formats, keras_private, validation
from kerasmp.conversion import layer_paths, mending, probes, reloading, wrapping
from kerasmp.conversion.assignment import Assignment
from kerasmp.conversion.batches import Batch, Batches
from kerasmp.conversion.sandbox import Sandbox
from kerasmp.policy import Policy, as_policy, global_policy

ModelT = TypeVar("ModelT", bound=keras.Layer)

# Why the last conversion left a layer in float32, for `summary`.
REASONS: "weakref.WeakKeyDictionary[keras.Layer, str]" = weakref.WeakKeyDictionary()


def convert(
    model: ModelT, policy: Policy | str, *, keep_float32: Any = (), x: Any = None
) -> ModelT:
    """Puts a built or pretrained model under a mixed or float32 policy, in place, and returns it.

    The weights are kept. These stay float32: the outputs, a final softmax or sigmoid, preprocessing
    layers, whatever carries ids, and layers that cannot run in 16 bits. The model's optimizers are
    wrapped. If the conversion fails, the model is as it was.

    Args:
        model: Any Keras model.
        policy: "mixed_float16", "mixed_bfloat16", "float32", "auto", or a `Policy` of one of them.
        keep_float32: Layer names, layer paths, glob patterns on paths, or layer classes. An entry
            means that layer itself; "block/*" means its children.
        x: Inputs, as for `fit`, for a model that cannot be called on zeros. A model's own
            `train_step` is run on them; if it needs targets, pass a dataset or a generator.

    Returns:
        The same model.

    Raises:
        ValueError: If an entry of `keep_float32` matches no layer, if the model has quantized or
            16-bit weights, or if it cannot be called without `x`.

    >>> model = keras.Sequential(
    ...     [keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dense(2, "softmax")]
    ... )
    >>> [layer.compute_dtype for layer in convert(model, "mixed_float16").layers]
    ['float16', 'float32']
    """
    policy = mixed_or_float32(policy)
    require_model(model)
    batch = None if x is None else Batches(model, x, batch_size=2, most=1).first
    sandbox = built_sandbox(model, batch)
    assignment = Assignment(model)
    kept = layer_paths.matching(assignment.layers, keep_float32)
    with assignment.undone_on_error():
        assignment.set_float32()
        if policy.name != "float32":
            survey = probes.survey(sandbox, assignment.layers, batch)
            set_mixed(assignment, policy.name, survey, kept)
            wrapping.wrap_optimizers(model, policy, survey.step)
    publish(assignment)
    return model


def set_mixed(assignment: Assignment, policy: str, survey: probes.Survey, kept: set[str]) -> None:
    assignment.set_mixed(policy, survey.flow, kept)
    mending.mend(assignment, survey.flow, survey.probes)


def publish(assignment: Assignment) -> None:
    """Makes the layers' new policies count: in `summary`, in saved files and in `fit`."""
    for path, layer in assignment.layers.items():
        REASONS[layer] = assignment.reasons.get(path, "")
        reloading.prepare(layer)
        if isinstance(layer, keras.Model):
            layer.train_function = layer.test_function = layer.predict_function = None
    for output in keras_private.symbolic_outputs(assignment.model):
        if formats.is_16_bit(output.dtype):
            keras_private.set_symbolic_dtype(output, "float32")


def mixed_or_float32(value: Policy | str) -> Policy:
    policy = as_policy(value)
    if policy.variable_dtype != "float32":
        expected = f'a policy with float32 weights, such as "mixed_{policy.compute_dtype}"'
        raise validation.invalid("policy", policy.name, expected)
    # By name, the global policy is meant where it matches, so that its scaler is the optimizer's.
    by_name = not isinstance(value, Policy) and global_policy().name == policy.name
    return global_policy() if by_name else policy


def require_model(model: Any) -> keras.Layer:
    if not isinstance(model, keras.Layer):
        raise validation.invalid(
            "model", model, "a Keras model; load a file with `load_model` first"
        )
    return model


def built_sandbox(model: keras.Layer, batch: Batch | None, loss: Any = None) -> Sandbox:
    """A sandbox for the model, whose layers are first built on the batch if they need it."""
    sandbox = Sandbox(model, loss)
    if batch is not None:
        sandbox.build(batch)
    elif not (model.built or sandbox.has_own_step):
        raise probes.NeedsBatchError(model, "it is not built")
    return sandbox
