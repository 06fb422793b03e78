"""A model's loss and metrics, split into the part that looks at each row and the rest.

The first part runs on each chunk. The rest stays Keras's own code, which is handed the rows' values
and applies the weights, the masks and the reduction. Whether a function can be split is found out
by trying it on a few rows, together and apart, with the labels of real batches.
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
from kerasmp._keras.records import attach, attached
from kerasmp._keras.trainer import function_of, with_function
from kerasmp._keras.variables import scope_with
from kerasmp.backend import Tensor, trainer
from kerasmp.backend.errors import catching

_SAMPLE = 2, 3  # The samples and the positions of a trial.


class Rows(NamedTuple):
    """Some rows of a batch, with one leading axis. The last two may be None."""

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
    """A loss, or a metric that is the mean of a function.

    Attributes:
        has_mask: Whether its last call left out rows, as `ignore_class` does.
    """

    def __init__(self, owner: Any, rank: int) -> None:
        self.owner = owner
        self.has_mask = False
        function, options = function_of(owner)
        name = getattr(function, "__name__", "") if options.get("axis", -1) == -1 else ""
        self.is_known = "categorical" in name and function.__module__.startswith("keras.")
        # Any other may count on the rank. On PyTorch, an axis of length 1 makes a softmax slow.
        self._leading = (-1,) if self.is_known else (-1, *(1,) * (rank - 1))

    def __call__(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """A value for each row, and whether it counts."""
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
        """Of a metric. `stand_in` carries the mask."""
        with_function(self.owner, lambda *_, **__: values).update_state(labels, stand_in, weights)


@final
class Additive:
    """A metric whose variables are sums over the rows.

    Attributes:
        averages: For each variable, whether it first takes the mean over each sample's positions.
    """

    def __init__(self, owner: keras.Metric, rank: int, *, weighted: bool) -> None:
        self._weighted = weighted
        self.owner = owner
        self._leading = (-1, *(1,) * (rank - 1))
        self.averages: list[bool] = []

    def __call__(self, rows: Rows) -> list[Tensor]:
        """What these rows add to each variable."""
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
    """A loss or a metric needs more than one row at a time."""


@dataclasses.dataclass
class _Trials:
    """What trying a loss or a metric has shown: its `averages`, by the kind of rows."""

    passed: dict[Any, list[bool]] = dataclasses.field(default_factory=dict)


def split(
    owner: Any, output: Any, labels: Any, real: np.ndarray | None, *, weighted: bool
) -> PerRow | Additive:
    """Of the model's `output` and of `labels`, only the shapes and the dtype count, and whether the
    output has a mask. `real` are the labels of a batch, if one is known."""
    shape = tuple(output.shape)
    rank = len(shape) - 1
    score = (
        PerRow(owner, rank) if function_of(owner)[0] else Additive(owner, rank, weighted=weighted)
    )
    if isinstance(score, PerRow) and score.is_known:
        return score
    passed = (attached(owner, _Trials) or attach(owner, _Trials())).passed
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
    """With other axes in the place of its first ones, and the same for the logits that it has."""
    if tensor is None:
        return None
    result = ops.reshape(tensor, (*leading, *tuple(tensor.shape)[in_place_of:]))
    logits = logits_of(tensor)
    if logits is not None:
        attach_logits(result, reshaped(logits, leading, in_place_of))
    return result


def widened(tensor: Tensor) -> Tensor:
    result = formats.to_float32(tensor)
    if result is not tensor and (logits := logits_of(tensor)) is not None:
        attach_logits(result, formats.to_float32(logits))
    return result


def sample_shape(rank: int) -> tuple[int, ...]:
    """The leading axes of a trial, which has six rows."""
    return (math.prod(_SAMPLE),) if rank == 1 else (*_SAMPLE, *(1,) * (rank - 2))


def in_parts(function: Callable[[slice], Any]) -> list[Any]:
    """Its results for a trial's rows in parts of unequal length, which cut through a sample."""
    return [function(part) for part in (slice(0, 4), slice(4, 6))]


def agree(a: Any, b: Any, tolerance: float = 1e-4) -> bool:
    a, b = (np.ravel(ops.convert_to_numpy(x)).astype("float64") for x in (a, b))
    largest = abs(b[np.isfinite(b)]).max(initial=0)
    return a.shape == b.shape and np.allclose(a, b, tolerance, tolerance * largest, equal_nan=True)


def _telling_rows(labels: np.ndarray, rank: int) -> list[np.ndarray]:
    """The labels of two trials. Padding is frequent, or an extreme, or at one end of the samples.
    Each such row stands between rare ones, so that no sample and no part is uniform."""
    rows = labels.reshape(-1, *labels.shape[rank:])
    flat = np.nan_to_num(rows.reshape(len(rows), -1))
    kinds = flat.sum(1, "float64") * flat.shape[1] + flat.argmax(1)
    _, firsts, counts = np.unique(kinds, return_index=True, return_counts=True)
    by_count = firsts[np.argsort(-counts, kind="stable")]
    special = [by_count[0], firsts[0], firsts[-1], by_count[:2][-1], len(rows) - 1, 0]
    rare = np.resize([row for row in by_count[::-1] if row not in special] or by_count[::-1], 6)
    return np.split(rows[np.stack([special, rare], 1).ravel()], 2)


def _try(score: PerRow | Additive, shape: tuple[Any, ...], rows: Rows) -> list[bool]:
    leading = sample_shape(len(shape) - 1)

    def part(some: slice) -> Any:
        return score(Rows(*(None if each is None else each[some] for each in rows)))

    if isinstance(score, Additive) and not score.owner.variables:  # Its first call makes them.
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
    """Probabilities, of which half are right. Unless labels are `given`, the first is 0, which
    often means padding."""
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
