"""What can be relied on in Keras's and KerasHub's own product layers."""

from collections.abc import Sequence
from typing import Any

import keras
from keras.layers import Dense, EinsumDense, Embedding

# Keras has a package for each of these kinds of layer, and this finds it through one member.
_HARMLESS_FAMILIES = {
    kind.__module__.rpartition(".")[0]
    for kind in (
        keras.layers.ReLU,
        keras.layers.MaxPooling2D,
        keras.layers.Reshape,
        keras.layers.Add,
    )
}
# These norms take their statistics in float32.
_HARMLESS = (
    keras.layers.BatchNormalization,
    keras.layers.GroupNormalization,
    keras.layers.LayerNormalization,
    keras.layers.RMSNormalization,
    keras.layers.Dropout,
    keras.layers.Identity,
)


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


def loses_nothing_in_16_bits(layer: keras.Layer) -> bool:
    """Says whether a layer adds no error but its result's rounding, once its inputs are 16-bit."""
    if isinstance(layer, keras.layers.Activation):
        is_keras_function = getattr(layer.activation, "__module__", "").startswith("keras.")
        return is_keras_class(layer) and is_keras_function
    family = type(layer).__module__.rpartition(".")[0]
    return family in _HARMLESS_FAMILIES or (is_keras_class(layer) and isinstance(layer, _HARMLESS))
