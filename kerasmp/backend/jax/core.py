"""The interface, in JAX.

The step is written as if variables could change. Inside a `keras.StatelessScope`, reads and writes
go to the scope's mapping, which makes the same code a pure function.
"""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, final

import jax
import keras
import numpy as np
from jax import numpy as jnp

from kerasmp._internal import keras_private
from kerasmp.backend import interface, stacking, xla_sweep
from kerasmp.backend.interface import F, Gradient, StepWrapper, T, Tensor, Variable
from kerasmp.backend.jax import arrays, lookups, private
from kerasmp.backend.jax.feed import JaxFeed
from kerasmp.backend.replicas import Replicas
from kerasmp.backend.slicing import Sweep, as_on_a_cpu


@final
class Mesh(Replicas):
    """JAX computes on whole arrays, wherever their parts lie, so a step sees one device."""

    @property
    def is_chief(self) -> bool:
        return jax.process_index() == 0

    @property
    def is_one_process(self) -> bool:
        return jax.process_count() == 1


@final
class JaxBackend(interface.Backend):
    name = "jax"
    version = jax.__version__
    count_dtype = "int32"
    is_stateless = True
    fused_below = 0  # XLA fuses Keras's own code.

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return jnp.where(condition, a, b)

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        return jax.lax.bitcast_convert_type(x, dtype)

    def vector(self, values: Sequence[Tensor | float]) -> Tensor:
        return jnp.concatenate([jnp.asarray(value, "float32").ravel() for value in values])

    def norms(self, tensors: Sequence[Tensor], factor: float = 1.0) -> Tensor:
        def one_by_one(some: list[Tensor]) -> Tensor:
            return self.vector([jnp.sum(jnp.square(tensor * factor)) for tensor in some])

        def stacked(alike: list[Tensor]) -> Tensor:
            rows = jnp.stack(alike).reshape(len(alike), -1) * factor
            return jnp.sum(jnp.square(rows), 1).astype("float32")

        return jnp.sqrt(stacking.measure(tensors, one_by_one, stacked))

    def as_gradient(self, value: Any) -> Gradient:
        return keras.ops.convert_to_tensor(value, sparse=False)

    def prepare(self, variables: Sequence[Variable]) -> None:
        lookups.sum_in_float32(variables)

    def read(self, variable: Variable, rows: Tensor | None = None) -> Tensor:
        value = keras_private.scoped_value(variable)
        if value is None:  # In mid-epoch, `fit` has taken the values out of the variables.
            value = _LAST_STATE.get({}).get(id(variable))
        if value is None:
            _sync_running_fit(variable)
            value = keras_private.storage(variable)
        return value if rows is None else value[rows]

    def snapshot(self, variable: Variable) -> Tensor:
        value = self.read(variable)
        # The next step is given the buffer to write in, and the array is then gone.
        return value if isinstance(value, jax.core.Tracer) else _copy(value)

    def write(self, variable: Variable, value: Tensor, rows: Tensor | None = None) -> None:
        if rows is not None:
            value = self.read(variable).at[rows].set(value)
        if keras_private.scope_mapping() is None:
            if isinstance(value, jax.core.Tracer):
                raise ValueError(_WRITE_UNDER_JIT)
            value = _copy(value)  # One buffer cannot be donated twice.
        variable.assign(value)

    def to_numpy(self, variable: Variable) -> np.ndarray:
        return arrays.on_host(self.read(variable))

    def is_on_cpu(self, variable: Variable) -> bool:
        return _current_device().platform == "cpu"

    def branch(self, condition: Tensor, function: Callable[[], T], otherwise: T) -> T:
        if not isinstance(condition, jax.core.Tracer):
            return function() if condition else otherwise
        mapping = keras_private.scope_mapping()
        if mapping is None:
            raise ValueError(_WRITE_UNDER_JIT)

        def taken() -> tuple[T, list[Tensor]]:
            with keras_private.scope_with(dict(mapping)) as inside:
                return function(), [inside[key] for key in mapping]

        result, values = jax.lax.cond(condition, taken, lambda: (otherwise, list(mapping.values())))
        mapping.update(zip(list(mapping), values, strict=True))
        return result

    def sweep(self, work: Sweep) -> Tensor:
        on_cpu = as_on_a_cpu(_current_device().platform == "cpu")
        # To cut a slice, XLA would gather an array that is sharded over several devices.
        may_slice = jax.device_count() == 1
        plan = xla_sweep.Plan(
            work.function, work.shape, work.unit, on_cpu, may_slice, False, self.bitcast
        )
        leaves, structure = jax.tree.flatten(work.settings)
        traced = [leaf if isinstance(leaf, jax.Array) else None for leaf in leaves]
        fixed = tuple(None if isinstance(leaf, jax.Array) else leaf for leaf in leaves)
        state, total = list(map(self.read, work.variables)), jnp.asarray(work.total, "float32")
        state, total = _sweep(plan, structure, fixed, traced, work.inputs, state, total)
        for variable, value in zip(work.variables, state, strict=True):
            self.write(variable, value)
        return total

    def current_trace(self) -> Any:
        return private.current_trace()

    def is_usable(self, held: Tensor) -> bool:
        if isinstance(held, jax.core.Tracer):
            return private.is_of_this_function(held)
        return not private.is_tracing()  # A trace would keep this one value for good.

    def require_current(self, scale: Variable) -> None:
        if private.is_tracing() and not isinstance(
            keras_private.scoped_value(scale), jax.core.Tracer
        ):
            raise ValueError(
                "Under `jax.jit`, the loss scale must come from the optimizer's state, or its "
                "first value would be kept for good. Make this call inside `with "
                "keras.StatelessScope(list(zip(optimizer.variables, optimizer_variables))):`."
            )

    def as_state(self, value: Any) -> Tensor:
        return keras.ops.convert_to_tensor(value)

    def replicas_of(self, optimizer: keras.optimizers.Optimizer) -> Replicas:
        return Mesh()

    def wrap_train_step(self, model: keras.Model, step: F, wrapper: StepWrapper) -> Any:
        if keras.config.is_nnx_enabled():
            raise NotImplementedError(
                "`NumericsGuard` and `param_norm` wrap the model's `train_step`, which Keras does "
                "not allow under NNX. Leave them out, or unset KERAS_NNX_ENABLED."
            )

        def wrapped_step(state: Any, data: Any) -> tuple[Any, Any]:
            groups = private.state_variables(model)

            def run() -> Any:
                nonlocal state
                with keras_private.scope_with(None):
                    logs, state = step(state, data)
                mapping.update(_mapping(groups, state))
                return logs

            with keras_private.scope_with(_mapping(groups, state)) as mapping:
                logs = wrapper(run, data)
            return logs, tuple([mapping[id(v)] for v in group] for group in groups)

        return wrapped_step

    def before_train_function(
        self, model: keras.Model, args: Any, read: Callable[[], None]
    ) -> None:
        _reading(model, args[0], read)

    def after_train_function(self, model: keras.Model, result: Any, edit: Callable[..., T]) -> Any:
        logs, state = result
        # The old state's buffers are gone, so `fit` must have the new one even if `edit` raises.
        private.keep_state(model, state)
        logs = _reading(model, state, lambda: edit(logs))
        return logs, private.take_state(model) if private.has_given_back(model) else state

    def forget_traces(self) -> None:
        # A new `jit` of `model.train_step` would find the old trace, while anything holds that.
        jax.clear_caches()

    def feed(self, model: keras.Model) -> JaxFeed:
        return JaxFeed(model)

    def accelerators(self) -> list[interface.Accelerator]:
        if _current_device().platform == "cpu":
            return []
        return [_accelerator(d) for d in jax.local_devices() if d.platform != "cpu"]

    def accelerator_peak_bytes(self) -> int | None:
        return (_current_device().memory_stats() or {}).get("peak_bytes_in_use")

    def planned_step_bytes(self, model: keras.Model, batch: Any) -> int | None:
        state = tuple(list(map(self.read, group)) for group in private.state_variables(model))
        step = jax.jit(lambda *args: model.train_step(*args), donate_argnums=0, keep_unused=True)
        held = step.lower(state, batch).compile().memory_analysis()
        new = held.output_size_in_bytes - held.alias_size_in_bytes
        return held.argument_size_in_bytes + new + held.temp_size_in_bytes


