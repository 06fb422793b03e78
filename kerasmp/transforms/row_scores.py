"""Splits a loss or a metric into the part that looks at each row, and the rest.

A *score* is a loss or a metric. The first part runs on each chunk. The rest stays Keras's own code,
which gets the rows' values and applies the weights, the masks and the reduction.

A trial shows whether a score can be split. It runs the score on a few rows, together and apart,
with the labels of real batches.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, final

import keras
import numpy as np
from keras import ops

from kerasmp._internal import formats
from kerasmp._keras.calls import RecordingScope, attach_mask, mask_of
from kerasmp._keras.layers import attach_logits, logits_of
from kerasmp._keras.records import attached_or_new
from kerasmp._keras.trainer import function_of, with_function
from kerasmp._keras.variables import scope_with
from kerasmp.backend import Tensor, trainer
from kerasmp.backend.errors import catching

# A trial has this many samples, and this many positions in each.
_SAMPLE = 2, 3


class Rows(NamedTuple):
    """Holds some rows of a batch along one leading axis. `weights` and `mask` may be None."""

    labels: Tensor
    predictions: Tensor
    weights: Tensor | None
    mask: Tensor | None

    def shaped(self, leading: tuple[int, ...]) -> "Rows":
        labels, predictions, weights, mask = (reshaped(part, leading, 1) for part in self)
        if mask is not None:
            attach_mask(predictions, mask)
        return Rows(labels, predictions, weights, mask)


@final
class PerRow:
    """Computes a loss, or a metric that is the mean of a function, for each row.

    Attributes:
        is_known: Whether the function is one of Keras's categorical ones, which need no trial.
        has_mask: Whether the last call left out some rows, as `ignore_class` does.
    """

    def __init__(self, owner: Any, rank: int) -> None:
        self.owner = owner
        self.has_mask = False
        function, options = function_of(owner)
        name = getattr(function, "__name__", "") if options.get("axis", -1) == -1 else ""
        self.is_known = "categorical" in name and function.__module__.startswith("keras.")
        # An unknown function may rely on its input's rank, so it gets further axes of length 1. A
        # known one does not, since such an axis makes a softmax slow on PyTorch.
        self._leading = (-1,) if self.is_known else _rows_in_rank(rank)

    def __call__(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """Returns a value for each row, and whether each row counts."""
        values = self.whole(rows._replace(mask=None).shaped(self._leading))
        self.has_mask = mask_of(values) is not None
        counts = mask_of(values) if self.has_mask else ops.ones_like(values, "bool")
        return ops.reshape(values, (-1,)), ops.reshape(counts, (-1,))

    def whole(self, rows: Rows) -> Tensor:
        if isinstance(self.owner, keras.Loss):
            both = (ops.convert_to_tensor(part, self.owner.dtype) for part in rows[:2])
            return self.owner.call(*both)
        function, options = function_of(self.owner)
        return function(rows.labels, rows.predictions, **options)

    def update(self, values: Tensor, labels: Any, stand_in: Tensor, weights: Any) -> None:
        """Updates a metric with the rows' values.

        `stand_in` replaces the outputs and has their mask.
        """
        with_function(self.owner, lambda *_, **__: values).update_state(labels, stand_in, weights)


@final
class Additive:
    """Computes what rows add to a metric whose variables are sums over the rows.

    Attributes:
        averages: For each variable, whether the metric first takes the mean over each sample's
            positions.
    """

    def __init__(self, owner: keras.Metric, rank: int, *, weighted: bool) -> None:
        self._weighted = weighted
        self.owner = owner
        self._leading = _rows_in_rank(rank)
        self.averages: list[bool] = []

    def __call__(self, rows: Rows) -> list[Tensor]:
        """Returns what these rows add to each of the metric's variables."""
        return self.whole(rows.shaped(self._leading))

    def whole(self, rows: Rows) -> list[Tensor]:
        variables = self.owner.variables
        with RecordingScope({id(v): ops.zeros(v.shape, v.dtype) for v in variables}) as scope:
            self.owner.update_state(
                rows.labels,
                rows.predictions,
                sample_weight=rows.weights if self._weighted else None,
            )
        return [scope.state_mapping[id(variable)] for variable in variables]

    def update(self, sums: list[Tensor], positions: Any) -> None:
        for variable, total, averages in zip(
            self.owner.variables, sums, self.averages, strict=True
        ):
            variable.assign_add(total / ops.cast(positions, total.dtype) if averages else total)


