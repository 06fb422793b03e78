"""Defines `LossScaler`, which a policy creates, an optimizer updates and callbacks read."""

import abc
import copy
import math
from collections.abc import Callable
from typing import Any, TypeVar, final

import keras
import numpy as np
from keras import ops

from kerasmp._internal import formats, validation
from kerasmp.backend import Tensor, backend
from kerasmp.backend.replicas import Replicas

State = dict[str, Any]
ScalerT = TypeVar("ScalerT", bound="LossScaler")

_COUNTERS = {"grad_norm": 0.0, "steps": 0, "skipped_steps": 0, "consecutive_skips": 0}


@final
class Stats:
    """Tells `LossScaler.next_state` what a step's gradients were like.

    Args:
        finite: A boolean tensor that says whether all gradients were finite.
        max_abs: A function that measures the property of that name.

    >>> stats = Stats(ops.convert_to_tensor(False), lambda: ops.ones(()))
    >>> float(ops.where(stats.finite, 1024.0, 512.0))
    512.0
    """

    def __init__(self, finite: Any, max_abs: Callable[[], Any]) -> None:
        self.finite = finite
        self._max_abs = max_abs

    @property
    def max_abs(self) -> Any:
        """Returns the largest unscaled gradient before clipping.

        It is only measured if it is read.
        """
        return self._max_abs()


