"""Reads and changes int8 weights, int4 weights and LoRA's factors, as each Keras stores them."""

import contextlib
import copy
import gc
import inspect
from typing import Any, NamedTuple

import keras
from keras import ops

from kerasmp._internal import formats
from kerasmp._keras import contract
from kerasmp._keras.interception import (
    Stage,
    Transform,
    for_this_thread,
    intercept,
    intercepting,
    patched,
    variant,
)
from kerasmp._keras.records import LayerRecord, detach
from kerasmp._keras.variables import READ

MODES = "int8", "int4"
# These are the names of the weights that Keras quantizes.
KERNELS = "kernel", "embeddings", "reverse_embeddings"

# From Keras 3.14 on, int4 can have a scale for each group of a kernel's rows.
INT4_CONFIG: Any = getattr(keras.quantizers, "Int4QuantizationConfig", object)
HAS_GROUPS = "block_size" in inspect.signature(INT4_CONFIG).parameters


def policy_like(old: keras.DTypePolicy, name: str) -> keras.DTypePolicy:
    """Returns the policy with that name, combined with the quantization that `old` has."""
    plain = keras.DTypePolicy(name)
    if old.quantization_mode is None:
        return plain
    # Keras refuses to load int8 with float16, since its own int8 product overflows there. So that
    # combination is saved as if it came from float32.
    source = (
        "float32" if (old.quantization_mode, plain.compute_dtype) == ("int8", "float16") else name
    )
    new = copy.copy(old)
    # The name is built from scratch, because Keras sets the old one to None when it saves a map of
    # policies.
    groups = f"/{old.block_size}" if hasattr(old, "block_size") else ""
    new._name = f"{old.quantization_mode}{groups}_from_{source}"
    new._source_name = source
    new._compute_dtype = plain.compute_dtype
    new._variable_dtype = plain.variable_dtype
    return new


def plain_name(policy: keras.DTypePolicy) -> str:
    """Returns the name from which `policy_like` would make this policy again."""
    if policy.quantization_mode is None:
        name = getattr(policy, "default_policy", policy).name
        if name:
            return name
    is_mixed = formats.is_16_bit(policy.compute_dtype) and policy.variable_dtype == "float32"
    return f"mixed_{policy.compute_dtype}" if is_mixed else policy.variable_dtype


def kernel_under_lora(layer: keras.Layer) -> keras.Variable:
    """Returns the layer's stored kernel or table, without LoRA's update added to it."""
    return layer._embeddings if isinstance(layer, keras.layers.Embedding) else layer._kernel


def codes_of(layer: keras.Layer) -> Any:
    """Returns the integers of a quantized `Dense` or `EinsumDense`, as Keras's `kernel` does."""
    twin = variant(layer, lora_enabled=False)
    detach(twin, LayerRecord)
    return twin.kernel


def float32_kernel(layer: keras.Layer) -> Any:
    """Dequantizes the kernel of a `Dense` or `EinsumDense`, without adding LoRA's update."""
    if layer.quantization_mode == "int4" and HAS_GROUPS:
        return _int4_kernel(layer)
    if contract.has("_quantized_weight"):
        view = layer._quantized_weight()
        stored = view.read_tensors()
        wide = [formats.to_float32(t) if formats.is_float(t.dtype) else t for t in stored]
        return view.with_tensors(wide).dequantize("float32")
    codes = ops.cast(codes_of(layer), "float32")
    scale = ops.cast(layer.kernel_scale, "float32")
    if len(scale.shape) == 1:
        return ops.reshape(ops.reshape(codes, (-1, scale.shape[0])) / scale, codes.shape)
    return codes / layer._adjust_scale_for_dequant(scale)


def _int4_kernel(layer: keras.Layer) -> Any:
    """Dequantizes a kernel that is stored as a matrix, with pairs of codes in its rows."""
    scale = ops.cast(layer.kernel_scale, "float32")
    codes = _unpacked(layer._kernel, scale.shape[-1])
    if getattr(layer, "kernel_zero", None) is not None:
        matrix = _from_groups(codes, scale, layer.kernel_zero, layer.g_idx, 0)
    else:
        matrix = ops.cast(codes, "float32") / scale
    if contract.has("_quantized_weight"):
        return layer._quantized_weight()._restore_shape(matrix)
    return ops.reshape(matrix, getattr(layer, "original_kernel_shape", tuple(matrix.shape)))


def _unpacked(pairs: Any, length: int) -> Any:
    """Unpacks the pairs of int4 codes in a matrix's rows, as `keras.quantizers.unpack_int4` does.

    It is faster than Keras's function, which transposes the matrix twice. Each byte is widened to
    16 bits, and its two codes are moved into the upper halves of the two bytes. Read as bytes
    again, those are the codes in their order, times 16.
    """
    # PyTorch can only reinterpret a contiguous tensor as bytes, and a transposed table is not
    # contiguous. `ravel` makes it so.
    words = ops.cast(ops.reshape(ops.ravel(pairs), (-1, pairs.shape[1])), "int16")
    first = words * 16
    first &= 0x00F0
    words *= 256
    words &= -0x1000
    words |= first
    return ops.right_shift(ops.view(words, "int8"), 4)[:, :length]


