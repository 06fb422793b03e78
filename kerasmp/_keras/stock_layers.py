"""What can be relied on in Keras's and KerasHub's own product layers."""

from collections.abc import Sequence
from typing import Any

import keras
from keras.layers import Dense, EinsumDense, Embedding


def has_stock_call(layer: keras.Layer) -> bool:
    return has_stock_method(layer, "call")


def has_stock_method(layer: keras.Layer, name: str) -> bool:
    return getattr(type(layer), name).__module__.startswith(("keras.", "keras_hub."))


def has_stock_product(layer: keras.Layer) -> bool:
    return isinstance(layer, Dense | EinsumDense | Embedding) and has_stock_call(layer)


def is_keras_class(value: Any) -> bool:
    """False for an instance of a subclass, which may do anything."""
    return type(value).__module__.startswith("keras.")


def is_reverse_call(further_args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a tied embedding is called for its logits, by the arguments after its input."""
    return bool(kwargs.get("reverse", any(further_args)))


def einsum_axes(equation: str) -> list[str]:
    """Those of an `EinsumDense`'s input, kernel and result."""
    return equation.replace("->", ",").split(",")
