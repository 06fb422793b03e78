"""Implements `Training` for JAX."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, final

import jax
import keras

from kerasmp._keras.interception import Stage, Transform, intercept
from kerasmp._keras.variables import scope_with, scoped_value
from kerasmp.backend.interfaces.inspection import Context
from kerasmp.backend.interfaces.ops import T, Tensor, Variable
from kerasmp.backend.interfaces.training import StepWrapper, Training
from kerasmp.backend.jax import differentiation, lookups, private
from kerasmp.backend.jax.feed import JaxFeed
from kerasmp.backend.jax.ops import LAST_STATE
from kerasmp.backend.jax.replicas import Mesh
from kerasmp.backend.replicas import Replicas

# JAX 0.7.0 lacks this function. That release is too old to train on, but it is the last one that
# can compile for a GPU which is not there.
_TRACE_KEY: Any = getattr(jax, "make_user_context", lambda: contextlib.nullcontext)()


@final
class JaxTraining(Training):
    is_stateless = True
    recomputed = staticmethod(differentiation.recomputed)
    with_backward = staticmethod(differentiation.with_backward)
    vjp = staticmethod(differentiation.vjp)
    scan = staticmethod(differentiation.scan)

    @contextlib.contextmanager
    def float32_sums_and_draws(self) -> Iterator[None]:
        with private.float32_sums(), private.float32_draws():
            yield

    def traced_apart(self, key: Hashable) -> Context:
        return _TRACE_KEY(key)

    def may_take_gradients(self) -> bool:
        return private.is_transforming()

    def outside_of_trace(self) -> Any:
        return private.evaluating()

    def prepare(self, variables: Sequence[Variable]) -> None:
        lookups.sum_in_float32(variables)

    def current_trace(self) -> Any:
        return private.current_trace()

    def is_usable(self, held: Tensor) -> bool:
        if isinstance(held, jax.core.Tracer):
            return private.is_of_this_function(held)
        # A trace would freeze this concrete value.
        return not private.is_tracing()

    def require_current(self, scale: Variable) -> None:
        if private.is_tracing() and not isinstance(scoped_value(scale), jax.core.Tracer):
            raise ValueError(
                "Under `jax.jit`, the loss scale must come from the optimizer's state, or its "
                "first value would be kept for good. Make this call inside `with "
                "keras.StatelessScope(list(zip(optimizer.variables, optimizer_variables))):`."
            )

    def as_state(self, value: Any) -> Tensor:
        return keras.ops.convert_to_tensor(value)

    def replicas_of(self, optimizer: keras.optimizers.Optimizer) -> Replicas:
        return Mesh()

    def as_transform(self, wrapper: StepWrapper) -> Transform:
        def wrapped_step(
            proceed: Any, model: keras.Model, state: Any, data: Any
        ) -> tuple[Any, Any]:
            groups = private.state_variables(model)

            def run() -> Any:
                nonlocal state
                with scope_with(None):
                    logs, state = proceed(model, state, data)
                mapping.update(_mapping(groups, state))
                return logs

            with scope_with(_mapping(groups, state)) as mapping:
                logs = wrapper(run, data)
            return logs, tuple([mapping[id(v)] for v in group] for group in groups)

        return wrapped_step

    def can_wrap_train_step(self) -> bool:
        # With NNX, Keras looks `train_step` up on the class.
        return not keras.config.is_nnx_enabled()

    def after_train_function(self, model: keras.Model, result: Any, edit: Callable[..., T]) -> Any:
        logs, state = result
        # The old state's buffers are gone, so `fit` must have the new one even if `edit` raises.
        private.keep_state(model, state)
        logs = _reading(model, state, lambda: edit(logs))
        return logs, private.take_state(model) if private.has_given_back(model) else state

    def forget_traces(self, model: keras.Model) -> None:
        # A new `jit` of the same function would find the old trace for as long as anything holds
        # that. A new stage makes each step a new function.
        steps = "train_step", "test_step", "predict_step"

        def pass_on(proceed: Any, /, *args: Any, **kwargs: Any) -> Any:
            return proceed(*args, **kwargs)

        intercept(model, steps, Stage.RETRACE, pass_on)

    def feed(self, model: keras.Model) -> JaxFeed:
        return JaxFeed(model)


def _reading(model: keras.Model, state: Any, function: Callable[[], T]) -> T:
    token = LAST_STATE.set(_mapping([getattr(model.optimizer, "variables", [])], [state[2]]))
    try:
        return function()
    finally:
        LAST_STATE.reset(token)


def _mapping(groups: Sequence[Sequence[Variable]], state: Sequence[Any]) -> dict[int, Tensor]:
    mapping: dict[int, Tensor] = {}
    for group, values in zip(groups, state, strict=True):
        mapping.update(zip(map(id, group), values, strict=True))
    return mapping


TRAINING = JaxTraining()
