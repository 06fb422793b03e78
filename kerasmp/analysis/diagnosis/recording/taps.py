"""Collects statistics of each layer's output in a watched run, and notes its gradient."""

import weakref
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from kerasmp._internal import formats
from kerasmp._keras.layers import attach_logits, logits_of
from kerasmp.analysis.diagnosis.recording import statistics
from kerasmp.analysis.diagnosis.recording.range_watcher import LOSS, SAMPLE
from kerasmp.analysis.diagnosis.recording.statistics import LayerStatistics
from kerasmp.backend import Tensor, backend, inspector, structures
from kerasmp.sandbox.stand_ins import StandIns


class LayerGradient(NamedTuple):
    """Sums up an unscaled gradient as it passed one layer's output."""

    path: str
    peak: float
    sample: np.ndarray
    # This is False for an inner gradient, such as that of a gradient penalty, and in a step that
    # never calls `scale_loss`.
    is_scaled: bool


class LayerTaps:
    """Notes each gradient at the moment that it passes, so that no gradient has to be kept.

    Args:
        format: The format of the policy.
        stand_ins: The optimizers' stand-ins in a training step, or None in a forward pass.
        layer_statistics: A dict that collects each layer's statistics, or None.
        training_off: Whether to call every layer as in inference, whatever the step asks for.
    """

    def __init__(
        self,
        format: formats.Format,
        stand_ins: StandIns | None = None,
        layer_statistics: dict[str, LayerStatistics] | None = None,
        training_off: bool = False,
    ) -> None:
        # The gradients are in the order in which the backward passes reach them.
        self.layer_gradients: dict[tuple[str, int], LayerGradient] = {}
        self._format = format
        self._stand_ins = stand_ins
        self._layer_statistics = layer_statistics
        self._training_off = training_off
        self._counts: Counter[str] = Counter()
        self._in_backward_of: str | None = None

    def owner_outside_layers(self) -> str | None:
        if self._stand_ins and self._stand_ins.scale_now is not None:
            # A scaled gradient that overflows is the scaler's business, and not a fault.
            return None
        return self._in_backward_of or LOSS

    def on_arguments(self, path: str, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self._in_backward_of = None
        if self._training_off and kwargs.get("training"):
            kwargs = kwargs | {"training": False}
        return args, kwargs

    def on_output(self, path: str, tensor: Tensor) -> Tensor:
        """Adds a layer's output to its statistics, and returns it with a hook on its gradient."""
        if self._layer_statistics is not None:
            self._layer_statistics.setdefault(path, LayerStatistics()).activations.add(
                tensor, self._format
            )
        if self._stand_ins is None:
            return tensor
        # The reference is weak because the garbage collector cannot see the hooks in PyTorch's
        # graph. Through this object, a hook would keep the model and the graph itself alive.
        note = weakref.WeakMethod(self._note)

        def hook(grad: Any) -> None:
            method = note()
            if method:
                method(path, grad)

        tapped = inspector.with_gradient_hook(tensor, hook)
        # Cross-entropy reads the logits, so a softmax's own output gets no gradient.
        logits = logits_of(tensor)
        if logits is not None:
            attach_logits(tapped, inspector.with_gradient_hook(logits, hook))
        return tapped

    def _note(self, path: str, grad: Any) -> None:
        values = backend.values_of(grad)
        if self._stand_ins is None or not (
            structures.is_float(values) and inspector.has_values(values)
        ):
            return
        self._in_backward_of = path
        scale = self._stand_ins.scale_now
        peak = statistics.peak(values)
        sample = statistics.sample(values, SAMPLE)
        self.layer_gradients[path, self._counts[path]] = LayerGradient(
            path, peak / (scale or 1), sample / (scale or 1), scale is not None
        )
        self._counts[path] += 1
        if self._layer_statistics is not None:
            self._layer_statistics[path].gradients.add(values, self._format)
