"""Turns any data that `fit` accepts into batches of tensors.

The data is read only once, and no further than needed.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from kerasmp._internal import formats, validation
from kerasmp._keras.data import array_batches, is_sparse, weights_by_class
from kerasmp._keras.interception import has_own
from kerasmp._keras.layers import symbolic_inputs
from kerasmp.backend import inspector

# A dataset that does not tell its length may never end, so only this many batches are read.
ENDLESS_BATCHES = 100


@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """Holds the data of one `train_step`, and unpacks it into `x`, `y` and `sample_weight`."""

    data: Any

    @property
    def parts(self) -> dict[str, Any]:
        # A model's own step may take any tuple.
        is_standard = not isinstance(self.data, tuple | list) or len(self.data) <= 3
        parts = keras.utils.unpack_x_y_sample_weight(self.data if is_standard else (self.data,))
        return dict(zip(("x", "y", "sample_weight"), parts, strict=True))

    @property
    def x(self) -> Any:
        return self.parts["x"]

    @property
    def y(self) -> Any:
        return self.parts["y"]

    @property
    def sample_weight(self) -> Any:
        return self.parts["sample_weight"]

    @property
    def size(self) -> int:
        shapes: Iterable[Any] = (
            getattr(leaf, "shape", ()) for leaf in keras.tree.flatten(self.data)
        )
        return next((shape[0] for shape in shapes if len(shape)), 1)

    @property
    def has_rows(self) -> bool:
        """Says whether every part is a dense tensor with one row for each sample."""
        leaves = [leaf for leaf in keras.tree.flatten(self.data) if leaf is not None]
        return all(inspector.is_dense(leaf) and leaf.shape[:1] == (self.size,) for leaf in leaves)

    def rows(self, places: np.ndarray) -> "Batch":
        """Returns a batch of the rows with these indices."""

        def take(tensor: Any) -> Any:
            return None if tensor is None else keras.ops.take(tensor, places, axis=0)

        return Batch(keras.tree.map_structure(take, self.data))


class Batches:
    """Iterates once over the user's data, in batches.

    Attributes:
        first: The first batch. It is read at once, and the iteration still begins with it.
        length: The number of batches in the data, or None if the data does not tell.
        most: The largest number of batches that will be read.
        is_batched: Whether the data comes in batches of its own, so that `batch_size` is ignored.
    """

    def __init__(
        self,
        model: keras.Layer,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        *,
        batch_size: int,
        most: int | None = None,
    ) -> None:
        self._model = model
        self._class_weight = class_weight
        items, self.length = _items({"x": x, "y": y, "sample_weight": sample_weight}, batch_size)
        self.is_batched = is_batched(x)
        self.most = most or (ENDLESS_BATCHES if self.length is None else self.length)
        self._rest = map(self._batch, itertools.islice(items, self.most))
        first = next(self._rest, None)
        if first is None:
            raise ValueError("`x` is empty. Pass at least one sample.")
        self.first = first

    def __iter__(self) -> Iterator[Batch]:
        return itertools.chain([self.first], self._rest)

    def _batch(self, item: Any) -> Batch:
        batch = Batch(tuple(item) if isinstance(item, list) else item)
        # A KerasHub task preprocesses raw data in its `fit`. A dict of the model's inputs has been
        # preprocessed already.
        if getattr(self._model, "preprocessor", None) and not _has_inputs(self._model, batch.x):
            preprocess = getattr(self._model, "preprocess_samples", None)
            parts = keras.tree.map_structure(_text_as_list, list(batch.parts.values()))
            batch = Batch(preprocess(*parts)) if preprocess else batch
        if self._class_weight is not None:
            batch = _weighted(batch, self._class_weight)
        batch = as_batch(batch.data)
        if has_own(self._model, "train_step"):
            return batch
        x = _matched_to_inputs(self._model, batch.x)
        return Batch(keras.utils.pack_x_y_sample_weight(x, batch.y, batch.sample_weight))


def without_reading(model: keras.Layer, x: Any, *parts: Any, batch_size: int) -> Batch | None:
    """Returns a first batch without consuming any of the user's data.

    For arrays, that is their real first batch. Other data may be a stream, or may draw random
    numbers as it is read. For that, the batch is zeros if the data tells its shapes, and else None.
    """
    if not is_batched(x):
        return Batches(model, x, *parts, batch_size=batch_size, most=1).first
    specs = getattr(x, "element_spec", None)
    if specs is None:
        return None

    def zeros(spec: Any) -> np.ndarray:
        return np.zeros([size or 2 for size in spec.shape], formats.dtype_name(spec.dtype))

    return Batches(
        model, iter([keras.tree.map_structure(zeros, specs)]), batch_size=batch_size
    ).first


def as_batch(data: Any) -> Batch:
    """Converts a structure of arrays into a batch of this backend's tensors."""
    return Batch(keras.tree.map_structure(_tensor, data))


