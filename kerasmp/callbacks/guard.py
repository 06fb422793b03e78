"""The callback that keeps a bad batch from doing lasting harm, and stops a run that is stuck."""

import warnings
from typing import Any, final

import keras

from kerasmp._internal import validation
from kerasmp.callbacks import train_function_hook
from kerasmp.callbacks.rollback import Rollback
from kerasmp.callbacks.train_function_hook import Listener, TrainFunctionHook
from kerasmp.conversion import lint
from kerasmp.scalers.base import LossScaler
from kerasmp.step import step_log


@final
class NonFiniteError(FloatingPointError):
    """Training is stuck on skipped steps.

    Args:
        message: What happened, and what to do next.
        cause: "weights", "loss" or "gradients": the first of these that is not finite.
        variables: The paths of the weights that are not finite, or else whose gradients are not.

    >>> NonFiniteError("Training is stuck.", "loss").cause
    'loss'
    """

    def __init__(self, message: str, cause: str = "", variables: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.cause = cause
        self.variables = variables


@final
class NumericsGuard(keras.callbacks.Callback):
    """Keeps a bad batch out of the layers' state and the metrics, and stops a run that is stuck.

    Args:
        patience: The skipped steps in a row after which it stops the run. The default leaves room
            for the 29 halvings from the first scale down to the lowest.

    Raises:
        NonFiniteError: From `fit`, when the run is stuck.
        ValueError: If `patience` is no whole number; from `fit`, if no optimizer is wrapped.

    >>> import kerasmp, numpy as np
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.BatchNormalization()])
    >>> model.compile(kerasmp.wrap("sgd"), "mse")
    >>> x = np.array([[1.0], [np.inf]])
    >>> _ = model.fit(x, x, verbose=0, callbacks=[NumericsGuard()])
    >>> model.layers[0].moving_mean.numpy().tolist()
    [0.0]
    """

    def __init__(self, patience: int = 50) -> None:
        super().__init__()
        self.patience = validation.count("patience", patience)
        self._scalers: list[LossScaler] = []
        self._rollback: Rollback | None = None
        self._hook: TrainFunctionHook | None = None
        self._traces: dict[Any, Any] = {}
        self._until_check = 0
        self._warned: set[str] = set()

    def on_train_begin(self, logs: Any = None) -> None:
        model = self.model
        optimizers = train_function_hook.wrapped_optimizers(model, "NumericsGuard").values()
        self._scalers = [optimizer.scaler for optimizer in optimizers]
        step_logs = list(map(step_log.of, self._scalers))
        if not self._rollback or (self._rollback.model, self._rollback.logs) != (model, step_logs):
            self._rollback = Rollback(model, step_logs)
        self._rollback.begin_fit()
        self._until_check = 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._rollback and not (self._hook and self._hook.is_current()):
            self._hook = hook = train_function_hook.current(self.model)
            hook.listen(self, Listener(self._check, lambda: None, self._rollback, self._traces))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._warn_of_metrics()

    def on_train_end(self, logs: Any = None) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_scalers": [], "_rollback": None, "_hook": None, "_traces": {}}

    def _check(self) -> dict[str, Any]:
        # Reading a counter waits for the device, so it is read only when it could have run out.
        self._until_check -= self._model.steps_per_execution
        if self._until_check <= 0:
            self._warn_of_metrics()
            worst = max(self._scalers, key=lambda scaler: int(scaler.consecutive_skips))
            self._until_check = self.patience - int(worst.consecutive_skips)
            if self._until_check <= 0:
                raise _explain(self.model, worst)
        return {}

    def _warn_of_metrics(self) -> None:
        for name in self._rollback.mended_metrics() if self._rollback else ():
            if name not in self._warned:
                self._warned.add(name)
                warnings.warn(
                    f"The metric {name!r} gave Inf or NaN on a healthy batch, as 0 / 0 does. It "
                    "leaves such batches out, and reads 0 if all are. Training is not affected.",
                    stacklevel=2,
                )


def _explain(model: keras.Model, scaler: LossScaler) -> NonFiniteError:
    log = step_log.of(scaler)
    stuck = f"Training is stuck: {int(scaler.consecutive_skips)} steps in a row were skipped."
    if weights := tuple(weight.path for weight in lint.nonfinite(model, model.weights)):
        return NonFiniteError(
            f"{stuck} The weights are not finite: {validation.listed(weights)}. No batch can undo "
            "that. Load a checkpoint from before, and check where these weights came from.",
            "weights",
            weights,
        )
    names = tuple(log.nonfinite_gradients())
    if log.last_loss_was_bad():
        return NonFiniteError(
            f"{stuck} The loss is not finite before it is scaled, so no scale can help: the data "
            f"is bad or the forward pass overflows. It spoils the gradients of "
            f"{validation.listed(names)}. `kerasmp.diagnose(model, x, y)` finds the layer.",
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
    message = f"{stuck} The loss is finite, but the gradients of {validation.listed(names)} are not"
    return NonFiniteError(f"{message} finite {advice}", "gradients", names)
