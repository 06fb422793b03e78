"""Undoes what a bad batch wrote into a model's state and its metrics.

This has to happen inside the training step. The host sees neither the single steps of one
execution, nor each replica's own copy of a variable.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, final

import keras
from keras import ops

from kerasmp._internal import formats
from kerasmp._keras.interception import has_own
from kerasmp._keras.records import attached_or_new
from kerasmp._keras.trainer import single_metrics
from kerasmp.backend import Tensor, Variable, backend, trainer
from kerasmp.optimizers.unwrapping import inner_of
from kerasmp.plan.model_optimizers import wrapped_optimizers
from kerasmp.sandbox.inventory import Inventory
from kerasmp.scalers.base import LossScaler
from kerasmp.step import forms
from kerasmp.step.master_weights import variables_of
from kerasmp.step.step_log import METRIC_FLAGS, log_of
from kerasmp.training.processes import Processes
from kerasmp.training.run import model_record


@final
class Rollback:
    """Wraps the training step, and undoes it if its batch is bad or if it made no update.

    A batch is bad if its loss is not finite, or if it spoils a layer's state. If a healthy batch
    spoils only a metric, that metric alone is restored, and is flagged in the first optimizer's
    step log. That log also gets the outcome of each step.

    With `in_fit`, an undone step returns the logs from before it. The caller of `train_on_batch`
    gets the step's own logs instead.

    Trainable weights are left to the optimizers, unless the model's own step writes them too.
    """

    def __init__(self, model: keras.Model, scalers: Sequence[LossScaler], *, in_fit: bool) -> None:
        self.model = model
        self._in_fit = in_fit
        self.scalers = scalers
        self.logs = list(map(log_of, scalers))
        self._state: list[Variable] | None = None
        # An eager step on a CPU can read a value without waiting. That is far cheaper than the ops
        # below, so it first looks whether there is anything to undo.
        is_on_cpu = isinstance(forms.for_device_of(self.logs[0].metric_flags), forms.Branching)
        self._looks_first = trainer.is_eager and is_on_cpu and self.logs[0].replicas.is_one_process

    def __call__(self, run: Callable[[], Any], data: Any) -> Any:
        """Runs the step, undoes the writes of a bad batch, and notes the outcome on the device.

        - If the loss or the layers' state is no longer finite, or if every optimizer has skipped
          its update, both the state and all metrics are undone.
        - If only one metric is no longer finite, only that metric is undone.

        If any replica finds a reason to undo something, all replicas undo it.
        """
        run = trainer.with_variables_made(self.model, run, data)
        if self._state is None:
            self._state = Inventory(self.model).forward_state()
        before = {id(v): backend.snapshot(v) for v in (*self._state, *self.model.metrics_variables)}
        counts = [(scaler.steps, scaler.skipped_steps) for scaler in self.scalers]
        number = functools.reduce(ops.maximum, [steps for steps, _ in counts])
        is_written = model_record(self.model).compilation.writes_weights
        weights = self.model.trainable_weights if is_written else []
        weights_before = {id(weight): backend.snapshot(weight) for weight in weights}
        logs = run()

        metrics = single_metrics(self.model)
        groups = [self._state, *(metric.variables for metric in metrics)]
        pairs = list(zip(self.scalers, counts, strict=True))
        skips = [scaler.skipped_steps - before for scaler, (_, before) in pairs]
        if self._looks_first and not any(skips) and self._is_all_finite(groups):
            self.logs[0].write_outcome(number, 0.0, 0.0)
            return logs
        if weights_before:
            self._take_back_weights(weights_before, counts)
        total_skips = sum(skips)
        total_steps = sum(scaler.steps - steps for scaler, (steps, _) in pairs)
        made_none = (total_skips > 0) & (total_skips == total_steps)
        # A step that was skipped as a spike has not overflowed, and leaves `consecutive_skips` at
        # 0.
        overflows = (n * s.consecutive_skips for n, s in zip(skips, self.scalers, strict=True))
        overflowed = sum(overflows) > 0
        # In an eager first step, a metric has only just got its variables, which were zeros.
        olds = [
            [before[id(v)] if id(v) in before else ops.zeros_like(v) for v in g] for g in groups
        ]
        # The first group is the layers' state. If that or the loss is spoiled, the batch is bad.
        spoiled = list(map(_is_spoiled, groups, olds))
        for log in self.logs:
            spoiled[0] = spoiled[0] | log.last_loss_was_bad()
        votes = self.logs[0].replicas.on_any(backend.vector(spoiled))
        undone = ops.unstack(votes | votes[0] | made_none, len(groups))
        for group, old, is_undone in zip(groups, olds, undone, strict=True):
            forms.take_back(group, old, ~is_undone)
        self.logs[0].write_outcome(number, votes[0], overflowed)
        self._flag(votes[1:] & ~votes[0], len(metrics))
        if not (self._in_fit and isinstance(logs, dict)):
            return logs
        for metric, old, is_undone in zip(metrics, olds[1:], undone[1:], strict=True):
            logs = _as_before(logs, metric, old, is_undone, votes[0])
        return logs

    def empty_results(self, processes: Processes) -> list[str]:
        """Returns the log keys of the metrics whose batches have all been undone."""
        flagged = self.restored_metrics()
        metrics = single_metrics(self.model)
        if not (
            flagged
            or any(int(s.skipped_steps) for s in self.scalers)
            or self.logs[0].has_bad_outcome()
        ):
            return []
        own = [
            bool(m.variables and _is_empty(list(map(backend.read, m.variables)))) for m in metrics
        ]
        found = zip(metrics, *processes.gather(own), strict=True)
        empty = [metric for metric, *are_empty in found if all(are_empty)]
        # The first metric is the loss tracker. A model's own step may not use it, so there all
        # metrics must be empty.
        judges = metrics if has_own(self.model, "train_step") else metrics[:1]
        if all(metric in empty or not metric.variables for metric in judges):
            return [key for metric in metrics for key in _results(metric)]
        return [key for metric in empty if metric.name in flagged for key in _results(metric)]

    def restored_metrics(self) -> list[str]:
        """Returns the names of the metrics that were restored alone. It waits for the device."""
        flags = backend.to_numpy(self.logs[0].metric_flags)
        metrics = single_metrics(self.model)
        return [metric.name for metric, flag in zip(metrics, flags, strict=False) if flag]

    def begin_fit(self) -> None:
        # Layers may have been frozen or unfrozen since the last `fit`.
        self._state = None
        backend.write(self.logs[0].metric_flags, ops.zeros(METRIC_FLAGS, "float32"))

    def _take_back_weights(
        self, before: dict[int, Tensor], counts: Sequence[tuple[Tensor, Tensor]]
    ) -> None:
        """Puts back the weights of each optimizer that has skipped all its updates in this step."""
        optimizers = wrapped_optimizers(self.model, walks=False)
        for optimizer, (steps, skipped) in zip(optimizers, counts, strict=True):
            inner = inner_of(optimizer)
            scaler = optimizer.scaler
            own = [v for v in variables_of(inner) if id(v) in before] if inner.built else []
            skips = scaler.skipped_steps - skipped
            made_none = (skips > 0) & (skips == scaler.steps - steps)
            forms.take_back(own, [before[id(weight)] for weight in own], ~made_none)

    def _is_all_finite(self, groups: Sequence[Sequence[Variable]]) -> bool:
        values = backend.vector([*(backend.read(v) for group in groups for v in group), 0.0])
        return math.isfinite(values.sum()) and not any(x.last_loss_was_bad() for x in self.logs)

    def _flag(self, restored: Tensor, count: int) -> None:
        padded = backend.vector([restored, ops.zeros(max(METRIC_FLAGS - count, 0), "float32")])
        flags = self.logs[0].metric_flags
        backend.write(flags, ops.maximum(backend.read(flags), padded[:METRIC_FLAGS]))


class _Rollbacks(dict[bool, Rollback]):
    """Keeps a compiled model's two rollbacks, by their `in_fit`."""


