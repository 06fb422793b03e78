"""The benchmark on JAX, with optax as its peer. Each step is one `jit` with donated buffers."""

import contextlib
import importlib.util
import os
from collections.abc import Callable
from typing import Any, ClassVar, final

import jax
import keras
import numpy as np
from jax import numpy as jnp

from kerasmp.analysis import footprint
from kerasmp.cli.bench.timing import Contender
from kerasmp.cli.bench.work import SCALE, Framework, Work, ends

# By default JAX takes most of a GPU's memory, and leaves the other processes too little.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@final
class Jax(Framework):
    peer = "optax"
    small_tensors = 200
    has_float16_attention = jax.default_backend() != "cpu"
    targets: ClassVar = {
        "step": {"stock": 0.40, "optax": 0.40},
        "many": {"stock": 0.70, "optax": 0.85},
        "distilbert": {"stock": 0.8},
        "fits": {"a transformer": 0.65, "an LSTM": 0.60},
        "8bit": {"peer": 0.5},
    }
    always_compiles = True

    def optimizer_step(
        self, optimizer: Any, weights: list[Any], grads: list[np.ndarray], rows: Any, xla: bool
    ) -> Contender:
        def step(values: Any, state: Any, given: Any, loss: Any) -> Any:
            with keras.StatelessScope(list(zip(optimizer.variables, state, strict=True))):
                scaled_loss = optimizer.scale_loss(loss)
            return optimizer.stateless_apply(state, given, values), scaled_loss

        state = [jnp.array(variable.value) for variable in optimizer.variables]
        return _contender(step, state, grads)

    def peer_step(self, work: Work, stack: contextlib.ExitStack) -> Contender | None:
        if importlib.util.find_spec("optax") is None:
            return None
        import optax

        # Keras adds epsilon before the bias correction, and optax after it.
        adam = optax.inject_hyperparams(optax.adam, static_args=("b1", "b2", "eps_root"))(
            1e-3, eps=lambda count: 1e-7 / jnp.sqrt(1 - 0.999 ** (count + 1.0))
        )
        chain = optax.chain(optax.scale(1 / SCALE), optax.clip_by_global_norm(1.0), adam)
        optimizer = optax.apply_if_finite(chain, max_consecutive_errors=10**9)

        def step(values: Any, state: Any, given: Any, loss: Any) -> Any:
            updates, state = optimizer.update(given, state, values)
            return (optax.apply_updates(values, updates), state), loss * SCALE

        state = optimizer.init([jnp.zeros(shape) for shape in work.shapes])
        return _contender(step, jax.tree.map(jnp.array, state), work.times(SCALE))

    def idle_step(self, work: Work) -> Contender:
        slots = [jnp.zeros(shape) for shape in [*work.shapes] * 2]
        idle = _contender(lambda values, state, _, loss: ((values, state), loss), slots, work.grads)
        return Contender(idle.step)

    def compiled_step_bytes(self, model: keras.Model) -> int | None:
        optimizer = model.optimizer
        weights = model.trainable_variables
        optimizer.build(weights)
        state, values = ([v.value for v in group] for group in (optimizer.variables, weights))

        def step(values: Any, state: Any, grads: Any) -> Any:
            with keras.StatelessScope(list(zip(optimizer.variables, state, strict=True))):
                optimizer.scale_loss(1.0)
            return optimizer.stateless_apply(state, grads, values)

        # The arguments are in the order of the results, as in `fit`, because JAX pairs donated
        # buffers with results by their order.
        program = jax.jit(step, donate_argnums=(0, 1), keep_unused=True)
        held = program.lower(values, state, values).compile().memory_analysis()
        frozen = footprint.bytes_of(model.non_trainable_variables)
        new = held.output_size_in_bytes - held.alias_size_in_bytes
        return frozen + held.argument_size_in_bytes + new + held.temp_size_in_bytes


def _contender(step: Callable[..., Any], state: Any, grads: list[np.ndarray]) -> Contender:
    held = list(map(jnp.asarray, grads))
    loss = jnp.ones(())
    values = [jnp.zeros(grad.shape, grad.dtype) for grad in grads]
    compiled = jax.jit(step, donate_argnums=(0, 1), keep_unused=True)

    def run() -> None:
        nonlocal values, state
        (values, state), _ = compiled(values, state, held, loss)
        values[-1].block_until_ready()  # A program's results are all ready at once.

    return Contender(run, weights=lambda: ends(values))


FRAMEWORK = Jax()
