"""Puts a built model under another policy, in place."""

import contextlib
import weakref
from typing import Any, TypeVar

import keras

from kerasmp._internal import formats, keras_private, validation
from kerasmp.backend import backend
from kerasmp.conversion import batches, dataflow, layer_paths, reloading
from kerasmp.conversion.assignment import Assignment
from kerasmp.optimizers.loss_scale_optimizer import LossScaleOptimizer, wrap
from kerasmp.policy import Policy, as_policy, global_policy
from kerasmp.scalers.rules import is_unscaled

ModelT = TypeVar("ModelT", bound=keras.Layer)

# Why the last conversion left a layer in float32, for `summary`.
REASONS: "weakref.WeakKeyDictionary[keras.Layer, str]" = weakref.WeakKeyDictionary()


def convert(
    model: ModelT, policy: Policy | str, *, keep_float32: Any = (), x: Any = None
) -> ModelT:
    """Puts a built or pretrained model under a mixed or float32 policy, in place, and returns it.

    The weights are kept. These stay float32: the outputs, a final softmax or sigmoid, preprocessing
    layers, whatever carries ids, and layers that cannot run in 16 bits. A compiled optimizer is
    wrapped. If the conversion fails, the model is as it was.

    Args:
        model: Any Keras model.
        policy: "mixed_float16", "mixed_bfloat16", "float32", "auto", or a `Policy` of one of them.
        keep_float32: Layer names, layer paths, glob patterns on paths, or layer classes. An entry
            means that layer itself; "block/*" means its children.
        x: A batch of inputs, for a subclassed model that cannot be called on zeros.

    Returns:
        The same model.

    Raises:
        ValueError: If an entry of `keep_float32` matches no layer, if the model has quantized or
            16-bit weights, or if it cannot be called without `x`.
        NotImplementedError: On JAX and PyTorch.

    >>> model = keras.Sequential(
    ...     [keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dense(2, "softmax")]
    ... )
    >>> [layer.compute_dtype for layer in convert(model, "mixed_float16").layers]
    ['float16', 'float32']
    """
    backend.inspector()
    policy = mixed_or_float32(policy)
    x = None if x is None else batches.sample(require_model(model), x)
    require_built(model, x)
    assignment = Assignment(model)
    kept = layer_paths.matching(assignment.layers, keep_float32)
    with assignment.undone_on_error():
        assignment.set_float32()
        if policy.name != "float32":
            _set_mixed(assignment, policy.name, kept, x)
            _wrap_optimizer(model, policy)
    for path, layer in assignment.layers.items():
        REASONS[layer] = assignment.reasons.get(path, "")
        reloading.prepare(layer)
        if isinstance(layer, keras.Model):
            layer.train_function = layer.test_function = layer.predict_function = None
    for output in keras_private.symbolic_outputs(model):
        if formats.is_16_bit(output.dtype):
            keras_private.set_symbolic_dtype(output, "float32")
    return model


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


def require_built(model: Any, x: Any) -> None:
    """Builds the model by calling it on `x`, as `fit` would, unless it is built already."""
    if not require_model(model).built:
        if x is None:
            raise dataflow.needs_x(model, "it is not built")
        keras_private.call(model, x, training=False)


def _set_mixed(assignment: Assignment, policy: str, kept: set[str], x: Any) -> None:
    model = assignment.model
    found, probe = dataflow.first_trace(model, assignment.layers, x)
    assignment.set_mixed(policy, found, kept)

    def call_and_mend(x: Any, training: bool) -> None:
        with assignment.mending():
            keras_private.call(model, x, training)

    probe(lambda x: call_and_mend(x, training=False))
    # Some models train only with further arguments; that is no fault of the conversion.
    with contextlib.suppress(*backend.inspector().dtype_errors):
        probe(lambda x: call_and_mend(x, training=True))


def _wrap_optimizer(model: keras.Layer, policy: Policy) -> None:
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None:
        return
    options = {}
    if isinstance(optimizer, LossScaleOptimizer):
        # The static 1 that served bfloat16 would let float16's gradients underflow.
        if not (is_unscaled(optimizer.scaler) and policy.compute_dtype == "float16"):
            return
        config = optimizer.get_config()
        options = {key: config[key] for key in ("on_nonfinite", "ema_warmup", "jit_compile")}
        optimizer = optimizer.inner_optimizer
    with backend.replicas_of(optimizer).creating():
        keras_private.replace_optimizer(model, wrap(optimizer, policy=policy, **options))
