"""One watched run of a model on a batch: forward, through the loss and, if asked, backward."""

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasmp._internal import formats, keras_private
from kerasmp.backend import backend
from kerasmp.backend.interface import Tensor
from kerasmp.conversion import calls, layer_paths
from kerasmp.conversion.batches import Batch
from kerasmp.diagnosis import statistics
from kerasmp.diagnosis.statistics import LayerStatistics
from kerasmp.diagnosis.watcher import LOSS, Event, Watcher
from kerasmp.step import gradients
from kerasmp.step.forms import Branching

_OUTPUT_SAMPLE = 2**16


class Case(NamedTuple):
    """A batch, and the mode in which the model is called on it."""

    batch: Batch
    training: bool


@dataclasses.dataclass
class Run:
    """What is kept of one run."""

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
    """Runs a model under whatever policies its layers have at that moment."""

    def __init__(
        self, model: keras.Layer, layers: layer_paths.Layers, format: formats.Format
    ) -> None:
        self.loss: Callable[..., Tensor] | None = None
        self.operations: dict[str, keras.Operation] = dict(layers)
        for path, layer in layers.items():
            prefix = "" if path == layer_paths.ROOT else f"{path}/"
            for node in keras_private.operation_nodes(layer):
                self.operations[layer_paths.unique(prefix + node.name, self.operations)] = node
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
        tape = backend.inspector().gradient_tape()

        def on_output(path: str, tensor: Tensor) -> Tensor:
            if tally is not None:
                tally.setdefault(path, LayerStatistics()).activations.add(tensor, self._format)
            return backward.tap(path, tensor) if with_gradients else tensor

        watcher.on_output = on_output
        watcher.mark_inputs(case.batch)
        with (
            backend.inspector().harmless(self._model),
            tape if with_gradients else contextlib.nullcontext(),
        ):
            with (
                calls.hooked(self.operations, watcher.on_call),
                backend.inspector().watching_ops(watcher.on_op),
            ):
                outputs = keras_private.call(self._model, x, case.training)
                watcher.stack.append(LOSS)
                loss = self.loss and self.loss(x, y, outputs, sample_weight, case.training)
            scaled = formats.to_float32(loss) * scale if with_gradients else None

        ends = calls.floats_in([outputs, loss])
        run = Run(
            watcher,
            [statistics.sample(tensor, _OUTPUT_SAMPLE) for tensor in calls.floats_in(outputs)],
            None if loss is None else float(keras.ops.sum(formats.to_float32(loss))),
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

    def tap(self, path: str, tensor: Tensor) -> Tensor:
        key = path, self._taps[path]
        self._taps[path] += 1

        def note(grad: Any) -> Any:
            values = backend.values_of(grad)
            self._passed.append((key, statistics.peak(values)))
            if self._tally is not None:
                self._tally[path].gradients.add(values, self._format)
            return grad

        tapped = backend.inspector().with_gradient_hook(tensor, note)
        # Cross-entropy reads the logits, so a softmax's own output gets no gradient.
        if (logits := keras_private.logits_of(tensor)) is not None:
            keras_private.attach_logits(
                tapped, backend.inspector().with_gradient_hook(logits, note)
            )
        return tapped

    def finish(
        self, run: Run, tape: Any, loss: Tensor, scale: float, layers: layer_paths.Layers
    ) -> None:
        weights = {
            path: [
                backend.inspector().differentiable(w)
                for w in keras_private.own_weights(layer)
                if w.trainable
            ]
            for path, layer in layers.items()
        }
        grads = tape.gradient(loss, weights)
        of_weights = {}
        for path, own in grads.items():
            if values := [backend.summed_rows(grad) for grad in own if grad is not None]:
                of_weights[path] = float(np.max([statistics.peak(value) for value in values]))
                norms = gradients.norms(list(map(formats.to_float32, values)), scale, Branching())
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
