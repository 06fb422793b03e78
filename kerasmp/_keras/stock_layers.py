"""Recognizes the stock layers of Keras and KerasHub, whose computation kerasmp can rely on."""

from collections.abc import Sequence
from typing import Any

import keras
from keras.layers import Dense, EinsumDense, Embedding

# Keras has one package for each of these families of layers. It is found through one member.
_HARMLESS_FAMILIES = {
    kind.__module__.rpartition(".")[0]
    for kind in (
        keras.layers.ReLU,
        keras.layers.MaxPooling2D,
        keras.layers.Reshape,
        keras.layers.Add,
    )
}
# These single classes are harmless too. The norms compute their statistics in float32.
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
    """Says whether the value's class is Keras's own. A user's subclass may do anything."""
    return type(value).__module__.startswith("keras.")


def is_reverse_call(further_args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Says whether a tied embedding is called for its logits, judging by its further arguments."""
    return bool(kwargs.get("reverse", any(further_args)))


def einsum_axes(equation: str) -> list[str]:
    """Returns the letters of an `EinsumDense`'s input, kernel and result."""
    return equation.replace("->", ",").split(",")


def loses_nothing_in_16_bits(layer: keras.Layer) -> bool:
    """Says whether a layer with 16-bit inputs adds no error beyond the rounding of its result."""
    if isinstance(layer, keras.layers.Activation):
        is_keras_function = getattr(layer.activation, "__module__", "").startswith("keras.")
        return is_keras_class(layer) and is_keras_function
    family = type(layer).__module__.rpartition(".")[0]
    return family in _HARMLESS_FAMILIES or (is_keras_class(layer) and isinstance(layer, _HARMLESS))
