"""The record of recent steps. The step writes it on the device; callbacks fetch it in bulk."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kerasmp import _keras
from kerasmp.replicas import Replicas


class Row(NamedTuple):
    """One step, or with arrays as its fields, several."""

    step: Any
    loss: Any
    loss_scale: Any  # The one that the step used.
    grad_norm: Any
    skipped: Any
    position: Any  # The micro-batches in the accumulation window before this one.


class Latest(NamedTuple):
    """How the last step left things."""

    loss_scale: Any
    grad_norm: Any
    skipped_steps: Any
    bad_loss: Any


class Journal:
    """Ring buffers of float64, which holds step numbers exactly. None of it is saved."""

    def __init__(self, replicas: Replicas) -> None:
        self.replicas = replicas
        self.capacity = 4096
        self.wants_param_norm = False
        self.variable_names: list[str] = []
        self._written = self._zeros((), tf.int64)
        self._rows = self._zeros((self.capacity, len(Row._fields)))
        self._latest = self._zeros((len(Latest._fields),))
        self._latest_handle = _keras.local(self._latest).handle
        self._norms = self._zeros((0,), tf.float32)
        self._scalars: dict[str, tf.Variable] = {}

    def build(self, variable_names: list[str]) -> None:
        self.variable_names = variable_names
        self._norms = self._zeros((len(variable_names),), tf.float32)

    def reserve(self, steps: int) -> bool:
        """Makes room for that many steps. True if functions that write must be traced again."""
        if steps <= self.capacity:
            return False
        self.capacity = steps
        self._rows = self._zeros((steps, len(Row._fields)))
        self._scalars = {}
        return True

    def write(self, row: Row, latest: Latest, indices: Sequence[int], norms: tf.Tensor) -> None:
        self._put(self._rows, self.written(), _vector(row))
        self._written.assign_add(1)
        self._latest.assign(_vector(latest))
        places = np.reshape(indices, (-1, 1))
        self._norms.assign(tf.scatter_nd(places, norms, [len(self.variable_names)]))

    def record(self, name: str, value: tf.Tensor, *, for_last_step: bool) -> None:
        if name not in self._scalars:
            self._scalars[name] = self._zeros((self.capacity, 2))
        number = self.written() - int(for_last_step)
        # The stamp tells this step's value from the one that a lap ago left in its place.
        self._put(self._scalars[name], number, _vector([number + 1, value]))

    def written(self) -> tf.Tensor:
        return tf.convert_to_tensor(_keras.local(self._written))

    def latest(self) -> tf.Tensor:
        """The fields of `Latest`, as one tensor that is still on the device."""
        # Callbacks ask after every step, and `Variable.value` costs twice its one op.
        return tf.raw_ops.ReadVariableOp(resource=self._latest_handle, dtype=tf.float64)

    def last_loss_was_bad(self) -> tf.Tensor:
        return _keras.local(self._latest)[Latest._fields.index("bad_loss")] > 0

    def has_scalars(self) -> bool:
        return bool(self._scalars)

    def fetch(self, start: int, stop: int) -> tuple[Row, dict[str, np.ndarray]]:
        """The steps written from `start` up to `stop`, and the scalars recorded with them."""
        numbers = np.arange(start, stop)

        def take(ring: tf.Variable) -> np.ndarray:
            return _keras.local(ring).numpy()[numbers % self.capacity].T

        stamped = {name: take(ring) for name, ring in self._scalars.items()}
        scalars = {
            name: np.where(stamps == numbers + 1, values, np.nan)
            for name, (stamps, values) in stamped.items()
        }
        return Row(*take(self._rows)), scalars

    def nonfinite_gradients(self) -> list[str]:
        """The variables whose gradients were not finite in the last step."""
        norms = _keras.local(self._norms).numpy()
        return [self.variable_names[i] for i in np.flatnonzero(~np.isfinite(norms))]

    def _put(self, ring: tf.Variable, number: tf.Tensor, values: tf.Tensor) -> None:
        place = tf.reshape(number % self.capacity, (1, 1))
        self.replicas.each(lambda: _keras.local(ring).scatter_nd_update(place, values[None]))

    def _zeros(self, shape: tuple[int, ...], dtype: tf.DType = tf.float64) -> tf.Variable:
        with self.replicas.creating():
            return tf.Variable(tf.zeros(shape, dtype), trainable=False, name="journal")


def _vector(values: Sequence[Any]) -> tf.Tensor:
    return tf.stack([tf.cast(value, tf.float64) for value in values])
