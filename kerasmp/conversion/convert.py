"""Puts a built model under another policy, in place."""

import warnings
from collections.abc import Container
from typing import Any, TypeVar

import keras

from kerasmp._internal import formats, keras_private, validation
from kerasmp.backend import backend
from kerasmp.conversion import layer_paths, mending, narrowing, probes, reloading, storage, wrapping
from kerasmp.conversion.assignment import REASONS, Assignment
from kerasmp.conversion.batches import Batch, Batches
from kerasmp.conversion.sandbox import Sandbox
from kerasmp.policy import Policy, as_policy, global_policy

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

    A pure policy stores in 16 bits the weights that a mixed one would cast at each use. So a norm's
    weights, state that a layer writes, and LoRA's weights stay float32. A tied embedding becomes
    16-bit, and computes its logits in float32. Weights are cast one at a time, with no second copy.

    Args:
        model: Any Keras model.
        policy: "mixed_float16", "mixed_bfloat16", "float16", "bfloat16", "float32", "auto", or a
            `Policy` of one of them.
        keep_float32: Layer names, layer paths, glob patterns on paths, or layer classes. An entry
            means that layer itself; "block/*" means its children.
        x: Inputs, as for `fit`, for a model that cannot be called on zeros. A model's own
            `train_step` is run on them; if it needs targets, pass a dataset or a generator.
        cast_frozen: Under a mixed policy, stores the frozen weights as a pure one would.

    Returns:
        The same model.

    Raises:
        ValueError: If an entry of `keep_float32` matches no layer, if the model is quantized, if
            a weight does not fit float16, or if the model cannot be called without `x`.

    >>> model = keras.Sequential(
    ...     [keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dense(2, "softmax")]
    ... )
    >>> [layer.compute_dtype for layer in convert(model, "mixed_float16").layers]
    ['float16', 'float32']
    """
    policy = resolved(policy)
    validation.flag("cast_frozen", cast_frozen)
    require_model(model)
    batch = None if x is None else Batches(model, x, batch_size=2, most=1).first
    publish(assign(model, policy, keep_float32, batch, cast_frozen=cast_frozen))
    return model


def assign(
    model: keras.Layer, policy: Policy, keep_float32: Any, batch: Batch | None, *, cast_frozen: bool
) -> Assignment:
    """Changes the layers, the weights and the optimizers. `publish` does the rest of `convert`."""
    sandbox = built_sandbox(model, batch)
    assignment = Assignment(model)
    layers, is_pure = assignment.layers, formats.is_16_bit(policy.variable_dtype)
    kept = layer_paths.matching(layers, keep_float32)
    dtypes = {id(weight): (weight, "float32") for weight in storage.narrow_weights(layers)}
    survey, narrows = None, is_pure or cast_frozen
    with assignment.undone_on_error():
        # A model's own step needs its weights' gradients.
        copied = sandbox.has_own_step and policy.name != "float32"
        with storage.as_float32(layers, copied=copied, lean=narrows):
            assignment.set_float32()
            if policy.name != "float32":
                survey = probes.survey(sandbox, layers, batch)
                if narrows:
                    assignment.tied = narrowing.tied_embeddings(
                        layers, survey.flow, frozen_only=not is_pure
                    )
                set_mixed(assignment, formats.mixed_policy(policy.name), survey, kept)
                if narrows:
                    chosen = narrowing.choose(assignment, survey.probes, frozen_only=not is_pure)
                    if sandbox.has_own_step:
                        chosen = _unwritten(sandbox, batch if survey.step else None, chosen, dtypes)
                    dtypes |= {id(weight): (weight, dtype) for weight, dtype in chosen}
        storage.require_fit(layers, list(dtypes.values()))
        # Rounding cannot be taken back, so it comes after all that can fail.
        storage.store(model, list(dtypes.values()))
        if survey:
            wrapping.wrap_optimizers(model, policy, survey.step)
    if is_pure:
        narrowing.make_pure(assignment)
    return assignment


def _unwritten(
    sandbox: Sandbox, batch: Batch | None, chosen: storage.Dtypes, narrow: Container[int]
) -> storage.Dtypes:
    """Those that the model's own step does not write: a moving average would stall in 16 bits."""
    if batch is not None:
        written = narrowing.written_by_step(sandbox, batch, [weight for weight, _ in chosen])
        return [pair for pair in chosen if id(pair[0]) not in written]
    if chosen:
        warnings.warn(
            f"No weight of {sandbox.model.name!r} was made 16-bit, since its own `train_step` may "
            "write some, as it does a moving average. Let `convert` run that step: pass `x`, or "
            "a dataset if the step needs targets.",
            stacklevel=4,
        )
    return [pair for pair in chosen if id(pair[0]) in narrow]


def set_mixed(assignment: Assignment, policy: str, survey: probes.Survey, kept: set[str]) -> None:
    assignment.set_mixed(policy, survey.flow, kept)
    mending.mend(assignment, survey.flow, survey.probes)


def publish(assignment: Assignment) -> None:
    """Makes the layers' new policies count: in `summary`, in saved files and in `fit`."""
    used = "train_function", "test_function", "history"
    models = [layer for layer in assignment.layers.values() if isinstance(layer, keras.Model)]
    if any(getattr(model, name, None) is not None for model in models for name in used):
        backend.forget_traces()
    for path, layer in assignment.layers.items():
        REASONS[layer] = assignment.reasons.get(path, "")
        reloading.prepare(layer)
        if isinstance(layer, keras.Model):
            layer.train_function = layer.test_function = layer.predict_function = None
        if hasattr(layer, "generate_function"):  # KerasHub's.
            layer.generate_function = None
    for output in keras_private.symbolic_outputs(assignment.model):
        if formats.is_16_bit(output.dtype):
            keras_private.set_symbolic_dtype(output, "float32")


def resolved(value: Policy | str) -> Policy:
    """A name means the global policy where it matches, so that its scaler is the optimizer's."""
    policy = as_policy(value)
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
