"""The callback that shows what the scaler does."""

import os
import warnings
from typing import Any, final

import keras
import tensorflow as tf

from kerasmp import _keras, errors, hardware
from kerasmp.callbacks import outputs
from kerasmp.callbacks.execution import Execution, wrapped_optimizers
from kerasmp.callbacks.history import Columns, History, write_csv
from kerasmp.models import pitfalls
from kerasmp.scalers.base import LossScaler, journal_of, variables_of
from kerasmp.scalers.journal import Latest

_IN_LOGS = ("loss_scale", "grad_norm", "skipped_steps")


@final
class LossScaleLogger(keras.callbacks.Callback):
    """Adds `loss_scale`, `grad_norm` and `skipped_steps` to the logs, and keeps every step.

    Args:
        log_dir: A folder for TensorBoard scalars of every step.
        scaler: The scaler to follow, in a custom loop or a model with several optimizers.
        prefix: Put before the names in the logs and in TensorBoard.
        param_norm: Also logs the global norm of the trainable weights, for one more pass over them.
        live: In a notebook, redraws the plot during `fit`.
    """

    async_safe = True  # Without this, a batch-end hook makes Keras wait for the device every step.

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        *,
        scaler: LossScaler | None = None,
        prefix: str = "",
        param_norm: bool = False,
        live: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(log_dir, str | os.PathLike | None):
            raise errors.invalid("log_dir", log_dir, "a folder's path or None")
        if not isinstance(scaler, LossScaler | None):
            raise errors.invalid("scaler", scaler, "a LossScaler, such as `optimizer.scaler`")
        if not isinstance(prefix, str):
            raise errors.invalid("prefix", prefix, 'a string, such as "generator_"')
        self._log_dir = log_dir
        self._given = self._scaler = scaler
        self._prefix = prefix
        self._keys = {prefix + name: Latest._fields.index(name) for name in _IN_LOGS}
        self._param_norm = errors.flag("param_norm", param_norm)
        self._live = errors.flag("live", live)
        self._history = History(self._write_scalars)
        self._writer: tf.summary.SummaryWriter | None = None
        self._plot: outputs.LivePlot | None = None
        self._execution: Execution | None = None
        self._at_epoch_begin = (0, 0)
        self._warned: set[str] = set()
        if scaler is not None and variables_of(scaler) is not None:
            self._follow(scaler)

    @property
    def scaler(self) -> LossScaler | None:
        """The scaler that it follows: the given one, or from `fit` on, the model's."""
        return self._scaler

    @property
    def history(self) -> Columns:
        """`step`, `loss`, `loss_scale`, `grad_norm`, `skipped` and recorded scalars, by step."""
        return self._history.columns()

    def plot(self) -> Any:
        """The history as a Matplotlib figure."""
        return outputs.figure(self.history)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Writes the history. Among several workers, only the chief does."""
        if self._scaler is None or journal_of(self._scaler).replicas.is_chief:
            write_csv(self.history, path)

    def on_train_begin(self, logs: Any = None) -> None:
        self._follow(self._given or self._find_scaler())
        self._plot = outputs.LivePlot(self._history.columns) if self._live else None
        if self.model is None:
            return
        # Room for several optimizer steps in each of an execution's training steps.
        if self._journal.reserve(8 * self.model.steps_per_execution) or self._param_norm:
            self.model.make_train_function(force=True)
        for message in pitfalls.before_training(self.model):
            self._warn_once(message, message)
        if pitfalls.computes_in(self.model, "float16"):
            hardware.warn_once_if_float16_is_emulated()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._at_epoch_begin = self._history.steps, self._history.skipped
        if self.model is not None:
            _keras.keep_in_epoch_logs(self.model, self._is_ours)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self.model is not None and self.model.train_function is not None:
            self._execution = Execution.next_of(self.model)
            self._execution.afterwards[self] = self._after_execution

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if logs and self._prefix + "loss_scale" in logs:
            return
        # A custom loop, which has no `train_function`.
        if not self._history.is_following():
            self.on_train_begin()
        ours = self._after_execution({})
        if logs is not None:  # Reading the values waits for the device.
            logs.update({key: float(value) for key, value in ours.items()})

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._history.fetch()
        steps = self._history.steps - self._at_epoch_begin[0]
        skipped = self._history.skipped - self._at_epoch_begin[1]
        if 2 * skipped > steps and not (self._execution and self._execution.is_guarded):
            self._warn_once(
                "skips",
                f"{skipped} of the {steps} steps of epoch {epoch + 1} were skipped, because their "
                "gradients were not finite. Add `kerasmp.NumericsGuard()` to stop such a run and "
                "name the cause, or look for it with `kerasmp.diagnose(model, x, y)`.",
            )
        if self.model is not None and (message := pitfalls.spoiled_statistics(self.model)):
            self._warn_once("statistics", message)

    def on_train_end(self, logs: Any = None) -> None:
        self._history.fetch()
        if self._plot is not None:
            self._plot.draw(final=True)
        self._history.follow(None)
        if self._param_norm:
            self._journal.wants_param_norm = False
            if self.model is not None:
                self.model.train_function = None
        if self._writer is not None:
            self._writer.close()
        self._writer = self._plot = self._execution = None

    def _follow(self, scaler: LossScaler) -> None:
        self._scaler, self._journal = scaler, journal_of(scaler)
        self._journal.wants_param_norm |= self._param_norm
        self._history.follow(self._journal)

    def _find_scaler(self) -> LossScaler:
        if self.model is None:
            raise errors.invalid("scaler", None, "given in a custom loop: `optimizer.scaler`")
        found = wrapped_optimizers(self.model, "LossScaleLogger")
        if "optimizer" not in found and len(found) > 1:
            choices = " or ".join(f"`model.{name}.scaler`" for name in found)
            expected = f"given for a model with several optimizers: {choices}, with a `prefix`"
            raise errors.invalid("scaler", None, expected)
        return found.get("optimizer", next(iter(found.values()))).scaler

    def _after_execution(self, logs: Any) -> dict[str, Any]:
        self._history.fetch_if_due()
        if self._plot is not None:
            self._plot.draw()
        latest = self._journal.latest()
        ours: dict[str, Any] = {key: _keras.Element(latest, i) for key, i in self._keys.items()}
        ours.update((self._prefix + k, v) for k, v in self._history.last_scalars.items())
        return {**ours, **logs} if logs else ours

    def _is_ours(self, key: str) -> bool:
        name = key.removeprefix(self._prefix)
        return key in self._keys or (
            key == self._prefix + name and name in self._history.last_scalars
        )

    def _write_scalars(self, columns: Columns) -> None:
        if self._log_dir is not None and self._journal.replicas.is_chief:
            if self._writer is None:
                self._writer = tf.summary.create_file_writer(os.fspath(self._log_dir))
            outputs.write_scalars(self._writer, self._prefix, columns)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=2)
