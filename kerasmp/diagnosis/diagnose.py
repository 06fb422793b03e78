"""`diagnose`: checks its arguments, and leaves the model as it found it."""

import contextlib
from typing import Any

import keras

from kerasmp._internal import keras_private, validation
from kerasmp.conversion import batches
from kerasmp.conversion.assignment import Assignment
from kerasmp.conversion.convert import mixed_or_float32, require_built, require_model
from kerasmp.diagnosis.examination import Examination
from kerasmp.diagnosis.progress import Progress
from kerasmp.diagnosis.report import Report
from kerasmp.policy import Policy


def diagnose(
    model: keras.Layer,
    x: Any,
    y: Any = None,
    *,
    loss: Any = None,
    policy: Policy | str = "mixed_float16",
    batch_size: int = 32,
    max_batches: int | None = None,
) -> Report:
    """Runs a model under a policy and in float32, says what differs and why, and finds a cure.

    A float32 model is examined as `convert` would leave it, and one that already has the policy as
    it is. Either way it is left unchanged.

    Args:
        model: Any Keras model.
        x: Arrays, a dict of arrays, a `tf.data.Dataset` or a `PyDataset`.
        y: The targets of arrays. With targets and a loss, the gradients are examined too.
        loss: As in `compile`. The compiled loss by default.
        policy: A mixed policy; or "float32", to look only for faults that precision does not cause.
        batch_size: For arrays. Use that of training, since gradients shrink as it grows.
        max_batches: All by default, or 100 of a dataset that does not tell its length.

    Returns:
        A `Report`.

    Raises:
        ValueError: If the data is empty or does not fit the model, or if the model has quantized
            or 16-bit weights.
        NotImplementedError: On JAX and PyTorch.

    >>> big = keras.initializers.Constant(300.0)
    >>> model = keras.Sequential([
    ...     keras.Input((1,)),
    ...     keras.layers.Dense(1, kernel_initializer=big, name="loud"),
    ...     keras.layers.Dense(1, name="head"),
    ... ])
    >>> report = diagnose(model, [[300.0]])
    >>> report.first_nonfinite, report.keep_float32
    ('loud', ['loud'])
    """
    policy = mixed_or_float32(policy)
    most = None if max_batches is None else validation.count("max_batches", max_batches)
    data = batches.Batches(
        require_model(model), x, y, validation.count("batch_size", batch_size), most
    )
    first = next(iter(data))
    loss_function = _loss_function(model, loss, has_targets=first.y is not None)
    require_built(model, first.x)
    assignment = Assignment(model)
    with contextlib.closing(Progress()) as progress:
        try:
            return Examination(assignment, policy, loss_function, progress).report(data)
        finally:
            assignment.undo()


def _loss_function(model: keras.Layer, loss: Any, *, has_targets: bool) -> Any:
    if loss is not None and not has_targets:
        raise ValueError("`loss` needs targets. Pass `y`, or a dataset that yields `(x, y)` pairs.")
    if not isinstance(model, keras.Model):
        if loss is not None:
            raise validation.invalid("model", model, "a `keras.Model` when there is a `loss`")
        return None
    has_own = type(model).compute_loss is not keras.Model.compute_loss
    if has_targets and (loss is not None or model.loss is not None or has_own):
        return keras_private.loss_function(model, loss)
    return None
