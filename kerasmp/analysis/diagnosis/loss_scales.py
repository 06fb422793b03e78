"""Works out the loss scale to recommend, and the scales that a model's optimizers would use."""

import math
from collections.abc import Iterator

import keras
from keras.optimizers import Optimizer

from kerasmp._internal import formats
from kerasmp.analysis.diagnosis import findings
from kerasmp.analysis.diagnosis.findings import Finding
from kerasmp.analysis.diagnosis.recording.runs import RecordedRun
from kerasmp.analysis.diagnosis.recording.statistics import LayerStatistics
from kerasmp.plan import model_optimizers
from kerasmp.scalers.rules import MAX_SCALE, MIN_SCALE

# The largest scaled gradient is to stay this factor below the format's largest number.
_HEADROOM = 8


class LossScales:
    """Keeps the recommended loss scale up to date during a diagnosis.

    A dynamic scaler is assumed to have reached that scale. The scale falls with each larger
    gradient, and may rise when a cure makes a layer float32.
    """

    def __init__(self, model: keras.Layer, format: formats.Format) -> None:
        # This stays None until a step calls `scale_loss`.
        self.recommended: float | None = None
        self._format = format
        self._is_compiled = getattr(model, "compiled", False)
        self._replaced = model_optimizers.replaced_under_float16(model)
        self._peaks: dict[str, float] = {}
        self._ceiling = MAX_SCALE if format is formats.FLOAT16 else 1.0

    def as_it_is(self, optimizer: Optimizer) -> float:
        """Returns the scale that the optimizer would use now."""
        fixed = model_optimizers.fixed_scale(optimizer) if self._is_compiled else None
        return fixed or self.recommended or 1.0

    def converted(self, optimizer: Optimizer) -> float:
        """Returns the scale that the optimizer would use after `convert`."""
        is_replaced = id(optimizer) in self._replaced
        return (self.recommended or 1.0) if is_replaced else self.as_it_is(optimizer)

    def update(self, reference: RecordedRun, wide: set[str]) -> None:
        """Updates the scale from a reference run. The gradients of `wide` layers need not fit."""
        if not (reference.stand_ins and reference.stand_ins.scaling):
            return
        peaks = [
            (seen.path, seen.peak) for seen in reference.layer_gradients.values() if seen.is_scaled
        ]
        for path, peak in peaks + [(grad.path, grad.peak) for grad in reference.gradients]:
            self._peaks[path] = max(peak, self._peaks.get(path, 0.0))
        narrow = [size for path, size in self._peaks.items() if path not in wide]
        # If no gradient is 16-bit, a scale has nothing to protect.
        room = self._format.largest / _HEADROOM / max(*narrow, 1e-30) if narrow else 1.0
        self.recommended = min(max(2.0 ** math.floor(math.log2(room)), MIN_SCALE), self._ceiling)

    def lowering(self) -> Iterator[float]:
        """Yields ever smaller scales, and recommends each for as long as the caller tries it.

        If the caller takes them all, the earlier scale is recommended again. Smaller scales are
        worth a try because a gradient inside a layer can be larger than any that was seen between
        layers.
        """
        scale = self.recommended
        ceiling = self._ceiling
        if scale is None or self._format is not formats.FLOAT16:
            return
        for step in (1, 2, 3):
            self.recommended = max(scale / 16**step, MIN_SCALE)
            self._ceiling = self.recommended
            yield self.recommended
        self.recommended = scale
        self._ceiling = ceiling

    def findings(
        self, layer_statistics: dict[str, LayerStatistics], wide: set[str]
    ) -> Iterator[Finding]:
        if self.recommended is None or self._format is not formats.FLOAT16:
            return
        peaks = {path: size for path, size in self._peaks.items() if path not in wide}
        for path, size in peaks.items():
            if size > self._format.largest:
                yield findings.gradient_needs_small_scale(path, size, self.recommended)
                break
        for path in peaks:
            grads = layer_statistics.get(path, LayerStatistics()).gradients
            if grads.underflow > 0.5 and grads.peak < self._format.smallest_normal:
                yield findings.gradient_needs_scale(path, grads.underflow, self.recommended)
                break
