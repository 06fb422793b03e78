"""Puts a built model under another policy, in place."""

from typing import Any, TypeVar

import keras

from kerasmp._internal import validation
from kerasmp._internal.interrupts import uninterrupted
from kerasmp._internal.keras_private.trainer import finish_compile_again
from kerasmp.conversion import layer_plan, model_optimizers, planner, weight_storage
from kerasmp.optimizers.loss_scale_optimizer import prepare_keras
from kerasmp.policy import Policy, resolved
from kerasmp.tracing import layer_paths
from kerasmp.tracing.batches import Batch, Batches
from kerasmp.tracing.sandbox import built_sandbox

ModelT = TypeVar("ModelT", bound=keras.Layer)


def convert(
    model: ModelT,
    policy: Policy | str,
    *,
    keep_float32: Any = (),
    x: Any = None,
    cast_frozen: bool = False,
) -> ModelT:
    """Puts a built or pretrained model under another policy, in place, and returns it.

    The weights are kept. These stay float32: the outputs, a final softmax or sigmoid, preprocessing
    layers, whatever carries ids, and layers that cannot run in 16 bits. The model's optimizers are
    wrapped, and keep their state. If the conversion fails, the model is as it was.

    A pure policy stores in 16 bits the weights that a mixed one would cast at each use, so the
    outputs are the same. A norm's weights, LoRA's, and whatever a layer or the model's own
    `train_step` writes or reads in float32 stay float32. A tied embedding becomes 16-bit and
    computes its logits in float32, which changes them by the rounding of its table.

    Weights are cast one at a time, with no second copy unless the model has its own `train_step`.
    One that becomes 16-bit leaves its precise value to its master, and gets it back on the way to
    float32. On TensorFlow it is a new `tf.Variable`, so trace your own `tf.function`s again.

    Args:
        model: Any Keras model.
        policy: "mixed_float16", "mixed_bfloat16", "float16", "bfloat16", "float32", "auto", or a
            `Policy` of one of them.
        keep_float32: Layer names, layer paths, glob patterns on paths, or layer classes. An entry
            means that layer itself; "block/*" means its children.
        x: Inputs, as for `fit`, for a model that cannot be called on zeros. A model's own
            `train_step` is run on them; if it needs targets, pass a dataset or a generator.
            Without `x`, none of such a model's weights become 16-bit.
        cast_frozen: Under a mixed policy, stores the frozen weights as a pure one would.

    Returns:
        The same model.

    Raises:
        ValueError: If an entry of `keep_float32` matches no layer, if a weight does not fit
            float16, if the model cannot be called without `x`, or if it is quantized to another
            format than int8 or int4.

    >>> model = keras.Sequential(
    ...     [keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dense(2, "softmax")]
    ... )
    >>> [layer.compute_dtype for layer in convert(model, "mixed_float16").layers]
    ['float16', 'float32']
    """
    policy = resolved(policy)
    validation.flag("cast_frozen", cast_frozen)
    layer_paths.require_model(model)
    batch = None if x is None else Batches(model, x, batch_size=2, most=1).first
    give_policy(model, policy, keep_float32, batch, cast_frozen=cast_frozen, lasting=True)
    prepare_keras()  # Even without an optimizer: a later `compile` must wrap its own.
    finish_compile_again(model)
    return model


def give_policy(
    model: keras.Layer,
    policy: Policy,
    keep_float32: Any,
    batch: Batch | None,
    *,
    cast_frozen: bool,
    lasting: bool,
) -> None:
    """Makes the plan, applies it and wraps the optimizers. `layer_plan.apply` has `lasting`."""
    sandbox = built_sandbox(model, batch)
    plan, survey = planner.for_policy(
        sandbox, policy.name, keep_float32, batch, cast_frozen=cast_frozen
    )
    with uninterrupted():
        layer_plan.apply(layer_paths.of(model), plan, lasting=lasting)
        if survey:
            weight_storage.give_masters(model)
            model_optimizers.wrap_optimizers(model, policy, survey.step)
