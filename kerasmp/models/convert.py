"""Puts a built model under another policy, in place."""

import contextlib
import weakref
from typing import Any, TypeVar

import keras
import tensorflow as tf

from kerasmp import _keras, errors, formats
from kerasmp.models import batches, calls, flow, paths, reloading
from kerasmp.models.assignment import Assignment
from kerasmp.policy import Policy, as_policy, global_policy
from kerasmp.scalers.rules import StaticScaler
from kerasmp.step.optimizer import LossScaleOptimizer, wrap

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

    >>> model = keras.Sequential(
    ...     [keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dense(2, "softmax")]
    ... )
    >>> [layer.compute_dtype for layer in convert(model, "mixed_float16").layers]
    ['float16', 'float32']
    """
    policy = mixed_or_float32(policy)
    x = None if x is None else batches.sample(require_model(model), x)
    require_built(model, x)
    assignment = Assignment(model)
    kept = paths.matching(assignment.layers, keep_float32)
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
    for output in _keras.symbolic_outputs(model):
        if formats.is_16_bit(output.dtype):
            _keras.set_symbolic_dtype(output, "float32")
    return model


def mixed_or_float32(value: Policy | str) -> Policy:
    policy = as_policy(value)
    if policy.variable_dtype != "float32":
        expected = f'a policy with float32 weights, such as "mixed_{policy.compute_dtype}"'
        raise errors.invalid("policy", policy.name, expected)
    # By name, the global policy is meant where it matches, so that its scaler is the optimizer's.
    by_name = not isinstance(value, Policy) and global_policy().name == policy.name
    return global_policy() if by_name else policy


def require_model(model: Any) -> keras.Layer:
    if not isinstance(model, keras.Layer):
        raise errors.invalid("model", model, "a Keras model; load a file with `load_model` first")
    return model


def require_built(model: Any, x: Any) -> None:
    """A first call makes the weights, as it would in `fit`."""
    if not require_model(model).built:
        if x is None:
            raise flow.needs_x(model, "it is not built")
        calls.invoke(model, x, training=False)


def _set_mixed(assignment: Assignment, policy: str, kept: set[str], x: Any) -> None:
    model = assignment.model
    found, probe = flow.first_trace(model, assignment.layers, x)
    assignment.set_mixed(policy, found, kept)

    def call_and_mend(x: Any, training: bool) -> None:
        with assignment.mending():
            calls.invoke(model, x, training)

    probe(lambda x: call_and_mend(x, training=False))
    # Some models train only with further arguments; that is no fault of the conversion.
    with contextlib.suppress(TypeError, ValueError, tf.errors.OpError):
        probe(lambda x: call_and_mend(x, training=True))


def _wrap_optimizer(model: keras.Layer, policy: Policy) -> None:
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None:
        return
    options = {}
    if isinstance(optimizer, LossScaleOptimizer):
        # The static 1 that served bfloat16 would let float16's gradients underflow.
        unscaled = isinstance(optimizer.scaler, StaticScaler) and optimizer.initial_scale == 1
        if not (unscaled and policy.compute_dtype == "float16"):
            return
        config = optimizer.get_config()
        options = {key: config[key] for key in ("on_nonfinite", "ema_warmup", "jit_compile")}
        optimizer = optimizer.inner_optimizer
    with _keras.strategy_scope(optimizer):
        _keras.replace_optimizer(model, wrap(optimizer, policy=policy, **options))
