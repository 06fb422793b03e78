"""Implements `quantizing`, which loads a model into int8 or int4 one layer at a time.

Keras can only quantize a model that it has built completely, in floats. So inside the `with` block,
each kernel is created as a stand-in: a single number that reads as if it had the whole shape. When
a loader assigns the real values, the kernel's layer is quantized at once.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, final

import keras
import numpy as np

from kerasmp._internal import formats, validation
from kerasmp._keras import int4_layouts, quantized
from kerasmp._keras.interception import Stage, instead, intercept, intercepting
from kerasmp._keras.layer_tree import layer_paths
from kerasmp._keras.layers import own_weights, set_policy
from kerasmp._keras.stock_layers import has_stock_product, is_keras_class
from kerasmp._keras.variables import READ, open_scopes
from kerasmp.backend import backend
from kerasmp.plan import layer_plan
from kerasmp.plan.layer_plan import plan_of
from kerasmp.transforms import lora_entry

_Quantizer = Callable[[keras.Layer], None]
# A table is quantized in parts of this size, since Keras makes several float32 copies of each.
_ELEMENTS_AT_ONCE = 2**22


@contextlib.contextmanager
def quantizing(
    mode: str, block_size: int | None = 128, embeddings: str | None = None
) -> Iterator[None]:
    """Quantizes each `Dense`, `EinsumDense` and embedding as soon as its weights are loaded.

    Build the model and load its weights inside the `with` block, as `from_preset` does. The result
    is the same as that of `model.quantize(mode)`. But the float model never exists as a whole, and
    int8 works in float16 too.

    A layer that is given no weights, such as a new classifier's head, is not quantized. Neither is
    a layer whose kernel another layer reads while the model is built, as a tied decoder does. A
    layer or a loss that first reads a kernel later gets the dequantized values. Only the layers
    that the calling thread builds are quantized.

    Args:
        mode: "int8" or "int4".
        block_size: How many int4 weights share a scale. With 32, less precision is lost, and a
            weight takes 0.66 bytes in place of 0.54. None gives one scale to each channel, which
            loses the most.
        embeddings: The mode for embedding tables, and for an output layer that has one unit for
            each token of the largest table. By default it is `mode`. With int4, "int8" is worth its
            memory.

    Raises:
        ValueError: If an argument has another value, if this Keras is too old for `block_size`, or
            if a kernel is assigned twice.

    >>> with quantizing("int8"):
    ...     model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, use_bias=False)])
    ...     model.set_weights([np.array([[0.5], [-0.1]])])
    >>> model.weights[0].numpy().tolist()
    [[127], [-25]]
    """
    mode = validation.one_of("mode", mode, quantized.MODES)
    if embeddings is not None:
        validation.one_of("embeddings", embeddings, quantized.MODES)
    block_size = None if block_size is None else validation.count("block_size", block_size)
    if block_size and "int4" in (mode, embeddings) and not int4_layouts.HAS_GROUPS:
        raise ValueError(
            f"int4 in groups needs Keras 3.14 or later, and this is {keras.__version__}. Received: "
            f'block_size={block_size}. Run `pip install "keras>=3.15,<3.16"`, and restart Python. '
            "Or pass `block_size=None` for one scale for each channel, which loses far more."
        )
    loading = _Loading(mode, block_size, embeddings or mode)

    def add_weight(
        proceed: Any, layer: keras.Layer, /, *args: Any, **options: Any
    ) -> keras.Variable:
        is_kernel = (
            options.get("name") in quantized.KERNELS and options.get("trainable", True) and not args
        )
        is_stock = has_stock_product(layer) and is_keras_class(layer)
        is_float = not (layer.quantization_mode or loading.is_quantizing)
        if is_kernel and is_stock and is_float:
            return loading.stand_in(layer, functools.partial(proceed, layer), options)
        return proceed(layer, *args, **options)

    def set_attribute(proceed: Any, layer: keras.Layer, name: str, value: Any) -> None:
        proceed(layer, name, value)
        loading.note_holder(layer, value)

    building = intercepting(
        keras.Layer,
        Stage.STAND_IN,
        own_thread=True,
        add_weight=add_weight,
        __setattr__=set_attribute,
    )
    with loading.at_exit, building, quantized.around_tracking(loading.without_readers):
        yield
    loading.finish()


@keras.saving.register_keras_serializable(*lora_entry.MARK.split(">"))
class _Mark:
    """Takes the place of a dtype in a saved config, so that plain Keras refuses to load it.

    Plain Keras would load such a model without its LoRA factors, and give wrong results.
    """

    def get_config(self) -> dict[str, Any]:
        raise NotImplementedError("`lora_entry` writes its config.")

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> keras.DTypePolicy:
        # This model may be loaded without a wrapped optimizer, so the hook on `compile` cannot
        # install the LoRA loader. Instead, the next quantized model to load its variables installs
        # it.
        intercept(keras.Model, "load_own_variables", Stage.MARK_LORA, _serve_and_load)
        return keras.dtype_policies.get(config["dtype"])


def _serve_and_load(proceed: Any, model: keras.Model, store: Any) -> None:
    layers = layer_paths(model)
    if any(layer.quantization_mode for layer in layers.values()):
        intercept(keras.Model, "load_own_variables", Stage.MARK_LORA, None)
        layer_plan.apply(layers, plan_of(layers).served(layers))
    proceed(model, store)


class _Waiting(NamedTuple):
    """Describes a stand-in kernel that has not been given its values yet."""

    variable: keras.Variable
    shape: tuple[int, ...]
    initializer: Any


@final
class _Loading:
    """Keeps track of the stand-in kernels of one `quantizing` block."""

    def __init__(self, mode: str, block_size: int | None, embeddings: str) -> None:
        self.at_exit = contextlib.ExitStack()
        self.is_quantizing = False
        self._mode = mode
        self._block_size = block_size
        self._embeddings = embeddings
        self._vocabulary = 0
        self._waiting: dict[keras.Layer, list[_Waiting]] = collections.defaultdict(list)
        # This has the layer of each waiting stand-in, by the stand-in's id.
        self._owners: dict[int, keras.Layer] = {}
        self._read_by_others: set[keras.Layer] = set()
        self._values: dict[int, np.ndarray] = {}

    def stand_in(
        self, layer: keras.Layer, add_weight: Any, options: dict[str, Any]
    ) -> keras.Variable:
        shape = tuple(options["shape"])
        if isinstance(layer, keras.layers.Embedding):
            self._vocabulary = max(self._vocabulary, layer.input_dim)
        one_number = {"shape": (1,) * len(shape), "initializer": "zeros"}
        variable = add_weight(**(options | one_number))
        quantized.set_shape(variable, shape)
        quantized.read_as(variable, shape)
        intercept(variable, READ, Stage.WATCH, functools.partial(self._note_reader, layer))
        assign = instead(functools.partial(self._assign, layer, variable))
        intercept(variable, "assign", Stage.STAND_IN, assign)
        self._owners[id(variable)] = layer
        self._waiting[layer].append(_Waiting(variable, shape, options["initializer"]))
        return variable

    def finish(self) -> None:
        """Turns the remaining stand-ins into ordinary float variables."""
        for waiting in self._waiting.values():
            for variable, shape, initializer in waiting:
                value = self._values.get(id(variable))
                _store(
                    variable,
                    initializer(shape, variable.dtype) if value is None else value,
                    variable.dtype,
                )

    def note_holder(self, holder: keras.Layer, value: Any) -> None:
        """Notes that a layer reads a kernel if it keeps it, as in `self.w = other.kernel`."""
        for each in value if isinstance(value, list | tuple) else [value]:
            owner = self._owners.get(id(each), holder)
            if owner is not holder:
                self._read_by_others.add(owner)

    def without_readers(self, proceed: Any, layer: keras.Layer) -> None:
        """Runs a method, and does not count the kernels that it reads as read by other layers."""
        before = set(self._read_by_others)
        proceed(layer)
        self._read_by_others = before

    def _note_reader(self, layer: keras.Layer, proceed: Any, *args: Any) -> Any:
        scopes = open_scopes()
        if scopes and scopes[-1] is not layer:
            self._read_by_others.add(layer)
        return proceed(*args)

    def _quantizer(self, layer: keras.Layer, shape: tuple[int, ...]) -> _Quantizer:
        is_head = len(shape) == 2 and shape[0] < shape[1] == self._vocabulary
        is_table = isinstance(layer, keras.layers.Embedding)
        if (self._embeddings if is_table or is_head else self._mode) == "int8":
            return lambda layer: layer.quantize("int8")
        return lambda layer: int4_layouts.quantize(layer, self._block_size)

    def _assign(self, layer: keras.Layer, variable: keras.Variable, value: Any) -> None:
        """Takes a stand-in's values, and quantizes its layer once all its kernels have theirs."""
        value = (
            keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else np.asarray(value)
        )
        if value.shape != tuple(variable.shape):
            raise ValueError(
                f"{variable.path} has the shape {tuple(variable.shape)}. Received: {value.shape}."
            )
        self._values[id(variable)] = value
        self._owners.pop(id(variable), None)
        if layer in self._read_by_others:
            self._waiting[layer] = [w for w in self._waiting[layer] if w.variable is not variable]
            _store(variable, self._values.pop(id(variable)), variable.dtype)
        elif all(id(each.variable) in self._values for each in self._waiting[layer]):
            waiting = self._waiting.pop(layer)
            given = [(w.variable, self._values.pop(id(w.variable))) for w in waiting]
            self.is_quantizing = True
            try:
                with quantized.without_collecting():
                    _quantize(layer, self._quantizer(layer, value.shape), given)
            finally:
                self.is_quantizing = False
            for each in (w for w in own_weights(layer) if w.name in quantized.KERNELS):
                self.at_exit.enter_context(intercepting(each, Stage.STAND_IN, assign=_refuse))
            for each in waiting:
                intercept(each.variable, "assign", Stage.STAND_IN, _refuse)


