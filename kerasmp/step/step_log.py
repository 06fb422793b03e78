"""Keeps a log of the recent steps, which is written on the device and read in bulk."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, final

import keras
import numpy as np
from keras import ops

from kerasmp._keras.records import attach, attached
from kerasmp.backend import Tensor, backend, devices, trainer
from kerasmp.backend.replicas import Replicas
from kerasmp.scalers.base import LossScaler, ScalerVariables, variables_of

SCALARS_IN_A_RING = 16
METRIC_FLAGS = 32
SPIKE = 2.0
# A step's number is stored as two digits in this base. float32 holds whole numbers exactly only up
# to 2**24, and Apple's GPUs have no float64.
_DIGIT = 2**20


class Row(NamedTuple):
    """Describes one step, or several if its fields are arrays.

    Attributes:
        step: The step's number.
        loss: The unscaled loss.
        loss_scale: The scale that the step used.
        grad_norm: The global norm of the unscaled gradients.
        skipped: 0 for an applied step, 1 for one that overflowed, or `SPIKE` for a spike.
        position: The number of micro-batches that the accumulation window held before this one.
    """

    step: Any
    loss: Any
    loss_scale: Any
    grad_norm: Any
    skipped: Any
    position: Any


class Latest(NamedTuple):
    """Describes the state in which the last step has left the scaler."""

    loss_scale: Any
    grad_norm: Any
    skipped_steps: Any
    bad_loss: Any


@final
class StepLog:
    """Holds the recent steps in float32 ring buffers, which are never saved.

    Attributes:
        capacity: The number of steps that a ring holds.
        wants_param_norm: Whether the steps that are traced or run from now on record `param_norm`.
        metric_flags: A 1 for each metric that the guard has had to restore.
        skips_spikes: Whether the log's optimizer skips spikes.
        readers: The objects to which `annotate` passes its calls on.
    """

    def __init__(self, replicas: Replicas, skips_spikes: bool) -> None:
        self.replicas = replicas
        self.skips_spikes = skips_spikes
        self.readers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.capacity = 4096
        self.wants_param_norm = False
        self.metric_flags = self._zeros("metric_flags", (METRIC_FLAGS,))
        self._variable_names: list[str] = []
        self._written = self._zeros("written", (), backend.count_dtype)
        self._latest = self._zeros("latest", (len(Latest._fields),))
        self._norms = self._zeros("norms", (1,))
        self._scalar_names: list[str] = []
        self._rows = self._new_rows()
        self._outcomes = self._new_outcomes()
        self._outcomes_written = self._zeros("outcomes_written", (), backend.count_dtype)
        # A stateless step cannot get further variables once it has been traced, so its ring for
        # scalars is created in advance.
        self._scalars = [self._new_scalars()] if trainer.is_stateless else []

    @property
    def variables(self) -> list[keras.Variable]:
        small = [self._written, self._latest, self._norms, self.metric_flags]
        return [*small, self._outcomes_written, self._outcomes, self._rows, *self._scalars]

    def build(self, variable_names: list[str]) -> None:
        if variable_names != self._variable_names:
            self._variable_names = variable_names
            self._norms = self._zeros("norms", (len(variable_names),))

    def reserve(self, steps: int) -> bool:
        """Makes room for that many steps, and says whether the step must then be traced again."""
        if steps <= self.capacity:
            return False
        self.capacity = steps
        self._outcomes = self._new_outcomes()
        self._rows = self._new_rows()
        self._scalars = [self._new_scalars() for _ in self._scalars]
        return True

    def write(self, row: Row, latest: Latest, indices: Sequence[int], norms: Tensor) -> None:
        """Adds a step. `norms` are those of the gradients of the variables at `indices`."""
        values = backend.vector([row.step // _DIGIT, row.step % _DIGIT, *row[1:]])
        self._put(self._rows, backend.read(self._written) % self.capacity, values)
        backend.add(self._written, 1)
        backend.write(self._latest, backend.vector(latest))
        backend.write(self._norms, _spread(norms, indices, len(self._variable_names)))

    def write_outcome(self, step: Tensor, is_bad: Tensor, is_skipped: Tensor) -> None:
        """Notes for the guard how a whole `train_step` went, which may include several updates."""
        values = backend.vector([step // _DIGIT, step % _DIGIT, is_bad, is_skipped])
        self._put(self._outcomes, backend.read(self._outcomes_written) % self.capacity, values)
        backend.add(self._outcomes_written, 1)

    def outcomes_written(self) -> int:
        return int(backend.to_numpy(self._outcomes_written))

    def has_bad_outcome(self) -> bool:
        """Says whether any outcome that the log still holds was bad. It waits for the device."""
        return bool(backend.to_numpy(self._outcomes)[:, 2].any())

    def outcomes(self, start: int) -> tuple[list[tuple[int, bool, bool]], int]:
        """Returns the outcomes from `start` on, and the next `start`. It waits for the device."""
        stop = self.outcomes_written()
        places = np.arange(start, stop)[-self.capacity :] % self.capacity
        rows = self._take(self._outcomes, places).astype(int).tolist() if len(places) else []
        return [(high * _DIGIT + low, bool(bad), bool(skip)) for high, low, bad, skip in rows], stop

    def annotate(self, step: int, name: str, value: float) -> None:
        """Passes a value that the host has found for a past step on to the log's readers."""
        for reader in self.readers:
            reader.annotate(step, name, value)

    def register(self, name: str) -> None:
        """Reserves a column for the scalar with this name."""
        if name in self._scalar_names:
            return
        if len(self._scalar_names) == SCALARS_IN_A_RING * len(self._scalars):
            if trainer.is_stateless:
                raise NotImplementedError(
                    f"On {devices.name}, a step's state has a fixed size, with room for "
                    f"{SCALARS_IN_A_RING} recorded scalars. Received one more: {name!r}. "
                    "Return further values in the logs of `train_step`."
                )
            self._scalars.append(self._new_scalars())
        self._scalar_names.append(name)

    def record(self, name: str, value: Tensor, *, for_last_step: bool) -> None:
        self.register(name)
        ring, column = divmod(self._scalar_names.index(name), SCALARS_IN_A_RING)
        number = backend.read(self._written) - int(for_last_step)
        # The stamp tells this step's value from one that an earlier lap of the ring has left there.
        entry = backend.vector([self._stamp(number), value])
        self._put(self._scalars[ring], column * self.capacity + number % self.capacity, entry)

    def written(self) -> int:
        """Returns the number of steps so far. It waits for the device."""
        return int(backend.to_numpy(self._written))

    def latest(self) -> Tensor:
        """Returns the fields of `Latest`, as one tensor that is still on the device."""
        return backend.snapshot(self._latest)

    def last_loss_was_bad(self) -> Tensor:
        return backend.read(self._latest)[Latest._fields.index("bad_loss")] > 0

    def scalar_names(self) -> list[str]:
        return self._scalar_names

    def fetch(self, start: int, stop: int) -> tuple[Row, dict[str, np.ndarray]]:
        """Returns the steps from `start` up to `stop`, and the scalars recorded with them."""
        numbers = np.arange(start, stop)
        places = numbers % self.capacity
        high, low, *rest = self._take(self._rows, places).T
        scalars = {}
        for index, name in enumerate(self._scalar_names):
            ring, column = divmod(index, SCALARS_IN_A_RING)
            stamps, values = self._take(self._scalars[ring], column * self.capacity + places).T
            scalars[name] = np.where(stamps == self._stamp(numbers), values, np.nan)
        return Row(high.astype("int64") * _DIGIT + low.astype("int64"), *rest), scalars

    def nonfinite_gradients(self) -> list[str]:
        """Returns the paths of the variables whose gradients were not finite in the last step."""
        norms = backend.to_numpy(self._norms)
        return [self._variable_names[i] for i in np.flatnonzero(~np.isfinite(norms))]

    def _stamp(self, number: Any) -> Any:
        return number // self.capacity + 1

    def _take(self, ring: keras.Variable, places: np.ndarray) -> np.ndarray:
        return backend.to_numpy(ring)[places]

    def _put(self, ring: keras.Variable, place: Tensor, values: Tensor) -> None:
        backend.write(ring, values[None], place[None])

    def _new_rows(self) -> keras.Variable:
        return self._zeros("rows", (self.capacity, len(Row._fields) + 1))

    def _new_outcomes(self) -> keras.Variable:
        return self._zeros("outcomes", (self.capacity, 4))

    def _new_scalars(self) -> keras.Variable:
        return self._zeros("scalars", (SCALARS_IN_A_RING * self.capacity, 2))

    def _zeros(self, name: str, shape: tuple[int, ...], dtype: str = "float32") -> keras.Variable:
        with self.replicas.creating():
            return keras.Variable("zeros", shape, dtype, False, False, name=f"step_log_{name}")


