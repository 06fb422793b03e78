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
    count: Tensor  # Of the values that the loss is a mean of. NaN if that is not known.


_SUMS = "loss", "losses", "unscalings", "rows", "count", "counts"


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
            self._sums = keras.Variable(
                "zeros", (len(_SUMS),), "float32", False, False, name="pending"
            )
            replicas.unshare(self._sums)

    def add_loss(self, loss: Tensor) -> None:
        self._add(loss=ops.sum(ops.stop_gradient(loss)), losses=1.0)

    def add_rows(self, rows: Any) -> None:
        """They stand in for a count, if none follows."""
        self._add(rows=ops.cast(rows, "float32"))

    def add_count(self, count: Any) -> None:
        self._add(count=ops.stop_gradient(ops.cast(count, "float32")), counts=1.0)

    def mark_unscaled(self) -> None:
        if trainer.is_stateless:
            raise NotImplementedError(
                f"On {devices.name}, `get_unscaled_gradients` cannot tell a later call that the "
                "gradients are unscaled. Use `unscale`, and pass `scaled=False` with the result."
            )
        self._add(unscalings=1.0)

    def take(self, *, with_count: bool) -> StepInput:
        """Empties the sums, and returns what they say over all replicas."""
        sums = self._replicas.total(self._replicas.each(self._take))
        found = ops.unstack(self._replicas.mean_over_processes(sums), len(_SUMS))
        loss, losses, unscalings, rows, count, counts = found
        if with_count:
            count = backend.where(counts > 0, count, backend.where(rows > 0, rows, math.nan))
        return StepInput(
            backend.where(losses > 0, loss, math.nan), ~ops.isfinite(loss), unscalings > 0, count
        )

    def _add(self, **given: Any) -> None:
        values = backend.vector([given.get(name, 0.0) for name in _SUMS])
        if trainer.is_stateless:
            self._held = self._take() + values
        else:
            backend.add(self._sums, values)

    def _take(self) -> Tensor:
        nothing = ops.zeros(len(_SUMS), "float32")
        if trainer.is_stateless:
            held, self._held = self._held, None
            return held if held is not None and trainer.is_usable(held) else nothing
        sums = backend.snapshot(self._sums)
        backend.write(self._sums, nothing)
        return sums
