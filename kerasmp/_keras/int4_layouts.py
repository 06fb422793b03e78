"""Converts between Keras's two layouts of an int4 kernel that has one scale for each channel.

In both layouts, two 4-bit codes share a byte.

- Before Keras 3.14, the kernel keeps its axes. The pairs lie along the first axis that the product
  sums over.
- Since 3.14, the kernel is a matrix with the pairs in its rows, and with a scale for each column.
  The columns are the channels only if the summed axes come first. For any other kernel, kerasmp
  stores the 4-bit codes in an int8 layer.
"""

from typing import Any

import keras
import numpy as np
from keras import ops

from kerasmp._keras.quantized import HAS_GROUPS, INT4_CONFIG, codes_of, kernel_under_lora
from kerasmp._keras.stock_layers import einsum_axes


def quantize(layer: keras.Layer, block_size: int | None) -> None:
    """Quantizes a layer to int4. Without a `block_size`, every Keras gives the same values."""
    if not HAS_GROUPS:
        layer.quantize("int4")
    elif block_size or not _has_kernel(layer) or _sums_first_axes(layer):
        layer.quantize("int4", config=INT4_CONFIG(block_size=block_size))
    else:
        in_4_bits = keras.quantizers.AbsMaxQuantizer(axis=_summed(layer), value_range=(-8, 7))
        layer.quantize("int8", config=keras.quantizers.Int8QuantizationConfig(in_4_bits))


def from_earlier(layer: keras.Layer, store: Any) -> Any:
    """Returns a layer's entry in a file, converted to this Keras's layout if it has the old one.

    Raises:
        ValueError: If the entry has the old layout, and the layer cannot hold its values.
    """
    if not (_may_differ(layer) and "0" in store.keys()):  # noqa: SIM118
        return store
    found = store["0"]
    axis = _summed(layer)[0]
    if found.dtype != "int8" or tuple(found.shape) == tuple(kernel_under_lora(layer).shape):
        return store
    shape = _unpacked_shape(layer)
    if tuple(found.shape) != (*shape[:axis], (shape[axis] + 1) // 2, *shape[axis + 1 :]):
        return store
    if not _has_channels(layer):
        raise ValueError(
            f"The file has {layer.name} in the int4 of Keras 3.13 or earlier, with one scale for "
            'each channel. Build the model under `kerasmp.quantizing("int4", block_size=None)`, '
            "and give it the file with `load_weights`."
        )
    values = {key: np.asarray(store[key]) for key in list(store.keys())}
    codes = keras.quantizers.unpack_int4(ops.convert_to_tensor(values["0"]), shape[axis], axis)
    if layer.quantization_mode == "int4":
        sizes, order = _channels(layer, shape)
        scale_key = str(len(values) - 1)
        scale = values[scale_key].reshape([sizes[i] for i in order])
        values[scale_key] = scale.transpose(np.argsort(order)).ravel()
        codes = keras.quantizers.pack_int4(ops.reshape(codes, (-1, scale.size)), 1)[0]
    return values | {"0": ops.convert_to_numpy(codes)}


def as_earlier(layer: keras.Layer) -> dict[int, np.ndarray]:
    """Returns the layer's codes and scales as the old layout has them, by the variables' ids.

    The arrays are flat. The result is empty if the two layouts do not differ for this layer.
    """
    if not (_may_differ(layer) and _has_channels(layer)):
        return {}
    stored = kernel_under_lora(layer)
    scale = layer.kernel_scale.numpy()
    shape = _unpacked_shape(layer)
    codes = stored.value
    if layer.quantization_mode == "int4":
        codes = ops.reshape(keras.quantizers.unpack_int4(codes, scale.size, 1), shape)
        sizes, order = _channels(layer, shape)
        scale = scale.reshape(sizes).transpose(order)
    packed = ops.convert_to_numpy(keras.quantizers.pack_int4(codes, _summed(layer)[0])[0])
    return {id(stored): packed.ravel(), id(layer.kernel_scale): scale.ravel()}


def _unpacked_shape(layer: keras.Layer) -> tuple[int, ...]:
    return tuple(codes_of(layer).shape)


def _has_kernel(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.Dense | keras.layers.EinsumDense)


def _may_differ(layer: keras.Layer) -> bool:
    """Says whether the layer is of a kind that Keras 3.13 stored in another layout."""
    is_quantized = HAS_GROUPS and layer.quantization_mode in ("int4", "int8")
    return is_quantized and _has_kernel(layer) and bool(_summed(layer))


def _has_channels(layer: keras.Layer) -> bool:
    """Says whether the layer holds 4-bit codes with one scale for each channel."""
    if layer.quantization_mode == "int8":
        return not _sums_first_axes(layer)
    return _sums_first_axes(layer) and len(layer.kernel_scale.shape) == 1


def _axes(layer: keras.Layer) -> list[str]:
    """Returns the einsum letters of the layer's kernel and of its result."""
    return einsum_axes(getattr(layer, "equation", "i,io->o"))[1:]


def _summed(layer: keras.Layer) -> tuple[int, ...]:
    """Returns the axes of the kernel that the product sums over."""
    kernel, result = _axes(layer)
    return tuple(axis for axis, letter in enumerate(kernel) if letter not in result)


def _sums_first_axes(layer: keras.Layer) -> bool:
    return _summed(layer) == tuple(range(len(_summed(layer))))


def _channels(layer: keras.Layer, shape: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """Returns the sizes of the kernel's channel axes, and their order in the layer's result.

    The scales of the old layout have that order too.
    """
    kernel, result = _axes(layer)
    kept = [letter for letter in kernel if letter in result]
    sizes = [shape[kernel.index(letter)] for letter in kept]
    return sizes, [kept.index(letter) for letter in result if letter in kept]
