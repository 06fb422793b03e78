"""`diagnose`: checks its arguments, and leaves the model as it found it.

The work itself is in `stages.py`.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import keras

from kerasmp._internal import validation
from kerasmp._internal.progress import progress_line
from kerasmp._keras.layer_tree import require_model
from kerasmp.analysis.diagnosis.report import Report
from kerasmp.analysis.diagnosis.stages import examine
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

    It runs inference and the real training step, the model's own if it has one, with the same
    random draws on both sides. A float32 model is examined as `convert` would leave it, and one
    that already has the policy as it is. If only its training step has the policy, from
    `wrap(optimizer, policy=...)`, only that is examined. The model and its optimizers are left
    unchanged.
    16-bit weights get float32 copies meanwhile, for the reference.

    Args:
        model: Any Keras model.
        x: As in `fit`: arrays, sparse matrices, a dataset, a `DataLoader` or a generator, or raw
            data for a KerasHub task. It is read once.
        y: The targets of arrays. With targets and a loss, the gradients are examined too.
        loss: As in `compile`. The compiled loss by default.
        policy: A mixed or a pure policy; or "float32", to look only for faults that precision does
            not cause.
        batch_size: For arrays. Use that of training, since gradients shrink as it grows.
        max_batches: All by default, or 100 of a dataset that does not tell its length.
        sample_weight: The weights of the samples of arrays, as in `fit`.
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
    is_the_steps = step_plan.training_policy(model) == policy.name
    as_it_trains = step_plan.as_in_step(model) if is_the_steps else contextlib.nullcontext()
    with progress_line("diagnose") as show, as_it_trains:
        report = examine(sandbox, policy.name, data.first, data, compiles=True, show=show).report
    if report.batches == data.most != data.length:
        rest = "the data may have more" if data.length is None else f"it has {data.length}"
        report.notes.append(
            f"It stopped after {report.batches} batches, and {rest}: see `max_batches`."
        )
    return report
