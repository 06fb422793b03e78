"""Implements `chunk_loss`, which finds a model's output layer and checks that it can be chunked.

Everything after that layer must work on each row separately. `transforms/chunks.py` has the
training step that the model then takes.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import keras
import numpy as np

from kerasmp._internal import formats, validation
from kerasmp._keras import layer_tree
from kerasmp._keras.calls import last_matmul, with_descendants
from kerasmp._keras.interception import has_own
from kerasmp._keras.layer_tree import ROOT, Layers, layer_paths
from kerasmp._keras.layers import graph_of, own_statistics
from kerasmp._keras.trainer import compiled_afresh, compiled_as
from kerasmp.backend.errors import catching
from kerasmp.plan import layer_plan
from kerasmp.plan.layer_plan import LayerPlan, plan_of
from kerasmp.sandbox import calls, sandbox, tracing
from kerasmp.sandbox.dataflow import ModelCall
from kerasmp.transforms import chunks, output_tail, row_scores
from kerasmp.transforms.output_tail import HeadCall, Tail
from kerasmp.transforms.row_scores import NotRowByRowError

M = TypeVar("M", bound=keras.Layer)

# A graph's last `keras.ops.matmul` has no path, so it gets the graph's path with this suffix.
_MATMUL = " (its matmul)"
_STEP_METHODS = "train_step", "test_step", "compute_loss", "compute_metrics"


def chunk_loss(model: M, rows: int | str | None = "auto") -> M:
    """Computes the output layer, the loss and the metrics a few rows at a time.

    Training and evaluation then never hold all the logits at once. Use it for a model that ends in
    a wide `Dense`, `EinsumDense` or tied embedding, such as a language model, where a row is one
    token. The results stay the same, and `predict` is not affected.

    Args:
        model: A built model with one output, compiled or not. It is changed in place.
        rows: The largest number of rows in a chunk. "auto" is 256, or more if there are fewer than
            32,768 classes. None turns chunking off again.

    Returns:
        The model.

    Raises:
        ValueError: If the model does not end in such a layer, has a step of its own, or has a loss
            or a metric that needs several rows at once. The message says which, and the model is
            unchanged.

    >>> model = chunk_loss(keras.Sequential([keras.Input((5, 4)), keras.layers.Dense(1000)]), 4)
    >>> model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    >>> round(model.evaluate(np.zeros((2, 5, 4)), np.zeros((2, 5)), verbose=0), 2)  # log(1000)
    6.91
    """
    if isinstance(rows, str) and rows != "auto":
        raise validation.invalid("rows", rows, '"auto", a number of rows, or None', ["auto"])
    if rows is not None and not isinstance(rows, str):
        rows = validation.count("rows", rows)
    layers = layer_paths(layer_tree.require_model(model))
    layer_plan.apply(layers, plan_for(layers, rows), lasting=True)
    return model


def plan_for(layers: Layers, rows: int | str | None = "auto") -> LayerPlan:
    try:
        head = None if rows is None else _checked_head(layers)
    except NotRowByRowError as error:
        raise ValueError(
            f"`chunk_loss` cannot serve {layers[ROOT].name!r}: {error}."
        ) from error.__cause__
    return plan_of(layers).changing(
        lambda path, own: own._replace(
            chunk_rows=rows if path == ROOT else None, is_chunked_head=path == head
        )
    )


def _checked_head(layers: Layers) -> str:
    """Returns the path of the model's output layer, and raises unless it can be chunked."""
    model = layers[ROOT]
    if not isinstance(model, keras.Model):
        raise NotRowByRowError("it is a layer, and only a model has a loss")
    own = [name for name in _STEP_METHODS if has_own(model, name)]
    if own:
        raise NotRowByRowError(f"it has its own `{own[0]}`, which would need the whole output")
    try:
        model_call = tracing.trace_model(sandbox.Sandbox(model), layers).model_calls[-1]
    except tracing.NeedsBatchError:
        raise NotRowByRowError("it is not built. Call it on a batch first") from None
    in_graphs = {}
    for path, layer in layers.items():
        graph = graph_of(layer)
        product = None if graph is None else last_matmul(graph)
        if product:
            in_graphs[path + _MATMUL] = product
    path = _last_product(layers | in_graphs, model_call)
    tail = _tail(layers | in_graphs, path, model_call)
    _require_row_by_row(tail, layers, path)
    if getattr(model, "loss", None) is not None:
        _require_split_scores(model, tail)
    return path.removesuffix(_MATMUL)


