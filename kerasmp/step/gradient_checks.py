"""Reads a step's gradients once, for their norms and for whether they are finite."""

import dataclasses
from collections.abc import Sequence
from typing import final

from kerasmp._internal import formats
from kerasmp.backend import Gradient, Tensor, backend
from kerasmp.backend.replicas import Replicas, Shards
from kerasmp.step import gradients
from kerasmp.step.forms import Form
from kerasmp.step.master_weights import MasterWeights


@final
@dataclasses.dataclass(frozen=True)
class CheckedGradients:
    """Holds a step's gradients, and what is known about them once they are divided by `divisor`.

    Attributes:
        indices: The indices of the gradients' variables.
        shards: The gradients of each replica. They are not divided yet.
        divisor: The loss scale, or the weight of an accumulation window.
        summed: Whether each replica holds the sum over all replicas, and not its own part.
        ordinary: For each gradient, False if it is really a float8 layer's statistic.
        norms: The norm of each unscaled gradient.
        finite: Whether all gradients are finite.
    """

    indices: Sequence[int]
    shards: Shards
    divisor: Tensor
    summed: bool
    ordinary: Sequence[bool]
    norms: Tensor
    finite: Tensor

    def global_norm(self) -> Tensor:
        if all(self.ordinary):
            return gradients.global_norm(self.norms)
        return gradients.global_norm(
            backend.where(backend.vector(self.ordinary) > 0, self.norms, 0.0)
        )


@final
class GradientChecker:
    """Measures gradients so that all replicas come to the same verdict, and repairs them."""

    def __init__(
        self,
        masters: MasterWeights,
        replicas: Replicas,
        form: Form,
        on_nonfinite: str,
        jit_compile: bool | str,
    ) -> None:
        self._ordinary = [not overwritten for overwritten in masters.overwritten]
        self._replicas = replicas
        self._form = form
        self._jit_compile = jit_compile
        self._repair = gradients.REPAIRS[on_nonfinite]

    def check(
        self, indices: Sequence[int], shards: Shards, divisor: Tensor, *, summed: bool
    ) -> CheckedGradients:
        norms = self._norms(shards, divisor, summed)
        ordinary = [self._ordinary[index] for index in indices]
        finite = gradients.all_finite(norms)
        return CheckedGradients(indices, shards, divisor, summed, ordinary, norms, finite)

    def repair(self, raw: CheckedGradients, scale: Tensor) -> CheckedGradients:
        """Returns the gradients as `on_nonfinite` repairs them. Finite gradients are unchanged."""
        repair = self._repair
        if repair is None:
            return raw
        limit = formats.FLOAT16.largest * raw.divisor / scale
        values = [[backend.values_of(grad) for grad in shard] for shard in raw.shards]

        def as_gradients(values: Shards) -> Shards:
            pairs = zip(raw.shards, values, strict=True)
            return [list(map(backend.with_values, *pair)) for pair in pairs]

        def repaired() -> tuple[Shards, Tensor]:
            new = self._replicas.each(lambda shard: [repair(v, limit) for v in shard], values)
            return new, self._norms(as_gradients(new), raw.divisor, raw.summed)

        values, norms = self._form.unless(raw.finite, (values, raw.norms), repaired)
        finite = gradients.all_finite(norms)
        return dataclasses.replace(raw, shards=as_gradients(values), norms=norms, finite=finite)

    def max_abs(self, grads: CheckedGradients) -> Tensor:
        def largest(shard: list[Gradient]) -> Tensor:
            return gradients.max_abs([g for g, o in zip(shard, grads.ordinary, strict=True) if o])

        if grads.summed:
            found = largest(grads.shards[0])
        else:
            # The sum of the replicas' maxima is an upper bound for the maximum of their sum.
            found = self._replicas.total(self._replicas.each(largest, grads.shards))
        return self._replicas.mean_over_processes(found / grads.divisor)

    def _norms(self, shards: Shards, divisor: Tensor, summed: bool) -> Tensor:
        def measure(shard: list[Gradient]) -> Tensor:
            return gradients.norms(shard, divisor, self._form, self._jit_compile)

        replicas = self._replicas
        norms = measure(shards[0]) if summed else replicas.total(replicas.each(measure, shards))
        return replicas.mean_over_processes(norms)
