"""Implements the hand-written backward passes of `Training` on PyTorch."""

import collections
import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, final

import keras
import torch
from torch.autograd.graph import saved_tensors_hooks

from kerasmp.backend.interfaces.training import Backward, Pure, Results, Tensors
from kerasmp.backend.torch.generators import GlobalGenerators


@final
class _Dropped:
    """Stands in for a tensor that the backward pass needs.

    The second run fills it in. PyTorch frees it once the op that saved it has computed its
    gradient.
    """

    value: torch.Tensor | None = None


class _AllFilled(BaseException):
    """Ends the second run early. It is no `Exception`, since Keras would wrap that in its own."""


def recomputed(
    function: Pure, tensors: Tensors, constants: Tensors, layers: Sequence[Any]
) -> Results:
    """Calls a function, drops the tensors that it saves, and recomputes them when they are needed.

    Unlike with PyTorch's `checkpoint`, a saved tensor can be read twice, which `lookups.py` needs.

    The second run ends at the last tensor that was dropped. Most blocks end in a product and then a
    dropout, so keeping that one mask saves repeating both. Such trailing constants are kept if
    together they are no larger than the results.
    """
    dropped: list[weakref.ref[_Dropped]] = []
    last_constants: list[tuple[_Dropped, torch.Tensor]] = []
    generators = GlobalGenerators()
    draws = generators.get()

    def drop(tensor: torch.Tensor) -> _Dropped:
        stand_in = _Dropped()
        dropped.append(weakref.ref(stand_in))
        if tensor.requires_grad:
            last_constants.clear()
        else:
            last_constants.append((stand_in, tensor))
        return stand_in

    def run_again() -> None:
        waiting = collections.deque(dropped)

        def fill(tensor: torch.Tensor) -> None:
            stand_in = waiting.popleft()()
            if stand_in:
                stand_in.value = tensor.detach()
            if not waiting:
                raise _AllFilled

        wrappers = (x for x in layers if isinstance(x, keras.layers.TorchModuleWrapper))
        with contextlib.ExitStack() as stack:
            for buffer in (buffer for layer in wrappers for buffer in layer.module.buffers()):
                stack.callback(buffer.data.copy_, buffer.clone())
            stack.callback(generators.set, generators.get())
            generators.set(draws)
            with (
                contextlib.suppress(_AllFilled),
                torch.enable_grad(),
                saved_tensors_hooks(fill, lambda _: None),
            ):
                function(tensors, constants)
        if waiting:
            raise RuntimeError(
                f"{layers[0].name!r} ran other ops the second time, so it cannot be recomputed. "
                "Name the others in `kerasmp.recompute(model, layers=[...])`."
            )

    def take(stand_in: _Dropped) -> Any:
        if stand_in.value is None:
            run_again()
        return stand_in.value

    with saved_tensors_hooks(drop, take):
        results, extras = function(tensors, constants)
    room = sum(result.nbytes for result in results)
    for stand_in, tensor in reversed(last_constants):
        if tensor.layout is not torch.strided or tensor.nbytes > room:
            break
        room -= tensor.nbytes
        # The tensor is copied, since it may be a variable that the call has yet to write.
        stand_in.value = tensor.clone()
        dropped.pop()
    last_constants.clear()
    return results, extras


class _WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, forward: Any, backward: Any, keeps: bool, *tensors: Any
    ) -> tuple[Any, ...]:
        if keeps:
            context.save_for_backward(*tensors)
        context.backward_function = backward
        return tuple(forward(list(tensors)))

    @staticmethod
    def backward(context: Any, *grads: Any) -> tuple[Any, ...]:
        return (
            None,
            None,
            None,
            *context.backward_function(list(context.saved_tensors), list(grads)),
        )


def with_backward(
    forward: Pure,
    backward: Backward,
    tensors: Tensors,
    constants: Tensors,
    keeps_tensors: bool = True,
) -> Results:
    extras: Tensors = []

    def run(tensors: Tensors) -> Tensors:
        results, extras[:] = forward(tensors, constants)
        return results

    results = _WithBackward.apply(
        run, lambda t, grads: backward(t, constants, grads), keeps_tensors, *tensors
    )
    return list(results), extras


def vjp(function: Callable[[Tensors], Results], tensors: Tensors, grads: Tensors) -> Results:
    # Gradients are enabled here in the backward pass of a second derivative.
    is_differentiated = torch.is_grad_enabled()

    def as_source(tensor: torch.Tensor) -> torch.Tensor:
        if is_differentiated and tensor.requires_grad:
            return tensor.view_as(tensor)
        return tensor.detach().requires_grad_()

    with torch.enable_grad():
        sources = list(map(as_source, tensors))
        results, extras = function(sources)
        found = torch.autograd.grad(
            results, sources, grads, create_graph=is_differentiated, allow_unused=True
        )
    return list(found), [extra.detach() for extra in extras]
