"""Implements `diagnose`, which checks its arguments and leaves the work to `pipeline.py`."""

import contextlib
from collections.abc import Mapping
from typing import Any

import keras

from kerasmp._internal import validation
from kerasmp._internal.progress import progress_line
from kerasmp._keras.layer_tree import require_model
from kerasmp.analysis.diagnosis.pipeline import diagnose_batches
from kerasmp.analysis.diagnosis.report import Report
from kerasmp.plan import step_plan
from kerasmp.policy import Policy, resolved
from kerasmp.sandbox.batches import Batches
from kerasmp.sandbox.sandbox import built_sandbox


def diagnose(
    model: keras.Layer,
    x: Any,
    y: Any = None,
    *,
    loss: Any = None,
    policy: Policy | str = "mixed_float16",
    batch_size: int = 32,
    max_batches: int | None = None,
    sample_weight: Any = None,
    class_weight: Mapping[int, float] | None = None,
) -> Report:
    """Runs a model under a policy and in float32, says what differs and why, and finds a cure.

    It runs inference and the real training step, which may be the model's own. Both formats get the
    same random draws. The model and its optimizers are left unchanged. Meanwhile 16-bit weights get
    float32 copies, for the reference run.

    What is diagnosed depends on the model:

    - A float32 model is diagnosed as `convert` would leave it.
    - A model that already has the policy is diagnosed as it is.
    - If only its training step has the policy, from `wrap(optimizer, policy=...)`, only that step
      is diagnosed.

    Args:
        model: Any Keras model.
        x: As in `fit`: arrays, sparse matrices, a dataset, a `DataLoader` or a generator, or raw
            data for a KerasHub task. It is read once.
        y: The targets, if `x` is arrays. With targets and a loss, the gradients are checked too.
        loss: A loss as `compile` takes it. By default it is the compiled loss.
        policy: A mixed or a pure policy; or "float32", to look only for faults that precision does
            not cause.
        batch_size: The batch size, if `x` is arrays. Use the one that you train with, since the
            gradients shrink as it grows.
        max_batches: The largest number of batches to read. By default it reads all of them, or 100
            from a dataset that does not tell its length.
        sample_weight: A weight for each sample, if `x` is arrays, as in `fit`.
        class_weight: A weight for each class's samples, as in `fit`.

    Returns:
        A `Report`.

    Raises:
        ValueError: If the data is empty or does not fit the model.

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
    policy = resolved(policy)
    most = None if max_batches is None else validation.count("max_batches", max_batches)
    size = validation.count("batch_size", batch_size)
    data = Batches(
        require_model(model), x, y, sample_weight, class_weight, batch_size=size, most=most
    )
    if loss is not None and data.first.y is None:
        raise ValueError("`loss` needs targets. Pass `y`, or a dataset that yields `(x, y)` pairs.")
    if loss is not None and not isinstance(model, keras.Model):
        raise validation.invalid("model", model, "a `keras.Model` when there is a `loss`")
    sandbox = built_sandbox(model, data.first, loss)
    is_step_policy = step_plan.training_policy(model) == policy.name
    as_it_trains = step_plan.as_in_step(model) if is_step_policy else contextlib.nullcontext()
    with progress_line("diagnose") as show, as_it_trains:
        report = diagnose_batches(
            sandbox, policy.name, data.first, data, compiles=True, show=show
        ).report
    if report.batches == data.most != data.length:
        rest = "the data may have more" if data.length is None else f"it has {data.length}"
        report.notes.append(
            f"It stopped after {report.batches} batches, and {rest}: see `max_batches`."
        )
    return report
