"""One step, in order. Each line calls the module that owns the job."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from kerasmp.graphs import Map, one_by_one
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

    def run(self, indices: Sequence[int], grads: Shards, scaled: bool, map_rows: Map) -> None:
        entry, position = self._ledger.open(scaled), self._window.filled()
        if self._window.size == 1:
            raw = self._meter.measure(
                indices, self._replicas.sum(grads), entry.divisor, summed=True
            )
            applied = self._apply_if_finite(self._meter.repair(raw, entry.scale), map_rows)
        else:
            raw = self._meter.measure(indices, grads, entry.divisor, summed=False)
            when_full = functools.partial(self._close_window, map_rows)
            applied = self._window.add_if_finite(self._meter.repair(raw, entry.scale), when_full)
        self._ledger.close(entry, raw, applied=applied, position=position)

    def flush(self) -> None:
        if self._window.size > 1:
            self._window.end_early(functools.partial(self._close_window, one_by_one))

    def _close_window(
        self, map_rows: Map, indices: Sequence[int], sums: Shards, count: tf.Tensor
    ) -> tf.Tensor:
        average = self._meter.measure(indices, self._replicas.sum(sums), count, summed=True)
        return self._apply_if_finite(average, map_rows)

    def _apply_if_finite(self, grads: Measurement, map_rows: Map) -> tf.Tensor:
        def apply() -> None:
            with self.masters.editing(self._update_inner.reach(grads)), self.averages.following():
                self._update_inner(grads, map_rows)
            self._ledger.note_norm(grads.global_norm)

        # Clipping by a NaN norm would turn every gradient into NaN, so the check comes first.
        tf.cond(grads.finite, apply, lambda: None)
        return grads.finite