class LossScaler(abc.ABC):
    """Holds the loss scale and the step counters of one optimizer.

    A subclass only defines its rule, through `initial_state`, `next_state` and `get_config`. Read
    the properties with `float()` and `int()`. In a traced function they are tensors. A copy or a
    pickle has the values of that moment, and belongs to no optimizer until it is given to `wrap`.

    >>> class OnlyDown(LossScaler):
    ...     def initial_state(self):
    ...         return {"scale": 1024.0}
    ...     def next_state(self, state, stats):
    ...         return {"scale": ops.where(stats.finite, state["scale"], state["scale"] / 2)}
    ...     def get_config(self):
    ...         return {}
    >>> float(OnlyDown().scale)
    1024.0
    """

    # These are class attributes, so that a subclass need not call `super().__init__`.
    _variables: "ScalerVariables | None" = None
    # A copy keeps the state and the counters of its original here, until it gets variables.
    _copied: tuple[State, State] | None = None
    # If the scale was never read, no gradient can have been multiplied by it.
    _scale_was_read = False

    @abc.abstractmethod
    def initial_state(self) -> State:
        """Returns a dict of scalars that includes `scale`."""

    @abc.abstractmethod
    def next_state(self, state: State, stats: Stats) -> State:
        """Computes the state after a step, as a pure function of tensors.

        It may be traced, so use `keras.ops.where` in place of `if`.

        Args:
            state: The state before the step, with the keys of `initial_state()`.
            stats: What the step found.

        Returns:
            The state after the step, with the same keys.
        """

    @abc.abstractmethod
    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments."""

    @classmethod
    def from_config(cls: type[ScalerT], config: dict[str, Any]) -> ScalerT:
        """Returns a new scaler, given the result of `get_config`."""
        return cls(**config)

    @property
    def scale(self) -> Any:
        """Returns the factor by which the next loss is multiplied."""
        self._scale_was_read = True
        if self._variables is None:
            return self._first_values()[0]["scale"][()]
        if self._variables.is_dormant:
            return ops.ones((), "float32")
        return backend.snapshot(self._variables.state["scale"])

    @property
    def grad_norm(self) -> Any:
        """Returns the last step's global norm, unscaled and before clipping.

        It is NaN if the step overflowed.
        """
        where: Any = np.where if self._variables is None else backend.where
        return where(self.consecutive_skips > 0, math.nan, self._counter("grad_norm"))

    @property
    def steps(self) -> Any:
        """Returns the number of calls of `apply` so far, whether or not they were skipped."""
        return self._counter("steps")

    @property
    def skipped_steps(self) -> Any:
        """Returns the number of steps that were skipped so far."""
        return self._counter("skipped_steps")

    @property
    def consecutive_skips(self) -> Any:
        """Returns the number of steps in a row that have just overflowed.

        A spike ends the series.
        """
        return self._counter("consecutive_skips")

    def _counter(self, name: str) -> Any:
        if self._variables is None:
            return self._first_values()[1][name][()]
        return backend.snapshot(self._variables.counters[name])

    def _first_values(self) -> tuple[State, State]:
        state, counters = self._copied or (self.initial_state(), _COUNTERS)
        return _typed(state), _typed(counters)

    def __getstate__(self) -> dict[str, Any]:
        if self._variables is None:
            return vars(self)
        groups = self._variables.state, self._variables.counters
        values = tuple({name: backend.to_numpy(v) for name, v in g.items()} for g in groups)
        return vars(self) | {"_variables": None, "_copied": values}

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in self.get_config().items())
        return f"{type(self).__name__}({settings})"


@final
class ScalerVariables:
    """Holds the variables behind a scaler, which are created when an optimizer takes it.

    Attributes:
        is_dormant: Whether the scale is held at 1 until `scale_loss` is first called. That serves a
            step that was written for float32.
        spikes: The statistics for `skip_spikes`, if that is set.
        window: Under gradient accumulation, the unit and the excess of the open window.
            `step/accumulation.py` explains them.
    """

    def __init__(self, scaler: LossScaler, replicas: Replicas, spikes: State) -> None:
        self.is_dormant = False
        self.window: dict[str, keras.Variable] = {}
        with replicas.creating():
            self.spikes = _make(_typed(spikes))
            self.state, self.counters = map(_make, scaler._first_values())  # noqa: SLF001
        self.scaler = scaler
        scaler._variables = self  # noqa: SLF001

    @property
    def scale_was_read(self) -> bool:
        return self.scaler._scale_was_read  # noqa: SLF001

    def note_read(self, was_read: bool = True) -> None:
        self.scaler._scale_was_read = was_read  # noqa: SLF001

    def current_scale(self) -> float:
        """Returns the scale, without noting the read as a sign that a custom loop uses it."""
        return float(backend.to_numpy(self.state["scale"]))

    def all(self) -> list[keras.Variable]:
        """Returns all the variables except those of the `window`."""
        return [*self.state.values(), *self.counters.values(), *self.spikes.values()]

    def add_window(self) -> None:
        self.window.update(_make(_typed({"unit": 0.0, "excess": 0.0})))

    def advance(
        self, stats: Stats, *, bad_loss: Tensor, applied: Tensor, spike: Tensor | None
    ) -> None:
        """Moves the rule and the counters on by one step."""
        state = {name: backend.snapshot(variable) for name, variable in self.state.items()}
        proposed = state if self.is_dormant else self.scaler.next_state(dict(state), stats)
        # The state is left as it is if the loss was already NaN or Inf, or if the step was a spike.
        # Neither is the scale's fault.
        blameless = bad_loss & ~stats.finite
        if spike is not None:
            blameless = blameless | spike
        for name, old in state.items():
            if proposed[name] is not old:
                new = ops.cast(proposed[name], formats.dtype_name(old.dtype))
                backend.write(self.state[name], backend.where(blameless, old, new))
        skipped = ops.cast(~applied, backend.count_dtype)
        backend.add(self.counters["steps"], 1)
        backend.add(self.counters["skipped_steps"], skipped)
        in_a_row = self.counters["consecutive_skips"]
        overflowed = skipped if spike is None else skipped - ops.cast(spike, backend.count_dtype)
        backend.write(in_a_row, (backend.read(in_a_row) + 1) * overflowed)


def require_usable(scaler: LossScaler) -> None:
    """Raises if the scaler already serves an optimizer, or if its rule is malformed."""
    if variables_of(scaler) is not None:
        raise ValueError(
            f"A scaler serves one optimizer, and this one is taken. Received: {scaler!r}. "
            "Make a new scaler for each optimizer."
        )
    name = type(scaler).__name__
    initial = scaler.initial_state()
    if "scale" not in initial or any(np.ndim(value) for value in initial.values()):
        raise ValueError(
            f'`{name}.initial_state()` must return a dict of scalars that includes "scale". '
            f"Received: {initial!r}."
        )
    validation.positive("scale", float(initial["scale"]))
    state = {key: ops.convert_to_tensor(value) for key, value in _typed(initial).items()}
    proposed = scaler.next_state(state, Stats(ops.convert_to_tensor(True), lambda: ops.ones(())))
    if set(proposed) != set(initial):
        raise ValueError(
            f"`{name}.next_state()` must return the keys of `initial_state()`, {sorted(initial)}. "
            f"Received: {sorted(proposed)}."
        )


def variables_of(scaler: LossScaler) -> ScalerVariables | None:
    return scaler._variables  # noqa: SLF001


def is_dormant(scaler: LossScaler | None) -> bool:
    variables = variables_of(scaler) if scaler else None
    return variables is not None and variables.is_dormant


def unused(scaler: ScalerT) -> ScalerT:
    """Returns the scaler if it has never been used, and otherwise a new one with its settings."""
    if scaler._variables is None and scaler._copied is None:  # noqa: SLF001
        return scaler
    return fresh(scaler)


def fresh(scaler: ScalerT) -> ScalerT:
    """Returns a new scaler with the same settings."""
    return type(scaler).from_config(copy.deepcopy(scaler.get_config()))


def _typed(values: State) -> dict[str, np.ndarray]:
    """Converts a state to arrays. Integers become counts, and the scale and all floats float32."""
    dtypes = {"b": "bool", "i": backend.count_dtype, "u": backend.count_dtype}
    kinds = {name: np.asarray(value).dtype.kind for name, value in values.items()} | {"scale": "f"}
    return {name: np.asarray(v, dtypes.get(kinds[name], "float32")) for name, v in values.items()}


def _make(values: State) -> dict[str, keras.Variable]:
    return {
        name: keras.Variable(
            v.copy(), dtype=v.dtype.name, name=name, trainable=False, autocast=False
        )
        for name, v in values.items()
    }
