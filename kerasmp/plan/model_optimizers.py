"""Finds a model's optimizers, and wraps them with the loss scale that its policy needs."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
from keras.optimizers import Optimizer

from kerasmp._internal import formats
from kerasmp._keras import layer_tree, reachable
from kerasmp._keras.interception import has_own
from kerasmp._keras.layer_tree import layer_paths
from kerasmp._keras.optimizers import micro_batches, unbuilt_like
from kerasmp._keras.records import attach, attached, record_of
from kerasmp._keras.trainer import replace_optimizer
from kerasmp.backend import backend, trainer
from kerasmp.optimizers import loss_scale_optimizer
from kerasmp.optimizers.loss_scale_optimizer import LossScaleOptimizer, options_of
from kerasmp.optimizers.unwrapping import inner_of
from kerasmp.policy import Policy
from kerasmp.sandbox.stand_ins import StandIns
from kerasmp.scalers.base import fresh, is_dormant, variables_of
from kerasmp.scalers.rules import StaticScaler, is_unscaled


def wrap_optimizers(model: keras.Layer, policy: Policy, step: StandIns | None) -> None:
    """Wraps each of the model's optimizers that is not wrapped suitably yet.

    `step` has what a run of the model's own `train_step` showed, or is None if there was no run.
    """
    wrapped: dict[int, Optimizer] = {}
    found = list(places(model))
    for _, _, optimizer in found:
        if id(optimizer) in wrapped:
            continue
        scales = not step or id(optimizer) not in step.unaware
        new = _wrapped(optimizer, policy, scales)
        wrapped[id(optimizer)] = new
        if new is not optimizer and not step and has_own(model, "train_step"):
            # Only the step's first run will show whether it calls `scale_loss`.
            state = variables_of(new.scaler)
            if state:
                state.is_dormant = not is_unscaled(new.scaler)
    for holder, name, optimizer in found:
        replace_optimizer(holder, name, wrapped[id(optimizer)])


def renew_optimizers(model: keras.Layer) -> None:
    """Replaces each of the model's optimizers by a new one with the same settings."""
    new = {id(old): _new_like(old) for old in optimizers_of(model)}
    for holder, name, old in list(places(model)):
        replace_optimizer(holder, name, new[id(old)])


def optimizers_of(model: keras.Layer) -> list[Optimizer]:
    return list({id(optimizer): optimizer for _, _, optimizer in places(model)}.values())


def wrapped_optimizers(model: keras.Layer, *, walks: bool = True) -> list[LossScaleOptimizer]:
    found = all_optimizers(model, walks=walks).values()
    return [each for each in found if isinstance(each, LossScaleOptimizer)]


def asked_policy(model: keras.Layer) -> str | None:
    """Returns the policy that `wrap` was given, unless the layers' own policies already meet it.

    Raises:
        ValueError: If the model has weights in the other 16-bit format.
    """
    asked = map(loss_scale_optimizer.asked_policy, wrapped_optimizers(model, walks=False))
    policy = next(filter(None, asked), None)
    if policy is None:
        return None
    dtype = formats.of_policy(policy).name
    layers = layer_paths(model).values()
    computed = {layer.compute_dtype for layer in layers if formats.is_16_bit(layer.compute_dtype)}
    stored = {weight.dtype for weight in model.weights if weight.dtype in computed}
    if policy == "float32":  # 16-bit weights cannot be widened for one step.
        return policy if computed and not stored else None
    cured_from = formats.mixed_policy(record_of(model).cured_from or "")
    if computed == {dtype} or cured_from == formats.mixed_policy(policy):
        return None
    others = stored - {dtype}
    if others:
        raise ValueError(
            f"{model.name!r} stores weights in {min(others)}, so it cannot train in {dtype}. "
            f"Received: policy={policy!r}. Call `kerasmp.convert(model, {policy!r})` first, or "
            "give `wrap` the model's own policy."
        )
    return policy


def step_policy(model: keras.Layer) -> str | None:
    """Returns the `asked_policy` if it is for the step alone, which a pure policy is not."""
    policy = asked_policy(model)
    return None if formats.is_16_bit(policy) else policy


def forget_policies(model: keras.Layer) -> None:
    for optimizer in wrapped_optimizers(model):
        loss_scale_optimizer.forget_policy(optimizer)


@dataclasses.dataclass
class _Walked:
    """Remembers the optimizers that the last walk through a model's objects has found."""

    optimizers: list[Optimizer]