_WRITE_UNDER_JIT = (
    "Variables cannot change under `jax.jit`. Use `optimizer.stateless_apply` there, and call "
    "`apply`, `flush` and `master` outside."
)
# The optimizer's values by their variables' ids, while callbacks look at a step's result.
_LAST_STATE = contextvars.ContextVar[dict[int, Tensor]]("last_state")
_copy = jax.jit(jnp.copy)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _sweep(
    plan: xla_sweep.Plan, structure: Any, fixed: Any, traced: Any, inputs: Any, *start: Any
) -> xla_sweep.Result:
    leaves = [a if f is None else f for f, a in zip(fixed, traced, strict=True)]
    return xla_sweep.run(plan, inputs, start[0], jax.tree.unflatten(structure, leaves), start[1])


def _reading(model: keras.Model, state: Any, function: Callable[[], T]) -> T:
    token = _LAST_STATE.set(_mapping([getattr(model.optimizer, "variables", [])], [state[2]]))
    try:
        return function()
    finally:
        _LAST_STATE.reset(token)


def _sync_running_fit(variable: Variable) -> None:
    if (frame := keras_private.running_fit()) and not private.is_tracing():
        with keras_private.scope_with(None):
            frame.f_locals["self"].jax_state_sync()
    if keras_private.storage(variable) is None:
        raise ValueError(
            f"{variable.path} has no value here, because `fit` holds the state. In a callback, "
            "reach the optimizer through `self.model`; in `train_step`, through a `StatelessScope`."
        )


def _mapping(groups: Sequence[Sequence[Variable]], state: Sequence[Any]) -> dict[int, Tensor]:
    mapping: dict[int, Tensor] = {}
    for group, values in zip(groups, state, strict=True):
        mapping.update(zip(map(id, group), values, strict=True))
    return mapping


def _current_device() -> Any:
    """That of the enclosing `keras.device`, or else the first."""
    chosen = jax.config.jax_default_device
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def _accelerator(device: Any) -> interface.Accelerator:
    # ROCm puts the name of an architecture, such as "gfx90a", in the place of CUDA's "8.0".
    major, dot, minor = str(getattr(device, "compute_capability", "")).partition(".")
    capability = (int(major), int(minor)) if dot else None
    return interface.Accelerator(device.device_kind, device.platform == "tpu", capability)


BACKEND = JaxBackend()
