"""Finds the updates of 16-bit weights that are lost to rounding."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasmp._internal import validation
from kerasmp._keras import layer_tree
from kerasmp._keras.layers import own_parameters, own_weights
from kerasmp.analysis.diagnosis.findings import Finding
from kerasmp.analysis.diagnosis.recording.runs import WeightGradient
from kerasmp.backend import Variable, backend, inspector
from kerasmp.optimizers.loss_scale_optimizer import LossScaleOptimizer
from kerasmp.optimizers.unwrapping import inner_of
from kerasmp.plan import model_optimizers, weight_storage

_SAMPLE = 2**16
_NOTICEABLE = 0.1
_MOST = 0.5


class LostUpdates:
    """Notes which weights are 16-bit. Create it before the diagnosis widens them to float32."""

    def __init__(self, model: keras.Layer, layers: layer_tree.Layers) -> None:
        self._layers = layers
        # A stock optimizer is preferred, since only that can lose updates.
        stepping = model_optimizers.stepping_optimizers(model)
        self._optimizer: Any = min(
            stepping, key=lambda o: isinstance(o, LossScaleOptimizer), default=None
        )
        self._stored = {
            id(weight): weight.dtype for weight in weight_storage.narrow_weights(layers)
        }

    def of_weights(self, gradients: Iterable[WeightGradient]) -> list[Finding]:
        """Returns a finding if a stock optimizer's updates of 16-bit weights round to nothing."""
        if self._optimizer is None or isinstance(self._optimizer, LossScaleOptimizer):
            return []
        peaks = dict[str, float]()
        for grad in gradients:
            peaks[grad.path] = max(peaks.get(grad.path, 0.0), grad.peak)
        lost = dict[str, float]()
        sizes = dict[str, int]()
        for path, weight, dtype in self._narrow():
            size = self._update_size(peaks.get(path)) if weight.trainable else 0.0
            if size:
                values = _sample(weight)
                is_lost = (np.abs(values) + np.float32(size)).astype(dtype) == np.abs(values)
                lost[path] = lost.get(path, 0) + int(is_lost.sum())
                sizes[path] = sizes.get(path, 0) + len(values)
        share = sum(lost.values()) / max(sum(sizes.values()), 1)
        inner = inner_of(self._optimizer)
        is_adam = bool(lost) and isinstance(inner, keras.optimizers.Adam)
        if share < _NOTICEABLE and not is_adam:
            return []
        message = (
            f"At a learning rate of {self._rate():.3g}, about {share:.0%} of the updates of the "
            "16-bit weights round to nothing. "
        )
        if is_adam:
            message += "Adam itself fails in 16 bits, at any rate. "
        message += (
            "Train with `kerasmp.wrap`, which keeps float32 masters, or with "
            "`master_weights=False` rounds stochastically."
        )
        path = max(lost, key=lambda path: lost[path])
        return [Finding("update_lost", path, None, message, is_adam or share > _MOST)]

    def of_statistics(self) -> list[Finding]:
        found = [
            path
            for path, weight, _ in self._narrow()
            if any(weight is v for v in layer_tree.statistics_of(self._layers[path]))
            and hasattr(self._layers[path], "momentum")
        ]
        message = (
            f"The moving statistics of {validation.listed(dict.fromkeys(found))} are 16-bit, and "
            "stop short of their true values. `kerasmp.convert` stores them in float32."
        )
        return [Finding("update_lost", path, None, message, False) for path in found[:1]]

    def of_written(self, written_by_step: Callable[[list[Variable]], set[int]]) -> list[Finding]:
        """Returns a finding if a model's own step writes 16-bit weights, such as an average."""
        weights = [
            w for p, w, _ in self._narrow() if any(w is v for v in own_parameters(self._layers[p]))
        ]
        written = written_by_step(weights) if weights else set()
        found = list(dict.fromkeys(p for p, weight, _ in self._narrow() if id(weight) in written))
        message = (
            f"The `train_step` writes the 16-bit weights of {validation.listed(found)} by itself, "
            "where small changes round to nothing. `kerasmp.convert` stores them in float32."
        )
        return [Finding("update_lost", path, None, message) for path in found[:1]]

    def _narrow(self) -> Iterator[tuple[str, Variable, str]]:
        for path, layer in self._layers.items():
            for weight in own_weights(layer):
                if id(weight) in self._stored:
                    yield path, weight, self._stored[id(weight)]

    def _rate(self) -> float:
        return (
            float(ops.convert_to_numpy(self._optimizer.learning_rate)) if self._optimizer else 0.0
        )

    def _update_size(self, peak_gradient: float | None) -> float:
        """Estimates the size of one element's update, or returns 0 if it is unknown.

        An adaptive optimizer moves each element by about the learning rate.
        """
        inner = inner_of(self._optimizer)
        if not isinstance(inner, keras.optimizers.SGD):
            return self._rate()
        return self._rate() * (peak_gradient or 0.0) / max(1 - inner.momentum, 1e-3)


def _sample(weight: Variable) -> np.ndarray:
    return inspector.as_numpy(backend.read(weight)).ravel()[:_SAMPLE].astype("float32")