def stepping_optimizers(model: keras.Layer) -> list[Optimizer]:
    """Returns the optimizers that have taken a step, or all of them if none has yet.

    A model with its own step, such as a GAN, often has an `optimizer` that it never uses.
    """
    found = list(all_optimizers(model).values())
    return [optimizer for optimizer in found if has_stepped(optimizer)] or found


def all_optimizers(model: keras.Layer, *, walks: bool = True) -> dict[str, Optimizer]:
    """Returns each of the model's optimizers once, starting with `model.optimizer`.

    The key is the attribute that holds the optimizer, or else its name. Optimizers that the model
    holds indirectly are found by a walk through its objects, which takes time. With `walks=False`,
    the result of the last walk is used.
    """
    if not has_own(model, "train_step"):
        own = getattr(model, "optimizer", None)
        return {"optimizer": own} if isinstance(own, Optimizer) else {}
    named = {name: value for name, value in vars(model).items() if isinstance(value, Optimizer)}
    found: dict[str, Optimizer] = {}
    walked = attached(model, _Walked)
    if walks or walked is None:
        reached = [o for o in reachable.objects(model) if isinstance(o, Optimizer)]
        walked = attach(model, _Walked(reached))
    others = ((each.name, each) for each in walked.optimizers)
    for name, optimizer in [*sorted(named.items(), key=lambda n: n[0] != "optimizer"), *others]:
        if not any(optimizer is known or optimizer is inner_of(known) for known in found.values()):
            found[layer_tree.unique(name, found)] = optimizer
    return found


def has_stepped(optimizer: Optimizer) -> bool:
    if isinstance(optimizer, LossScaleOptimizer) and int(optimizer.scaler.steps):
        return True
    return bool(backend.to_numpy(micro_batches(inner_of(optimizer))))


def fixed_scale(optimizer: Optimizer) -> float | None:
    """Returns an optimizer's constant loss scale, or None if its scale adapts."""
    if isinstance(optimizer, LossScaleOptimizer):
        scaler = optimizer.scaler
        return scaler.get_config()["scale"] if isinstance(scaler, StaticScaler) else None
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return None
    return optimizer.loss_scale_factor or 1.0


def replaced_under_float16(model: keras.Layer) -> set[int]:
    """Returns the ids of the optimizers to which a conversion to float16 gives a dynamic scale."""
    return {id(o) for _, _, o in places(model) if not _stays(o, "float16", scales=True)}


def places(model: keras.Layer) -> Iterator[tuple[keras.Layer, str, Optimizer]]:
    """Yields each optimizer that can be replaced, with the layer and attribute that hold it.

    A stateless step carries only the state of `model.optimizer`. So on JAX no other optimizer can
    be wrapped, since a wrapper has further state.
    """
    has_more = has_own(model, "train_step") and not trainer.is_stateless
    for holder in layer_paths(model).values() if has_more else [model]:
        for name, value in vars(holder).items():
            if isinstance(value, Optimizer) and (has_more or name == "optimizer"):
                yield holder, name, value


def _stays(optimizer: Optimizer, dtype: str, scales: bool) -> bool:
    # A scale of 1 suits bfloat16, but it would let float16's gradients underflow.
    is_ours = isinstance(optimizer, LossScaleOptimizer)
    return is_ours and not (is_unscaled(optimizer.scaler) and dtype == "float16" and scales)


def _wrapped(optimizer: Optimizer, policy: Policy, scales: bool) -> Optimizer:
    if _stays(optimizer, policy.compute_dtype, scales):
        return optimizer
    # Where the step never calls `scale_loss`, any other scale would shrink its gradients.
    options: dict[str, Any] = {} if scales else {"loss_scale": 1.0}
    if isinstance(optimizer, LossScaleOptimizer):
        options |= options_of(optimizer)
        optimizer = optimizer.inner_optimizer
    with trainer.replicas_of(optimizer).creating():
        return LossScaleOptimizer(optimizer, policy=policy, **options)


def _new_like(optimizer: Optimizer) -> Optimizer:
    """Returns an unbuilt optimizer with the same settings, and without a policy of its own."""
    inner = inner_of(optimizer)
    with trainer.replicas_of(inner).creating():
        new = unbuilt_like(inner)
        if not isinstance(optimizer, LossScaleOptimizer):
            return new
        scaler = fresh(optimizer.scaler)
        new = LossScaleOptimizer(new, policy="float32", loss_scale=scaler, **options_of(optimizer))
    loss_scale_optimizer.forget_policy(new)
    state = variables_of(scaler)
    if state:
        state.is_dormant = is_dormant(optimizer.scaler)
    return new
