"""Finds the optimizer to wrap, and the scaler to give it."""

from typing import Any

import keras
from keras.optimizers import LossScaleOptimizer as Wrapper

from kerasmp._internal import validation
from kerasmp.backend import backend
from kerasmp.optimizers.registry import get_optimizer
from kerasmp.policy import Policy, next_scaler
from kerasmp.scalers import rules
from kerasmp.scalers.base import LossScaler, ScalerVariables
from kerasmp.step.master_weights import require_float32_slots
from kerasmp.step.update.rules import require_rule


def unwrap(
    optimizer: Any, *, with_masters: bool
) -> tuple[keras.optimizers.Optimizer, Wrapper | None]:
    """Returns the optimizer that makes the updates, and the outermost wrapper around it or None."""
    if isinstance(optimizer, str):
        optimizer = get_optimizer(optimizer)
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        expected = (
            'a Keras 3 optimizer, such as `keras.optimizers.Adam()`, or a name such as "adam"'
        )
        raise validation.invalid("optimizer", optimizer, expected)
    wrapper = optimizer if isinstance(optimizer, Wrapper) else None
    while isinstance(optimizer, Wrapper):
        optimizer = optimizer.inner_optimizer
    require_float32_slots(optimizer, wanted=with_masters)
    if not with_masters:
        require_rule(optimizer)
    return optimizer, wrapper


def inner_of(optimizer: Any) -> Any:
    """Returns the optimizer inside a loss-scale wrapper, or else the optimizer itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def choose_scaler(policy: Policy, loss_scale: Any, wrapper: Wrapper | None) -> LossScaler:
    if loss_scale is not None:
        return rules.get(loss_scale, policy.compute_dtype)
    if wrapper is None:
        return next_scaler(policy)
    chosen = None if wrapper.initial_scale == rules.DEFAULT_SCALE else wrapper.initial_scale
    return next_scaler(policy, like_stock(chosen, wrapper.dynamic_growth_steps))


def like_stock(initial_scale: float | None, growth_steps: int | None) -> rules.DynamicScaler:
    """Returns a scaler for the stock constructor's arguments, with bounds that admit its scale."""
    scale = validation.positive(
        "initial_scale", rules.DEFAULT_SCALE if initial_scale is None else initial_scale
    )
    steps = validation.count("dynamic_growth_steps", 2000 if growth_steps is None else growth_steps)
    low = min(scale, rules.MIN_SCALE)
    high = max(scale, rules.MAX_SCALE)
    return rules.DynamicScaler(scale, growth_steps=steps, min_scale=low, max_scale=high)


def carry_scale(wrapper: Wrapper, scaler: LossScaler, variables: ScalerVariables) -> None:
    """Copies the present scale of a former wrapper into a new dynamic scaler."""
    if not isinstance(scaler, rules.DynamicScaler):
        return
    scale = wrapper.initial_scale
    # Stock Keras only creates this variable in `build`.
    if hasattr(wrapper, "dynamic_scale"):
        scale = backend.to_numpy(wrapper.dynamic_scale)
        variables.state["finite_steps"].assign(backend.to_numpy(wrapper.step_counter))
    variables.state["scale"].assign(min(max(float(scale), scaler.min_scale), scaler.max_scale))
