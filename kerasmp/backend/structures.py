"""Finds and maps the tensors in a nested structure."""

from collections.abc import Callable
from typing import Any

import keras

from kerasmp._internal import formats
from kerasmp._keras.layers import with_attachments
from kerasmp.backend import Tensor, inspector


def tensors_in(structure: Any) -> list[Tensor]:
    return list(filter(inspector.is_dense, keras.tree.flatten(structure)))


def floats_in(structure: Any) -> list[Tensor]:
    return list(filter(is_float, keras.tree.flatten(structure)))


def is_float(value: Any) -> bool:
    return inspector.is_dense(value) and formats.is_float(value.dtype)


def map_floats(fn: Callable[[Tensor], Tensor], structure: Any) -> Any:
    """Puts `fn(tensor)` in place of each float tensor, keeping what Keras has attached to it."""
    return keras.tree.map_structure(
        lambda leaf: with_attachments(fn(leaf), leaf) if is_float(leaf) else leaf, structure
    )