def _refuse(_proceed: Any, variable: keras.Variable, _value: Any) -> NoReturn:
    raise ValueError(
        f"{variable.path} is quantized already, and cannot be assigned again. Inside `quantizing`, "
        "load the weights once."
    )


def _quantize(
    layer: keras.Layer, quantize: _Quantizer, given: list[tuple[keras.Variable, np.ndarray]]
) -> None:
    """Quantizes one layer from its loaded values, and frees its float kernel."""
    policy = layer.dtype_policy
    # This makes the scales float32. Keras's int8 quantizer also needs it.
    set_policy(layer, keras.DTypePolicy("float32"))
    if isinstance(layer, keras.layers.Embedding):
        _quantize_in_parts(layer, quantize, given)
    else:
        _store(*given[0], "float32")
        quantize(layer)
    # The float kernel is shrunk to one number, since the layer's lists and PyTorch may still hold
    # it.
    for variable, _ in given:
        _store(variable, np.zeros((1,) * len(variable.shape)), "float32")
    is_narrow = formats.is_16_bit(policy.compute_dtype)
    name = f"mixed_{policy.compute_dtype}" if is_narrow else policy.name
    alone = layer_paths(layer)
    layer_plan.apply(
        alone, plan_of(alone).changing(lambda _, own: own.under(name, None)).served(alone)
    )