class Table(NamedTuple):
    """Holds the variables of a quantized embedding.

    Attributes:
        codes: The integers.
        scale: The scales of the tokens, or of their groups.
        zero: The zero points, or None unless the table is int4 in groups.
        axis: The axis of those variables along which the tokens lie.
    """

    codes: Any
    scale: Any
    zero: Any
    axis: int


def table_of(layer: keras.Layer, *, reverse: bool) -> Table:
    if reverse and not layer.tie_weights:
        zero = getattr(layer, "reverse_embeddings_zero", None)
        return Table(layer.reverse_embeddings, layer.reverse_embeddings_scale, zero, 1)
    return Table(
        layer._embeddings, layer.embeddings_scale, getattr(layer, "embeddings_zero", None), 0
    )


def float32_rows(layer: keras.Layer, table: Table, tokens: Any) -> Any:
    """Dequantizes the rows of a table for some tokens, which are a vector of ids or a slice."""

    def rows(variable: Any) -> Any:
        value = ops.convert_to_tensor(variable)
        axis = table.axis if len(value.shape) > 1 else 0
        if isinstance(tokens, slice):
            part = value[:, tokens] if axis else value[tokens]
        else:
            part = ops.take(value, tokens, axis=axis)
        return ops.transpose(part) if axis else part

    codes = rows(table.codes)
    scale = ops.cast(rows(table.scale), "float32")
    if layer.quantization_mode == "int4":
        codes = _unpacked(codes, layer.output_dim)
    if table.zero is None:
        return ops.cast(codes, "float32") / scale[:, None]
    return _from_groups(codes, scale, rows(table.zero), layer.g_idx, 1)


def _from_groups(codes: Any, scale: Any, zero: Any, groups: Any, axis: int) -> Any:
    """Dequantizes int4 codes that have a scale and a zero point for each group.

    The zero points have 4 bits too, so they can be subtracted in int8.
    """
    groups = ops.cast(groups, "int32")
    values = ops.cast(codes - ops.take(ops.convert_to_tensor(zero), groups, axis), "float32")
    values *= ops.take(scale, groups, axis)
    return values


def set_shape(variable: keras.Variable, shape: tuple[int, ...]) -> None:
    """Sets the shape that a variable reports, without changing the value that it stores."""
    vars(variable)["_shape"] = variable._validate_shape(shape)


def read_as(variable: keras.Variable, shape: tuple[int, ...] | None) -> None:
    """Has a variable that stores one number read as that number broadcast to `shape`.

    A shape of None makes it an ordinary variable again.
    """

    def read(proceed: Any, *args: Any) -> Any:
        return ops.broadcast_to(proceed(*args), shape)

    intercept(variable, READ, Stage.STAND_IN, None if shape is None else read)


def around_tracking(transform: Transform) -> contextlib.AbstractContextManager[None]:
    """Puts `transform` around the method with which a layer registers its variables with PyTorch.

    That method reads each variable's value. The other backends have no such method, and there this
    does nothing.
    """
    methods = {"_track_variables": transform} if contract.has("_track_variables") else {}
    return intercepting(keras.Layer, Stage.WATCH, **methods)


def with_one_token(layer: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """Has an embedding create its variables for a table of one row, for one block."""
    return patched(layer, input_dim=1)


def without_collecting() -> contextlib.AbstractContextManager[None]:
    """Turns `gc.collect` off for one block.

    Keras calls it for each deleted weight, which is slow.
    """
    return for_this_thread(gc, collect=lambda *_: 0)


def drop_lora(layer: keras.Layer) -> None:
    with without_collecting():
        for name, value in list(vars(layer).items()):
            if name.startswith("lora_") and isinstance(value, keras.Variable):
                delattr(layer, name)
    vars(layer).update(lora_enabled=False, lora_rank=None, lora_alpha=None)


def rebuild_as_float(layer: keras.Layer, policy: keras.DTypePolicy) -> None:
    """Rebuilds a quantized layer with the weights of a float layer, whose kernels are zeros."""
    drop_lora(layer)
    with without_collecting():
        for name, value in list(vars(layer).items()):
            if isinstance(value, keras.Variable):
                delattr(layer, name)
    own = vars(layer)
    initializer = (
        "embeddings_initializer"
        if isinstance(layer, keras.layers.Embedding)
        else "kernel_initializer"
    )
    own.update(_dtype_policy=policy, _is_quantized=False, built=False, quantization_config=None)
    before = own[initializer]
    own[initializer] = keras.initializers.Zeros()
    layer._tracker.unlock()
    try:
        layer.build(*(layer._build_shapes_dict or {}).values())
    finally:
        own[initializer] = before
