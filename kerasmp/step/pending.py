"""Keeps what the calls before `apply` have told the optimizer about the coming step.

That is the loss, the number of values that it is the mean of, and whether the gradients have been
unscaled.
"""

import math
from typing import Any, NamedTuple, final

import keras
from keras import ops

from kerasmp.backend import Tensor, backend, devices, trainer
from kerasmp.backend.replicas import Replicas


class StepInput(NamedTuple):
    """Holds what one step was told before `apply`. The loss is NaN if none was given."""

    loss: Tensor
    bad_loss: Tensor
    is_unscaled: Tensor


@final
class PendingLoss:
    """Sums up what the optimizer has been told since its last step."""

    def __init__(self, replicas: Replicas) -> None:
        # These sums are the losses, the number of losses, and the number of calls that unscaled.
        self._losses = _Sums(replicas)
        # These sums are the counts, the number of counts, and the batch's rows.
        self._counts = _Sums(replicas)

    def add_loss(self, loss: Tensor) -> None:
        self._losses.add(ops.sum(ops.stop_gradient(loss)), 1.0, 0.0)

    def mark_unscaled(self) -> None:
        if trainer.is_stateless:
            raise NotImplementedError(
                f"On {devices.name}, `get_unscaled_gradients` cannot tell a later call that the "
                "gradients are unscaled. Use `unscale`, and pass `scaled=False` with the result."
            )
        self._losses.add(0.0, 0.0, 1.0)

    def add_count(self, count: Any) -> None:
        """Notes the number of values that a loss is the mean of."""
        self._counts.add(ops.stop_gradient(ops.cast(count, "float32")), 1.0, 0.0)

    def add_rows(self, rows: Any) -> None:
        """Notes the batch's rows, which serve as the count if no other is given."""
        self._counts.add(0.0, 0.0, ops.cast(rows, "float32"))

    def take(self) -> StepInput:
        loss, losses, unscalings = self._losses.take()
        return StepInput(
            backend.where(losses > 0, loss, math.nan), ~ops.isfinite(loss), unscalings > 0
        )

    def take_count(self) -> Tensor:
        """Returns the micro-batch's count and clears it. The count is NaN if it is unknown."""
        count, counts, rows = self._counts.take()
        return backend.where(counts > 0, count, backend.where(rows > 0, rows, math.nan))


@final
class _Sums:
    """Keeps three running sums.

    They are in a variable, since `scale_loss` and `apply` may be called in different traced
    functions. In a stateless step a write to a variable would be lost, so there Python holds them.
    """

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._held: Tensor | None = None
        with replicas.creating():
            self._sums = keras.Variable("zeros", (3,), "float32", False, False, name="pending")
            replicas.unshare(self._sums)

    def add(self, *values: Any) -> None:
        if trainer.is_stateless:
            self._held = self._take() + backend.vector(values)
        else:
            backend.add(self._sums, backend.vector(values))

    def take(self) -> list[Tensor]:
        """Returns the sums over all replicas, and clears them."""
        sums = self._replicas.total(self._replicas.each(self._take))
        return ops.unstack(self._replicas.mean_over_processes(sums), 3)

    def _take(self) -> Tensor:
        nothing = ops.zeros(3, "float32")
        if trainer.is_stateless:
            held = self._held
            self._held = None
            return held if held is not None and trainer.is_usable(held) else nothing
        sums = backend.snapshot(self._sums)
        backend.write(self._sums, nothing)
        return sums
