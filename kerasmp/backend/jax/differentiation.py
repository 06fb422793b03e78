"""Backward passes of kerasmp's own on JAX, behind the methods of `Training`."""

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
    """`jax.checkpoint` saves nothing on a CPU, so this goes through `with_backward`. That must be
    given each tensor that gets a gradient, and a trace shows which the function closes over."""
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
        sources = iter(others), iter(floats)
        given = [next(sources[flag]) for flag in gets_gradient]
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
        # Without the barriers, XLA would keep what both passes compute from the first one on. It
        # would also leave the weights' gradients to the end, and keep all that those need.
        kept, upstream = jax.lax.optimization_barrier((kept, grads[0]))
        if upstream:
            kept = jax.lax.platform_dependent(kept, upstream[0], cpu=_after, default=lambda x, _: x)
        return jax.lax.optimization_barrier(backward(kept[0], kept[1], upstream)), None

    def first_pass(*given: Tensors) -> Any:
        # For a GPU, XLA joins kernels that share an input, and would make all such copies at once.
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
    # On a CPU, XLA would widen a whole bfloat16 stack, and narrow it again, for each row it writes.
    is_on_a_cpu = as_on_a_cpu(current_device().platform == "cpu")
    dtypes: list[Any] = []

    def advance(carry: Tensors, number: Any) -> Results:
        carry, outputs = body(carry, number)
        dtypes[:] = [output.dtype for output in outputs]
        return carry, list(map(formats.to_float32, outputs)) if is_on_a_cpu else outputs

    carry, stacks = jax.lax.scan(advance, carry, jnp.arange(count))
    return carry, [stack.astype(dtype) for stack, dtype in zip(stacks, dtypes, strict=True)]


def true_at_run_time(x: Any) -> Any:
    """Returns True, computed from `x` in a way that XLA cannot work out while it compiles."""
    first = x.ravel()[:1].sum()
    return (first == first) | (first != first)


def _after(tensors: Any, earlier: Any) -> Any:
    """On a CPU the barrier is gone when the ops are ordered, and only data makes one wait."""
    always = true_at_run_time(earlier)
    return jax.tree.map(lambda x: jnp.where(always, x, jnp.zeros_like(x)), tensors)


def _is_traced_float(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and formats.is_float(value.dtype)
