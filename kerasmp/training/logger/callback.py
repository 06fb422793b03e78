"""The callback that shows what the scaler does."""

import atexit
import copy
import dataclasses
import os
from collections.abc import Callable
from typing import Any, final

import keras

from kerasmp._internal import validation
from kerasmp._keras.interception import Stage
from kerasmp.backend import hardware, trainer
from kerasmp.plan import lint
from kerasmp.scalers.base import LossScaler, variables_of
from kerasmp.step.step_log import Latest, StepLog, log_of
from kerasmp.training.logger import plots
from kerasmp.training.logger.history import Columns, History, write_csv
from kerasmp.training.logger.tensorboard import ScalarWriter
from kerasmp.training.run import Listener, current_run, require_wrapped

_IN_LOGS = Latest._fields[:3]


@final
class LossScaleLogger(keras.callbacks.Callback):
    """Adds `loss_scale`, `grad_norm` and `skipped_steps` to the logs, and keeps every step.

    The step keeps its last 4,096 rows on the device, and the logger fetches them in bulk. So no row
    is lost under `steps_per_execution`, or when `fit` is interrupted. Step numbers never go back: a
    later run continues from the last step in `history` or in `log_dir`. To compare runs as curves
    that lie over each other, give each run a folder of its own. A copy or a pickle of the logger
    keeps the settings and the history.

    Args:
        log_dir: A folder for TensorBoard scalars of every step.
        scaler: The scaler to follow in a custom loop. In `fit`, the default is that of the model's
            first optimizer that takes a step.
        prefix: A text to put before the names in the logs and in TensorBoard.
        param_norm: Also logs the global norm of the trainable weights, which costs one more pass
            over them.
        live: In a notebook, redraws the plot during `fit`.

    Raises:
        ValueError: If an argument has the wrong type. Also from `fit`, if no optimizer is wrapped.
        ImportError: If `live` needs a package that is not installed.

    >>> import kerasmp, numpy as np
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    >>> model.compile(kerasmp.wrap("sgd", loss_scale=8), "mse")
    >>> logger = LossScaleLogger()
    >>> _ = model.fit(np.ones((64, 1)), np.ones((64, 1)), verbose=0, callbacks=[logger])
    >>> logger.history["loss_scale"].tolist()
    [8.0, 8.0]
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
            raise validation.invalid("log_dir", log_dir, "a folder's path or None")
        if not isinstance(scaler, LossScaler | None):
            raise validation.invalid("scaler", scaler, "a LossScaler, such as `optimizer.scaler`")
        if not isinstance(prefix, str):
            raise validation.invalid("prefix", prefix, 'a string, such as "generator_"')
        self._log_dir = log_dir
        self._given = scaler
        self._scaler = scaler
        self._prefix = prefix
        self._param_norm = validation.flag("param_norm", param_norm)
        self._live = validation.flag("live", live)
        self._history = History(param_norm=param_norm)
        # The next three belong to one run, so a copy of the logger does not get them.
        # A model's scalers, if it has several, each with the number of steps that it had at the
        # start.
        self._candidates: dict[LossScaler, int] = {}
        self._log: StepLog | None = None
        self._plot: plots.LivePlot | None = None
        if scaler is not None and variables_of(scaler) is not None:
            self._follow(scaler)

    @property
    def scaler(self) -> LossScaler | None:
        """The scaler that the logger follows: the given one or, from `fit` on, the model's."""
        return self._scaler

    @property
    def history(self) -> Columns:
        """The columns `step`, `loss`, `loss_scale`, `grad_norm`, `skipped` and recorded scalars.

        Each column has one value for each step. With `skip_spikes` there is also `spike`, and with
        the guard's `check_every` there is also `headroom`.
        """
        return self._history.columns()

    def plot(self) -> Any:
        """Draws the history.

        Returns:
            A Matplotlib figure, with a panel for each column, and the guard's incidents and cures.

        Raises:
            ImportError: Without Matplotlib.
        """
        return plots.figure(self._history)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Writes the history. Among several workers, only the chief does.

        Args:
            path: The file, which is replaced whole or not at all.

        Raises:
            OSError: If it cannot be written.
        """
        if self._log is None or self._log.replicas.is_chief:
            write_csv(self.history, path)

    def on_train_begin(self, logs: Any = None) -> None:
        model = self.model
        run = current_run(self.model)
        log = self._follow(self._given or self._find_scaler())
        self._plot = plots.LivePlot(self._history) if self._live else None
        if run is None:
            return
        followed = tuple(map(log_of, self._candidates)) or (log,)
        for each in followed:
            run.make_room(each)
            # The norm is computed only in this run's own trace, so that no later `fit` pays for it.
            each.wants_param_norm = False
        if self._param_norm and not trainer.can_wrap_train_step():
            raise NotImplementedError(
                "`param_norm` wraps the model's `train_step`, which Keras does not allow under "
                "NNX. Leave it out, or unset KERAS_NNX_ENABLED."
            )
        if lint.trains_in(model, "float16"):
            hardware.warn_once_if_float16_is_emulated()
        wrapper = (Stage.PARAM_NORM, _WithParamNorm(followed)) if self._param_norm else None
        run.listen(self, Listener(self._after_execution, wrapper, on_recompile=self.on_train_begin))
        run.at_exit.callback(self._stop)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if logs and self._prefix + "loss_scale" in logs:
            return
        # The logs lack our values, so this is a custom loop, which has no `train_function`.
        if not self._history.is_following():
            self.on_train_begin()
        ours = self._after_execution()
        if logs is not None:  # Reading the values waits for the device.
            logs.update({key: float(value) for key, value in ours.items()})

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._history.fetch()

    def on_train_end(self, logs: Any = None) -> None:
        self._stop()
        if self._plot is not None:
            self._plot.draw(final=True)
        self._plot = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_log": None, "_plot": None, "_candidates": {}}

    def __deepcopy__(self, memo: dict[int, Any]) -> "LossScaleLogger":
        """Returns a copy that follows the same given scaler.

        No optimizer would update a copy of that scaler.
        """
        twin = LossScaleLogger.__new__(LossScaleLogger)
        memo[id(self)] = twin
        if self._given is not None:
            memo.setdefault(id(self._given), self._given)
        twin.__dict__.update(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def _follow(self, scaler: LossScaler, start: int | None = None) -> StepLog:
        """Starts to collect the scaler's steps, from row `start` or else from its next step."""
        log = log_of(scaler)
        self._stop()
        # An interrupted run's last steps must reach TensorBoard before the new ones.
        for history in list(_WRITING):
            history.fetch()
        write = None
        if self._log_dir is not None and log.replicas.is_chief:
            _WRITING[self._history] = ScalarWriter(os.fspath(self._log_dir), self._prefix)
            write = _WRITING[self._history].write
        self._scaler = scaler
        self._log = log
        if self._param_norm and not current_run(self.model):
            log.wants_param_norm = True
        self._history.follow(log, write, log.written() if start is None else start)
        return log

    def _following(self) -> StepLog:
        if self._log and self._history.is_following():
            return self._log
        return self._follow(self._given or self._find_scaler())

    def _stop(self) -> None:
        _finish(self._history)
        if self._log and self._param_norm:
            self._log.wants_param_norm = False

    def _find_scaler(self) -> LossScaler:
        if self.model is None:
            raise validation.invalid("scaler", None, "given in a custom loop: `optimizer.scaler`")
        found = require_wrapped(self.model, "LossScaleLogger")
        logs = {optimizer.scaler: log_of(optimizer.scaler) for optimizer in found}
        self._candidates = {scaler: log.written() for scaler, log in logs.items() if len(logs) > 1}
        return next(iter(logs))

    def _follow_one_that_steps(self) -> None:
        """Switches to the first of the model's scalers that has taken a step.

        A model with its own step may have optimizers that it never uses.
        """
        for scaler, start in self._candidates.items():
            if log_of(scaler).written() > start:
                if scaler is not self._scaler:
                    self._follow(scaler, start)
                self._candidates = {}
                return

    def _after_execution(self) -> dict[str, Any]:
        self._follow_one_that_steps()
        self._history.fetch_if_due()
        if self._plot is not None:
            self._plot.draw()
        values = trainer.log_values(self._following().latest(), len(_IN_LOGS))
        pairs = (*zip(_IN_LOGS, values, strict=True), *self._history.last_scalars.items())
        return {self._prefix + name: value for name, value in pairs}


def history_of(logger: LossScaleLogger) -> History:
    return logger._history  # noqa: SLF001


@final
@dataclasses.dataclass(frozen=True)
class _WithParamNorm:
    """A `StepWrapper` inside which the optimizer's steps record `param_norm`."""

    logs: tuple[StepLog, ...]

    def __call__(self, run: Callable[[], Any], data: Any) -> Any:
        for log in self.logs:
            log.wants_param_norm = True
        try:
            return run()
        finally:
            for log in self.logs:
                log.wants_param_norm = False


# The histories whose last steps TensorBoard may still lack. A custom loop need not call
# `on_train_end`, so those are written at the next read, the next run, or the exit.
_WRITING: dict[History, ScalarWriter] = {}


def _finish(history: History) -> None:
    history.stop()
    writer = _WRITING.pop(history, None)
    if writer:
        writer.close()


@atexit.register
def _finish_all() -> None:
    for history in list(_WRITING):
        _finish(history)
