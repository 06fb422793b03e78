"""What calls before `apply` leave for it: the loss, its count, and whether it is unscaled."""

import math
from typing import Any, NamedTuple, final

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
    """Sums up what the calls since the last step have told it."""

    def __init__(self, replicas: Replicas) -> None:
        self._losses = _Sums(replicas)  # Their sum, their number, and the calls that unscaled.
        self._counts = _Sums(replicas)  # Their sum, their number, and the batch's rows.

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
        """Of the values that a loss is a mean of."""
        self._counts.add(ops.stop_gradient(ops.cast(count, "float32")), 1.0, 0.0)

    def add_rows(self, rows: Any) -> None:
        """They stand in for a count, if none follows."""
        self._counts.add(0.0, 0.0, ops.cast(rows, "float32"))

    def take(self) -> StepInput:
        loss, losses, unscalings = self._losses.take()
        return StepInput(
            backend.where(losses > 0, loss, math.nan), ~ops.isfinite(loss), unscalings > 0
        )

    def take_count(self) -> Tensor:
        """NaN if it is not known."""
        count, counts, rows = self._counts.take()
        return backend.where(counts > 0, count, backend.where(rows > 0, rows, math.nan))


@final
class _Sums:
    """Three of them. They are a variable, since those calls and `apply` may be in different
    traced functions. Where a step is stateless, such a write is lost, so Python holds them."""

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
        """Empties them, and returns what they are over all replicas."""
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
