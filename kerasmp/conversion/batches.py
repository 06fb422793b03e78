"""Batches of tensors from arrays, dicts of arrays, a `tf.data.Dataset` or a `PyDataset`."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasmp._internal import keras_private, validation
from kerasmp.backend import backend

# A dataset that does not tell its length may have no end.
ENDLESS_BATCHES = 100


class Batch(NamedTuple):
    """The three parts of one training step's data. The last two may be None."""

    x: Any
    y: Any
    sample_weight: Any


class Batches:
    """The user's data as batches, which can be gone through again. `count` is their most."""

    def __init__(
        self, model: keras.Layer, x: Any, y: Any, batch_size: int, most: int | None = None
    ) -> None:
        self._model = model
        self._batch_size = batch_size
        is_native = backend.inspector().is_dataset(x)
        self._dataset = x if is_native or isinstance(x, keras.utils.PyDataset) else None
        if self._dataset is None:
            self._arrays = _arrays(x, y)
            length: int | None = -(-len(keras.tree.flatten(self._arrays)[0]) // batch_size)
        elif y is not None:
            raise ValueError("`y` must be None when `x` is a dataset. Let it yield `(x, y)` pairs.")
        elif is_native:
            length = backend.inspector().dataset_length(x)
        else:
            length = x.num_batches
        self.count = (most or ENDLESS_BATCHES) if length is None else min(length, most or length)

    def __iter__(self) -> Iterator[Batch]:
        empty = True
        for item in itertools.islice(self._items(), self.count):
            empty = False
            parts = keras.utils.unpack_x_y_sample_weight(item)
            x, y, sample_weight = (keras.tree.map_structure(_tensor, part) for part in parts)
            yield Batch(_fitted(self._model, x), y, sample_weight)
        if empty:
            raise ValueError("`x` is empty. Pass at least one sample.")

    def _items(self) -> Iterator[Any]:
        if isinstance(self._dataset, keras.utils.PyDataset):
            return map(self._dataset.__getitem__, itertools.count())
        if self._dataset is not None:
            return iter(self._dataset)
        return map(self._slice, itertools.count(0, self._batch_size))

    def _slice(self, start: int) -> Any:
        rows = slice(start, start + self._batch_size)
        return keras.tree.map_structure(lambda a: None if a is None else a[rows], self._arrays)


def sample(model: keras.Layer, x: Any) -> Any:
    """A few rows of `x`, enough to call the model on."""
    return next(iter(Batches(model, x, None, batch_size=2))).x


def _fitted(model: keras.Layer, x: Any) -> Any:
    """`x`, after a check against the model's inputs that gives a plainer error than Keras's."""
    expected = keras_private.symbolic_inputs(model)
    if expected is None:
        return x
    wanted = keras.tree.flatten(expected)
    if isinstance(x, dict):
        names = sorted(expected) if isinstance(expected, dict) else [t.name for t in wanted]
        if missing := [name for name in names if name not in x]:
            raise ValueError(f"`x` lacks the inputs {missing}. Received the keys {sorted(x)}.")
        x = {name: x[name] for name in names}
        if not isinstance(expected, dict):
            x = keras.tree.pack_sequence_as(expected, list(x.values()))
    given = keras.tree.flatten(x)
    if len(given) != len(wanted):
        names = [tensor.name for tensor in wanted]
        raise ValueError(f"The model takes the inputs {names}. Received {len(given)} array(s).")
    for tensor, value in zip(wanted, given, strict=True):
        if value is not None and not _fits(tuple(value.shape[1:]), tuple(tensor.shape[1:])):
            raise ValueError(
                f"The input {tensor.name!r} has the shape {tensor.shape}, with the samples first. "
                f"Received samples of the shape {tuple(value.shape[1:])}."
            )
    return x


def _fits(given: tuple[int, ...], wanted: tuple[int | None, ...]) -> bool:
    # Keras adds or drops a last axis of size 1.
    variants = [given, (*given, 1), *([given[:-1]] if given[-1:] == (1,) else [])]
    return any(validation.shapes_agree(variant, wanted) for variant in variants)


def _arrays(x: Any, y: Any) -> tuple[Any, Any]:
    def array(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: array(name, item) for key, item in value.items()}
        is_list = isinstance(value, list | tuple)
        if is_list and value and all(hasattr(item, "shape") and item.shape for item in value):
            return [array(name, item) for item in value]
        if is_list or hasattr(value, "__array__"):
            value = value if keras.ops.is_tensor(value) else np.asarray(value)
            if len(value.shape):
                return value
        expected = "an array of samples, a list or dict of arrays, a tf.data.Dataset or a PyDataset"
        raise validation.invalid(name, value, expected)

    arrays = array("x", x), None if y is None else array("y", y)
    lengths = [len(a) for a in keras.tree.flatten(arrays) if a is not None]
    if len(set(lengths)) != 1:
        raise ValueError(f"All arrays must have the same number of samples. Received: {lengths}.")
    return arrays


def _tensor(value: Any) -> Any:
    return None if value is None else backend.inspector().as_tensor(value)
