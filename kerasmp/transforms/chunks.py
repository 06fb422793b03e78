"""Runs the training and test steps of a model under `chunk_loss`.

The model's `call` stops before its output layer. The *tail* is everything from that layer on.
`compute_loss` then runs the tail, the loss and the metrics on one chunk of rows at a time, and
keeps one number for each row. The backward pass runs the tail and the loss again, chunk by chunk,
and sums the weights' gradients in float32.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, final

import keras
import numpy as np
from keras import ops

from kerasmp._internal import formats
from kerasmp._keras import running
from kerasmp._keras.calls import attach_mask
from kerasmp._keras.interception import Stage, intercepting
from kerasmp._keras.records import attached_or_new, record_of
from kerasmp._keras.running import Scoring
from kerasmp._keras.trainer import compiled_scores
from kerasmp.backend import Tensor, backend, inspector, trainer
from kerasmp.backend.interfaces.training import Results, Tensors
from kerasmp.transforms import output_tail, row_scores
from kerasmp.transforms.output_tail import Tail
from kerasmp.transforms.row_scores import Additive, PerRow, Rows, reshaped
from kerasmp.transforms.second_run import Layout, Weights

# With fewer rows in a chunk, it would take longer to read the output layer's weights and to sum
# their gradient than to compute the products.
_FEWEST_ROWS = 256
_LOGITS_IN_A_CHUNK = 2**23
# Slopes are taken in the forward pass, before there is a loss scale, so they get this scale
# instead. With it, float16 holds both a probability of 1e-6 and a slope of 1,000.
_SLOPES_SCALE = 64.0


@final
class _Chunks:
    """Computes the scores of one batch in chunks of rows.

    All chunks have the same length. The last one is filled up with copies of the last row.
    """

    def __init__(
        self, tail: Tail, labels: Tensor, weights: Tensor | None, mask: Tensor | None, most: int
    ) -> None:
        hidden = tail.hidden
        rank = len(tail.output.shape) - 1
        self.leading = tuple(ops.shape(hidden))[:-1]
        self._tail = tail
        self._rows = math.prod(self.leading)
        self._count = (self._rows + most - 1) // most
        self._length = (self._rows + self._count - 1) // self._count
        if weights is not None:
            # There may be one weight for each sample, and not one for each row.
            given = tuple(ops.shape(weights))[:rank]
            ones = (1,) * (rank - len(given))
            weights = ops.broadcast_to(ops.reshape(weights, (*given, *ones)), self.leading)
        self.floats = [reshaped(hidden, (-1,), rank)]
        self.others = list[Tensor]()
        self._tensors = Layout(tail.tensors, self.floats, self.others)
        self._weights = Weights(tail.variables, self.floats, self.others)
        by_row = [reshaped(part, (-1,), rank) for part in (labels, weights, mask)]
        self._by_row = Layout(by_row, self.others, self.others)

    def scores(
        self, loss: PerRow, means: list[PerRow], sums: list[Additive], *, trains: bool
    ) -> Results:
        """Computes the loss and the metrics of all rows.

        Returns:
            Two lists. The first has each row's loss. The second has whether each row counts, then
            the rows' values for each of `means`, and then what the batch adds to each variable of
            `sums`.
        """
        # If the tail has no trainable weights, a row's gradient is just its upstream gradient times
        # a *slope*. The forward pass can compute the slopes on its way, which saves the second
        # pass.
        takes_slopes = trains and len(self.floats) == 1 and loss.is_known
        forward = functools.partial(self._forward, loss, means, sums, takes_slopes)
        floats = [ops.stop_gradient(self.floats[0])] if takes_slopes else self.floats
        (values,), extras = trainer.with_backward(
            forward, functools.partial(self._backward, loss), floats, self.others
        )
        if takes_slopes:
            hidden = formats.to_float32(self.floats[0])
            slopes = ops.stop_gradient(extras.pop(0))
            # This term is zero, but its gradient with respect to `hidden` is the slopes.
            change = ops.sum((hidden - ops.stop_gradient(hidden)) * slopes, -1)
            values = ops.stop_gradient(values) + ops.reshape(change, self.leading)
        return [values], extras

    def _forward(
        self,
        loss: PerRow,
        means: list[PerRow],
        sums: list[Additive],
        takes_slopes: bool,
        floats: Tensors,
        others: Tensors,
    ) -> Results:
        """Computes the output layer, the loss and the metrics for one chunk of rows after another.

        With `takes_slopes`, it also computes each row's gradient of the loss, while that chunk's
        logits exist.

        Returns:
            The loss of each row, and then the other results: the slopes, the further values for
            each row, and the totals of the metrics that are sums.
        """
        offsets = ops.arange(self._length, dtype="int32")
        count = sum(len(each.averages) for each in sums)

        def of_rows(hidden: Tensor, places: Tensor) -> Tensors:
            rows = self._compute([hidden, *floats[1:]], others, places)
            added = [total for each in sums for total in each(rows)]
            return [*added, *loss(rows), *(each(rows)[0] for each in means)]

        def chunk(totals: Tensors, number: Any) -> Results:
            places = self._places(offsets, number)[0]
            slopes = list[Tensor]()
            hidden = ops.take(floats[0], places, 0)
            if takes_slopes:

                def with_loss(given: Tensors) -> Results:
                    found = of_rows(given[0], places)
                    return [found[count]], found

                scale = ops.cast(ops.ones_like(places), loss.owner.dtype) * _SLOPES_SCALE
                slopes, found = trainer.vjp(with_loss, [hidden], [scale])
            else:
                found = of_rows(hidden, places)
            return [a + b for a, b in zip(totals, found, strict=False)], [*found[count:], *slopes]

        totals = [ops.zeros(v.shape, v.dtype) for each in sums for v in each.owner.variables]
        totals, stacks = trainer.scan(chunk, totals, self._count)
        if sums:
            # The copies that fill the last chunk were summed too, and are taken out again.
            last = ops.zeros(1, "int32") + self._rows - 1
            added = of_rows(ops.take(floats[0], last, 0), last)
            filled = self._count * self._length - self._rows
            totals = [
                a - b * ops.cast(filled, b.dtype) for a, b in zip(totals, added, strict=False)
            ]
        slopes = []
        if takes_slopes:
            slopes.append(formats.to_float32(self._joined(stacks.pop())) / _SLOPES_SCALE)
        first, *rest = (ops.reshape(self._joined(each), self.leading) for each in stacks)
        return [first], [*slopes, *rest, *totals]

    def _backward(self, loss: PerRow, floats: Tensors, others: Tensors, grads: Tensors) -> Tensors:
        offsets = ops.arange(self._length, dtype="int32")
        upstream = ops.reshape(grads[0], (-1,))

        def chunk(totals: Tensors, number: Any) -> Results:
            places, is_real = self._places(offsets, number)
            (of_hidden, *found), _ = trainer.vjp(
                lambda given: ([loss(self._compute(given, others, places))[0]], []),
                [ops.take(floats[0], places, 0), *floats[1:]],
                [ops.take(upstream, places, 0) * ops.cast(is_real, upstream.dtype)],
            )
            return list(map(_added, totals, found)), [of_hidden]

        totals = [ops.zeros(each.shape, _summed_in(each)) for each in floats[1:]]
        totals, (of_hidden,) = trainer.scan(chunk, totals, self._count)
        cast = (ops.cast(a, b.dtype) for a, b in zip(totals, floats[1:], strict=True))
        return [self._joined(of_hidden), *cast]

    def _compute(self, floats: Tensors, others: Tensors, places: Tensor) -> Rows:
        """Runs the tail on the rows at `places`, whose hidden values are the first of `floats`."""
        with self._weights.scope(floats, others, {}):
            result = self._tail(floats[0], self._tensors.assemble(floats, others))
        result = reshaped(row_scores.widened(result), (-1,), len(result.shape) - 1)
        parts = self._by_row.assemble(others, others)
        labels, weights, mask = (None if x is None else ops.take(x, places, 0) for x in parts)
        return Rows(labels, result, weights, mask)

    def _places(self, offsets: Tensor, number: Any) -> tuple[Tensor, Tensor]:
        """Returns the indices of one chunk's rows, and which of them are real and not filling."""
        places = offsets + number * self._length
        return ops.minimum(places, self._rows - 1), places < self._rows

    def _joined(self, chunks: Tensor) -> Tensor:
        return reshaped(chunks, (-1,), 2)[: self._rows]


