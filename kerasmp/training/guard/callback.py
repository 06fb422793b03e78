"""The callback that keeps a bad batch from doing lasting harm, and cures or stops a stuck run."""

import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, final

import keras

from kerasmp._internal import validation
from kerasmp._keras.records import attach, attached
from kerasmp.training.guard.guarded_fit import GuardedFit, Settings
from kerasmp.training.guard.incident_log import Record
from kerasmp.training.guard.incidents import Incident
from kerasmp.training.run import Run, current_run, model_record, require_wrapped


@final
class NumericsGuard(keras.callbacks.Callback):
    """Keeps a bad batch out of the layers' state and the metrics, and cures or stops a stuck run.

    With a wrapped optimizer, `fit` and `train_on_batch` have one by default. Pass your own to
    `fit` to change its arguments.

    State is any variable that the model's attributes or code lead to, whether or not Keras lists
    it. Seeds move on, or a draw that gives NaN would come again. A metric that is not finite on a
    healthy batch, as with 0 / 0, leaves that batch out, with one warning.

    A cure is tested on the batch that failed, and taken back if that still fails after three tries.
    A cured layer's weights become float32. If no layer would be left in float16, the model goes to
    bfloat16 where the hardware has it, and otherwise to float32.

    Args:
        patience: The skipped steps in a row after which it stops the run. The default leaves room
            for the 29 halvings from the first scale down to the lowest. It also stops the run if
            more than half of so many batches were lost to NaN or Inf that is not the scale's.
        cure: Examines the first batch, later ones at growing intervals, and each incident. For a
            fault of precision it moves the fewest layers to float32, for good, trains on the
            batches that it lost, and goes on.
        check_every: Examines the current batch every so many steps instead, and logs `headroom`:
            the powers of two that the fullest 16-bit layer has left. Below 2, it is cured.
        save_to: A folder for each incident's batch and report.

    Raises:
        NonFiniteError: From `fit`, when the run is stuck.
        ValueError: If an argument is not one of the above; from `fit`, if no optimizer is wrapped.

    >>> import kerasmp, numpy as np
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.BatchNormalization()])
    >>> model.compile(kerasmp.wrap("sgd"), "mse")
    >>> x, guard = np.array([[1.0], [np.inf]]), NumericsGuard(patience=10)
    >>> _ = model.fit(x, x, verbose=0, shuffle=False, callbacks=[guard])
    Step 0: NaN or Inf in the data, in row 1. The batch was skipped.
    This `fit` skipped 1 of its 1 batches for NaN or Inf in the data.
    >>> model.layers[0].moving_mean.numpy().tolist()
    [0.0]
    """

    def __init__(
        self,
        patience: int = 50,
        *,
        cure: bool = True,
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
        self._record = Record([], [], None if save_to is None else Path(save_to), set())
        self._latest_model: Callable[[], Any] = _no_model
        self._fit: GuardedFit | None = None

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
        require_wrapped(model, "NumericsGuard")
        run = current_run(model)
        if run is None:
            raise ValueError(
                "`NumericsGuard` works inside Keras's `fit` only. Leave it out of a custom loop."
            )
        if self._latest_model() is not model:  # The cure so far names another model's layers.
            self._latest_model = weakref.ref(model)
            self._record.keep_float32.clear()
            self._record.said.clear()
        if self._record.folder:
            self._record.folder.mkdir(parents=True, exist_ok=True)
        settings = Settings(self.patience, self._cures, self._check_every, in_fit=True)
        self._fit = GuardedFit(model, run, self._record, settings, on_recompile=self.on_train_begin)
        run.at_exit.callback(setattr, self, "_fit", None)

    def on_train_end(self, logs: Any = None) -> None:
        if self._fit:
            self._fit.require_an_update()
            self._fit.count_bad_data()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fit": None, "_latest_model": _no_model}


def _no_model() -> None:
    return None


def guard_one_batch(guard: NumericsGuard, model: keras.Model, run: Run) -> None:
    """For `train_on_batch`. All its calls until the next `compile` count as one `fit`."""
    compilation = model_record(model).compilation
    guarded = attached(compilation, GuardedFit)
    if guarded and guarded.can_go_on():
        guarded.go_on(run)
    else:
        settings = Settings(guard.patience, cures=True, check_every=0, in_fit=False)
        attach(compilation, GuardedFit(model, run, guard._record, settings))  # noqa: SLF001


def state_of(guard: NumericsGuard) -> dict[str, Any]:
    """For a backup, during `fit`."""
    return guard._fit.state() if guard._fit else {}  # noqa: SLF001


def resume(guard: NumericsGuard, state: dict[str, Any]) -> None:
    """After `on_train_begin`: goes on from a `state_of`."""
    if guard._fit and state:  # noqa: SLF001
        guard._fit.resume(state)  # noqa: SLF001
