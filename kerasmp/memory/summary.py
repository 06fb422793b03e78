"""A table of each layer's dtypes and bytes."""

import dataclasses
import html
import math
import warnings
from collections import Counter
from typing import NamedTuple

import keras

from kerasmp._internal import formats, tables
from kerasmp._internal.keras_private.layers import is_graph, own_weights
from kerasmp.conversion import float32_rules, lint
from kerasmp.conversion.layer_plan import policy_of, reason_of
from kerasmp.memory import footprint
from kerasmp.tracing import layer_paths

_HEADER = ("Layer", "Class", "Computes in", "Stores", "Bytes", "Note")


class Line(NamedTuple):
    """One layer's row of the table."""

    path: str
    kind: str
    compute_dtype: str
    variable_dtype: str
    bytes: int
    note: str


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """What `summary` returns. Print it in a terminal, or end a notebook cell with it.

    Args:
        policy: The name of the policy that the layers are held against.
        lines: For each layer, its `path`, `kind`, `compute_dtype`, `variable_dtype`, `bytes` and
            `note`.
        advice: The mistakes that show without data, in words.
        training: For a compiled model, the bytes that training will hold apart from activations:
            of `weights`, `gradients`, `masters`, `slots`, `ema`, `accumulation`, and `lora` for
            the sums of kernels and LoRA's products.

    >>> summary(keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])).lines[1].bytes
    40
    """

    policy: str
    lines: list[Line]
    advice: list[str]
    training: dict[str, int] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        footer = map(tables.printable, self._footer())
        return "\n".join([tables.as_text(_HEADER, self._rows(), right=[4]), "", *footer])

    def _repr_html_(self) -> str:
        marked = [line.note == _MISSED for line in self.lines]
        footer = "".join(f"<p>{html.escape(text)}</p>" for text in self._footer())
        return tables.as_html(_HEADER, self._rows(), [4], marked) + footer

    def _rows(self) -> list[list[str]]:
        return [[*line[:4], f"{line.bytes:,}", line.note] for line in self.lines]

    def _footer(self) -> list[str]:
        dtypes = Counter(line.compute_dtype for line in self.lines)
        counts = ", ".join(f"{count} in {dtype}" for dtype, count in sorted(dtypes.items()))
        total = sum(line.bytes for line in self.lines)
        footer = [f"Policy: {self.policy}. Layers: {counts}. Weights: {total:,} bytes."]
        if self.training:
            parts = (f"{_PARTS.get(k, k)} {size:,}" for k, size in self.training.items() if size)
            total = sum(self.training.values())
            footer += [f"Training holds {total:,} bytes and the activations: {', '.join(parts)}."]
        return footer + self.advice


_PARTS = {"ema": "EMA", "lora": "kernels with LoRA added"}
_MISSED = "MISSED THE POLICY"


def summary(model: keras.Layer) -> Summary:
    """Lists each layer's path, dtypes and bytes, and marks the layers that missed the policy.

    The policy is the 16-bit one that most layers have, or else the global one; or float32 for a
    model that was converted to it. For a compiled model it adds the memory that training will
    hold, without taking it.

    Args:
        model: Any Keras model.

    Returns:
        A `Summary`.

    Raises:
        ValueError: If `model` is no Keras model.

    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, dtype="mixed_float16")])
    >>> summary(model).policy
    'mixed_float16'
    """
    layers = layer_paths.of(layer_paths.require_model(model))
    policy = keras.DTypePolicy(policy_of(model))
    if policy.name == "float32" and reason_of(model) is None:
        policy = keras.config.dtype_policy()
    if message := lint.policy_set_too_late(model):
        warnings.warn(message, stacklevel=2)

    # After a reload, the usual reasons can still be seen in the model.
    flow = lint.flow_if_mixed(model)
    reasons = dict.fromkeys(float32_rules.output_layers(layers, flow), "output")
    reasons |= dict.fromkeys(float32_rules.preprocessing(layers), "preprocessing")
    lines, counted = [], set[int]()
    for path, layer in layers.items():
        weights = [w for w in own_weights(layer) if id(w) not in counted]
        counted.update(map(id, weights))
        note = ""
        if formats.is_float(layer.compute_dtype) and layer.compute_dtype != policy.compute_dtype:
            note = reason_of(layer) or ("" if is_graph(layer) else reasons.get(path, _MISSED))
        stored = max(weights, key=lambda w: math.prod(w.shape)).dtype if weights else ""
        dtypes = layer.compute_dtype, stored if formats.is_16_bit(stored) else layer.variable_dtype
        size = footprint.bytes_of(weights)
        lines.append(Line(path, type(layer).__name__, *dtypes, size, note))
    return Summary(
        policy.name, lines, lint.before_training(model, flow), footprint.of_training(model)
    )
