"""How Keras stores int8 and int4 weights and LoRA's factors, in each of its versions."""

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
KERNELS = "kernel", "embeddings", "reverse_embeddings"  # The weights that get quantized.

# From Keras 3.14 on, int4 can have a scale for each group of a kernel's rows.
INT4_CONFIG: Any = getattr(keras.quantizers, "Int4QuantizationConfig", object)
HAS_GROUPS = "block_size" in inspect.signature(INT4_CONFIG).parameters


def policy_like(old: keras.DTypePolicy, name: str) -> keras.DTypePolicy:
    """The policy of that name, with the quantization that `old` has."""
    plain = keras.DTypePolicy(name)
    if old.quantization_mode is None:
        return plain
    # Keras's own int8 product overflows float16, so it would refuse to load that policy.
    source = (
        "float32" if (old.quantization_mode, plain.compute_dtype) == ("int8", "float16") else name
    )
    new = copy.copy(old)
    # Its own name is None once a map of policies that holds it has given its config.
    groups = f"/{old.block_size}" if hasattr(old, "block_size") else ""
    new._name = f"{old.quantization_mode}{groups}_from_{source}"
    new._source_name = source
    new._compute_dtype = plain.compute_dtype
    new._variable_dtype = plain.variable_dtype
    return new


def plain_name(policy: keras.DTypePolicy) -> str:
    """The name for `policy_like` that gives this policy again."""
    if policy.quantization_mode is None and (
        name := getattr(policy, "default_policy", policy).name
    ):
        return name
    is_mixed = formats.is_16_bit(policy.compute_dtype) and policy.variable_dtype == "float32"
    return f"mixed_{policy.compute_dtype}" if is_mixed else policy.variable_dtype


def kernel_under_lora(layer: keras.Layer) -> keras.Variable:
    return layer._embeddings if isinstance(layer, keras.layers.Embedding) else layer._kernel


def codes_of(layer: keras.Layer) -> Any:
    """Returns the integers of a quantized `Dense` or `EinsumDense`, as Keras's `kernel` does."""
    twin = variant(layer, lora_enabled=False)
    detach(twin, LayerRecord)
    return twin.kernel


def float32_kernel(layer: keras.Layer) -> Any:
    """Of a quantized `Dense` or `EinsumDense`, without LoRA's product."""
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
    """Returns what `keras.quantizers.unpack_int4` does for a matrix's rows, in a few plain passes.

    Each byte becomes 16 bits, with its two codes in the upper halves of their two bytes. Read as
    bytes again, those are the codes in their order, times 16. Keras transposes the matrix twice.
    """
    # PyTorch can read as bytes only what lies in order, which a transposed table does not.
    words = ops.cast(ops.reshape(ops.ravel(pairs), (-1, pairs.shape[1])), "int16")
    first = words * 16
    first &= 0x00F0
    words *= 256
    words &= -0x1000
    words |= first
    return ops.right_shift(ops.view(words, "int8"), 4)[:, :length]


class Table(NamedTuple):
    """A quantized embedding's variables, with the tokens along `axis`. Groups have a `zero`."""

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
    """Those of a vector of tokens, or of a slice of them."""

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
    """Dequantizes int4 codes, whose zeros have 4 bits too, so that their difference fits int8."""
    groups = ops.cast(groups, "int32")
    values = ops.cast(codes - ops.take(ops.convert_to_tensor(zero), groups, axis), "float32")
    values *= ops.take(scale, groups, axis)
    return values


def set_shape(variable: keras.Variable, shape: tuple[int, ...]) -> None:
    """Whatever its storage has."""
    vars(variable)["_shape"] = variable._validate_shape(shape)


def read_as(variable: keras.Variable, shape: tuple[int, ...] | None) -> None:
    """Its one stored number then reads as a tensor of that shape. None takes that back."""

    def read(proceed: Any, *args: Any) -> Any:
        return ops.broadcast_to(proceed(*args), shape)

    intercept(variable, READ, Stage.STAND_IN, None if shape is None else read)


def around_tracking(transform: Transform) -> contextlib.AbstractContextManager[None]:
    """Puts `transform` around the method with which a layer registers its variables with PyTorch.

    That method reads each variable's value. Other backends lack it, and there this does nothing.
    """
    methods = {"_track_variables": transform} if contract.has("_track_variables") else {}
    return intercepting(keras.Layer, Stage.WATCH, **methods)


def with_one_token(layer: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """Inside, an embedding makes its variables for a table of one row."""
    return patched(layer, input_dim=1)


def without_collecting() -> contextlib.AbstractContextManager[None]:
    """Keras collects all garbage for each weight that a layer deletes, which is slow."""
    return for_this_thread(gc, collect=lambda *_: 0)


def drop_lora(layer: keras.Layer) -> None:
    with without_collecting():
        for name, value in list(vars(layer).items()):
            if name.startswith("lora_") and isinstance(value, keras.Variable):
                delattr(layer, name)
    vars(layer).update(lora_enabled=False, lora_rank=None, lora_alpha=None)


def rebuild_as_float(layer: keras.Layer, policy: keras.DTypePolicy) -> None:
    """A quantized layer gets the weights of a float one, in their order. Kernels are zeros."""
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
