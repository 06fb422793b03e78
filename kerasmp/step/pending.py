"""What calls before `apply` leave for it: the loss, and whether the gradients are unscaled."""

import math
from typing import NamedTuple, final

import keras
from keras import ops

from kerasmp.backend import Tensor, backend, devices, trainer
from kerasmp.backend.replicas import Replicas


class StepInput(NamedTuple):
    """What one step has been told before `apply`."""

    loss: Tensor  # NaN if none was given.
    bad_loss: Tensor
    is_unscaled: Tensor


@final
class PendingLoss:
    """Sums up the losses since the last step, their number, and the calls that unscaled.

    The sums are a variable, because those calls and `apply` may be in different traced functions.
    Where a step is stateless, such a write would be dropped, and they are held in Python instead.
    """

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._held: Tensor | None = None
        with replicas.creating():
            self._sums = keras.Variable("zeros", (3,), "float32", False, False, name="pending")
            replicas.unshare(self._sums)

    def add_loss(self, loss: Tensor) -> None:
        self._add(backend.vector([ops.sum(ops.stop_gradient(loss)), 1.0, 0.0]))

    def mark_unscaled(self) -> None:
        if trainer.is_stateless:
            raise NotImplementedError(
                f"On {devices.name}, `get_unscaled_gradients` cannot tell a later call that the "
                "gradients are unscaled. Use `unscale`, and pass `scaled=False` with the result."
            )
        self._add(backend.vector([0.0, 0.0, 1.0]))

    def take(self) -> StepInput:
        """Empties the sums, and returns what they say over all replicas."""
        sums = self._replicas.total(self._replicas.each(self._take))
        loss, losses, unscalings = ops.unstack(self._replicas.mean_over_processes(sums), 3)
        return StepInput(
            backend.where(losses > 0, loss, math.nan), ~ops.isfinite(loss), unscalings > 0
        )

    def _add(self, values: Tensor) -> None:
        if trainer.is_stateless:
            self._held = self._take() + values
        else:
            backend.add(self._sums, values)

    def _take(self) -> Tensor:
        nothing = ops.zeros(3, "float32")
        if trainer.is_stateless:
            held, self._held = self._held, None
            return held if held is not None and trainer.is_usable(held) else nothing
        sums = backend.snapshot(self._sums)
        backend.write(self._sums, nothing)
        return sums
