"""Tells a spike of the gradient norm from its usual scatter, on the device.

With x the logarithm of the norm, a step is a spike if `x > mean + threshold * deviation`. The mean
and the variance are moving averages over the steps that were not spikes.
"""

from collections.abc import Mapping
from typing import final

from keras import ops

from kerasmp.backend import Tensor, Variable, backend
from kerasmp.step import forms

INITIAL_STATE = dict.fromkeys(("mean", "variance", "count", "in_a_row"), 0.0)
_WARM_UP = 20
# The variance is averaged over this many steps.
_MEMORY = 100
# After this many spikes in a row, the norm is taken to have a new level.
_LONGEST_SPIKE = 10
# The deviation is kept within these bounds. At a threshold of 6, a norm of 8 times the usual level
# then always passes, as an epoch's small last batch may need. One of 90 times that level never
# does.
_DEVIATIONS = 0.35, 0.75


@final
class SpikeFilter:
    """Detects spikes. `state` has a float32 variable for each key of `INITIAL_STATE`."""

    def __init__(self, threshold: float, state: Mapping[str, Variable]) -> None:
        self._threshold = threshold
        self._state = state

    def judge(self, norm: Tensor, finite: Tensor) -> Tensor:
        """Says whether a step is a spike, and adds the step to the statistics."""
        mean, variance, count, in_a_row = (backend.snapshot(v) for v in self._state.values())
        counts = finite & (norm > 0)
        distance = ops.log(norm) - mean
        deviation = backend.clip(ops.sqrt(variance), *_DEVIATIONS)
        is_high = counts & (count >= _WARM_UP) & (distance > self._threshold * deviation)
        is_spike = is_high & (in_a_row < _LONGEST_SPIKE)

        count = backend.clip(count + 1, 0, _MEMORY)
        # Norms fall by orders of magnitude as a model learns. That is not scatter, so a fall counts
        # as at most one deviation.
        scatter = ops.square(ops.maximum(distance, -deviation)) * backend.clip(count - 1, 0, 1)
        rate = backend.clip(1 / count, 0.1, 1)
        updates = {
            "mean": mean + distance * backend.where(is_high, 1.0, rate),
            "variance": variance + backend.where(is_high, 0.0, (scatter - variance) / count),
            "count": count,
        }
        for name, value in updates.items():
            forms.write(self._state[name], value, counts & ~is_spike)
        forms.write(self._state["in_a_row"], backend.where(is_spike, in_a_row + 1, 0.0), finite)
        return is_spike

    def last_was_spike(self) -> Tensor:
        return backend.read(self._state["in_a_row"]) > 0
