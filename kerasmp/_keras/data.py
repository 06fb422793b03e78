"""Uses Keras's private data adapters to cut batches and to convert sparse matrices."""

from collections.abc import Iterator
from typing import Any

from kerasmp._keras import contract

_ADAPTERS = "keras.src.trainers.data_adapters"
ArrayDataAdapter = contract.imported(f"{_ADAPTERS}.array_data_adapter", "ArrayDataAdapter")
_sliceable = contract.imported(f"{_ADAPTERS}.array_slicing", "convert_to_sliceable")


def _utility(name: str) -> Any:
    return contract.imported(f"{_ADAPTERS}.data_adapter_utils", name)


def is_sparse(value: Any) -> bool:
    return _sparse_kind(value) is not None


def array_batches(**arguments: Any) -> tuple[Iterator[Any], int]:
    """Returns the batches that `fit` would cut from arrays, and how many there are.

    Sparse matrices stay sparse.
    """
    adapter = ArrayDataAdapter(**arguments)
    arrays = _sliceable(adapter._inputs)
    return adapter._get_iterator(lambda array, indices: array[indices], arrays), adapter.num_batches


def as_sparse(value: Any, kind: str) -> Any:
    """Converts a sparse matrix to the kind "tf", "jax" or "dense". Other values are unchanged."""
    own = _sparse_kind(value)
    if own in (None, kind):
        return value
    if kind == "dense":
        return type(_sliceable(value)).convert_to_torch_compatible(value)
    return _utility(f"{own}_sparse_to_{kind}_sparse")(value)


def weights_by_class(y: Any, class_weight: Any) -> Any:
    return _utility("class_weight_to_sample_weights")(y, class_weight)


def _sparse_kind(value: Any) -> str | None:
    if _utility("is_scipy_sparse")(value):
        return "scipy"
    if _utility("is_tensorflow_sparse")(value):
        return "tf"
    return "jax" if _utility("is_jax_sparse")(value) else None
