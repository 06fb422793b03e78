"""Takes one optimizer step, by calling the modules for its parts in order."""

from collections.abc import Sequence
from typing import NamedTuple, final

from keras import ops
from keras.optimizers import Optimizer

from kerasmp._keras.variables import path_of
from kerasmp.backend import Gate, Tensor, backend
from kerasmp.backend.replicas import Shards
from kerasmp.scalers.base import ScalerVariables, Stats
from kerasmp.step import forms, gradients
from kerasmp.step.accumulation import GradientAccumulator
from kerasmp.step.ema import MovingAverage
from kerasmp.step.gradient_checks import CheckedGradients, GradientChecker
from kerasmp.step.master_weights import MasterWeights
from kerasmp.step.pending import PendingLoss
from kerasmp.step.spikes import SpikeFilter
from kerasmp.step.step_log import SPIKE, Latest, Row, StepLog
from kerasmp.step.update.updater import Updater


class Options(NamedTuple):
    """Holds the options that `wrap` was given."""

    on_nonfinite: str
    ema_warmup: bool
    jit_compile: bool | str
    skip_spikes: float | None
    master_weights: bool
    guard: bool


@final
class Step:
    """Takes a step, once for all replicas. `indices` say which variables the gradients are for."""

    def __init__(
        self,
        inner: Optimizer,
        masters: MasterWeights,
        scaler: ScalerVariables,
        pending: PendingLoss,
        log: StepLog,
        options: Options,
    ) -> None:
        on_nonfinite, ema_warmup, jit_compile, skip_spikes, *_ = options
        replicas = log.replicas
        form = forms.for_device_of(scaler.state["scale"])
        self._replicas = replicas
        self._form = form
        self.masters = masters
        self.average = MovingAverage(inner, masters, replicas, form, warmup=ema_warmup)
        self._accumulator = GradientAccumulator(
            inner, scaler.window, replicas, form, self._apply_sums
        )
        self.updater = Updater(inner, masters, replicas, jit_compile)
        self._checker = GradientChecker(masters, replicas, form, on_nonfinite, jit_compile)
        self._spikes = SpikeFilter(skip_spikes, scaler.spikes) if skip_spikes else None
        self._jit_compile = jit_compile
        self._scaler = scaler
        self._pending = pending
        self._log = log
        log.build([path_of(variable) for variable in masters.variables])

    def run(self, indices: Sequence[int], grads: Shards, scaled: bool) -> None:
        """Takes one step: checks the gradients, applies or accumulates them, and writes the log."""
        scaler = self._scaler.scaler
        given = self._pending.take()
        number = scaler.steps
        scale = scaler.scale
        position = self._accumulator.filled()
        divisor = (
            backend.where(given.is_unscaled, 1.0, scale) if scaled else ops.ones((), "float32")
        )

        if self._accumulator.size == 1:
            raw = self._checker.check(indices, self._replicas.sum(grads), divisor, summed=True)
            checked = self._checker.repair(raw, scale)
            applied = self._apply_if_finite(checked)
        else:
            raw = self._checker.check(indices, grads, divisor, summed=False)
            checked = self._checker.repair(raw, scale)
            applied = self._accumulate_if_finite(checked, self._pending.take_count())
        spike = None
        if self._spikes:
            spike = checked.finite & ~applied & self._spikes.last_was_spike()

        stats = Stats(raw.finite, lambda: self._checker.max_abs(raw))
        self._scaler.advance(stats, bad_loss=given.bad_loss, applied=applied, spike=spike)
        if self._log.wants_param_norm:
            self._log.record("param_norm", self._param_norm(), for_last_step=False)
        norm = scaler.grad_norm
        skipped = ~applied
        if spike is not None:
            skipped = backend.where(spike, SPIKE, ops.cast(skipped, "float32"))
        self._log.write(
            Row(number, given.loss, scale, norm, skipped, position),
            Latest(scaler.scale, norm, scaler.skipped_steps, given.bad_loss),
            indices,
            raw.norms,
        )

    def flush(self) -> None:
        if self._accumulator.size > 1:
            is_open = self._accumulator.filled() > 0
            self._accumulator.close_if(is_open, None, is_open)

    def _apply_if_finite(self, grads: CheckedGradients) -> Tensor:
        def apply(only_if: Gate) -> None:
            norm = grads.global_norm()
            rows = self.updater.rows_touched(grads)
            with self.masters.editing(rows, only_if), self.average.following(only_if):
                self.updater(grads, norm, only_if)
            forms.write(self._scaler.counters["grad_norm"], norm, only_if)

        is_due = grads.finite
        if self._spikes:
            is_spike = self._spikes.judge(grads.global_norm(), grads.finite)
            forms.write(self._scaler.counters["grad_norm"], grads.global_norm(), is_spike)
            is_due = is_due & ~is_spike
        # Clipping by a NaN norm would turn every gradient into NaN, so the check comes first.
        self._form.when(is_due, apply)
        return is_due

    def _accumulate_if_finite(self, grads: CheckedGradients, count: Tensor) -> Tensor:
        """Adds a micro-batch to the window.

        A bad one is dropped, and the window waits for another.
        """
        self._form.when(grads.finite, lambda only_if: self._accumulator.add(grads, count, only_if))
        is_full = grads.finite & (self._accumulator.filled() == 0)

        def constrain(only_if: Gate) -> None:
            with self.masters.editing(dict.fromkeys(constrained), only_if):
                self.updater.constrain(constrained, only_if)

        # Keras applies constraints after every micro-batch, even before the first update.
        constrained = self.updater.constrained(grads.indices)
        if constrained:
            self._form.when(grads.finite & ~is_full, constrain)
        return self._accumulator.close_if(is_full, grads.indices, grads.finite)

    def _apply_sums(self, indices: Sequence[int], sums: Shards, count: Tensor) -> Tensor:
        summed = self._replicas.sum(sums)
        return self._apply_if_finite(self._checker.check(indices, summed, count, summed=True))

    def _param_norm(self) -> Tensor:
        weights = list(map(backend.read, self.masters.variables))
        return gradients.global_norm(gradients.norms(weights, 1.0, self._form, self._jit_compile))