def rollback_of(model: keras.Model, *, in_fit: bool) -> Rollback:
    """Returns the same rollback while the model has the same optimizers, so it is traced once."""
    compilation = model_record(model).compilation
    kept = attached_or_new(compilation, _Rollbacks)
    scalers = [optimizer.scaler for optimizer in wrapped_optimizers(model, walks=False)]
    if in_fit not in kept or kept[in_fit].scalers != scalers:
        kept[in_fit] = Rollback(model, scalers, in_fit=in_fit)
    return kept[in_fit]


def _is_spoiled(variables: Sequence[Variable], before: Sequence[Tensor]) -> Tensor:
    """Says whether any element was finite before and no longer is.

    An element that was never finite does not count, since a running minimum starts from Inf.
    """
    pairs = [
        pair for pair in zip(variables, before, strict=True) if formats.is_float(pair[0].dtype)
    ]
    old = backend.vector([*(value for _, value in pairs), 0.0])
    new = backend.vector([*(backend.read(variable) for variable, _ in pairs), 0.0])
    return ops.any(ops.isfinite(old) & ~ops.isfinite(new))


def _is_empty(values: Sequence[Tensor]) -> Tensor:
    """Says whether a metric whose variables have these values has counted nothing."""
    vector = backend.vector([*values, 0.0])
    return ops.all((vector == 0) | ~ops.isfinite(vector))


def _results(metric: keras.Metric) -> dict[str, Any]:
    result = metric.result() if metric.variables else {}
    return result if isinstance(result, dict) else {metric.name: result}


def _as_before(
    logs: dict[str, Any],
    metric: keras.Metric,
    old: Sequence[Tensor],
    is_undone: Tensor,
    is_bad: Tensor,
) -> dict[str, Any]:
    """Returns the logs with a metric's restored result in place of that of an undone step.

    If the metric had counted nothing before, there is no such result. A bad batch then logs NaN,
    and any other batch logs its own value.
    """
    logs = dict(logs)
    is_empty = _is_empty(old)
    for key, value in _results(metric).items():
        own: Any = logs.get(key)
        # An eager step may already have converted the value to a float.
        if ops.is_tensor(own) or isinstance(own, float):
            dtype = formats.dtype_name(own.dtype) if ops.is_tensor(own) else "float32"
            if formats.is_float(dtype):
                own = backend.where(is_bad, math.nan, ops.cast(own, dtype))
            logs[key] = backend.where(is_undone & ~is_empty, ops.cast(value, dtype), own)
    return logs
