"""The step's bookkeeping: what the user's calls tell it, and what it tells the scaler."""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from kerasmp import _keras, gradients
from kerasmp.replicas import Replicas, Shards, total, unshared_variable
from kerasmp.scalers.base import LossScaler, ScalerVariables, Stats
from kerasmp.scalers.journal import Latest, Row
from kerasmp.step.masters import Masters
from kerasmp.step.measurement import Measurement

_RESERVED = frozenset({*Row._fields, *Latest._fields, "param_norm"} - {"position", "bad_loss"})


class Entry(NamedTuple):
    step: tf.Tensor
    scale: tf.Tensor
    divisor: tf.Tensor  # The scale, or 1 for gradients that are already unscaled.
    loss: tf.Tensor  # NaN if none was given.
    bad_loss: tf.Tensor


class Ledger:
    def __init__(self, scaler: LossScaler, replicas: Replicas) -> None:
        self.scaler = scaler
        self.variables = ScalerVariables(scaler, replicas)
        self.journal = self.variables.journal
        self.saw_a_loss = False
        self._replicas = replicas
        self._weights: list[Any] = []
        self._just_applied_in: tf.Graph | None = None
        self._follows_apply: dict[str, bool] = {}
        # Since the last step: the sum of the losses, their number, and the calls that unscaled.
        # It is a variable because those calls and `apply` may be in different `tf.function`s.
        with replicas.creating():
            self._inbox = unshared_variable(tf.zeros(3), "since_last_step")

    def build(self, masters: Masters) -> None:
        self.journal.build([_keras.path_of(v) for v in masters.variables])
        self._weights = [_keras.tf_variable(variable) for variable in masters.variables]

    def note_loss(self, loss: tf.Tensor) -> None:
        self.saw_a_loss, self._just_applied_in = True, None
        loss = tf.reduce_sum(tf.cast(tf.stop_gradient(loss), tf.float32))
        _keras.local(self._inbox).assign_add(tf.stack([loss, 1.0, 0.0]), read_value=False)

    def note_unscaled(self) -> None:
        _keras.local(self._inbox).assign_add([0.0, 0.0, 1.0], read_value=False)

    def note_apply(self) -> None:
        self._just_applied_in = tf.compat.v1.get_default_graph()

    def note_norm(self, norm: tf.Tensor) -> None:
        self.variables.counters["grad_norm"].assign(norm)

    def record(self, scalars: dict[str, Any]) -> None:
        values = [_scalar(name, value) for name, value in scalars.items()]
        # A step may record before `apply` or after it. A name's first use shows which.
        after = self._just_applied_in is tf.compat.v1.get_default_graph()
        sides = [self._follows_apply.setdefault(name, after) for name in scalars]

        def write(shards: Shards) -> None:
            for name, side, value in zip(
                scalars, sides, self._replicas.sum(shards)[0], strict=True
            ):
                self.journal.record(name, value / self._replicas.count, for_last_step=side)

        if scalars:
            self._replicas.together(write, values)

    def open(self, scaled: bool) -> Entry:
        def take() -> tf.Tensor:
            inbox = _keras.local(self._inbox)
            contents = inbox.read_value()
            inbox.assign(tf.zeros(3), read_value=False)
            return contents

        loss, losses, unscalings = tf.unstack(total(self._replicas, self._replicas.each(take)), 3)
        scale = self.scaler.scale
        return Entry(
            step=self.scaler.steps,
            scale=scale,
            divisor=tf.where(unscalings > 0, 1.0, scale) if scaled else tf.ones(()),
            loss=tf.where(losses > 0, loss, np.nan),
            bad_loss=~tf.math.is_finite(loss),
        )

    def close(
        self, entry: Entry, raw: Measurement, *, applied: tf.Tensor, position: tf.Tensor
    ) -> None:
        stats = Stats(raw.finite, raw.max_abs)
        self.variables.tell(stats, bad_loss=entry.bad_loss, applied=applied)
        if self.journal.wants_param_norm:
            norms = gradients.norms([gradients.widen(w) for w in self._weights], tf.ones(()))
            self.journal.record("param_norm", gradients.global_norm(norms), for_last_step=False)
        norm = self.scaler.grad_norm
        self.journal.write(
            Row(entry.step, entry.loss, entry.scale, norm, ~applied, position),
            Latest(self.scaler.scale, norm, self.scaler.skipped_steps, entry.bad_loss),
            raw.indices,
            raw.norms,
        )


def _scalar(name: str, value: Any) -> tf.Tensor:
    if name in _RESERVED:
        raise ValueError(
            f"`record` cannot take the name {name!r}, which the logger has a column for. "
            f"Choose another, such as `my_{name}`."
        )
    tensor = None if isinstance(value, str | None) else keras.ops.convert_to_tensor(value)
    if tensor is None or tensor.shape.num_elements() not in (1, None):
        got = repr(value) if tensor is None else f"a tensor of shape {tuple(tensor.shape)}"
        raise ValueError(
            f"`record` takes numeric scalars. Received for `{name}`: {got}. "
            "Reduce it to one number first, with `keras.ops.mean` for example."
        )
    return tf.reshape(tf.cast(tensor, tf.float32), ())
