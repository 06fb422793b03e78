"""Implements `Ops` for JAX.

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
from jax.experimental import multihost_utils

from kerasmp._keras.running import FITTING
from kerasmp._keras.variables import layout_of, scope_mapping, scope_with, scoped_value, storage_of
from kerasmp.backend import stacking, xla_sweep
from kerasmp.backend.interfaces.ops import Gradient, Ops, T, Tensor, Variable
from kerasmp.backend.jax import arrays, private
from kerasmp.backend.jax.devices import current_device
from kerasmp.backend.slicing import Sweep, as_on_a_cpu


@final
class JaxOps(Ops):
    count_dtype = "int32"
    # There are no fused kernels, since XLA fuses Keras's own code.
    fused_below = 0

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

    def read(self, variable: Variable, rows: Tensor | None = None) -> Tensor:
        value = scoped_value(variable)
        # In the middle of an epoch, `fit` has taken the values out of the variables.
        if value is None:
            value = LAST_STATE.get({}).get(id(variable))
        if value is None:
            _sync_running_fit(variable)
            value = storage_of(variable)
        return value if rows is None else value[rows]

    def snapshot(self, variable: Variable) -> Tensor:
        value = self.read(variable)
        # The value is copied, because the next step overwrites its buffer and invalidates the
        # array.
        return value if isinstance(value, jax.core.Tracer) else _copy(value)

    def write(self, variable: Variable, value: Tensor, rows: Tensor | None = None) -> None:
        if rows is not None:
            value = self.read(variable).at[rows].set(value)
        if scope_mapping() is None:
            if isinstance(value, jax.core.Tracer):
                raise ValueError(_WRITE_UNDER_JIT)
            # Each variable needs a buffer of its own, since a step cannot be given one buffer
            # twice.
            value = _copy(value)
        variable.assign(value)

    def to_numpy(self, variable: Variable) -> np.ndarray:
        return arrays.on_host(self.read(variable))

    def is_across_processes(self, tensor: Tensor) -> bool:
        return arrays.is_across_processes(tensor)

    def gathered(self, tensor: Tensor) -> np.ndarray:
        if self.is_across_processes(tensor):
            return multihost_utils.process_allgather(tensor, tiled=True)
        return arrays.on_host(tensor)

    def branch(self, condition: Tensor, function: Callable[[], T], otherwise: T) -> T:
        if not isinstance(condition, jax.core.Tracer):
            return function() if condition else otherwise
        mapping = scope_mapping()
        if mapping is None:
            raise ValueError(_WRITE_UNDER_JIT)

        def taken() -> tuple[T, list[Tensor]]:
            with scope_with(dict(mapping)) as inside:
                return function(), [inside[key] for key in mapping]

        result, values = jax.lax.cond(condition, taken, lambda: (otherwise, list(mapping.values())))
        mapping.update(zip(list(mapping), values, strict=True))
        return result

    def after_writes(self, tensor: Tensor, variables: Sequence[Variable]) -> Tensor:
        if as_on_a_cpu(current_device().platform == "cpu") or not isinstance(
            tensor, jax.core.Tracer
        ):
            return tensor
        tensor, values = jax.lax.optimization_barrier((tensor, list(map(self.read, variables))))
        # The variables take the barrier's results. Otherwise XLA would remove them from it.
        for variable, value in zip(variables, values, strict=True):
            self.write(variable, value)
        return tensor

    def sweep(self, work: Sweep) -> Tensor:
        on_cpu = as_on_a_cpu(current_device().platform == "cpu")
        # To cut a slice, XLA would gather an array that is sharded over several devices.
        distribution = keras.distribution.distribution()
        may_slice = not (
            isinstance(distribution, keras.distribution.ModelParallel)
            or any(map(_is_sharded, work.variables))
        )
        setup = xla_sweep.Setup(
            work.function, work.shape, work.unit, on_cpu, may_slice, False, self.bitcast
        )
        leaves, structure = jax.tree.flatten(work.settings)
        traced = [leaf if isinstance(leaf, jax.Array) else None for leaf in leaves]
        fixed = tuple(None if isinstance(leaf, jax.Array) else leaf for leaf in leaves)
        state = list(map(self.read, work.variables))
        total = jnp.asarray(work.total, "float32")
        state, total = _sweep(setup, structure, fixed, traced, work.inputs, state, total)
        for variable, value in zip(work.variables, state, strict=True):
            self.write(variable, value)
        return total


_WRITE_UNDER_JIT = (
    "Variables cannot change under `jax.jit`. Use `optimizer.stateless_apply` there, and call "
    "`apply`, `flush` and `master` outside."
)


# While callbacks look at a step's result, this has the optimizer's values by their variables' ids.
LAST_STATE = contextvars.ContextVar[dict[int, Tensor]]("last_state")


_copy = jax.jit(jnp.copy)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _sweep(
    setup: xla_sweep.Setup, structure: Any, fixed: Any, traced: Any, inputs: Any, *start: Any
) -> xla_sweep.Result:
    leaves = [a if f is None else f for f, a in zip(fixed, traced, strict=True)]
    return xla_sweep.run(setup, inputs, start[0], jax.tree.unflatten(structure, leaves), start[1])


def _sync_running_fit(variable: Variable) -> None:
    model = FITTING.get()
    if model is not None and not private.is_tracing():
        with scope_with(None):
            model.jax_state_sync()
    if storage_of(variable) is None:
        raise ValueError(
            f"{variable.path} has no value here, because `fit` holds the state. In a callback, "
            "reach the optimizer through `self.model`; in `train_step`, through a `StatelessScope`."
        )


OPS = JaxOps()


def _is_sharded(variable: Variable) -> bool:
    """Says whether the devices hold different parts of a variable, and not just copies of it."""
    layout = layout_of(variable).get("layout") or getattr(storage_of(variable), "sharding", None)
    sharding = getattr(layout, "backend_layout", layout)
    return sharding is not None and not sharding.is_fully_replicated
