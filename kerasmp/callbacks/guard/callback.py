"""The callback that keeps a bad batch from doing lasting harm, and cures or stops a stuck run."""

import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, final

import keras

from kerasmp._internal import validation
from kerasmp.backend import trainer
from kerasmp.backend.feeding import Feed
from kerasmp.callbacks import fit_hook
from kerasmp.callbacks.fit_hook import Listener, TrainFunctionHook
from kerasmp.callbacks.guard.incident_handler import IncidentHandler, Record
from kerasmp.callbacks.guard.incidents import Incident
from kerasmp.callbacks.guard.nonfinite_error import explain
from kerasmp.callbacks.guard.rollback import Rollback
from kerasmp.conversion.layer_plan import require_convertible
from kerasmp.scalers.base import LossScaler
from kerasmp.tracing import batches, layer_paths

# The host holds on to the batches between two looks at the device.
_MOST_HELD_BYTES = 2**27
_MOST_HELD_STEPS = {False: 1024, True: 16}  # By whether it cures.


@final
class NumericsGuard(keras.callbacks.Callback):
    """Keeps a bad batch out of the layers' state and the metrics, and cures or stops a stuck run.

    Args:
        patience: The skipped steps in a row after which it stops the run. The default leaves room
            for the 29 halvings from the first scale down to the lowest.
        cure: Examines the first batch and each incident. For a fault of precision it moves the
            fewest layers to float32, for good, trains on the batches that it lost, and goes on.
        check_every: Also examines the current batch every so many steps, for what never gives a
            NaN, and logs `headroom`: the powers of two that the fullest 16-bit layer has left.
        save_to: A folder for each incident's batch and report.

    Raises:
        NonFiniteError: From `fit`, when the run is stuck.
        ValueError: If an argument is not one of the above; from `fit`, if no optimizer is wrapped,
            or for `cure` or `check_every` with quantized layers or several processes.

    >>> import kerasmp, numpy as np
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.BatchNormalization()])
    >>> model.compile(kerasmp.wrap("sgd"), "mse")
    >>> x = np.array([[1.0], [np.inf]])
    >>> _ = model.fit(x, x, verbose=0, callbacks=[NumericsGuard()])
    >>> model.layers[0].moving_mean.numpy().tolist()
    [0.0]
    """

    def __init__(
        self,
        patience: int = 50,
        *,
        cure: bool = False,
        check_every: int | None = None,
        save_to: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(save_to, str | os.PathLike | None):
            raise validation.invalid("save_to", save_to, "a folder's path or None")
        self.patience = validation.count("patience", patience)
        self._cures = validation.flag("cure", cure)
        self._check_every = (
            0 if check_every is None else validation.count("check_every", check_every)
        )
        self._record = Record([], [], None if save_to is None else Path(save_to))
        self._warned: set[str] = set()
        self._until_look = self._until_check = self._batch_bytes = 0
        self._headroom = math.nan
        # These belong to a model or a run, and to no copy of the guard.
        self._rollback: Rollback | None = None
        self._feed: Feed | None = None
        self._handler: IncidentHandler | None = None
        self._hook: TrainFunctionHook | None = None
        self._traces: dict[Any, Any] = {}

    @property
    def incidents(self) -> list[Incident]:
        """Oldest first. Beyond 1,000, those in the middle are dropped."""
        return self._record.incidents

    @property
    def keep_float32(self) -> list[str]:
        """The cure of the latest `fit`'s model so far, ready for `convert`."""
        return list(self._record.keep_float32)

    def on_train_begin(self, logs: Any = None) -> None:
        model = self.model
        optimizers = fit_hook.wrapped_optimizers(model, "NumericsGuard").values()
        scalers = [optimizer.scaler for optimizer in optimizers]
        if not self._rollback or self._rollback.model is not model:
            self._record.keep_float32.clear()  # Another model's layers.
            self._warned.clear()
        if not self._rollback or (self._rollback.model, self._rollback.scalers) != (model, scalers):
            self._rollback, self._feed = Rollback(model, scalers), trainer.feed(model)
        if self._cures or self._check_every:
            require_convertible(layer_paths.of(model))
            if not self._rollback.logs[0].replicas.is_one_process:
                raise ValueError(
                    "`cure` and `check_every` need a single process, since each of several would "
                    "come to its own cure. Leave them out, and `diagnose` the model beforehand."
                )
        if self._record.folder:
            self._record.folder.mkdir(parents=True, exist_ok=True)
        self._rollback.begin_fit()
        self._until_look = self._until_check = self._batch_bytes = 0
        self._headroom = math.nan

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._rollback and self._feed and not (self._hook and self._hook.is_current()):
            model, feed = self.model, self._feed
            self._hook = hook = fit_hook.current(model)
            self._handler = handler = IncidentHandler(
                model, hook, feed, self._rollback.scalers, self._record, cures=self._cures
            )
            first = handler.examine_first if self._cures else None
            listener = Listener(self._after_execution, feed.clear, self._rollback, self._traces)
            hook.listen(self, listener._replace(feed=feed, first=first, at_epoch_end=self._look))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._warn_of_metrics()

    def on_train_end(self, logs: Any = None) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = self._handler = None

    def __getstate__(self) -> dict[str, Any]:
        of_the_run = dict.fromkeys(["_rollback", "_feed", "_handler", "_hook"])
        return vars(self) | of_the_run | {"_traces": {}}

    def _after_execution(self) -> dict[str, Any]:
        # A look waits for the device, so it comes only when something may be due.
        self._until_look -= self._model.steps_per_execution
        self._until_check -= self._model.steps_per_execution
        is_check_due = bool(self._check_every) and self._until_check <= 0
        if self._until_look <= 0 or is_check_due:
            self._look(checks=is_check_due)
        return {"headroom": self._headroom} if self._check_every else {}

    def _look(self, checks: bool = False) -> None:
        if not (self._handler and self._feed and self._rollback):
            return
        handler, feed, count = self._handler, self._feed, self._feed.count()
        current = feed.get(count - 1) if count and (checks or not self._batch_bytes) else None
        self._batch_bytes = self._batch_bytes or batches.bytes_in(feed.whole(current))
        handler.catch_up()
        self._warn_of_metrics()
        scaler, skips = _worst(self._rollback.scalers)
        if skips >= self.patience:
            handler.on_lasting_overflow()
            scaler, skips = _worst(self._rollback.scalers)  # A cure ends the run of skips.
        if skips >= self.patience:
            raise explain(self.model, scaler, handler.explain_stuck_run())
        if checks and current is not None:
            headroom, self._until_check = handler.check(current), self._check_every
            self._headroom = self._headroom if headroom is None else headroom
        room = max(_MOST_HELD_BYTES // max(self._batch_bytes, 1), 2)
        self._until_look = min(self.patience - skips, room, _MOST_HELD_STEPS[self._cures])

    def _warn_of_metrics(self) -> None:
        for name in self._rollback.mended_metrics() if self._rollback else ():
            if name not in self._warned:
                self._warned.add(name)
                warnings.warn(
                    f"The metric {name!r} gave Inf or NaN on a healthy batch, as 0 / 0 does. It "
                    "leaves such batches out, and reads 0 if all are. Training is not affected.",
                    stacklevel=2,
                )


def _worst(scalers: Sequence[LossScaler]) -> tuple[LossScaler, int]:
    skips = [(scaler, int(scaler.consecutive_skips)) for scaler in scalers]
    return max(skips, key=lambda pair: pair[1])