class NotRowByRowError(ValueError):
    """Reports that a loss, a metric or a layer needs more than one row at a time."""


@dataclasses.dataclass
class _Trials:
    """Remembers the trials that a score has passed, with the `averages` that each showed."""

    passed: dict[Any, list[bool]] = dataclasses.field(default_factory=dict)


def split(
    owner: Any, output: Any, labels: Any, real: np.ndarray | None, *, weighted: bool
) -> PerRow | Additive:
    """Returns the row-by-row part of a loss or a metric, after a trial if it needs one.

    Args:
        owner: The loss or the metric.
        output: The model's output. Only its shape and whether it has a mask count.
        labels: The labels. Only their shape and dtype count.
        real: The labels of a real batch, if one is known.
        weighted: Whether the metric takes sample weights.

    Raises:
        NotRowByRowError: If the trial fails.
    """
    shape = tuple(output.shape)
    rank = len(shape) - 1
    score = (
        PerRow(owner, rank) if function_of(owner)[0] else Additive(owner, rank, weighted=weighted)
    )
    if isinstance(score, PerRow) and score.is_known:
        return score
    passed = attached_or_new(owner, _Trials).passed
    is_masked = isinstance(score, PerRow) and mask_of(output) is not None
    for given in [None] if real is None else _telling_rows(real, rank):
        key = (
            rank,
            len(labels.shape),
            weighted,
            is_masked,
            None if given is None else given.tobytes(),
        )
        if key not in passed:
            with trainer.outside_of_trace(), scope_with(None):
                passed[key] = _try(score, shape, _sample(shape, labels, given, weighted, is_masked))
    if isinstance(score, Additive):
        score.averages = passed[key]
    return score


def reshaped(tensor: Tensor | None, leading: tuple[Any, ...], in_place_of: int) -> Any:
    """Replaces a tensor's first `in_place_of` axes by `leading`, and those of its logits too."""
    if tensor is None:
        return None
    result = ops.reshape(tensor, (*leading, *tuple(tensor.shape)[in_place_of:]))
    logits = logits_of(tensor)
    if logits is not None:
        attach_logits(result, reshaped(logits, leading, in_place_of))
    return result


def widened(tensor: Tensor) -> Tensor:
    result = formats.to_float32(tensor)
    logits = logits_of(tensor)
    if result is not tensor and logits is not None:
        attach_logits(result, formats.to_float32(logits))
    return result


def sample_shape(rank: int) -> tuple[int, ...]:
    """Returns the leading axes of a trial's six rows, for outputs with that many leading axes."""
    if rank == 1:
        return (math.prod(_SAMPLE),)
    ones = (1,) * (rank - 2)
    return (*_SAMPLE, *ones)


def _rows_in_rank(rank: int) -> tuple[int, ...]:
    """Returns that many leading axes, of which the first has all the rows."""
    ones = (1,) * (rank - 1)
    return (-1, *ones)


def in_parts(function: Callable[[slice], Any]) -> list[Any]:
    """Calls a function on two unequal parts of a trial's rows, which cut through a sample."""
    return [function(part) for part in (slice(0, 4), slice(4, 6))]


def agree(a: Any, b: Any, tolerance: float = 1e-4) -> bool:
    a, b = (np.ravel(ops.convert_to_numpy(x)).astype("float64") for x in (a, b))
    largest = abs(b[np.isfinite(b)]).max(initial=0)
    return a.shape == b.shape and np.allclose(a, b, tolerance, tolerance * largest, equal_nan=True)


