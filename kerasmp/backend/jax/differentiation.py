"""Implements the hand-written backward passes of `Training` on JAX."""

from collections.abc import Callable
from typing import Any

import jax
from jax import numpy as jnp

from kerasmp._internal import formats
from kerasmp.backend.interfaces.training import Backward, Pure, Results, Tensors
from kerasmp.backend.jax import attention
from kerasmp.backend.jax.devices import current_device
from kerasmp.backend.slicing import as_on_a_cpu


def recomputed(function: Pure, tensors: Tensors, constants: Tensors, layers: Any) -> Results:
    """Recomputes a function through `with_backward`, since `jax.checkpoint` saves nothing on a CPU.

    `with_backward` must be given each tensor that gets a gradient. So the function is traced first,
    which shows the tensors that it closes over.
    """
    with attention.narrow_probabilities():
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(tensors, constants)
    arguments = [*traced.consts, *tensors, *constants]
    count = len(traced.consts)
    wanted = len(traced.consts) + len(tensors)
    gets_gradient = [
        place < wanted and (place >= count or _is_traced_float(value))
        for place, value in enumerate(arguments)
    ]

    def forward(floats: Tensors, others: Tensors) -> Results:
        next_float = iter(floats)
        next_other = iter(others)
        given = [next(next_float if flag else next_other) for flag in gets_gradient]
        flat = jax.core.eval_jaxpr(traced.jaxpr, given[:count], *given[count:])
        return jax.tree.unflatten(jax.tree.structure(shapes), flat)

    def backward(floats: Tensors, others: Tensors, grads: Tensors) -> Tensors:
        return vjp(lambda given: (forward(given, others)[0], []), floats, grads)[0]

    pairs = list(zip(arguments, gets_gradient, strict=True))
    return with_backward(
        forward, backward, [a for a, g in pairs if g], [a for a, g in pairs if not g]
    )


def with_backward(
    forward: Pure,
    backward: Backward,
    tensors: Tensors,
    constants: Tensors,
    keeps_tensors: bool = True,
) -> Results:
    def when_its_turn_comes(kept: Any, grads: Any) -> tuple[Tensors, None]:
        # Without the barriers, XLA would merge the two passes and keep their common values. It
        # would also put off the weights' gradients until the end, and keep everything that those
        # need.
        kept, upstream = jax.lax.optimization_barrier((kept, grads[0]))
        if upstream:
            kept = jax.lax.platform_dependent(kept, upstream[0], cpu=_after, default=lambda x, _: x)
        return jax.lax.optimization_barrier(backward(kept[0], kept[1], upstream)), None

    def first_pass(*given: Tensors) -> Any:
        # On a GPU, XLA joins kernels that share an input. Without this barrier it would make the
        # copies for all such calls at once.
        barrier = jax.lax.optimization_barrier
        held = jax.lax.platform_dependent(given, cpu=lambda x: x, default=barrier)
        return forward(*held), (given[0] if keeps_tensors else [], given[1])

    function = jax.custom_vjp(lambda tensors, constants: forward(tensors, constants))
    function.defvjp(first_pass, when_its_turn_comes)
    return function(tensors, constants)


def vjp(function: Callable[[Tensors], Results], tensors: Tensors, grads: Tensors) -> Results:
    _, pull_back, extras = jax.vjp(function, tensors, has_aux=True)
    return pull_back(grads)[0], extras


def scan(body: Callable[[Tensors, Any], Results], carry: Tensors, count: Any) -> Results:
    # On a CPU the stacks are float32. For each row that it writes to a bfloat16 stack, XLA would
    # widen the whole stack and narrow it again.
    is_on_a_cpu = as_on_a_cpu(current_device().platform == "cpu")
    dtypes: list[Any] = []

    def advance(carry: Tensors, number: Any) -> Results:
        carry, outputs = body(carry, number)
        dtypes[:] = [output.dtype for output in outputs]
        if is_on_a_cpu:
            outputs = list(map(formats.to_float32, outputs))
        return carry, outputs

    carry, stacks = jax.lax.scan(advance, carry, jnp.arange(count))
    return carry, [stack.astype(dtype) for stack, dtype in zip(stacks, dtypes, strict=True)]


def true_at_run_time(x: Any) -> Any:
    """Returns True, computed from `x` in a way that XLA cannot work out while it compiles."""
    first = x.ravel()[:1].sum()
    return (first == first) | (first != first)


def _after(tensors: Any, earlier: Any) -> Any:
    """Makes the tensors depend on `earlier`, so that they are not used before it exists.

    A barrier is not enough on a CPU, where XLA removes it before it orders the ops.
    """
    always = true_at_run_time(earlier)
    return jax.tree.map(lambda x: jnp.where(always, x, jnp.zeros_like(x)), tensors)


def _is_traced_float(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and formats.is_float(value.dtype)
