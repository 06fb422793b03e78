"""Defines the built-in scalers, each as a pure rule that works on any backend."""

import math
import statistics
from typing import Any, final

import keras
from keras import ops

from kerasmp._internal import validation
from kerasmp.backend import backend
from kerasmp.scalers.base import LossScaler, State, Stats

where = backend.where  # On PyTorch, `ops.where` would cost more than the rest of a small step.

# Without a floor, a series of bad steps would take the scale to 0, and unscaling would then give 0
# / 0. The floor is below 1 because some models' gradients overflow float16 even unscaled.
MIN_SCALE = 2.0**-14
MAX_SCALE = 2.0**24
# This is compared by identity, to tell the default from a 2**15 that the user has chosen. Before
# the first step, `fit` may replace the default.
DEFAULT_SCALE = 2.0**15


def _bounds(initial: Any, low: Any, high: Any) -> tuple[float, float, float]:
    initial = validation.positive("initial_scale", initial)
    low = validation.positive("min_scale", low)
    high = validation.positive("max_scale", high)
    if low > high:
        raise validation.invalid("min_scale", low, f"at most `max_scale`, which is {high:g}")
    if not low <= initial <= high:
        expected = f"between `min_scale` ({low:g}) and `max_scale` ({high:g}); move it or the bound"
        raise validation.invalid("initial_scale", initial, expected)
    return initial, low, high


@final
@keras.saving.register_keras_serializable("kerasmp")
class StaticScaler(LossScaler):
    """Keeps the loss scale constant.

    Steps with non-finite gradients are still skipped.

    Args:
        scale: The factor for every loss.

    Raises:
        ValueError: If `scale` is not a positive number that float32 can hold.

    >>> float(StaticScaler(128).scale)
    128.0
    """

    def __init__(self, scale: float) -> None:
        self._scale = validation.positive("scale", scale)

    def initial_state(self) -> State:
        return {"scale": self._scale}

    def next_state(self, state: State, stats: Stats) -> State:
        return state

    def get_config(self) -> dict[str, Any]:
        return {"scale": self._scale}


@final
@keras.saving.register_keras_serializable("kerasmp")
class DynamicScaler(LossScaler):
    """Lowers the scale after an overflow, and raises it after a series of finite steps.

    It remembers the highest scale at which a step was finite, and returns to it quickly. If two
    such quick growths in a row overflow at once, the gradients have grown, and it forgets that
    scale.

    Args:
        initial_scale: The first scale. The default is the largest power of two in float16, because
            to come down costs one step for each halving, while to go up costs thousands. If you
            leave the default, `fit` looks for a scale that suits the first batch.
        growth_steps: The number of finite steps in a row after which the scale grows.
        growth_factor: The factor by which the scale grows.
        backoff_factor: The factor by which an overflow multiplies the scale.
        min_scale: The smallest scale.
        max_scale: The largest scale.
        hysteresis: The number of overflows in a row before the scale is first lowered.
        recovery_steps: This replaces `growth_steps` while the scale is more than one backoff below
            the highest that has worked. With None, the rule is that of stock Keras.

    Raises:
        ValueError: If an argument is out of its range, or the first scale is outside the bounds.

    >>> float(DynamicScaler(1024, growth_steps=100).scale)
    1024.0
    """

    def __init__(
        self,
        initial_scale: float = DEFAULT_SCALE,
        *,
        growth_steps: int = 2000,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        min_scale: float = MIN_SCALE,
        max_scale: float = MAX_SCALE,
        hysteresis: int = 1,
        recovery_steps: int | None = 8,
    ) -> None:
        self.initial_scale, self.min_scale, self.max_scale = _bounds(
            initial_scale, min_scale, max_scale
        )
        self.growth_steps = validation.count("growth_steps", growth_steps)
        self.growth_factor = validation.between("growth_factor", growth_factor, 1)
        self.backoff_factor = validation.between("backoff_factor", backoff_factor, 0, 1)
        self.hysteresis = validation.count("hysteresis", hysteresis)
        self.recovery_steps = (
            None if recovery_steps is None else validation.count("recovery_steps", recovery_steps)
        )

    def initial_state(self) -> State:
        # `target` is the highest scale that has worked. `on_trial` says whether the last step made
        # a quick growth, and `failed_trials` counts those that overflowed at once.
        return {
            "scale": self.initial_scale,
            "finite_steps": 0,
            "overflows": 0,
            "target": 0.0,
            "on_trial": False,
            "failed_trials": 0,
        }

    def next_state(self, state: State, stats: Stats) -> State:
        """Lowers the scale after an overflow, and raises it after enough finite steps.

        `target` is the highest scale that has worked. While the scale is well below that, it grows
        quickly, after only `recovery_steps` finite steps. `on_trial` marks the step after such a
        growth.
        """
        finite = stats.finite
        scale = state["scale"]
        finite_steps = where(finite, state["finite_steps"] + 1, 0)
        overflows = where(finite, 0, state["overflows"] + 1)
        target = where(finite & (scale > state["target"]), scale, state["target"])

        has_recovered = finite_steps >= self.recovery_steps if self.recovery_steps else False
        quick = (scale < target * self.backoff_factor) & has_recovered
        grow = quick | (finite_steps >= self.growth_steps)
        backoff = where(overflows >= self.hysteresis, self.backoff_factor, 1.0)
        scale = scale * where(grow, self.growth_factor, backoff)

        # Two quick growths in a row that overflow at once mean that the gradients have grown.
        failed = state["failed_trials"]
        failed = where(state["on_trial"], where(finite, 0, failed + 1), failed)
        return {
            "scale": backend.clip(scale, self.min_scale, self.max_scale),
            "finite_steps": where(grow, 0, finite_steps),
            "overflows": overflows,
            "target": where(failed >= 2, 0.0, target),
            "on_trial": quick,
            "failed_trials": where(failed >= 2, 0, failed),
        }

    def get_config(self) -> dict[str, Any]:
        return {
            "initial_scale": self.initial_scale,
            "growth_steps": self.growth_steps,
            "growth_factor": self.growth_factor,
            "backoff_factor": self.backoff_factor,
            "min_scale": self.min_scale,
            "max_scale": self.max_scale,
            "hysteresis": self.hysteresis,
            "recovery_steps": self.recovery_steps,
        }


