"""Implements `convert`, which gives a model's layers another policy for good."""

from typing import Any, TypeVar

import keras

from kerasmp._internal import validation
from kerasmp._internal.interrupts import uninterrupted
from kerasmp._keras import layer_tree
from kerasmp._keras.layer_tree import layer_paths
from kerasmp._keras.trainer import finish_compile_again
from kerasmp.optimizers.loss_scale_optimizer import install_hooks
from kerasmp.plan import layer_plan, model_optimizers, planner, step_plan, weight_storage
from kerasmp.policy import Policy, resolved
from kerasmp.sandbox.batches import Batch, Batches
from kerasmp.sandbox.sandbox import built_sandbox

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

    The weights keep their values. A layer becomes 16-bit if it runs a product. So does one of
    Keras's activation, norm, pooling, dropout, reshaping or merging layers, if it reads only 16-bit
    values. Some layers stay float32 even then: the outputs, preprocessing layers, layers that carry
    ids, and layers that cannot run in 16 bits. The model's optimizers are wrapped, and keep their
    state. If the conversion fails, the model is unchanged.

    Unlike `wrap(optimizer, policy=...)`, this also applies to `evaluate`, `predict` and files.

    A pure policy stores in 16 bits the weights that a mixed policy would cast at each use, so the
    outputs are the same. Some weights stay float32: those of norms, LoRA's factors, and any that a
    layer or the model's own `train_step` writes or reads in float32. A tied embedding becomes
    16-bit and computes its logits in float32, so they change by the rounding of its table.

    Weights are cast one at a time. No second copy of them is made, unless the model has its own
    `train_step`. A weight that becomes 16-bit leaves its precise value to its float32 master, and
    gets that value back if it becomes float32 again. On TensorFlow, a cast weight is a new
    `tf.Variable`, so trace your own `tf.function`s again.

    Args:
        model: Any Keras model.
        policy: "mixed_float16", "mixed_bfloat16", "float16", "bfloat16", "float32", "auto", or a
            `Policy` of one of them.
        keep_float32: Layer names, layer paths, glob patterns on paths, or layer classes. An entry
            means that layer itself; "block/*" means its children.
        x: Inputs, as for `fit`, for a model that cannot be called on zeros. If rounding would lose
            what varies in an input, the layer that first reads it stays float32. A model's own
            `train_step` is run on them; if it needs targets, pass a dataset or a generator.
            Without `x`, none of such a model's weights become 16-bit.
        cast_frozen: Whether a mixed policy stores the frozen weights in 16 bits, as a pure one
            does.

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
    layer_tree.require_model(model)
    batch = None
    inputs = None
    if x is not None:
        data = Batches(model, x, batch_size=2, most=1)
        batch = data.first
        # Two rows are enough to run the model on, but too few to show what varies in an input.
        if not data.is_batched:
            inputs = Batches(model, x, batch_size=32, most=1).first.x
    give_policy(
        model,
        policy,
        keep_float32,
        batch,
        cast_frozen=cast_frozen,
        lasting=True,
        inputs=inputs,
    )
    planner.say_if_nothing_is_narrow(model, policy.name)
    install_hooks()  # A later `compile` must wrap its optimizer.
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
    inputs: Any = None,
) -> None:
    """Makes the plan for a policy, applies it, and wraps the model's optimizers."""
    sandbox = built_sandbox(model, batch)
    plan, trace = planner.for_policy(
        sandbox, policy.name, keep_float32, batch, cast_frozen=cast_frozen, inputs=inputs
    )
    with uninterrupted():
        layer_plan.apply(layer_paths(model), plan, lasting=lasting)
        if trace:
            weight_storage.give_masters(model)
            model_optimizers.wrap_optimizers(model, policy, trace.step)
        model_optimizers.forget_policies(model)
        step_plan.drop(model)
