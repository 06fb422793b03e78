"""Rewrites a step's bfloat16 products into the one form that XLA runs in bfloat16 on a CPU.

That form multiplies two matrices, neither of them transposed, into a float32 result. Any other
product has its operands widened to float32 first, and takes twice as long on a CPU that has the
format. The rewriting comes after differentiation, so it reaches the backward pass and the products
of the user's own code too.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp
from jax.extend import core

from kerasmp.backend.jax.differentiation import true_at_run_time

# Before JAX 0.10, XLA widens the operands of every form of product.
HAS_KERNEL = jax.__version_info__ >= (0, 10)
# Only products with at least this many multiplications are rewritten.
REWRITTEN_FROM = 2**20


def call(function: Callable[[], Any]) -> Any:
    """Returns `function()`, computed with rewritten products."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    results = core.jaxpr_as_fun(_rewritten(traced))()
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _rewritten(value: Any) -> Any:
    """Rewrites a program, or the programs in one of an equation's parameters."""
    if type(value) is tuple:
        return tuple(map(_rewritten, value))
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=_rewritten_equations(value.jaxpr))
    return _rewritten_equations(value) if isinstance(value, core.Jaxpr) else value


def _rewritten_equations(program: core.Jaxpr) -> core.Jaxpr:
    return program.replace(eqns=list(map(_rewritten_equation, program.eqns)))


def _rewritten_equation(equation: core.JaxprEqn) -> core.JaxprEqn:
    # The values in a `shard_map` have types that a branch would lose.
    if equation.primitive.name == "shard_map":
        return equation
    if equation.primitive is not lax.dot_general_p:
        params = {name: _rewritten(value) for name, value in equation.params.items()}
        return equation.replace(params=params)
    left, right = (variable.aval for variable in equation.invars)
    result = equation.outvars[0].aval
    dimensions = equation.params["dimension_numbers"]
    summed = math.prod(left.shape[axis] for axis in dimensions[0][0])
    if not left.dtype == right.dtype == "bfloat16" or result.size * summed < REWRITTEN_FROM:
        return equation

    (replacement,) = jax.make_jaxpr(_replacement, static_argnums=(2, 3))(
        left, right, dimensions, result
    ).eqns
    return equation.replace(primitive=replacement.primitive, params=replacement.params)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _replacement(left: Any, right: Any, dimensions: Any, result: Any) -> Any:
    return _product(left, right, dimensions).reshape(result.shape).astype(result.dtype)


def _product(left: Any, right: Any, dimensions: Any) -> Any:
    (left_summed, right_summed), (left_batch, right_batch) = dimensions
    left_free = [i for i in range(left.ndim) if i not in (*left_summed, *left_batch)]
    right_free = [i for i in range(right.ndim) if i not in (*right_summed, *right_batch)]
    left = _as_matrices(left, left_batch, left_free, left_summed)
    right = _as_matrices(right, right_batch, right_summed, right_free)
    # XLA would fold a transposition into the product, even across a barrier or a select. By then it
    # has decided to leave the product in bfloat16, and it has no kernel for the transposed form.
    # Nothing is folded into a branch, so the product goes into one that is always taken.
    return lax.cond(true_at_run_time(left), _times, _zeros, left, right)


def _times(left: Any, right: Any) -> Any:
    return jnp.matmul(left, right, preferred_element_type="float32")


def _zeros(left: Any, right: Any) -> Any:
    return jnp.zeros((*left.shape[:-1], right.shape[-1]), "float32")


def _as_matrices(x: Any, batch: Any, rows: Any, columns: Any) -> Any:
    groups = [batch, rows, columns] if batch else [rows, columns]
    shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([*batch, *rows, *columns]).reshape(shape)
