"""Accumulates the gradients of several micro-batches into one update.

The sums and the count are the inner optimizer's own variables, with the meaning that they have in
Keras. So its schedule still counts micro-batches, and a window that stock Keras has saved carries
on.

The sums are dense. Each micro-batch is unscaled before it is added, so the scale may change inside
a window. Clipping and `grad_norm` see the window's average.

A micro-batch's *count* is the number of values that its loss is the mean of. The count of the
window's first micro-batch is the window's *unit*. Each micro-batch is weighted by its count over
the unit, or by 1 if its count is unknown. The window's *excess* is the sum of the weights minus
their number. With equal counts it is 0, and the sums are exactly those of Keras.
"""

from collections.abc import Callable, Sequence
from typing import final

from keras import ops
from keras.optimizers import Optimizer

from kerasmp._internal import formats
from kerasmp._keras.optimizers import accumulator_slots, micro_batches, without_accumulation
from kerasmp.backend import Gate, Gradient, Tensor, Variable, backend
from kerasmp.backend.replicas import Replicas, Shards
from kerasmp.step import forms, gradients
from kerasmp.step.gradient_checks import CheckedGradients

# This takes the variables' indices, their sums, and the sum of the micro-batches' weights. It
# applies the average, and says whether that was finite.
ApplySums = Callable[[Sequence[int], Shards, Tensor], Tensor]


@final
class GradientAccumulator:
    """Sums micro-batches until a window is full."""

    def __init__(
        self,
        inner: Optimizer,
        window: dict[str, Variable],
        replicas: Replicas,
        form: forms.Form,
        apply_sums: ApplySums,
    ) -> None:
        self._inner = inner
        self._window = window
        self._replicas = replicas
        self._form = form
        self._apply_sums = apply_sums
        self._count = micro_batches(inner)
        self._sums = accumulator_slots(inner)
        self._fed: set[int] = set()
        # Each replica keeps its own sums, so that gradients are exchanged only once in a window.
        for total in self._sums:
            replicas.unshare(total)

    @property
    def size(self) -> int:
        size = self._inner.gradient_accumulation_steps or 1
        if size > 1 and not self._sums:
            raise ValueError(
                "`gradient_accumulation_steps` must be set before the optimizer is built. "
                "Pass it to the optimizer's constructor."
            )
        return size

    def filled(self) -> Tensor:
        """Returns the number of micro-batches in the open window."""
        return backend.read(self._count) % self.size if self.size > 1 else 0.0

    def add(self, grads: CheckedGradients, count: Tensor, only_if: Gate) -> None:
        """Adds a micro-batch to the window. `count` is NaN if it is unknown."""
        self._fed.update(grads.indices)
        unit = backend.snapshot(self._window["unit"])
        is_known = ops.isfinite(count)
        unit = backend.where(is_known & (unit == 0), count, unit)
        weight = backend.where(is_known, ops.divide_no_nan(count, unit), 1.0)
        forms.write(self._window["unit"], unit, only_if)
        forms.add(self._window["excess"], weight - 1, only_if)
        self._replicas.each(lambda shard: self._add(grads, shard, weight, only_if), grads.shards)
        forms.count(self._count, only_if)

    def close_if(
        self, condition: Tensor, indices: Sequence[int] | None, otherwise: Tensor
    ) -> Tensor:
        """Applies the window and starts the next one, if the condition holds.

        `indices` of None stands for all the variables that have had a gradient so far. The result
        says whether the update was applied, or is `otherwise` if the condition does not hold.
        """
        chosen = indices or sorted(self._fed) or range(len(self._sums))
        applied = self._form.branch(condition, lambda: self._close(chosen), otherwise)
        # The sums are cleared outside that branch, in which XLA would copy what it both reads and
        # clears.
        self._form.when(condition, self._clear)
        return applied

    def _add(
        self, grads: CheckedGradients, shard: list[Gradient], weight: Tensor, only_if: Gate
    ) -> None:
        unscale = weight / grads.divisor
        for index, grad, ordinary in zip(grads.indices, shard, grads.ordinary, strict=True):
            total = self._sums[index]
            if ordinary:
                values = backend.values_of(gradients.multiply(grad, unscale))
                values = ops.cast(values, formats.dtype_name(total.dtype))
                forms.add(total, values, only_if, backend.rows_of(grad))
            else:
                forms.write(total, ops.maximum(backend.read(total), grad), only_if)

    def _close(self, indices: Sequence[int]) -> Tensor:
        size = self.size
        last = backend.read(self._count) - 1
        sums = self._replicas.each(lambda: [backend.read(self._sums[i]) for i in indices])
        total = ops.cast(last % size + 1, "float32") + backend.read(self._window["excess"])
        # In Keras, the schedule sees the number of the last micro-batch, while the update rule sees
        # the number of the update.
        backend.write(self._count, last)
        with without_accumulation(self._inner):
            backend.write(self._count, last // size)
            applied = self._apply_sums(indices, sums, backend.where(total == 0, 1.0, total))
        backend.write(self._count, backend.read(self._count) * size)
        return applied

    def _clear(self, only_if: Gate) -> None:
        def clear() -> None:
            for total in self._sums:
                forms.write(total, ops.zeros(total.shape, total.dtype), only_if)

        self._replicas.each(clear)
        for variable in self._window.values():
            forms.write(variable, ops.zeros((), "float32"), only_if)
