"""One step, in order. Each line calls the module that owns the job."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from kerasmp.replicas import Replicas, Shards
from kerasmp.step.accumulator import Window
from kerasmp.step.ema import Averages
from kerasmp.step.ledger import Ledger
from kerasmp.step.masters import Masters
from kerasmp.step.measurement import Measurement, Meter
from kerasmp.step.update import InnerUpdate


class Step:
    """Runs once for all replicas. `indices` say which variables the gradients belong to."""

    def __init__(
        self,
        inner: keras.optimizers.Optimizer,
        variables: Sequence[Any],
        ledger: Ledger,
        replicas: Replicas,
        *,
        on_nonfinite: str,
        ema_warmup: bool,
    ) -> None:
        self.masters = Masters.build(inner, variables, replicas)
        self.averages = Averages(inner, self.masters, replicas, warmup=ema_warmup)
        self._window = Window(inner, self.masters, replicas)
        self._update_inner = InnerUpdate(inner, self.masters, replicas)
        self._meter = Meter(self.masters, replicas, on_nonfinite)
        self._ledger = ledger
        self._replicas = replicas
        ledger.build(self.masters)

    def run(self, indices: Sequence[int], grads: Shards, scaled: bool) -> None:
        entry = self._ledger.open(scaled)
        position = self._window.filled()
        if self._window.size == 1:
            grads = self._replicas.sum(grads)
        raw = self._meter.measure(indices, grads, entry.divisor, summed=self._window.size == 1)
        usable = self._meter.repair(raw, entry.scale)
        if self._window.size == 1:
            applied = self._apply_if_finite(usable)
        else:
            applied = self._window.add_if_finite(usable, when_full=self._close_window)
        self._ledger.close(entry, raw, applied=applied, position=position)

    def flush(self) -> None:
        if self._window.size > 1:
            self._window.end_early(self._close_window)

    def _close_window(self, indices: Sequence[int], sums: Shards, count: tf.Tensor) -> tf.Tensor:
        sums = self._replicas.sum(sums)
        return self._apply_if_finite(self._meter.measure(indices, sums, count, summed=True))

    def _apply_if_finite(self, grads: Measurement) -> tf.Tensor:
        def apply() -> None:
            with self.masters.editing(self._update_inner.reach(grads)), self.averages.following():
                self._update_inner(grads)
            self._ledger.note_norm(grads.global_norm)

        # Clipping by a NaN norm would turn every gradient into NaN, so the check comes first.
        tf.cond(grads.finite, apply, lambda: None)
        return grads.finite