def _last_product(layers: Layers, model_call: ModelCall) -> str:
    """Calls the model, and returns the path of the last wide product that it runs."""
    products: list[str] = []
    counts: list[int] = []

    def note(path: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if output_tail.head_width(layers[path], args, kwargs) > 1:
            products.append(path)
        result = call(*args, **kwargs)
        counts[:] = [len(keras.tree.flatten(result))]
        return result

    model_call(lambda: calls.hooked(layers, note, lambda *_: None))
    if counts != [1]:
        raise NotRowByRowError(f"it has {counts[0]} outputs, and not one")
    if not products:
        raise NotRowByRowError("it does not end in a wide `Dense`, `EinsumDense` or tied embedding")
    if products.count(products[-1]) > 1:
        raise NotRowByRowError(f"its output layer {products[-1]} is called more than once")
    return products[-1]


def _tail(layers: Layers, head: str, model_call: ModelCall) -> Tail:
    """Calls the model with its output layer held back, and returns what is left to compute."""
    held: list[HeadCall] = []
    found: list[Tail] = []

    def hold(path: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if path == head and output_tail.head_width(layers[path], args, kwargs):
            held.append(output_tail.hold_back(layers[path], args, kwargs))
            return held[0].result
        outputs = call(*args, **kwargs)
        if path == ROOT:
            found.append(Tail(held[0], outputs))
            return found[0].hidden
        return outputs

    with catching() as outcome:
        model_call(
            lambda: calls.hooked(
                {path: layers[path] for path in (ROOT, head)}, hold, lambda *_: None
            )
        )
    if outcome.error:
        raise NotRowByRowError(
            f"after its output layer {head}, it does more than call Keras's layers and `keras.ops` "
            "on the result"
        ) from outcome.error
    return found[0]


def _require_row_by_row(tail: Tail, layers: Layers, head: str) -> None:
    """Raises unless everything after the output layer works on each row separately.

    Beyond the checks of its structure, this runs the tail on random rows. The result must be the
    same whether it gets the rows together or in parts.
    """
    owner = layers[head.removesuffix(_MATMUL)]
    around = [x for x in layers.values() if owner in with_descendants([x])]
    if any(layer.activity_regularizer for layer in (*around, *tail.layers)):
        raise NotRowByRowError("its output has an activity regularizer, which needs all of it")
    mixing = NotRowByRowError(
        f"it does not end in a wide `Dense`, `EinsumDense` or tied embedding. What follows {head} "
        "mixes rows, is random, keeps a state, or takes in other tensors"
    )
    if tail.output is tail.head.result:
        return
    others = [layer for layer in tail.layers if layer is not tail.head.layer]
    shape = tail.head.result.shape
    of_head = set(map(id, tail.head.args))
    if (
        not validation.shapes_agree(tail.output.shape[:-1], tuple(tail.hidden.shape)[:-1])
        or any(set(tuple(t.shape)[:-1]) - {1} for t in tail.tensors if id(t) not in of_head)
        or any(
            sandbox.seeds_of(x) or (own_statistics(x) and not x.quantization_mode) for x in others
        )
    ):
        raise mixing
    rank = len(shape) - 1
    leading = row_scores.sample_shape(rank)
    rows = np.random.default_rng(0).normal(size=(np.prod(leading), shape[-1])).astype("float32")
    tensors = [
        None if id(t) in of_head else keras.ops.ones(tuple(t.shape), formats.dtype_name(t.dtype))
        for t in tail.tensors
    ]

    def result(given: np.ndarray, leading: tuple[int, ...]) -> Any:
        given = keras.ops.cast(given.reshape(*leading, shape[-1]), tail.head.result.dtype)
        return keras.ops.ravel(tail.after_head(given, tensors))

    with catching() as outcome:
        ones = (1,) * (rank - 1)
        parts = row_scores.in_parts(lambda some: result(rows[some], (*ones, -1)))
        whole = result(rows, leading)
    if outcome.error:
        raise mixing from outcome.error
    if not row_scores.agree(keras.ops.concatenate(parts), whole, 0.01) or any(
        x.losses for x in others
    ):
        raise mixing


def _require_split_scores(model: keras.Model, tail: Tail) -> None:
    """Raises if the compiled loss or a metric is known to need several rows at once.

    The labels are not known yet, so this tries class numbers and then one-hot rows. If neither
    suits the loss, the first training step makes the check.
    """
    shape = tuple(tail.output.shape)
    for labels in keras.KerasTensor(shape[:-1], "int32"), keras.KerasTensor(shape, "float32"):
        with catching() as outcome, compiled_as(model, compiled_afresh(model, None)):
            chunks.scores_of(model, tail.outputs, labels)
            return
        if isinstance(outcome.error, NotRowByRowError):
            raise outcome.error
