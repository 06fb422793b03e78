"""The loss scale to recommend, and those at which a model's optimizers would really work."""

import math
from collections.abc import Iterator

import keras
from keras.optimizers import Optimizer

from kerasmp._internal import formats
from kerasmp.analysis.diagnosis import findings
from kerasmp.analysis.diagnosis.findings import Finding
from kerasmp.analysis.diagnosis.recording.runs import Run
from kerasmp.analysis.diagnosis.recording.statistics import LayerStatistics
from kerasmp.plan import model_optimizers
from kerasmp.scalers.rules import MAX_SCALE, MIN_SCALE

_HEADROOM = 8  # Between the largest scaled gradient seen and the format's largest number.


class LossScales:
    """A dynamic scaler is taken to have found the `recommended` scale.

    That falls with each larger gradient, and may rise when a cure makes a layer float32.
    """

    def __init__(self, model: keras.Layer, format: formats.Format) -> None:
        self.recommended: float | None = None  # None while no step has called `scale_loss`.
        self._format = format
        self._is_compiled = getattr(model, "compiled", False)
        self._replaced = model_optimizers.replaced_under_float16(model)
        self._peaks: dict[str, float] = {}
        self._ceiling = MAX_SCALE if format is formats.FLOAT16 else 1.0

    def as_it_is(self, optimizer: Optimizer) -> float:
        fixed = model_optimizers.fixed_scale(optimizer) if self._is_compiled else None
        return fixed or self.recommended or 1.0

    def converted(self, optimizer: Optimizer) -> float:
        is_replaced = id(optimizer) in self._replaced
        return (self.recommended or 1.0) if is_replaced else self.as_it_is(optimizer)

    def update(self, reference: Run, wide: set[str]) -> None:
        """Takes in a float32 run's gradients. Those of the `wide` layers need not fit."""
        if not (reference.stand_ins and reference.stand_ins.scaling):
            return
        peaks = [
            (seen.path, seen.peak) for seen in reference.layer_gradients.values() if seen.is_scaled
        ]
        for path, peak in peaks + [(grad.path, grad.peak) for grad in reference.gradients]:
            self._peaks[path] = max(peak, self._peaks.get(path, 0.0))
        narrow = [size for path, size in self._peaks.items() if path not in wide]
        # With no gradient in 16 bits, there is nothing that a scale could save.
        room = self._format.largest / _HEADROOM / max(*narrow, 1e-30) if narrow else 1.0
        self.recommended = min(max(2.0 ** math.floor(math.log2(room)), MIN_SCALE), self._ceiling)

    def lowering(self) -> Iterator[float]:
        """Recommends ever smaller scales while the caller goes on, and the old one if it ends.

        A gradient inside a layer can be larger than any that was seen between layers.
        """
        scale = self.recommended
        ceiling = self._ceiling
        if scale is None or self._format is not formats.FLOAT16:
            return
        for step in (1, 2, 3):
            self.recommended = self._ceiling = max(scale / 16**step, MIN_SCALE)
            yield self.recommended
        self.recommended = scale
        self._ceiling = ceiling

    def findings(self, tally: dict[str, LayerStatistics], wide: set[str]) -> Iterator[Finding]:
        if self.recommended is None or self._format is not formats.FLOAT16:
            return
        peaks = {path: size for path, size in self._peaks.items() if path not in wide}
        for path, size in peaks.items():
            if size > self._format.largest:
                yield findings.gradient_needs_small_scale(path, size, self.recommended)
                break
        for path in peaks:
            grads = tally.get(path, LayerStatistics()).gradients
            if grads.underflow > 0.5 and grads.peak < self._format.smallest_normal:
                yield findings.gradient_needs_scale(path, grads.underflow, self.recommended)
                break
