"""Reads a step's gradients once, for their norms and for whether they are finite."""

import dataclasses
import functools
from collections.abc import Sequence

import tensorflow as tf

from kerasmp import formats, gradients
from kerasmp.replicas import Replicas, Shards, total
from kerasmp.step.masters import Masters


@dataclasses.dataclass(frozen=True)
class Measurement:
    """Gradients, still to be divided by `divisor`, and what is known of them after that."""

    indices: Sequence[int]
    shards: Shards
    divisor: tf.Tensor
    summed: bool  # Each replica holds the sum over all of them, not its own part.
    ordinary: Sequence[bool]  # False for float8 statistics, which travel as gradients.
    norms: tf.Tensor
    finite: tf.Tensor
    replicas: Replicas

    @functools.cached_property
    def global_norm(self) -> tf.Tensor:
        return gradients.global_norm(tf.where(self.ordinary, self.norms, 0.0))

    def max_abs(self) -> tf.Tensor:
        def largest(shard: list[gradients.Gradient]) -> tf.Tensor:
            return gradients.max_abs([g for g, o in zip(shard, self.ordinary, strict=True) if o])

        if self.summed:
            return largest(self.shards[0]) / self.divisor
        # The sum of the replicas' maxima bounds the maximum of their sum.
        return total(self.replicas, self.replicas.each(largest, self.shards)) / self.divisor


class Meter:
    def __init__(self, masters: Masters, replicas: Replicas, on_nonfinite: str) -> None:
        self._masters = masters
        self._replicas = replicas
        self._repair = gradients.REPAIRS[on_nonfinite]

    def measure(
        self, indices: Sequence[int], shards: Shards, divisor: tf.Tensor, *, summed: bool
    ) -> Measurement:
        norms = self._norms(shards, divisor, summed)
        ordinary = [not self._masters.overwritten[index] for index in indices]
        finite = gradients.all_finite(norms)
        return Measurement(
            indices, shards, divisor, summed, ordinary, norms, finite, self._replicas
        )

    def repair(self, raw: Measurement, scale: tf.Tensor) -> Measurement:
        """What `on_nonfinite` makes of the gradients. Finite ones pass unchanged."""
        repair = self._repair
        if repair is None:
            return raw
        limit = formats.FLOAT16.largest * raw.divisor / scale
        values = [[gradients.values_of(grad) for grad in shard] for shard in raw.shards]

        def as_gradients(values: Shards) -> Shards:
            pairs = zip(raw.shards, values, strict=True)
            return [list(map(gradients.with_values, *pair)) for pair in pairs]

        def repaired() -> tuple[Shards, tf.Tensor]:
            new = self._replicas.each(lambda shard: [repair(v, limit) for v in shard], values)
            return new, self._norms(as_gradients(new), raw.divisor, raw.summed)

        values, norms = tf.cond(raw.finite, lambda: (values, raw.norms), repaired)
        finite = gradients.all_finite(norms)
        return dataclasses.replace(raw, shards=as_gradients(values), norms=norms, finite=finite)

    def _norms(self, shards: Shards, divisor: tf.Tensor, summed: bool) -> tf.Tensor:
        if summed:
            return gradients.norms(shards[0], divisor)
        own = self._replicas.each(lambda shard: gradients.norms(shard, divisor), shards)
        return total(self._replicas, own)
