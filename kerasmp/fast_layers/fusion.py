"""Compiles a few elementwise ops into one program, and their gradient into another."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from keras import ops

from kerasmp._internal import formats
from kerasmp.backend import layer_kernels, trainer
from kerasmp.backend.interfaces.training import Results, Tensors

# Such a function takes float tensors, tensors that get no gradient, and Python values. It returns
# float tensors.
Function = Callable[[Tensors, Tensors, Any], Tensors]


class _Call(NamedTuple):
    """Tells a program what to call, and how many of its tensors are floats and constants."""

    function: Function
    float_count: int
    constant_count: int
    settings: Hashable


def fused(
    function: Function, floats: Tensors, constants: Tensors, settings: Hashable = None
) -> Tensors:
    """Calls a function that treats each row separately, compiled if the backend gains from that.

    All tensors must share their first axis. The compiled program computes in float32, rounds only
    its results, and keeps only its arguments for the backward pass.
    """
    if not layer_kernels.would_compile(floats[0]):
        return function(floats, constants, settings)
    call = _Call(function, len(floats), len(constants), settings)

    def forward(floats: Tensors, constants: Tensors) -> Results:
        return layer_kernels.compiled(_in_float32, [*floats, *constants], [], call)

    def backward(floats: Tensors, constants: Tensors, _: Tensors, grads: Tensors) -> Tensors:
        return gradients(function, floats, constants, grads, settings)

    return layer_kernels.with_short_backward(forward, backward, floats, constants)


def gradients(
    function: Function, floats: Tensors, constants: Tensors, grads: Tensors, settings: Hashable
) -> Tensors:
    """Returns the gradients of `floats`, from those of the function's results."""
    if not layer_kernels.would_compile(floats[0]):
        return _gradients_or_zeros(lambda x: (function(x, constants, settings), []), floats, grads)
    call = _Call(function, len(floats), len(constants), settings)
    return layer_kernels.compiled(_gradients_in_float32, [*floats, *constants, *grads], [], call)[0]


def _in_float32(rows: Tensors, _: Tensors, call: _Call) -> Results:
    floats = list(map(formats.to_float32, rows[: call.float_count]))
    results = call.function(floats, rows[call.float_count :], call.settings)
    return [ops.cast(result, rows[0].dtype) for result in results], []


def _gradients_in_float32(rows: Tensors, _: Tensors, call: _Call) -> Results:
    """Returns the gradients of the floats. `rows` has those, the constants, and then `grads`."""
    count = call.float_count
    end = count + call.constant_count

    def forward(floats: Tensors) -> Results:
        return _in_float32([*floats, *rows[count:end]], [], call)

    return _gradients_or_zeros(forward, rows[:count], rows[end:]), []


def _gradients_or_zeros(
    forward: Callable[[Tensors], Results], floats: Tensors, grads: Tensors
) -> Tensors:
    found, _ = trainer.vjp(forward, floats, grads)
    pairs = zip(floats, found, strict=True)
    return [ops.zeros_like(x) if grad is None else grad for x, grad in pairs]
