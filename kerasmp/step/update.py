"""Unscales and clips with one multiplier, and has the inner optimizer's rule applied."""

import keras
import tensorflow as tf

from kerasmp import _keras, gradients
from kerasmp.graphs import Map
from kerasmp.replicas import Replicas
from kerasmp.step import fused
from kerasmp.step.ema import parts_of
from kerasmp.step.masters import Masters, Reach
from kerasmp.step.measurement import Measurement


class InnerUpdate:
    def __init__(
        self, inner: keras.optimizers.Optimizer, masters: Masters, replicas: Replicas
    ) -> None:
        self._inner = inner
        self._masters = masters
        self._replicas = replicas

    def reach(self, grads: Measurement) -> Reach:
        """What the update may read or change. Most rules move every row for a sparse gradient."""
        if any(part.use_ema for part in parts_of(self._inner)):
            return self._masters.everything()
        return {
            index: grad.indices
            if gradients.is_sparse(grad)
            and fused.moves_only_given_rows(self._inner, self._masters.targets[index])
            else None
            for index, grad in zip(grads.indices, grads.shards[0], strict=True)
        }

    def __call__(self, grads: Measurement, map_rows: Map) -> None:
        inner = self._inner
        targets = [self._masters.targets[index] for index in grads.indices]
        we_clip = not _keras.has_own_clipping(inner)
        factors, limit = self._multipliers(grads) if we_clip else ([1 / grads.divisor], None)
        factors = factors * len(targets) if len(factors) == 1 else factors

        if fused.covers(inner, targets):
            self._replicas.each(
                lambda shard: fused.update(inner, targets, shard, factors, limit, map_rows),
                grads.shards,
            )
            _keras.micro_batches(inner).assign_add(1)
            return

        def finish(shard: list[gradients.Gradient]) -> list[gradients.Gradient]:
            triples = zip(shard, factors, grads.ordinary, strict=True)
            return [
                gradients.multiply(g, f, limit) if ordinary else g for g, f, ordinary in triples
            ]

        done = dict.fromkeys(("clipnorm", "global_clipnorm", "clipvalue") if we_clip else ())
        with _keras.patched(inner, loss_scale_factor=None, **done):
            shards = self._replicas.each(finish, grads.shards)
            self._replicas.apply(lambda ready: self._call_keras(grads, ready), shards)

    def _multipliers(self, grads: Measurement) -> tuple[list[tf.Tensor], float | None]:
        """One factor for all gradients or one for each, and the limit for their elements."""
        inner, unscale = self._inner, 1 / grads.divisor
        if inner.clipnorm and inner.clipnorm > 0:
            return tf.unstack(unscale * gradients.clip_factor(grads.norms, inner.clipnorm)), None
        if inner.global_clipnorm and inner.global_clipnorm > 0:
            return [unscale * gradients.clip_factor(grads.global_norm, inner.global_clipnorm)], None
        return [unscale], inner.clipvalue if inner.clipvalue and inner.clipvalue > 0 else None

    def _call_keras(self, grads: Measurement, ready: list[gradients.Gradient]) -> None:
        by_index = dict(zip(grads.indices, ready, strict=True))
        if parts_of(self._inner) != [self._inner]:  # A MultiOptimizer wants every variable.
            by_index = {index: by_index.get(index) for index in range(len(self._masters.targets))}
        ready, targets = list(by_index.values()), [self._masters.targets[i] for i in by_index]
        if _keras.overrides(self._inner, "apply_gradients"):
            self._inner.apply_gradients(list(zip(ready, targets, strict=True)))
        else:
            self._inner.apply(ready, targets)
