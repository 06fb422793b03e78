"""A training step that undoes what a bad batch wrote into statistics and metrics.

It works in the graph: the host sees neither the steps inside one execution nor each replica's own
copy of a variable.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from kerasmp import _keras, formats, gradients
from kerasmp.models import calls, paths
from kerasmp.scalers.journal import Journal


def train_function(model: keras.Model, journals: Sequence[Journal]) -> Callable[..., Any]:
    """A guarded twin of `model.train_function`. The model itself is left as it is."""
    train_step = model.train_step

    def guarded_step(data: Any) -> Any:
        return _guarded(model, train_step, journals, data)

    with _keras.patched(model, train_step=guarded_step, train_function=None):
        model.make_train_function(force=True)
        function = model.train_function

    def call(iterator: Any) -> Any:
        # A model's own `make_train_function` may look `train_step` up only when it is traced.
        with _keras.patched(model, train_step=guarded_step):
            return function(iterator)

    return call


@tf.autograph.experimental.do_not_convert
def _guarded(
    model: keras.Model, train_step: Callable[..., Any], journals: Sequence[Journal], data: Any
) -> Any:
    if not (tf.executing_eagerly() or tf.distribute.has_strategy()):
        # Metrics and unbuilt layers get their variables while the step is traced, and these must
        # be read before it runs. Under a strategy, `fit` has built them already.
        run = tf.function(functools.partial(train_step, data)).get_concrete_function()
    else:
        run = functools.partial(train_step, data)
        if not model.built:
            with contextlib.suppress(NotImplementedError), calls.harmless(model):
                calls.invoke(model, keras.utils.unpack_x_y_sample_weight(data)[0], training=False)
    before = {id(v): _keras.local(v).read_value() for v in _watched(model)}
    logs = run()

    bad = [journal.last_loss_was_bad() for journal in journals]
    changes = []
    for variable in _watched(model):
        storage = _keras.local(variable)
        # In an eager first step, a metric has only just got its variables.
        old = before[id(variable)] if id(variable) in before else tf.zeros_like(storage)
        new = storage.read_value()
        changes.append((storage, old, new))
        if formats.is_float(storage.dtype):
            bad.append(~gradients.all_finite(tf.where(tf.math.is_finite(old), new, 0)))
    votes = tf.cast(tf.reduce_any(bad), tf.float32)
    undo = tf.distribute.get_replica_context().all_reduce("SUM", votes) > 0
    for storage, old, new in changes:
        storage.assign(tf.where(undo, old, new), read_value=False)
    return _with_current_metrics(model, logs, undo)


def _watched(model: keras.Model) -> list[keras.Variable]:
    statistics = [v for layer in paths.of(model).values() for v in paths.statistics_of(layer)]
    return [*statistics, *model.metrics_variables]


def _with_current_metrics(model: keras.Model, logs: Any, undone: tf.Tensor) -> Any:
    if not isinstance(logs, dict):
        return logs
    logs = dict(logs)
    for metric in model.metrics:
        if getattr(metric, "built", True):
            result = metric.result()
            for key, value in (
                result if isinstance(result, dict) else {metric.name: result}
            ).items():
                if tf.is_tensor(logs.get(key)):
                    logs[key] = tf.where(undone, tf.cast(value, logs[key].dtype), logs[key])
    return logs
