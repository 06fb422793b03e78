"""Undoes what a bad batch wrote into a model's state and its metrics.

It works inside the training step: the host sees neither the steps within one execution nor each
replica's own copy of a variable.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, final

import keras
from keras import ops

from kerasmp._internal import formats
from kerasmp._keras.records import attach, attached
from kerasmp._keras.trainer import single_metrics
from kerasmp.backend import Tensor, Variable, backend, trainer
from kerasmp.plan.model_optimizers import wrapped_optimizers
from kerasmp.sandbox.inventory import Inventory
from kerasmp.scalers.base import LossScaler
from kerasmp.step import forms
from kerasmp.step.step_log import METRIC_FLAGS, log_of
from kerasmp.training.run import model_record


@final
class Rollback:
    """A `StepWrapper`. A batch is bad if its loss is not finite, or if it spoils a layer's state.

    A metric that a healthy batch spoils is put back alone, and flagged in the first log, which also
    gets each step's outcome. With `restores_logs`, a bad batch's logs are those from before it.
    """

    def __init__(
        self, model: keras.Model, scalers: Sequence[LossScaler], *, restores_logs: bool
    ) -> None:
        self.model = model
        self._restores_logs = restores_logs
        self.scalers = scalers
        self.logs = list(map(log_of, scalers))
        self._state: list[Variable] | None = None
        # On a CPU, to read a value costs no wait, and far less than the ops that it saves.
        is_on_cpu = isinstance(forms.for_device_of(self.logs[0].metric_flags), forms.Branching)
        self._looks_first = trainer.is_eager and is_on_cpu and self.logs[0].replicas.is_one_process

    def __call__(self, run: Callable[[], Any], data: Any) -> Any:
        run = trainer.with_variables_made(self.model, run, data)
        if self._state is None:
            self._state = Inventory(self.model).forward_state()
        before = {id(v): backend.snapshot(v) for v in (*self._state, *self.model.metrics_variables)}
        number = functools.reduce(ops.maximum, [scaler.steps for scaler in self.scalers])
        logs = run()

        metrics = single_metrics(self.model)
        groups = [self._state, *(metric.variables for metric in metrics)]
        is_skipped = sum(scaler.consecutive_skips for scaler in self.scalers) > 0
        if self._looks_first and self._is_all_finite(groups):
            self.logs[0].write_outcome(number, 0.0, is_skipped)
            return logs
        # In an eager first step, a metric has only just got its variables.
        olds = [
            [before[id(v)] if id(v) in before else ops.zeros_like(v) for v in g] for g in groups
        ]
        spoiled = list(map(_is_spoiled, groups, olds))
        for log in self.logs:
            spoiled[0] = spoiled[0] | log.last_loss_was_bad()
        votes = self.logs[0].replicas.on_any(backend.vector(spoiled))
        undone = ops.unstack(votes | votes[0], len(groups))
        for group, old, is_undone in zip(groups, olds, undone, strict=True):
            forms.take_back(group, old, ~is_undone)
        self.logs[0].write_outcome(number, votes[0], is_skipped)
        self._flag(votes[1:] & ~votes[0], len(metrics))
        return _with_current_results(logs, metrics, undone[1:]) if self._restores_logs else logs

    def restored_metrics(self) -> list[str]:
        """The names of the flagged metrics. It waits for the device."""
        flags = backend.to_numpy(self.logs[0].metric_flags)
        metrics = single_metrics(self.model)
        return [metric.name for metric, flag in zip(metrics, flags, strict=False) if flag]

    def begin_fit(self) -> None:
        self._state = None  # Layers may have been frozen or thawed since the last.
        backend.write(self.logs[0].metric_flags, ops.zeros(METRIC_FLAGS, "float32"))

    def _is_all_finite(self, groups: Sequence[Sequence[Variable]]) -> bool:
        values = backend.vector([*(backend.read(v) for group in groups for v in group), 0.0])
        return math.isfinite(values.sum()) and not any(x.last_loss_was_bad() for x in self.logs)

    def _flag(self, restored: Tensor, count: int) -> None:
        padded = backend.vector([restored, ops.zeros(max(METRIC_FLAGS - count, 0), "float32")])
        flags = self.logs[0].metric_flags
        backend.write(flags, ops.maximum(backend.read(flags), padded[:METRIC_FLAGS]))


class _Rollbacks(dict[bool, Rollback]):
    """A compiled model's, by `restores_logs`."""


def rollback_of(model: keras.Model, *, restores_logs: bool) -> Rollback:
    """The same one while the model has the same optimizers, so that its step is traced once."""
    compilation = model_record(model).compilation
    kept = attached(compilation, _Rollbacks) or attach(compilation, _Rollbacks())
    scalers = [optimizer.scaler for optimizer in wrapped_optimizers(model)]
    if restores_logs not in kept or kept[restores_logs].scalers != scalers:
        kept[restores_logs] = Rollback(model, scalers, restores_logs=restores_logs)
    return kept[restores_logs]


def _is_spoiled(variables: Sequence[Variable], before: Sequence[Tensor]) -> Tensor:
    """Whether any element was finite and no longer is. A running minimum starts from Inf."""
    pairs = [
        pair for pair in zip(variables, before, strict=True) if formats.is_float(pair[0].dtype)
    ]
    old = backend.vector([*(value for _, value in pairs), 0.0])
    new = backend.vector([*(backend.read(variable) for variable, _ in pairs), 0.0])
    return ops.any(ops.isfinite(old) & ~ops.isfinite(new))


def _with_current_results(
    logs: Any, metrics: Sequence[keras.Metric], undone: Sequence[Tensor]
) -> Any:
    if not isinstance(logs, dict):
        return logs
    logs = dict(logs)
    for metric, is_undone in zip(metrics, undone, strict=True):
        result = metric.result() if metric.variables else {}
        for key, value in (result if isinstance(result, dict) else {metric.name: result}).items():
            old = logs.get(key)
            if ops.is_tensor(old) or isinstance(old, float):  # An eager step may have read it.
                dtype = formats.dtype_name(old.dtype) if ops.is_tensor(old) else "float32"
                logs[key] = backend.where(is_undone, ops.cast(value, dtype), old)
    return logs
