"""Defines the error that stops a stuck run, and words its message."""

from typing import final

import keras

from kerasmp._internal import validation
from kerasmp.plan import lint
from kerasmp.scalers.base import LossScaler
from kerasmp.step.step_log import log_of
from kerasmp.training.guard import explanations
from kerasmp.training.guard.incidents import Incident

_CLEAN = "Fill in those values, or leave their rows out."
_DIAGNOSE = "`kerasmp.diagnose(model, x, y)` finds the layer."


@final
class NonFiniteError(FloatingPointError):
    """Reports that training is stuck on skipped steps, or skips most of its batches.

    Args:
        message: What happened, and what to do next.
        cause: "weights", "loss" or "gradients": the first of these that is not finite.
        variables: The paths of the weights that are not finite. If all weights are finite, these
            are the paths of those whose gradients are not.
        incident: The `Incident` that began the stuck run.

    >>> NonFiniteError("Training is stuck.", "loss").cause
    'loss'
    """

    def __init__(
        self,
        message: str,
        cause: str = "",
        variables: tuple[str, ...] = (),
        incident: Incident | None = None,
    ) -> None:
        super().__init__(message)
        self.cause = cause
        self.variables = variables
        self.incident = incident


def explain_lost_batches(
    count: int, size: int, incident: Incident | None, bad_inputs: str
) -> NonFiniteError:
    """Returns the error of a run that has skipped `count` of its last `size` batches.

    `bad_inputs` names the inputs and the columns of bad data.
    """
    message = f"Training drops most of its data: {count} of the last {size} batches were skipped."
    if incident and incident.kind == "data":
        found = f"They hold NaN or Inf in {bad_inputs or 'the data'}. {_CLEAN}"
    else:
        found = (explanations.advice(incident) if incident else "") or _DIAGNOSE
    return NonFiniteError(f"{message} {found}", "loss", (), incident)


def explain(
    model: keras.Model, scaler: LossScaler, incident: Incident | None, bad_inputs: str
) -> NonFiniteError:
    """Returns the error of a run that has skipped too many steps in a row."""
    message = f"Training is stuck: {int(scaler.consecutive_skips)} steps in a row were skipped"
    message += f", from step {incident.step:,} on." if incident else "."
    cause, variables, general = _from_the_last_step(model, scaler)
    found = explanations.advice(incident) if incident else ""
    if incident and incident.kind == "data":
        rows = validation.listed(map(str, incident.rows))
        found = f"That batch holds NaN or Inf, in row {rows}."
        if bad_inputs:
            found += f" Look at {bad_inputs}. {_CLEAN}"
    elif incident and incident.report and incident.report.ok:
        found = "Op by op that batch does not fail, so look at what tracing or compiling changes."
    # A bad loss spoils all gradients. If the layer at fault is known, their names add nothing.
    is_explained = cause == "loss" and incident is not None and incident.layer is not None
    words = [message, "" if is_explained else general, found]
    return NonFiniteError(" ".join(filter(None, words)), cause, variables, incident)


def _from_the_last_step(model: keras.Model, scaler: LossScaler) -> tuple[str, tuple[str, ...], str]:
    """Returns the cause, the affected variables and the message, from the last step's log alone."""
    log = log_of(scaler)
    weights = tuple(weight.path for weight in lint.nonfinite(model, model.weights))
    if weights:
        message = (
            f"The weights are not finite: {validation.listed(weights)}. No batch can undo that. "
            "Load a checkpoint from before, and check where these weights came from."
        )
        return "weights", weights, message
    names = tuple(log.nonfinite_gradients())
    if log.last_loss_was_bad():
        message = (
            "The loss is not finite before it is scaled, so no scale can help: the data is bad or "
            f"the forward pass overflows. It spoils the gradients of {validation.listed(names)}. "
            f"{_DIAGNOSE}"
        )
        return "loss", names, message
    scale = float(scaler.scale)
    if scale < 1:
        advice = (
            f"at any scale, down to {scale:g}. Look for an op with an infinite derivative, such as "
            "the root or the norm of 0."
        )
    else:
        advice = (
            f"at a scale of {scale:g}, and may not be at any scale. Lower the scale, or give a "
            "dynamic one more `patience`."
        )
    listed = validation.listed(names)
    message = f"The loss is finite, but the gradients of {listed} are not finite {advice}"
    return "gradients", names, message