def create(scaler: ScalerVariables, replicas: Replicas) -> StepLog:
    """Creates the log for a scaler. From then on, `log_of` finds it."""
    return attach(scaler, StepLog(replicas, bool(scaler.spikes)))


def log_of(scaler: LossScaler) -> StepLog:
    variables = variables_of(scaler)
    log = None if variables is None else attached(variables, StepLog)
    if log is None:
        raise ValueError(
            f"No optimizer uses this scaler yet. Received: scaler={scaler!r}. "
            "Pass `optimizer.scaler`, where `optimizer = kerasmp.wrap(...)`."
        )
    return log


def _spread(values: Tensor, indices: Sequence[int], size: int) -> Tensor:
    """Returns a vector with `values` at `indices`, and 0 elsewhere.

    It is put together from slices, so that no indices have to be sent to the device.
    """
    if list(indices) == list(range(size)):
        return values
    sources = dict(zip(indices, itertools.count()))
    pieces = []
    for shift, run in itertools.groupby(
        range(size), lambda i: sources[i] - i if i in sources else None
    ):
        first, *rest = run
        length = 1 + len(rest)
        if shift is None:
            pieces.append(ops.zeros(length, "float32"))
        else:
            pieces.append(values[first + shift : first + shift + length])
    return backend.vector(pieces)
