"""Defines `NumericsGuard`, the callback through which users configure and read the guard."""

import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, final

import keras

from kerasmp._internal import validation
from kerasmp._keras.records import attach, attached
from kerasmp.training.guard.apply_cure import cured_layers
from kerasmp.training.guard.guarded_fit import GuardedFit, Settings
from kerasmp.training.guard.incident_log import GuardMemory
from kerasmp.training.guard.incidents import Incident
from kerasmp.training.run import TrainingRun, current_run, model_record, require_wrapped


@final
class NumericsGuard(keras.callbacks.Callback):
    """Keeps a bad batch out of the layers' state and the metrics, and cures or stops a stuck run.

    With a wrapped optimizer, `fit` and `train_on_batch` have a guard by default. To change its
    arguments, pass one of your own to `fit`.

    State means any variable that the model's attributes or code can reach, whether or not Keras
    lists it. Random seeds are not put back, or else a draw that gives NaN would be repeated. A
    metric that is not finite on a healthy batch, as with 0 / 0, leaves that batch out and warns
    once.

    A cure moves the fewest layers to float32, together with their weights. It is tested on the
    batch that failed, and is undone if that batch still fails after three tries. If no layer would
    be left in float16, the model moves to bfloat16 where the hardware has it, and otherwise to
    float32.

    Args:
        patience: The number of skipped steps in a row after which the run is stopped. The default
            leaves room for the 29 halvings from the first loss scale down to the lowest. The run is
            also stopped if, of that many batches, more than half were lost to NaN or Inf that the
            loss scale did not cause.
        cure: Whether to look for faults of precision, and to cure them. The guard then checks the
            first batch, later ones at growing intervals, and each batch that fails. After a cure,
            it trains on the batches that were lost.
        check_every: Checks the current batch every so many steps, in place of the growing
            intervals. It then also logs `headroom`, which is how many powers of two the fullest
            16-bit layer has left before it overflows. A layer with fewer than 2 is cured.
        save_to: A folder in which to save each incident's batch and report.

    Raises:
        NonFiniteError: From `fit`, when the run is stuck.
        ValueError: If an argument has another value, or from `fit` if no optimizer is wrapped.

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
        self._memory = GuardMemory([], [], None if save_to is None else Path(save_to), set())
        self._latest_model: Callable[[], Any] = _no_model
        self._fit: GuardedFit | None = None

    @property
    def incidents(self) -> list[Incident]:
        """Returns the incidents, oldest first. Of more than 1,000, the middle ones are dropped."""
        return self._memory.incidents

    @property
    def keep_float32(self) -> list[str]:
        """Returns the layers of the latest model's cure, in the form that `convert` takes."""
        return list(self._memory.keep_float32)

    def on_train_begin(self, logs: Any = None) -> None:
        model = self.model
        require_wrapped(model, "NumericsGuard")
        run = current_run(model)
        if run is None:
            raise ValueError(
                "`NumericsGuard` works inside Keras's `fit` only. Leave it out of a custom loop."
            )
        self._follow(model)
        if self._memory.folder:
            self._memory.folder.mkdir(parents=True, exist_ok=True)
        settings = Settings(self.patience, self._cures, self._check_every, in_fit=True)
        self._fit = GuardedFit(model, run, self._memory, settings, on_recompile=self.on_train_begin)
        run.at_exit.callback(setattr, self, "_fit", None)

    def on_train_end(self, logs: Any = None) -> None:
        if self._fit:
            self._fit.require_an_update()
            self._fit.count_bad_data()

    def _follow(self, model: keras.Model) -> None:
        """Forgets what the guard knew of any other model, and takes over this model's cure.

        A model keeps its cure through `compile` and in its file, but gets a new default guard.
        """
        if self._latest_model() is not model:
            self._latest_model = weakref.ref(model)
            self._memory.keep_float32[:] = cured_layers(model)
            self._memory.said.clear()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fit": None, "_latest_model": _no_model}


def _no_model() -> None:
    return None


def guard_one_batch(guard: NumericsGuard, model: keras.Model, run: TrainingRun) -> None:
    """Guards one call of `train_on_batch`.

    All calls until the next `compile` count as one `fit`.
    """
    compilation = model_record(model).compilation
    guarded = attached(compilation, GuardedFit)
    if guarded and guarded.can_go_on():
        guarded.go_on(run)
    else:
        guard._follow(model)  # noqa: SLF001
        settings = Settings(guard.patience, cures=True, check_every=0, in_fit=False)
        attach(compilation, GuardedFit(model, run, guard._memory, settings))  # noqa: SLF001


def state_of(guard: NumericsGuard) -> dict[str, Any]:
    """Returns the guard's state during `fit`, for a backup."""
    return guard._fit.state() if guard._fit else {}  # noqa: SLF001


def resume(guard: NumericsGuard, state: dict[str, Any]) -> None:
    """Restores a state that `state_of` has returned. Call it after `on_train_begin`."""
    if guard._fit and state:  # noqa: SLF001
        guard._fit.resume(state)  # noqa: SLF001
