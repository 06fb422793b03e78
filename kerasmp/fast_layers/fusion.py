"""Runs a few elementwise ops, and their gradient, as one program each, where the backend can."""

from collections.abc import Callable, Hashable
from typing import Any

from keras import ops

from kerasmp._internal import formats
from kerasmp.backend import layer_kernels, trainer
from kerasmp.backend.interfaces.training import Results, Tensors

# Takes float tensors, tensors that get no gradient, and Python values. Returns float tensors.
Function = Callable[[Tensors, Tensors, Any], Tensors]


def fused(
    function: Function, floats: Tensors, constants: Tensors, settings: Hashable = None
) -> Tensors:
    """Calls a function that treats each row by itself. All tensors share their first axis.

    A program computes in float32, rounds only its results, and keeps only its arguments for the
    backward pass. Without one, this is a plain call.
    """
    if not layer_kernels.would_compile(floats[0]):
        return function(floats, constants, settings)
    call = function, len(floats), len(constants), settings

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
        return _pull_back(lambda x: (function(x, constants, settings), []), floats, grads)
    call = function, len(floats), len(constants), settings
    return layer_kernels.compiled(_pulled_back, [*floats, *constants, *grads], [], call)[0]


def _in_float32(rows: Tensors, _: Tensors, call: Any) -> Results:
    function, count, _, settings = call
    results = function(list(map(formats.to_float32, rows[:count])), rows[count:], settings)
    return [ops.cast(result, rows[0].dtype) for result in results], []


def _pulled_back(rows: Tensors, _: Tensors, call: Any) -> Results:
    _, count, constant_count, _ = call
    end = count + constant_count

    def forward(floats: Tensors) -> Results:
        return _in_float32([*floats, *rows[count:end]], [], call)

    return _pull_back(forward, rows[:count], rows[end:]), []


def _pull_back(forward: Callable[[Tensors], Results], floats: Tensors, grads: Tensors) -> Tensors:
    found, _ = trainer.vjp(forward, floats, grads)
    pairs = zip(floats, found, strict=True)
    return [ops.zeros_like(x) if grad is None else grad for x, grad in pairs]