@final
@keras.saving.register_keras_serializable("kerasmp")
class LogMaxScaler(LossScaler):
    """Predicts the largest gradient, and picks the scale that just keeps it within float16.

    With x the log2 of the largest unscaled gradient, the scale is
    `2**floor(16 - mean(x) - z * deviation(x))`, where z is the normal quantile of
    `overflow_probability`. Activation gradients can overflow unseen, so an overflow also sets a
    ceiling of half the scale, which doubles after each 1,000 finite steps.

    Args:
        initial_scale: The scale until a gradient has been seen.
        overflow_probability: The share of steps that may overflow.
        min_scale: The smallest scale.
        max_scale: The largest scale.

    Raises:
        ValueError: If an argument is out of its range, or the first scale is outside the bounds.

    >>> float(LogMaxScaler(overflow_probability=1e-4).scale)
    32768.0
    """

    def __init__(
        self,
        initial_scale: float = DEFAULT_SCALE,
        *,
        overflow_probability: float = 1e-3,
        min_scale: float = MIN_SCALE,
        max_scale: float = MAX_SCALE,
    ) -> None:
        self.initial_scale, self.min_scale, self.max_scale = _bounds(
            initial_scale, min_scale, max_scale
        )
        self.overflow_probability = validation.between(
            "overflow_probability", overflow_probability, 0, 1
        )

    def initial_state(self) -> State:
        return {
            "scale": self.initial_scale,
            "observations": 0,
            "mean": 0.0,
            "slow_mean": 0.0,
            "variance": 0.0,
            "ceiling": self.max_scale,
            "finite_steps": 0,
        }

    def next_state(self, state: State, stats: Stats) -> State:
        """Chooses the scale from the mean and the variance of the largest gradient's logarithm.

        An overflow also lowers a ceiling on the scale, which doubles again after 1,000 finite
        steps.
        """
        finite = stats.finite
        max_abs = stats.max_abs
        seen = finite & (max_abs > 0)
        x = ops.log(where(seen, max_abs, 1.0)) / math.log(2)
        observations = state["observations"] + ops.cast(seen, state["observations"].dtype)

        def weight(decay: float) -> Any:
            """Returns the newest observation's share in a bias-corrected moving average."""
            n = backend.clip(ops.cast(observations, "float32"), 1, math.inf)
            return where(seen, math.expm1(math.log(decay)) / ops.expm1(n * math.log(decay)), 0.0)

        fast = backend.clip(weight(0.99), 0, 1)
        slow = backend.clip(weight(0.999), 0, 1)
        mean = state["mean"] + fast * (x - state["mean"])
        # This equals E[x²] - E[x]², but does not lose digits by cancellation.
        surprise = x - state["slow_mean"]
        variance = (1 - slow) * (state["variance"] + slow * surprise * surprise)

        finite_steps = where(finite, state["finite_steps"] + 1, 0)
        relax = finite_steps >= 1000
        ceiling = where(relax, state["ceiling"] * 2, state["ceiling"])
        ceiling = where(finite, ceiling, state["scale"] / 2)
        ceiling = backend.clip(ceiling, self.min_scale, self.max_scale)

        z = -statistics.NormalDist().inv_cdf(self.overflow_probability)
        wanted = 2.0 ** ops.floor(16 - mean - z * ops.sqrt(variance))
        wanted = where(observations > 0, wanted, state["scale"])
        return {
            "scale": ops.minimum(backend.clip(wanted, self.min_scale, math.inf), ceiling),
            "observations": observations,
            "mean": mean,
            "slow_mean": state["slow_mean"] + slow * surprise,
            "variance": variance,
            "ceiling": ceiling,
            "finite_steps": where(relax, 0, finite_steps),
        }

    def get_config(self) -> dict[str, Any]:
        return {
            "initial_scale": self.initial_scale,
            "overflow_probability": self.overflow_probability,
            "min_scale": self.min_scale,
            "max_scale": self.max_scale,
        }


def has_default_scale(scaler: LossScaler) -> bool:
    return getattr(scaler, "initial_scale", None) is DEFAULT_SCALE


def is_unscaled(scaler: LossScaler) -> bool:
    """Says whether the scale is a constant 1, as it is for bfloat16."""
    return isinstance(scaler, StaticScaler) and scaler.get_config()["scale"] == 1


def get(loss_scale: Any, compute_dtype: str) -> LossScaler:
    """Returns the scaler that a `loss_scale` argument stands for."""
    if isinstance(loss_scale, LossScaler):
        return loss_scale
    if validation.is_number(loss_scale):
        return StaticScaler(validation.positive("loss_scale", loss_scale))
    names = ("auto", "dynamic", "logmax")
    if not isinstance(loss_scale, str) or loss_scale not in names:
        expected = '"auto", "dynamic", "logmax", a positive number or a LossScaler'
        raise validation.invalid("loss_scale", loss_scale, expected, names)
    if loss_scale == "logmax":
        return LogMaxScaler()
    # bfloat16 needs no scale, since it has the range of float32. A float32 policy does get one,
    # since single layers may still be float16.
    if loss_scale == "auto" and compute_dtype == "bfloat16":
        return StaticScaler(1.0)
    return DynamicScaler()
