"""Decides how a model can be run on the user's data, and notes what that leaves out."""

from collections.abc import Callable
from typing import Any

import keras

from kerasmp._keras.interception import has_own
from kerasmp.analysis.diagnosis.findings import raises
from kerasmp.analysis.diagnosis.recording.runs import Case
from kerasmp.backend.errors import catching
from kerasmp.sandbox.batches import Batch
from kerasmp.sandbox.dataflow import Flow
from kerasmp.sandbox.sandbox import Sandbox


def choose(
    sandbox: Sandbox, flow: Flow, batch: Batch, run: Callable[[Case], Any]
) -> tuple[list[Case], list[str]]:
    """Returns the cases to diagnose, and notes on what they leave out.

    Usually there is one case for inference and then one for training. `run` tries a case in
    float32, and raises if the model cannot be run in that way.
    """
    model = sandbox.model
    notes = []
    inference = Case(batch, False, 0, with_loss=False, has_step=False, needs_step=False)
    if sandbox.has_own_step:
        sandbox.prepare_step(batch)
        training = inference._replace(training=True, has_step=True, needs_step=True)
        error = _error(run, training)
        can_call = _error(run, inference) is None
        if error is None:
            if has_own(model, "test_step"):
                notes.append("The model's own `test_step` was not run.")
            return [inference if can_call else training._replace(training=False), training], notes
        if not can_call:
            raise error
        notes.append(f"Its own `train_step` was NOT examined: in float32 too, {raises(error)}")
        sandbox.use_default_step()

    has_loss = sandbox.has_loss
    adds_loss = has_own(model, "compute_loss") or any(flow.losses.values())
    if has_loss:
        with_loss = batch.y is not None
    else:
        with_loss = adds_loss and isinstance(model, keras.Model)
    inference = inference._replace(with_loss=with_loss)
    if not with_loss:
        lack = "there are no targets" if batch.y is None else "there are targets but no loss"
        notes.append(f"Gradients were not examined: {lack}.")
    elif not has_loss:
        error = _error(run, inference)
        if error:
            notes.append(f"Gradients were not examined: for the loss, {raises(error)}")
            inference = inference._replace(with_loss=False)
    has_step = inference.with_loss and bool(model.trainable_weights)
    training = inference._replace(training=True, has_step=has_step)
    if has_step:
        sandbox.prepare_step(batch)
        return [inference, training], notes
    # Some models train only with further arguments.
    error = _error(run, training)
    if error:
        return [inference], [*notes, f"Training was not examined: in float32 too, {raises(error)}"]
    return [inference, training], notes


def _error(run: Callable[[Case], Any], case: Case) -> Exception | None:
    with catching() as outcome:
        run(case)
    return outcome.error
