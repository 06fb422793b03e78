"""Gives each layer its policy, and can take that back."""

import contextlib
import statistics
import weakref
from collections.abc import Iterator

import keras

from kerasmp._internal import formats, keras_private, validation
from kerasmp.backend import inspector
from kerasmp.conversion import layer_paths, plan
from kerasmp.conversion.dataflow import Flow

# For each layer that was converted: why it was left in float32, or "".
REASONS: "weakref.WeakKeyDictionary[keras.Layer, str]" = weakref.WeakKeyDictionary()


class Assignment:
    """The policies of one model's layers. `undo` puts back what they were when it was made.

    Attributes:
        tied: The embeddings that stay 16-bit though they make the output, in float32.
    """

    def __init__(self, model: keras.Layer) -> None:
        self.model = model
        self.layers = layer_paths.of(model)
        self.reasons: plan.Reasons = {}
        require_convertible(self.layers)
        self._policies = {
            p: keras_private.policy_attribute(layer) for p, layer in self.layers.items()
        }
        self._logit_dtypes = {
            p: layer.reverse_dtype
            for p, layer in self.layers.items()
            if hasattr(layer, "reverse_dtype")
        }
        self.tied = {
            p for p, dtype in self._logit_dtypes.items() if dtype == "float32" and self.is_narrow(p)
        }
        self._inputs = [(tensor, tensor.dtype) for tensor in _narrow_inputs(self.layers)]
        self._constants = [
            (layer, name, value)
            for layer in self.layers.values()
            for name, value in vars(layer).items()
            if inspector.is_dense(value) and formats.is_16_bit(value.dtype)
        ]

    def undo(self) -> None:
        self.reasons = {}
        for path, policy in self._policies.items():
            keras_private.set_policy(self.layers[path], policy)
        for path, dtype in self._logit_dtypes.items():
            self.layers[path].reverse_dtype = dtype
        for tensor, dtype in self._inputs:
            keras_private.set_symbolic_dtype(tensor, dtype)
        for layer, name, value in self._constants:
            vars(layer)[name] = value

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """An error takes back what was changed inside the block."""
        before, reasons = Assignment(self.model), dict(self.reasons)
        try:
            yield
        except BaseException:
            before.undo()
            self.reasons = reasons
            raise

    def set_float32(self) -> None:
        self.reasons = {}
        for layer in self.layers.values():
            _set(layer, "float32")
        for tensor, _ in self._inputs:
            keras_private.set_symbolic_dtype(tensor, "float32")
        # What a layer cached in `build` under a 16-bit policy.
        for layer, name, value in self._constants:
            vars(layer)[name] = formats.to_float32(value)
            if isinstance(layer, keras.layers.Normalization):
                keras_private.recompute_normalization(layer)

    def set_mixed(self, policy: str, flow: Flow, kept: set[str]) -> None:
        """Gives the policy to all layers that the plan does not keep in float32. Only
        `mending.mend` shows which others fail in it."""
        self.set_float32()
        self.reasons = plan.float32_layers(self.layers, flow, kept, self.tied)
        for path in self.tied:
            self.layers[path].reverse_dtype = "float32"
        for path, layer in self.layers.items():
            if path not in self.reasons:
                _set(layer, policy)

    def keep_in_float32(self, reasons: plan.Reasons) -> list[str]:
        """Moves these layers to float32. Returns those that were not there already."""
        narrow = list(filter(self.is_narrow, reasons))
        for path in narrow:
            _set(self.layers[path], "float32")
            self.reasons[path] = reasons[path]
        return narrow

    def is_narrow(self, path: str) -> bool:
        return formats.is_16_bit(self.layers[path].compute_dtype)


def policy_of(model: keras.Layer) -> str:
    """That of most of its 16-bit layers, or "float32". It is pure if any layer's is."""
    layers = layer_paths.of(model).values()
    narrow = [layer.compute_dtype for layer in layers if formats.is_16_bit(layer.compute_dtype)]
    if not narrow:
        return "float32"
    is_pure = any(formats.is_16_bit(layer.variable_dtype) for layer in layers)
    return statistics.mode(narrow) if is_pure else f"mixed_{statistics.mode(narrow)}"


def _set(layer: keras.Layer, policy: str) -> None:
    # A layer of strings, integers or float64 has its dtype for a reason of its own.
    if layer.compute_dtype in formats.FORMATS:
        keras_private.set_policy(layer, keras.DTypePolicy(policy))


def _narrow_inputs(layers: layer_paths.Layers) -> list[keras.KerasTensor]:
    """The 16-bit Inputs: a Sequential without one makes it in its first layer's dtype."""
    sequentials = [layer for layer in layers.values() if isinstance(layer, keras.Sequential)]
    inputs = keras.tree.flatten([keras_private.symbolic_inputs(layer) for layer in sequentials])
    return [tensor for tensor in inputs if tensor is not None and formats.is_16_bit(tensor.dtype)]


def require_convertible(layers: layer_paths.Layers) -> None:
    if quantized := [path for path, layer in layers.items() if layer.quantization_mode]:
        raise ValueError(
            "Quantized layers cannot change their policy. Received: "
            f"{validation.listed(quantized)}. Convert the float model first, and then quantize it."
        )
