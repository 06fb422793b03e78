"""The one state object that a policy creates, an optimizer updates and callbacks read."""

import abc
import copy
from collections.abc import Callable
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from kerasmp import _keras, errors
from kerasmp.replicas import Replicas
from kerasmp.scalers.journal import Journal

State = dict[str, Any]
ScalerT = TypeVar("ScalerT", bound="LossScaler")

_COUNTERS = {"grad_norm": 0.0, "steps": 0, "skipped_steps": 0, "consecutive_skips": 0}


class Stats:
    """What a rule may know about a step."""

    def __init__(self, finite: Any, max_abs: Callable[[], Any]) -> None:
        self.finite = finite
        self._max_abs = max_abs

    @property
    def max_abs(self) -> Any:
        """The largest unscaled gradient before clipping. It is measured only if a rule reads it."""
        return self._max_abs()


class LossScaler(abc.ABC):
    """The loss scale and the counters of one optimizer.

    A subclass gives only its rule: `initial_state`, `next_state` and `get_config`. Read the
    properties with `float()` and `int()`; inside a `tf.function` they are tensors.
    """

    _variables: "ScalerVariables | None" = None

    @abc.abstractmethod
    def initial_state(self) -> State:
        """A dict of scalars that includes `scale`."""

    @abc.abstractmethod
    def next_state(self, state: State, stats: Stats) -> State:
        """The state after a step: a pure function of tensors. Use `keras.ops.where`, not `if`."""

    @abc.abstractmethod
    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments."""

    @classmethod
    def from_config(cls: type[ScalerT], config: dict[str, Any]) -> ScalerT:
        return cls(**config)

    @property
    def scale(self) -> Any:
        """The factor for the next loss."""
        if self._variables is None:
            return np.float32(self.initial_state()["scale"])
        return _read(self._variables.state["scale"])

    @property
    def grad_norm(self) -> Any:
        """The last step's global norm, unscaled and before clipping. NaN if it was skipped."""
        if self._variables is None:
            return np.float32(0)
        return tf.where(self.consecutive_skips > 0, np.nan, self._counter("grad_norm"))

    @property
    def steps(self) -> Any:
        """The calls of `apply` so far, skipped or not."""
        return self._counter("steps")

    @property
    def skipped_steps(self) -> Any:
        return self._counter("skipped_steps")

    @property
    def consecutive_skips(self) -> Any:
        return self._counter("consecutive_skips")

    def _counter(self, name: str) -> Any:
        return np.int64(0) if self._variables is None else _read(self._variables.counters[name])

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in self.get_config().items())
        return f"{type(self).__name__}({settings})"


class ScalerVariables:
    """The variables behind a scaler, made when an optimizer takes it."""

    def __init__(self, scaler: LossScaler, replicas: Replicas) -> None:
        with replicas.creating():
            self.state = _make(scaler.initial_state())
            self.counters = _make(_COUNTERS)
        self.journal = Journal(replicas)
        self._scaler = scaler
        scaler._variables = self  # noqa: SLF001

    def tell(self, stats: Stats, *, bad_loss: tf.Tensor, applied: tf.Tensor) -> None:
        """Moves the rule and the counters on by one step."""
        state = {name: _read(variable) for name, variable in self.state.items()}
        proposed = self._scaler.next_state(dict(state), stats)
        # A loss that is already NaN or Inf is not the scale's fault.
        blameless = bad_loss & ~stats.finite
        for name, old in state.items():
            if proposed[name] is not old:
                new = tf.cast(proposed[name], old.dtype)
                self.state[name].assign(tf.where(blameless, old, new))
        skipped = tf.cast(~applied, tf.int64)
        self.counters["steps"].assign(self._scaler.steps + 1)
        self.counters["skipped_steps"].assign(self._scaler.skipped_steps + skipped)
        self.counters["consecutive_skips"].assign((self._scaler.consecutive_skips + 1) * skipped)


def require_usable(scaler: LossScaler) -> None:
    """Raises if the scaler is taken or its rule is malformed, before anything is changed."""
    if variables_of(scaler) is not None:
        raise ValueError(
            f"A scaler serves one optimizer, and this one is taken. Received: {scaler!r}. "
            "Make a new scaler for each optimizer."
        )
    name, initial = type(scaler).__name__, scaler.initial_state()
    if "scale" not in initial or any(np.ndim(value) for value in initial.values()):
        raise ValueError(
            f'`{name}.initial_state()` must return a dict of scalars that includes "scale". '
            f"Received: {initial!r}."
        )
    errors.positive("scale", float(initial["scale"]))
    state = {key: tf.constant(value) for key, value in _typed(initial).items()}
    proposed = scaler.next_state(state, Stats(tf.constant(True), lambda: tf.ones(())))
    if set(proposed) != set(initial):
        raise ValueError(
            f"`{name}.next_state()` must return the keys of `initial_state()`, {sorted(initial)}. "
            f"Received: {sorted(proposed)}."
        )


def variables_of(scaler: LossScaler) -> ScalerVariables | None:
    return scaler._variables  # noqa: SLF001


def journal_of(scaler: LossScaler) -> Journal:
    variables = variables_of(scaler)
    if variables is None:
        raise ValueError(
            f"No optimizer uses this scaler yet. Received: scaler={scaler!r}. "
            "Pass `optimizer.scaler`, where `optimizer = kerasmp.wrap(...)`."
        )
    return variables.journal


def fresh_copy(scaler: ScalerT) -> ScalerT:
    return type(scaler).from_config(copy.deepcopy(scaler.get_config()))


def _typed(values: State) -> dict[str, np.ndarray]:
    """Whole numbers are int64 and the rest float32, as is the scale however it is written."""
    dtypes = {"b": "bool", "i": "int64", "u": "int64"}
    kinds = {name: np.asarray(value).dtype.kind for name, value in values.items()} | {"scale": "f"}
    return {name: np.asarray(v, dtypes.get(kinds[name], "float32")) for name, v in values.items()}


def _make(values: State) -> dict[str, keras.Variable]:
    return {
        name: keras.Variable(value, dtype=value.dtype, name=name, trainable=False, autocast=False)
        for name, value in _typed(values).items()
    }


def _read(variable: keras.Variable) -> tf.Tensor:
    return tf.convert_to_tensor(_keras.local(variable))
