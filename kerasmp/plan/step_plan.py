"""Keeps the plan that holds inside a model's `train_step`, and nowhere else.

`wrap(optimizer, policy=...)` leaves the layers as they are. A stage on `train_step` enters a view
of the plan, so validation, other threads, other models and saved files never see it.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, final

import keras

from kerasmp._keras import views
from kerasmp._keras.interception import Stage, chains_of, intercept
from kerasmp._keras.layer_tree import ROOT, Layers
from kerasmp._keras.records import attach, attached, detach
from kerasmp._keras.views import View
from kerasmp.backend import trainer
from kerasmp.fast_layers import long_attention
from kerasmp.plan import layer_plan
from kerasmp.plan.layer_plan import LayerPlan, plan_of
from kerasmp.plan.raw_inputs import Readers


@final
@dataclasses.dataclass(frozen=True)
class Origin:
    """Says how a step's plan came about, and whether it is final.

    Attributes:
        asked: The policy that `wrap` was given. A cure may have moved the step to another format.
        is_settled: Whether the plan has seen its first batch, or was saved by a run that had.
        readers: Until the plan is settled, the layers that first read each input. It is None if the
            plan is only kept for its cure, and must be made again.
    """

    asked: str
    is_settled: bool
    readers: Readers | None = None


@dataclasses.dataclass(frozen=True)
class _StepPlan:
    origin: Origin
    view: View
    # The view knows layers by their ids. This keeps them alive, so that no id is reused.
    layers: Layers


def give(layers: Layers, plan: LayerPlan, origin: Origin) -> bool:
    """Makes `plan` the plan of the model's step.

    Returns:
        Whether the step now computes differently. If so, the caller must have it traced again.
    """
    model = layers[ROOT]
    before = _view_of(model)
    view = layer_plan.view_of(layers, plan)
    attach(model, _StepPlan(origin, view, layers))
    if view.key == before.key:
        return False
    _set_stage(model)
    return True


def drop(model: keras.Layer) -> None:
    """Removes the step's plan, so that the step runs under the layers' own policies."""
    if attached(model, _StepPlan):
        detach(model, _StepPlan)
        _set_stage(model)


def serve(model: keras.Model) -> None:
    """Adds kerasmp's stage to the step. Without a plan, it only makes sums and draws float32."""
    if Stage.VIEW.name not in chains_of(model).get("train_step", ()):
        _set_stage(model)


def release(model: keras.Model) -> None:
    """Takes the plan and the stage away, for a model that has a stock optimizer again."""
    detach(model, _StepPlan)
    intercept(model, "train_step", Stage.VIEW, None)


def origin_of(model: keras.Layer) -> Origin | None:
    """Returns the origin of the step's plan, or None if the step has no plan of its own."""
    found = attached(model, _StepPlan)
    return found.origin if found else None


def as_in_step(model: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """Has this thread see the layers in the dtypes of the training step, for one block."""
    found = attached(model, _StepPlan)
    return views.entered(found.view) if found else contextlib.nullcontext()


def training_plan(layers: Layers) -> LayerPlan:
    """Returns the plan under which the model trains: its step's, or else the layers' own."""
    with as_in_step(layers[ROOT]):
        return plan_of(layers)


def training_policy(model: keras.Layer) -> str:
    """Returns the name of the policy under which most of the model's layers train."""
    with as_in_step(model):
        return layer_plan.policy_of(model)


def running(model: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """Has the block run as the model's training step does, under the step's plan."""
    return _running(_view_of(model), model)


def call_train_function(model: keras.Layer, function: Callable[..., Any], *args: Any) -> Any:
    """Calls one of the model's train functions, and makes sure that the step's plan holds in it.

    Normally the stage on `train_step` enters the plan. But under NNX, Keras looks `train_step` up
    on the model's class, which bypasses that stage. The plan is then entered here instead.
    """
    if trainer.can_wrap_train_step():
        return function(*args)
    with running(model):
        return function(*args)


def _view_of(model: keras.Layer) -> View:
    found = attached(model, _StepPlan)
    return found.view if found else View()


def _set_stage(model: keras.Layer) -> None:
    """Gives the model a new `train_step`, so that JAX cannot reuse the trace of an earlier plan."""
    transform = trainer.around_step(functools.partial(_running, _view_of(model)))
    intercept(model, "train_step", Stage.VIEW, transform)


@contextlib.contextmanager
def _running(view: View, model: keras.Layer) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # If a view is already active, the guard is trying a plan, or an outer model's step is
        # running.
        if not views.is_in_view(model):
            stack.enter_context(views.entered(view))
            stack.enter_context(trainer.traced_apart(view.key))
        stack.enter_context(trainer.float32_sums_and_draws())
        stack.enter_context(long_attention.in_linear_memory())
        yield
