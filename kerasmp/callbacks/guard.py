"""The callback that keeps a bad batch from doing lasting harm, and stops a run that is stuck."""

from collections.abc import Callable
from typing import Any, final

import keras

from kerasmp import errors
from kerasmp.callbacks import rollback
from kerasmp.callbacks.execution import Execution, wrapped_optimizers
from kerasmp.models import pitfalls
from kerasmp.scalers.base import LossScaler, journal_of


@final
class NonFiniteError(FloatingPointError):
    """Training is stuck on skipped steps.

    Attributes:
        cause: "weights", "loss" or "gradients": the first of these that is not finite.
        variables: The paths of the weights that are not finite, or else whose gradients are not.
    """

    def __init__(self, message: str, cause: str = "", variables: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.cause = cause
        self.variables = variables


@final
class NumericsGuard(keras.callbacks.Callback):
    """Keeps a bad batch out of BatchNormalization's statistics and the running metrics.

    Args:
        patience: The skipped steps in a row after which it raises `NonFiniteError`. The default
            leaves room for the 29 halvings from the first scale down to the lowest.
    """

    def __init__(self, patience: int = 50) -> None:
        super().__init__()
        self.patience = errors.count("patience", patience)
        self._scalers: list[LossScaler] = []
        self._guarded: tuple[Any, Callable[..., Any]] | None = None
        self._until_check = 0

    def on_train_begin(self, logs: Any = None) -> None:
        self._scalers = [o.scaler for o in wrapped_optimizers(self.model, "NumericsGuard").values()]
        self._until_check = 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        execution = Execution.next_of(self.model)
        if self._guarded is None or self._guarded[0] is not execution.original:
            journals = [journal_of(scaler) for scaler in self._scalers]
            self._guarded = execution.original, rollback.train_function(self.model, journals)
        execution.function = self._guarded[1]
        execution.afterwards[self] = self._check

    def _check(self, logs: Any) -> Any:
        # Reading a counter waits for the device, so it is read only when it could have run out.
        self._until_check -= self.model.steps_per_execution
        if self._until_check <= 0:
            worst = max(self._scalers, key=lambda scaler: int(scaler.consecutive_skips))
            self._until_check = self.patience - int(worst.consecutive_skips)
            if self._until_check <= 0:
                raise _explain(self.model, worst)
        return logs


def _explain(model: keras.Model, scaler: LossScaler) -> NonFiniteError:
    journal = journal_of(scaler)
    stuck = f"Training is stuck: {int(scaler.consecutive_skips)} steps in a row were skipped."
    if weights := tuple(weight.path for weight in pitfalls.nonfinite(model.weights)):
        return NonFiniteError(
            f"{stuck} The weights are not finite: {errors.listed(weights)}. No batch can undo "
            "that. Load a checkpoint from before, and check where these weights came from.",
            "weights",
            weights,
        )
    names = tuple(journal.nonfinite_gradients())
    if journal.last_loss_was_bad():
        return NonFiniteError(
            f"{stuck} The loss is not finite before it is scaled, so no scale can help: the data "
            f"is bad or the forward pass overflows. It spoils the gradients of "
            f"{errors.listed(names)}. `kerasmp.diagnose(model, x, y)` finds the layer.",
            "loss",
            names,
        )
    scale = float(scaler.scale)
    if scale < 1:
        advice = (
            f"at any scale, down to {scale:g}. Look for an op with an infinite derivative, such as "
            "the root or the norm of 0, or run `kerasmp.diagnose(model, x, y)`."
        )
    else:
        advice = (
            f"at a scale of {scale:g}, and may not be at any scale. Lower the scale, or give a "
            "dynamic one more `patience`, or run `kerasmp.diagnose(model, x, y)`."
        )
    message = f"{stuck} The loss is finite, but the gradients of {errors.listed(names)} are not"
    return NonFiniteError(f"{message} finite {advice}", "gradients", names)