def _quantize_in_parts(
    layer: keras.Layer, quantize: _Quantizer, given: list[tuple[keras.Variable, np.ndarray]]
) -> None:
    """Quantizes an embedding a few tokens at a time, which works since each has its own scales."""
    tokens = layer.input_dim
    count = max(_ELEMENTS_AT_ONCE // layer.output_dim, 1)
    whole: dict[str, np.ndarray] = {}

    def of_tokens(name: str, some: slice) -> Any:
        return (..., some) if name.startswith("reverse") else some

    for start in range(0, tokens, count):
        some = slice(start, min(start + count, tokens))
        config = {"input_dim": some.stop - start, "embeddings_initializer": "zeros"}
        part = type(layer).from_config(layer.get_config() | config)
        part.build(None)
        for weight, (variable, value) in zip(own_weights(part), given, strict=True):
            _store(weight, value[of_tokens(variable.name, some)], "float32")
        quantize(part)
        for weight in (w for w in own_weights(part) if w.name != "g_idx"):
            axis = -1 if weight.name.startswith("reverse") else 0
            shape = list(weight.shape)
            shape[axis] = tokens
            if weight.name not in whole:
                whole[weight.name] = np.empty(shape, weight.dtype)
            whole[weight.name][of_tokens(weight.name, some)] = weight.numpy()

    with quantized.with_one_token(layer):
        for variable, value in given:
            _store(variable, value[of_tokens(variable.name, slice(1))], "float32")
        quantize(layer)
    for weight in (w for w in own_weights(layer) if w.name in whole):
        _store(weight, whole.pop(weight.name), weight.dtype)


def _store(variable: keras.Variable, value: Any, dtype: str) -> None:
    """Turns a stand-in into an ordinary variable with that value, whose shape may be another."""
    intercept(variable, "assign", Stage.STAND_IN, None)
    intercept(variable, READ, Stage.WATCH, None)
    quantized.read_as(variable, None)
    quantized.set_shape(variable, tuple(value.shape))
    backend.retype(variable, keras.ops.cast(keras.ops.convert_to_tensor(value), dtype))