def _added(total: Tensor, grad: Tensor | None) -> Tensor:
    if grad is not None:
        total += ops.cast(backend.dense(grad), total.dtype)
    return total


def _summed_in(tensor: Tensor) -> str:
    return "float32" if formats.is_16_bit(tensor.dtype) else formats.dtype_name(tensor.dtype)


def _current(model: keras.Layer) -> Scoring | None:
    scoring = running.SCORING.get()
    is_on = not running.WATCHING_OUTPUTS.get()
    return scoring if is_on and scoring and scoring.model is model else None


def step(proceed: Callable[..., Any], model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    with running.setting(running.SCORING, Scoring(model)):
        return trainer.as_written(proceed)(model, *args, **kwargs)


def call_model(
    proceed: Callable[..., Any], model: keras.Model, /, *args: Any, **kwargs: Any
) -> Any:
    scoring = _current(model)
    if scoring is None:
        return proceed(model, *args, **kwargs)
    scoring.is_calling = True
    try:
        outputs = proceed(model, *args, **kwargs)
    finally:
        scoring.is_calling = False
    scoring.tail = Tail(scoring.head, outputs)
    return scoring.tail.hidden


def call_head(
    proceed: Callable[..., Any], layer: keras.Operation, /, *args: Any, **kwargs: Any
) -> Any:
    scoring = running.SCORING.get()
    if not (scoring and scoring.is_calling and output_tail.head_width(layer, args, kwargs)):
        return proceed(layer, *args, **kwargs)
    scoring.head = output_tail.hold_back(layer, args, kwargs)
    return scoring.head.result


def compute_loss(
    proceed: Callable[..., Any],
    model: keras.Model,
    /,
    x: Any = None,
    y: Any = None,
    y_pred: Any = None,
    sample_weight: Any = None,
    **options: Any,
) -> Any:
    """Computes the loss in chunks, and updates the metrics too.

    The metrics cannot wait for `compute_metrics`. By then the weights have been updated, or on JAX
    are no longer in scope.
    """
    scoring = _current(model)
    if scoring is None:
        return proceed(model, x, y, y_pred, sample_weight, **options)
    tail = scoring.tail
    scoring.tail = None
    scoring.head = None
    labels, weights = (_only_tensor(part) for part in (y, sample_weight))
    if labels is None:
        raise ValueError("Under `chunk_loss`, a batch needs its targets. Received: y=None.")
    kinds = keras.KerasTensor(tuple(labels.shape), formats.dtype_name(labels.dtype))
    _seen(model).kinds = tail.outputs, kinds
    with _refusing(model):
        loss, metrics = scores_of(model, tail.outputs, labels)
    rows = record_of(model).chunk_rows
    most = max(_FEWEST_ROWS, _LOGITS_IN_A_CHUNK // tail.head.result.shape[-1])
    # On JAX, an output loses its mask when it leaves `jax.grad`. So stock Keras's training metrics
    # see no mask, and these must not either.
    is_lost = trainer.is_stateless and options.get("training")
    mask = None if is_lost else tail.mask
    chunks = _Chunks(tail, labels, weights, mask, rows if isinstance(rows, int) else most)
    means = [score for score, _ in metrics if isinstance(score, PerRow)]
    sums = [score for score, _ in metrics if isinstance(score, Additive)]
    (values,), (counts, *extras) = chunks.scores(
        loss, means, sums, trains=bool(options.get("training"))
    )

    stand_in = ops.zeros((*chunks.leading, 1), "float32")
    attach_mask(stand_in, mask)
    row_values = iter(extras[: len(means)])
    totals = iter(extras[len(means) :])
    for score, is_weighted in metrics:
        if isinstance(score, PerRow):
            score.update(next(row_values), labels, stand_in, weights if is_weighted else None)
        else:
            score.update([next(totals) for _ in score.averages], math.prod(chunks.leading[1:]))
    attach_mask(stand_in, tail.mask)
    attach_mask(values, counts if loss.has_mask else None)
    # Keras's own code now applies the weights, the mask and the reduction to the rows' losses.
    with intercepting(loss.owner, Stage.STAND_IN, own_thread=True, call=lambda *_: values):
        y_pred = keras.tree.pack_sequence_as(tail.outputs, [stand_in])
        return proceed(model, x, y, y_pred, sample_weight, **options)


def scores_of(
    model: keras.Model, outputs: Any, labels: Any
) -> tuple[PerRow, list[tuple[Any, bool]]]:
    """Returns the model's loss, split for chunks, and each metric with whether it is weighted."""
    loss, metrics = compiled_scores(model, keras.tree.pack_sequence_as(outputs, [labels]), outputs)
    output = keras.tree.flatten(outputs)[0]
    real = _seen(model).labels
    rank = len(output.shape) - 1
    if real is not None and real.shape[rank:] != tuple(labels.shape)[rank:]:
        real = None
    if loss is None or type(loss).__call__ is not keras.Loss.__call__:
        raise row_scores.NotRowByRowError(
            "its loss is missing, or has a `__call__` of its own. Compile it with a loss function, "
            "or with a `keras.Loss` that defines `call`"
        )
    of_loss = row_scores.split(loss, output, labels, real, weighted=False)
    assert isinstance(of_loss, PerRow)
    return of_loss, [(row_scores.split(m, output, labels, real, weighted=w), w) for m, w in metrics]


class _RefusedError(ValueError):
    """Refuses a loss or a metric, before the step has changed anything."""


@contextlib.contextmanager
def _refusing(model: keras.Model) -> Iterator[None]:
    try:
        yield
    except row_scores.NotRowByRowError as error:
        undo = "Or undo it with `kerasmp.chunk_loss(model, None)`."
        raise _RefusedError(f"`chunk_loss` cannot serve {model.name!r}: {error}. {undo}") from None


def _only_tensor(structure: Any) -> Tensor | None:
    leaf = keras.tree.flatten(structure)[0]
    return None if leaf is None else ops.convert_to_tensor(leaf)


def compute_metrics(
    proceed: Callable[..., Any], model: keras.Model, /, *args: Any, **kwargs: Any
) -> Any:
    return model.get_metrics_result() if _current(model) else proceed(model, *args, **kwargs)


@dataclasses.dataclass
class _Seen:
    """Keeps a recent batch's labels, and the last step's outputs and labels as `KerasTensor`s."""

    labels: np.ndarray | None = None
    kinds: tuple[Any, Any] | None = None


def _seen(model: keras.Model) -> _Seen:
    return attached_or_new(model, _Seen)


def checking_labels(model: keras.Model, function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a train or test function that also tries the loss and metrics on real labels.

    A traced step cannot see the values of its labels. So this function reads them before its first,
    second, fourth and eighth call and so on, until every score is known to work row by row.
    """
    feed = trainer.feed(model)
    seen = _seen(model)
    calls = itertools.count(1)
    seen.kinds = None
    is_due = True

    def call(*args: Any) -> Any:
        try:
            return check_and_call(args)
        except _RefusedError:
            feed.give_back(args)
            raise

    def check_and_call(args: tuple[Any, ...]) -> Any:
        nonlocal is_due
        if is_due and next(calls).bit_count() == 1:
            try:
                batch, args = feed.peek_once(args)
            except StopIteration:
                # The function is still called, since a graph that finds no batch can move seeds.
                return function(*args)
            labels = _only_tensor(keras.utils.unpack_x_y_sample_weight(feed.whole(batch))[1])
            has_labels = labels is not None and 0 not in tuple(labels.shape)
            seen.labels = inspector.as_numpy(labels) if has_labels else None
            if seen.kinds:
                with _refusing(model):
                    loss, metrics = scores_of(model, *seen.kinds)
                scores = loss, *(score for score, _ in metrics)
                is_due = not all(isinstance(x, PerRow) and x.is_known for x in scores)
        return function(*args)

    return call