def _telling_rows(labels: np.ndarray, rank: int) -> list[np.ndarray]:
    """Picks the labels for two trials from a real batch, such that padding is among them.

    A score that treats padding specially must be caught. The padding label is usually the most
    frequent one, the smallest or the largest, or is found at one end of a sample. Each of those
    rows is followed by a rare one, so that no sample and no part has only one label.
    """
    rows = labels.reshape(-1, *labels.shape[rank:])
    flat = np.nan_to_num(rows.reshape(len(rows), -1))
    kinds = flat.sum(1, "float64") * flat.shape[1] + flat.argmax(1)
    _, firsts, counts = np.unique(kinds, return_index=True, return_counts=True)
    by_count = firsts[np.argsort(-counts, kind="stable")]
    special = [by_count[0], firsts[0], firsts[-1], by_count[:2][-1], len(rows) - 1, 0]
    rare = np.resize([row for row in by_count[::-1] if row not in special] or by_count[::-1], 6)
    return np.split(rows[np.stack([special, rare], 1).ravel()], 2)


def _try(score: PerRow | Additive, shape: tuple[Any, ...], rows: Rows) -> list[bool]:
    """Runs a trial, and returns the `averages` of an additive metric."""
    leading = sample_shape(len(shape) - 1)

    def part(some: slice) -> Any:
        return score(Rows(*(None if each is None else each[some] for each in rows)))

    # Such a metric creates its variables in its first update.
    if isinstance(score, Additive) and not score.owner.variables:
        score.owner.update_state(*rows.shaped(leading)[:2])
        score.owner.reset_state()
    whole = score.whole(rows.shaped(leading))
    kind = "loss" if isinstance(score.owner, keras.Loss) else "metric"
    error = NotRowByRowError(
        f"its {kind} {score.owner.name!r} does not treat each row by itself. Write it as a "
        "function that returns one value for each row, and leave the mean to Keras"
    )
    with catching() as outcome:
        parts = in_parts(part)
    if outcome.error:
        raise error from outcome.error
    if isinstance(score, PerRow):
        if not agree(ops.concatenate([values for values, _ in parts]), whole):
            raise error
        return []
    sums = [a + b for a, b in zip(*parts, strict=True)]
    averages = [not agree(total, value) for total, value in zip(sums, whole, strict=True)]
    for total, value, is_mean in zip(sums, whole, averages, strict=True):
        if is_mean and not (len(leading) > 1 and agree(total / _SAMPLE[1], value)):
            raise error
    return averages


def _sample(
    shape: tuple[Any, ...], labels: Any, given: np.ndarray | None, weighted: bool, is_masked: bool
) -> Rows:
    """Returns rows for a trial, whose predictions are probabilities that are right half the time.

    Unless labels are `given`, the first label is 0, which often means padding.
    """
    draws = np.random.default_rng(0)
    count = math.prod(_SAMPLE)
    width = shape[-1]
    classes = np.arange(count) % width
    trailing = tuple(labels.shape)[len(shape) - 1 :]
    if given is not None:
        flat = np.nan_to_num(given.reshape(count, -1))
        classes = flat.argmax(1) if trailing == (width,) else flat[:, 0].astype(int) % width
    hot = np.arange(width) == classes[:, None]
    scores = np.exp(draws.normal(size=hot.shape) + 8 * hot * (np.arange(count) % 2)[:, None])
    if given is None:
        given = hot if trailing == (width,) else np.resize(classes, (*trailing[::-1], count)).T
    return Rows(
        ops.convert_to_tensor(given.astype(formats.dtype_name(labels.dtype))),
        ops.convert_to_tensor((scores / scores.sum(1, keepdims=True)).astype("float32")),
        ops.convert_to_tensor(draws.uniform(0.5, 2, count).astype("float32")) if weighted else None,
        ops.convert_to_tensor(np.arange(count) % 4 != 1) if is_masked else None,
    )
