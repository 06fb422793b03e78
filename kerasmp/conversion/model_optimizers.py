"""Gives a converted model's optimizers the loss scale that its policy and its step call for.

`convert` wraps them here. All that must know a model's optimizers finds them here too.
"""

import types
from collections.abc import Iterator
from typing import Any

import keras
from keras.optimizers import Optimizer

from kerasmp._internal import reachable
from kerasmp._internal.keras_private.optimizers import micro_batches
from kerasmp._internal.keras_private.trainer import replace_optimizer
from kerasmp._internal.patching import has_own
from kerasmp.backend import backend, trainer
from kerasmp.optimizers.loss_scale_optimizer import LossScaleOptimizer, options_of
from kerasmp.optimizers.unwrapping import inner_of
from kerasmp.policy import Policy
from kerasmp.scalers.rules import StaticScaler, is_unscaled
from kerasmp.tracing import layer_paths
from kerasmp.tracing.stand_ins import StandIns

_SCALING_NAMES = {"scale_loss", "get_scaled_loss", "train_step", "compute_loss_and_updates"}


def wrap_optimizers(model: keras.Layer, policy: Policy, step: StandIns | None) -> None:
    """`step` is what a run of the model's own `train_step` showed, if there was one."""
    wrapped: dict[int, Optimizer] = {}
    found = list(places(model))
    for _, _, optimizer in found:
        if id(optimizer) not in wrapped:
            scales = id(optimizer) not in step.unaware if step else _seems_to_scale(model)
            wrapped[id(optimizer)] = _wrapped(optimizer, policy, scales)
    for holder, name, optimizer in found:
        replace_optimizer(holder, name, wrapped[id(optimizer)])


def optimizers_of(model: keras.Layer) -> list[Optimizer]:
    return list({id(optimizer): optimizer for _, _, optimizer in places(model)}.values())


def stepping_optimizers(model: keras.Layer) -> list[Optimizer]:
    """Those that have taken a step, or all if none has yet.

    A model with its own step, such as a GAN, often has an `optimizer` that it never uses.
    """
    found = list(all_optimizers(model).values())
    return [optimizer for optimizer in found if has_stepped(optimizer)] or found


def all_optimizers(model: keras.Layer) -> dict[str, Optimizer]:
    """Each once, by the attribute that holds it or else by its name; `optimizer` first."""
    named = {name: value for name, value in vars(model).items() if isinstance(value, Optimizer)}
    if not has_own(model, "train_step"):
        return {name: value for name, value in named.items() if name == "optimizer"}
    found: dict[str, Optimizer] = {}
    others = ((o.name, o) for o in reachable.objects(model) if isinstance(o, Optimizer))
    for name, optimizer in [*sorted(named.items(), key=lambda n: n[0] != "optimizer"), *others]:
        if not any(optimizer is known or optimizer is inner_of(known) for known in found.values()):
            found[layer_paths.unique(name, found)] = optimizer
    return found


def has_stepped(optimizer: Optimizer) -> bool:
    if isinstance(optimizer, LossScaleOptimizer) and int(optimizer.scaler.steps):
        return True
    return bool(backend.to_numpy(micro_batches(inner_of(optimizer))))


def fixed_scale(optimizer: Optimizer) -> float | None:
    """The loss scale that an optimizer keeps to, or None if it adapts it."""
    if isinstance(optimizer, LossScaleOptimizer):
        scaler = optimizer.scaler
        return scaler.get_config()["scale"] if isinstance(scaler, StaticScaler) else None
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return None
    return optimizer.loss_scale_factor or 1.0


def replaced_under_float16(model: keras.Layer) -> set[int]:
    """The ids of the optimizers that a conversion to float16 would give a dynamic scale."""
    return {id(o) for _, _, o in places(model) if not _stays(o, "float16", scales=True)}


def places(model: keras.Layer) -> Iterator[tuple[keras.Layer, str, Optimizer]]:
    """A stateless step carries only the state of `optimizer`, so another cannot get more."""
    has_more = has_own(model, "train_step") and not trainer.is_stateless
    for holder in layer_paths.of(model).values() if has_more else [model]:
        for name, value in vars(holder).items():
            if isinstance(value, Optimizer) and (has_more or name == "optimizer"):
                yield holder, name, value


def _stays(optimizer: Optimizer, dtype: str, scales: bool) -> bool:
    # The static 1 that served bfloat16 would let float16's gradients underflow.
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


def _seems_to_scale(model: keras.Layer) -> bool:
    """Without a batch to run the step on: whether the model's code names the call."""
    if not has_own(model, "train_step"):
        return True
    pending = [value.__code__ for value in reachable.objects(model) if reachable.is_users(value)]
    while pending:
        code = pending.pop()
        if _SCALING_NAMES & set(code.co_names):
            return True
        pending += [value for value in code.co_consts if isinstance(value, types.CodeType)]
    return False
