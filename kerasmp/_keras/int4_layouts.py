"""An int4 kernel with one scale for each channel, as Keras stores it before and since 3.14.

Before, it keeps its axes, and the pairs of codes lie along the first that the product sums over.
Since, it is a matrix with the pairs in its rows and a scale for each column. Those columns are
channels only if the summed axes come first. Any other kernel's codes go into an int8 layer.
"""

from typing import Any

import keras
import numpy as np
from keras import ops

from kerasmp._keras.quantized import HAS_GROUPS, INT4_CONFIG, codes_of, kernel_under_lora
from kerasmp._keras.stock_layers import einsum_axes


def quantize(layer: keras.Layer, block_size: int | None) -> None:
    """To int4. Without a `block_size`, it gets the same values on every Keras."""
    if not HAS_GROUPS:
        layer.quantize("int4")
    elif block_size or not _has_kernel(layer) or _sums_first_axes(layer):
        layer.quantize("int4", config=INT4_CONFIG(block_size=block_size))
    else:
        in_4_bits = keras.quantizers.AbsMaxQuantizer(axis=_summed(layer), value_range=(-8, 7))
        layer.quantize("int8", config=keras.quantizers.Int8QuantizationConfig(in_4_bits))


def from_earlier(layer: keras.Layer, store: Any) -> Any:
    """The layer's entry in a file, in this Keras's layout.

    Raises:
        ValueError: If it has the earlier layout, and the layer cannot hold those values.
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
        last, sizes, order = str(len(values) - 1), *_channels(layer, shape)
        values[last] = values[last].reshape([sizes[i] for i in order]).transpose(np.argsort(order))
        values[last] = values[last].ravel()
        codes = keras.quantizers.pack_int4(ops.reshape(codes, (-1, values[last].size)), 1)[0]
    return values | {"0": ops.convert_to_numpy(codes)}


def as_earlier(layer: keras.Layer) -> dict[int, np.ndarray]:
    """The elements that its codes and scales would have had there, by the variables' ids."""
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
    is_quantized = HAS_GROUPS and layer.quantization_mode in ("int4", "int8")
    return is_quantized and _has_kernel(layer) and bool(_summed(layer))


def _has_channels(layer: keras.Layer) -> bool:
    if layer.quantization_mode == "int8":
        return not _sums_first_axes(layer)
    return _sums_first_axes(layer) and len(layer.kernel_scale.shape) == 1


def _axes(layer: keras.Layer) -> list[str]:
    """The letters of the kernel's, and of the result's."""
    return einsum_axes(getattr(layer, "equation", "i,io->o"))[1:]


def _summed(layer: keras.Layer) -> tuple[int, ...]:
    kernel, result = _axes(layer)
    return tuple(axis for axis, letter in enumerate(kernel) if letter not in result)


def _sums_first_axes(layer: keras.Layer) -> bool:
    return _summed(layer) == tuple(range(len(_summed(layer))))


def _channels(layer: keras.Layer, shape: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """The sizes of the kernel's other axes, and their order in the result and in old scales."""
    kernel, result = _axes(layer)
    kept = [letter for letter in kernel if letter in result]
    sizes = [shape[kernel.index(letter)] for letter in kept]
    return sizes, [kept.index(letter) for letter in result if letter in kept]
