"""Gradient accumulation.

The sums and the count are the inner optimizer's own, with the meaning that they have in Keras, so
its schedule still counts micro-batches and a window saved by stock Keras carries on.
"""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from kerasmp import _keras, gradients
from kerasmp.replicas import Replicas, Shards, unshared_variable
from kerasmp.step.masters import Masters
from kerasmp.step.measurement import Measurement

# Applies the sums of that many micro-batches, and says whether it could.
Close = Callable[[Sequence[int], Shards, tf.Tensor], tf.Tensor]


class Window:
    def __init__(
        self, inner: keras.optimizers.Optimizer, masters: Masters, replicas: Replicas
    ) -> None:
        self._inner = inner
        self._masters = masters
        self._replicas = replicas
        self._count = _keras.micro_batches(inner)
        self._sums = _keras.accumulators(inner)
        self._fed: set[int] = set()
        if replicas.count > 1:
            for total in self._sums:
                _unshare(total)

    @property
    def size(self) -> int:
        size = self._inner.gradient_accumulation_steps or 1
        if size > 1 and not self._sums:
            raise ValueError(
                "`gradient_accumulation_steps` must be set before the optimizer is built. "
                "Pass it to the optimizer's constructor."
            )
        return size

    def filled(self) -> tf.Tensor:
        return self._micro_batches() % self.size

    def add_if_finite(self, grads: Measurement, when_full: Close) -> tf.Tensor:
        """A bad micro-batch is dropped, and the window waits for one more."""
        self._fed.update(grads.indices)

        def wait() -> tf.Tensor:
            self._constrain(grads.indices)
            return tf.constant(True)

        def add() -> tf.Tensor:
            self._replicas.each(lambda shard: self._add(grads, shard), grads.shards)
            self._count.assign(self._micro_batches() + 1)
            full = tf.equal(self.filled(), 0)
            return tf.cond(full, lambda: self._close(grads.indices, when_full), wait)

        return tf.cond(grads.finite, add, lambda: tf.constant(False))

    def end_early(self, close: Close) -> None:
        indices = sorted(self._fed) or range(len(self._sums))
        tf.cond(self.filled() > 0, lambda: self._close(indices, close), lambda: tf.constant(False))

    def _add(self, grads: Measurement, shard: list[gradients.Gradient]) -> None:
        unscale = 1 / grads.divisor
        for index, grad, ordinary in zip(grads.indices, shard, grads.ordinary, strict=True):
            total = _keras.local(self._sums[index])
            if not ordinary:
                total.assign(tf.maximum(total, grad), read_value=False)
                continue
            values = tf.cast(gradients.values_of(gradients.multiply(grad, unscale)), total.dtype)
            if gradients.is_sparse(grad):
                _keras.scatter(tf.raw_ops.ResourceScatterAdd, total, grad.indices, values)
            else:
                total.assign_add(values, read_value=False)

    def _close(self, indices: Sequence[int], close: Close) -> tf.Tensor:
        size, last = self.size, self._micro_batches() - 1
        sums = self._replicas.each(lambda: [_keras.local(self._sums[i]).value() for i in indices])
        # In Keras the schedule sees the last micro-batch's number, and the rule the update's.
        self._count.assign(last)
        with _keras.without_accumulation(self._inner):
            self._count.assign(last // size)
            applied = close(indices, sums, tf.cast(last % size + 1, tf.float32))
        self._count.assign(self._micro_batches() * size)
        self._replicas.each(self._clear)
        return applied

    def _clear(self) -> None:
        for total in map(_keras.local, self._sums):
            total.assign(tf.zeros(total.shape, total.dtype), read_value=False)

    def _constrain(self, indices: Sequence[int]) -> None:
        """Keras applies constraints after every micro-batch, the first of a run included."""
        targets = {i: self._masters.targets[i] for i in indices}
        targets = {i: target for i, target in targets.items() if target.constraint is not None}
        with self._masters.editing(dict.fromkeys(targets)):
            for target in targets.values():
                target.assign(target.constraint(target))

    def _micro_batches(self) -> tf.Tensor:
        return tf.convert_to_tensor(_keras.local(self._count))


def _unshare(total: keras.Variable) -> None:
    """Gives each replica a sum of its own, so that gradients cross the wire once a window."""
    shared = _keras.tf_variable(total)
    if shared.synchronization != tf.VariableSynchronization.ON_READ:
        unshared = unshared_variable(tf.zeros(shared.shape, shared.dtype), total.name)
        unshared.assign(shared)
        _keras.replace_storage(total, unshared)
