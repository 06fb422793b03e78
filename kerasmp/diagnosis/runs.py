"""One watched run of a model on a batch: forward, through the loss and, if asked, backward."""

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from kerasmp import _keras, formats, gradients
from kerasmp.diagnosis import statistics
from kerasmp.diagnosis.statistics import LayerStatistics
from kerasmp.diagnosis.watcher import LOSS, Event, Watcher
from kerasmp.models import calls, paths
from kerasmp.models.batches import Batch

_OUTPUT_SAMPLE = 2**16


class Case(NamedTuple):
    batch: Batch
    training: bool


@dataclasses.dataclass
class Run:
    watcher: Watcher
    outputs: list[np.ndarray]
    loss: float | None
    finite: bool  # The outputs and the loss.
    at_the_end: list[Event]  # Those that reach the outputs or the loss.
    # By layer, in the order of the backward pass, and unscaled.
    gradient_peaks: dict[str, float] = dataclasses.field(default_factory=dict)
    weight_gradient_norms: dict[str, float] = dataclasses.field(default_factory=dict)
    first_bad_gradient: str | None = None


class Runner:
    def __init__(self, model: keras.Layer, layers: paths.Layers, format: formats.Format) -> None:
        self.loss: Callable[..., tf.Tensor] | None = None
        self.operations: dict[str, keras.Operation] = dict(layers)
        for path, layer in layers.items():
            prefix = "" if path == paths.ROOT else f"{path}/"
            for node in _keras.operation_nodes(layer):
                self.operations[paths.unique(prefix + node.name, self.operations)] = node
        self._model = model
        self._layers = layers
        self._format = format

    def run(
        self,
        case: Case,
        *,
        limit: float = math.inf,
        scale: float | None = None,
        tally: dict[str, LayerStatistics] | None = None,
    ) -> Run:
        """With a `scale`, takes the gradients too. With a `tally`, adds the statistics to it."""
        x, y, sample_weight = case.batch
        watcher, backward = Watcher(self.operations, limit), _Backward(self._format, tally)
        with_gradients = scale is not None and self.loss is not None
        tape = tf.GradientTape()

        def on_output(path: str, tensor: tf.Tensor) -> tf.Tensor:
            if tally is not None:
                tally.setdefault(path, LayerStatistics()).activations.add(tensor, self._format)
            return backward.tap(path, tensor) if with_gradients else tensor

        watcher.on_output = on_output
        watcher.mark_inputs(case.batch)
        with calls.harmless(self._model), tape if with_gradients else contextlib.nullcontext():
            with calls.hooked(self.operations, watcher.on_call), _keras.watching_ops(watcher.on_op):
                outputs = calls.invoke(self._model, x, case.training)
                watcher.stack.append(LOSS)
                loss = self.loss and self.loss(x, y, outputs, sample_weight, case.training)
            scaled = formats.widen(loss) * scale if with_gradients else None

        ends = calls.floats_in([outputs, loss])
        run = Run(
            watcher,
            [statistics.sample(tensor, _OUTPUT_SAMPLE) for tensor in calls.floats_in(outputs)],
            None if loss is None else float(tf.reduce_sum(formats.widen(loss))),
            all(math.isfinite(statistics.peak(tensor)) for tensor in ends),
            watcher.events_of(ends),
        )
        if with_gradients and run.finite and scale is not None:
            backward.finish(run, tape, scaled, scale, self._layers)
        return run


class _Backward:
    """Notes each gradient as it passes, so that none outlives its use."""

    def __init__(self, format: formats.Format, tally: dict[str, LayerStatistics] | None) -> None:
        self._format = format
        self._tally = tally
        self._passed: list[tuple[tuple[str, int], float]] = []
        self._taps: dict[str, int] = defaultdict(int)

    def tap(self, path: str, tensor: tf.Tensor) -> tf.Tensor:
        key = path, self._taps[path]
        self._taps[path] += 1

        def note(grad: Any) -> Any:
            values = gradients.values_of(grad)
            self._passed.append((key, statistics.peak(values)))
            if self._tally is not None:
                self._tally[path].gradients.add(values, self._format)
            return grad

        tapped = _keras.with_gradient_hook(tensor, note)
        # Cross-entropy reads the logits, so a softmax's own output gets no gradient.
        if (logits := _keras.logits_of(tensor)) is not None:
            _keras.attach_logits(tapped, _keras.with_gradient_hook(logits, note))
        return tapped

    def finish(
        self, run: Run, tape: tf.GradientTape, loss: tf.Tensor, scale: float, layers: paths.Layers
    ) -> None:
        weights = {
            path: [_keras.local(w) for w in _keras.own_weights(layer) if w.trainable]
            for path, layer in layers.items()
        }
        grads = tape.gradient(loss, weights)
        of_weights = {}
        for path, own in grads.items():
            if values := [gradients.summed_rows(grad) for grad in own if grad is not None]:
                of_weights[path] = float(np.max([statistics.peak(value) for value in values]))
                norms = gradients.norms(values, tf.constant(scale, tf.float32))
                run.weight_gradient_norms[path] = float(gradients.global_norm(norms))

        # A bad gradient at a layer's output was made by the layer that the pass left just before.
        suspects, before = [], LOSS
        for (path, _), size in self._passed:
            suspects += [(before, size), (path, of_weights.get(path, 0.0))]
            worst = np.max([size, of_weights.get(path, 0.0)]) / scale
            run.gradient_peaks[path] = float(np.max([run.gradient_peaks.get(path, 0.0), worst]))
            before = path
        suspects += list(of_weights.items())
        if not all(map(math.isfinite, of_weights.values())):
            run.first_bad_gradient = next(p for p, size in suspects if not math.isfinite(size))