def as_numpy(batch: Batch) -> Any:
    """Returns a copy of the batch's data on the host, in the same structure."""

    def copy(leaf: Any) -> Any:
        if inspector.is_dense(leaf):
            return np.array(inspector.as_numpy(leaf))
        return None if leaf is None else keras.ops.convert_to_numpy(leaf)

    return keras.tree.map_structure(copy, batch.data)


def bytes_in(data: Any) -> int:
    """Estimates the bytes in a structure of tensors, by counting each element as a float32."""
    shapes = (getattr(leaf, "shape", ()) for leaf in keras.tree.flatten(data))
    return 4 * sum(math.prod(size or 1 for size in shape) for shape in shapes)


def _weighted(batch: Batch, class_weight: Any) -> Batch:
    if not isinstance(class_weight, Mapping):
        raise validation.invalid("class_weight", class_weight, "a dict such as {0: 1.0, 1: 5.0}")
    if batch.y is None or keras.tree.is_nested(batch.y) or batch.sample_weight is not None:
        expected = "None unless there is one array of targets and no `sample_weight`, as in `fit`"
        raise validation.invalid("class_weight", class_weight, expected)
    return Batch((batch.x, batch.y, weights_by_class(batch.y, class_weight)))


def is_batched(x: Any) -> bool:
    is_plain = isinstance(x, dict | list | tuple | str | bytes) or hasattr(x, "shape")
    return not is_plain and isinstance(x, keras.utils.PyDataset | Iterable)


def _items(parts: dict[str, Any], batch_size: int) -> tuple[Iterable[Any], int | None]:
    x = parts["x"]
    if not is_batched(x):
        return _slices(parts, batch_size)
    for name in ("y", "sample_weight"):
        if parts[name] is not None:
            raise ValueError(
                f"`{name}` must be None when `x` is a dataset or a generator. Let that yield "
                "`(x, y)` or `(x, y, sample_weight)`."
            )
    if isinstance(x, keras.utils.PyDataset):
        numbers = itertools.islice(itertools.count(), x.num_batches)
        return map(x.__getitem__, numbers), x.num_batches
    with contextlib.suppress(TypeError):
        return x, len(x)
    return x, None


def _slices(parts: dict[str, Any], batch_size: int) -> tuple[Iterable[Any], int]:
    """Returns the batches of the given arrays, and the number of those batches."""
    arrays = {
        name: _arrays(name, value)
        for name, value in parts.items()
        if value is not None or name == "x"
    }
    lengths = [array.shape[0] for array in keras.tree.flatten(arrays) if array is not None]
    if len(set(lengths)) != 1:
        raise ValueError(f"All arrays must have the same number of samples. Received: {lengths}.")
    if lengths[0] and not any(map(_is_text, keras.tree.flatten(arrays))):
        return array_batches(batch_size=batch_size, **arrays)

    def rows(start: int) -> Any:
        """Cuts one batch by hand, because Keras's adapter does not take text."""

        def cut(array: Any) -> Any:
            return None if array is None else array[start : start + batch_size]

        return keras.utils.pack_x_y_sample_weight(**keras.tree.map_structure(cut, arrays))

    starts = range(0, lengths[0], batch_size)
    return map(rows, starts), len(starts)


def _is_text(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "OSU"


def _arrays(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _arrays(name, item) for key, item in value.items()}
    is_list = isinstance(value, list | tuple)
    if is_list and value and all(len(getattr(item, "shape", ())) for item in value):
        return [_arrays(name, item) for item in value]
    if keras.ops.is_tensor(value) or is_sparse(value):
        array = value
    else:
        array = np.asarray(value if is_list or hasattr(value, "__array__") else None)
    if not len(array.shape):
        expected = "an array of samples, a list or dict of arrays, a dataset or a generator"
        raise validation.invalid(name, value, expected)
    return array


def _text_as_list(value: Any) -> Any:
    """Converts an array of strings to a list, since some of KerasHub's tokenizers refuse arrays."""
    return value.tolist() if _is_text(value) else value


def _has_inputs(model: keras.Layer, x: Any) -> bool:
    expected = symbolic_inputs(model)
    return isinstance(x, dict) and isinstance(expected, dict) and set(expected) <= set(x)


def _matched_to_inputs(model: keras.Layer, x: Any) -> Any:
    """Returns `x` in the structure of the model's inputs, after checking that it fits them.

    Keras checks that too, but its errors are harder to read.
    """
    expected = symbolic_inputs(model)
    if expected is None:
        return x
    wanted = keras.tree.flatten(expected)
    if isinstance(x, dict):
        names = sorted(expected) if isinstance(expected, dict) else [t.name for t in wanted]
        missing = [name for name in names if name not in x]
        if missing:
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
    variants = [given, (*given, 1)]
    if given[-1:] == (1,):
        variants.append(given[:-1])
    return any(validation.shapes_agree(variant, wanted) for variant in variants)


def _tensor(value: Any) -> Any:
    return None if value is None else inspector.as_tensor(value)
