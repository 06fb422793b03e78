"""Replaces a model's optimizers during a training step, to record what they are given."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras.optimizers import Optimizer

from kerasmp._keras.interception import Stage, instead, intercepting
from kerasmp._keras.optimizers import built_on
from kerasmp.backend import Gradient, Tensor, backend, inspector, trainer
from kerasmp.optimizers.unwrapping import inner_of

# This receives pairs of a gradient and its variable, and the loss scale that the gradients carry.
# In a stateless step, the variable's value takes the place of the variable.
OnGradients = Callable[[list[tuple[Gradient, Any]], float], None]


class StandIns:
    """Stands in for all the optimizers of one step, and updates nothing.

    Args:
        scale_of: Returns the loss scale to use for an optimizer.
        on_gradients: Receives the gradients of each update.

    Attributes:
        losses: The values that were given to `scale_loss`, in order.
        scaling: The ids of the optimizers whose `scale_loss` was called.
        unaware: The ids of the optimizers that were given supposedly scaled gradients, although
            their `scale_loss` was never called.
    """

    def __init__(
        self,
        scale_of: Callable[[Optimizer], float] = lambda _: 1.0,
        on_gradients: OnGradients = lambda *_: None,
    ) -> None:
        self.losses: list[Tensor] = []
        self.scaling: set[int] = set()
        self.unaware: set[int] = set()
        self._scale_of = scale_of
        self._on_gradients = on_gradients
        self._unscaled: set[int] = set()
        # These are the scales of the losses whose gradients have not arrived yet, by optimizer.
        self._waiting: dict[int, float] = {}

    @property
    def scale_now(self) -> float | None:
        """Returns the scale of the loss that is being differentiated, or None if it has none."""
        return next(iter(self._waiting.values()), None)

    @contextlib.contextmanager
    def replacing(self, optimizers: Sequence[Any]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for optimizer in optimizers:
                methods = self._methods(optimizer).items()
                own = {
                    name: instead(method)
                    for name, method in methods
                    if hasattr(type(optimizer), name)
                }
                stack.enter_context(intercepting(optimizer, Stage.STAND_IN, **own))
            yield

    def _methods(self, optimizer: Any) -> dict[str, Callable[..., Any]]:
        gradients = inspector.native_gradients(optimizer)
        if gradients:
            return {"step": lambda *_: self._on_gradients(gradients(), 1.0)}
        methods: dict[str, Callable[..., Any]] = {
            "scale_loss": self._scale_loss,
            "apply": self._apply,
            "stateless_apply": self._stateless_apply,
            "unscale": self._unscale,
            "get_unscaled_gradients": self._get_unscaled_gradients,
        }
        idle = dict.fromkeys(("build", "flush", "record"), lambda *_, **__: None)
        return idle | {
            name: trainer.as_written(functools.partial(method, optimizer))
            for name, method in methods.items()
        }

    def _scale_loss(self, optimizer: Optimizer, loss: Any) -> Tensor:
        loss = keras.ops.cast(loss, "float32")
        self.losses.append(loss)
        self.scaling.add(id(optimizer))
        self._unscaled.discard(id(optimizer))
        scale = self._scale_of(optimizer)
        self._waiting[id(optimizer)] = scale
        return loss * scale

    def _apply(
        self, optimizer: Optimizer, grads: Any, trainable_variables: Any = None, scaled: bool = True
    ) -> None:
        if trainable_variables is None:
            trainable_variables = built_on(inner_of(optimizer))
        key = id(optimizer)
        if scaled and key not in self.scaling:
            self.unaware.add(key)
        carries_scale = scaled and key in self.scaling - self._unscaled
        pairs = list(zip(grads, trainable_variables, strict=True))
        self._on_gradients(pairs, self._scale_of(optimizer) if carries_scale else 1.0)
        self._waiting.pop(key, None)

    def _stateless_apply(
        self,
        optimizer: Optimizer,
        optimizer_variables: Any,
        grads: Any,
        trainable_variables: Any,
        scaled: bool = True,
    ) -> tuple[Any, Any]:
        self._apply(optimizer, grads, trainable_variables, scaled)
        return trainable_variables, optimizer_variables

    def _unscale(self, optimizer: Optimizer, grads: Any) -> Any:
        def unscale(grad: Gradient) -> Gradient:
            return backend.with_values(grad, backend.values_of(grad) / self._scale_of(optimizer))

        return keras.tree.map_structure(lambda g: None if g is None else unscale(g), grads)

    def _get_unscaled_gradients(self, optimizer: Optimizer, grads: Any) -> Any:
        self._unscaled.add(id(optimizer))
        return self._unscale(optimizer, grads)
