"""Implements `summary`, a table of each layer's dtypes and bytes with a forecast of memory."""

import contextlib
import dataclasses
import html
import math
import warnings
from collections import Counter
from typing import Any, NamedTuple

import keras
from rich import filesize

from kerasmp._internal import formats, tables, validation
from kerasmp._keras import layer_tree
from kerasmp._keras.interception import has_own
from kerasmp._keras.layer_tree import layer_paths
from kerasmp._keras.layers import is_graph, own_weights
from kerasmp._keras.records import record_of
from kerasmp._keras.views import NO_GAIN, precision_of
from kerasmp.analysis import footprint
from kerasmp.analysis.forecast import Forecast
from kerasmp.backend.memory import total_bytes
from kerasmp.plan import (
    float32_rules,
    lint,
    model_optimizers,
    paying_layers,
    step_plan,
    step_planner,
)
from kerasmp.plan.layer_plan import plan_of, policy_of
from kerasmp.sandbox.batches import Batches
from kerasmp.sandbox.dataflow import Flow
from kerasmp.sandbox.sandbox import NeedsBatchError

_HEADER = ("Layer", "Class", "Computes in", "Stores", "Bytes", "Note")


class Line(NamedTuple):
    """Holds one layer's row of the table."""

    path: str
    kind: str
    compute_dtype: str
    variable_dtype: str
    bytes: int
    note: str


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """Holds the result of `summary`.

    Print it in a terminal, or end a notebook cell with it.

    Args:
        policy: The name of the policy that the layers are compared with.
        lines: For each layer, its `path`, `kind`, `compute_dtype`, `variable_dtype`, `bytes` and
            `note`.
        advice: Sentences on the mistakes that show without data, and on what would make a step fit.
        training: For a compiled model, the bytes that training will hold. The keys are `weights`,
            `gradients`, `masters`, `slots`, `ema`, `accumulation` and `lora`, which is for the sums
            of kernels and LoRA's products. With data there is also `activations`, which then
            includes those sums.
        peak_bytes: With data, the forecast for a step, which is the sum of `training`.
        memory: With data, the bytes that the step must fit into.
        narrow_share: The share of a forward pass's multiplications that 16-bit layers run. None
            if no layer is 16-bit, or if the model cannot be called without data.
        is_for_step: Whether the dtypes in `lines` hold only inside the training step.

    >>> summary(keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])).lines[1].bytes
    40
    """

    policy: str
    lines: list[Line]
    advice: list[str]
    training: dict[str, int] = dataclasses.field(default_factory=dict)
    peak_bytes: int | None = None
    memory: int | None = None
    narrow_share: float | None = None
    is_for_step: bool = False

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
        if self.narrow_share is not None:
            footer += [f"{self.narrow_share:.1%} of the multiplications are 16-bit."]
        if self.is_for_step:
            footer += [
                "These are the dtypes in the training step. Elsewhere layers keep their own."
            ]
        if self.training:
            parts = (f"{_PARTS.get(k, k)} {size:,}" for k, size in self.training.items() if size)
            total = sum(self.training.values())
            rest = " and the activations" if self.peak_bytes is None else ""
            footer += [f"Training holds {total:,} bytes{rest}: {', '.join(parts)}."]
        if self.peak_bytes is not None and self.memory is not None:
            verdict = "" if self.peak_bytes <= self.memory else " It does not fit."
            peak = filesize.decimal(self.peak_bytes)
            footer += [f"Peak: {peak} of {filesize.decimal(self.memory)}.{verdict}"]
        return footer + self.advice


_PARTS = {"ema": "EMA", "lora": "kernels with LoRA added"}
_MISSED = "MISSED THE POLICY"


def summary(
    model: keras.Layer,
    x: Any = None,
    y: Any = None,
    *,
    batch_size: int = 32,
    memory: float | None = None,
) -> Summary:
    """Lists each layer's path, dtypes and bytes, and marks the layers that missed the policy.

    The dtypes are those of the training step. The policy is the 16-bit one that most layers have
    there. If no layer is 16-bit, it is the global policy, or float32 for a model that was converted
    to float32. The summary also gives the share of the multiplications that are 16-bit.

    For a compiled model, it adds the memory that training will hold, without allocating it. With
    data, it forecasts the peak of a step without running one. If that does not fit, it names the
    calls that would make it fit, and the largest batch that does. It also marks the attention
    layers whose memory grows with the square of the data's length.

    TensorFlow's sparse gradients are counted as dense, since a copy of the table often takes their
    place. Under `jit_compile=True`, the real peak on TensorFlow and PyTorch is often lower.

    Args:
        model: Any Keras model. For a forecast, a compiled one.
        x: Inputs, as `fit` takes them. Only their shapes count, so one sample is enough.
        y: Targets, if `x` does not have them.
        batch_size: The batch to forecast. A dataset has its own.
        memory: The bytes that the step must fit into. By default, the device's.

    Returns:
        A `Summary`.

    Raises:
        ValueError: If `model` is no Keras model, or cannot be trained on this data.

    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, dtype="mixed_float16")])
    >>> summary(model).policy
    'mixed_float16'
    """
    layer_tree.require_model(model)
    batch_size = validation.count("batch_size", batch_size)
    memory = None if memory is None else int(validation.between("memory", memory, 0))
    if x is None and (y is not None or memory is not None):
        raise validation.invalid("x", x, "a sample of inputs, for a forecast")
    data = None if x is None else _data_for_forecast(model, x, y)
    batch = data.first if data else None
    asked = model_optimizers.step_policy(model)
    # The step has no plan yet, because that was waiting for a batch.
    if asked and not step_plan.origin_of(model):
        with contextlib.suppress(NeedsBatchError):
            step_planner.draft(model, asked, batch)
    step = _forecast(model, data, batch_size, memory or total_bytes()) if data else {}
    message = "" if asked else lint.policy_set_too_late(model)
    if message:
        warnings.warn(message, stacklevel=2)
    is_for_step = step_plan.origin_of(model) is not None
    with step_plan.as_in_step(model):
        policy = keras.DTypePolicy(policy_of(model))
        if policy.name == "float32" and precision_of(model).reason is None:
            policy = keras.config.dtype_policy()
        flow = lint.flow_if_mixed(model, batch)
        quadratic = lint.quadratic_layers(model, batch) if batch else flow.quadratic
        lines = _lines(layer_paths(model), flow, policy, quadratic)
        share = _narrow_share(layer_paths(model), flow)
        advice = lint.before_training(model, flow) + step.pop("advice", [])
        if quadratic:
            advice.append(lint.quadratic_advice(quadratic))
    step = step or {"training": footprint.of_training(model)}
    return Summary(policy.name, lines, advice, narrow_share=share, is_for_step=is_for_step, **step)


def _lines(
    layers: layer_tree.Layers, flow: Flow, policy: keras.DTypePolicy, quadratic: set[str]
) -> list[Line]:
    """Returns one line for each layer, with the reason if it does not have the policy's dtype."""
    # A reloaded model may have lost its layers' reasons, so the usual ones are worked out again.
    reasons = dict.fromkeys(float32_rules.output_layers(layers, flow), "output")
    reasons |= dict.fromkeys(float32_rules.preprocessing(layers), "preprocessing")
    if flow.nodes:
        paying = paying_layers.choose(layers, flow, reasons, ())
        reasons = dict.fromkeys(layers.keys() - paying, NO_GAIN) | reasons
    lines = []
    counted = set[int]()
    for path, layer in layers.items():
        weights = [w for w in own_weights(layer) if id(w) not in counted]
        counted.update(map(id, weights))
        note = ""
        if formats.is_float(layer.compute_dtype) and layer.compute_dtype != policy.compute_dtype:
            usual = "" if is_graph(layer) else reasons.get(path, _MISSED)
            note = precision_of(layer).reason or usual
        if note != _MISSED:
            growth = "quadratic in the length" if path in quadratic else ""
            note = ", ".join(filter(None, [note, *_savings(layer), growth]))
        stored = max(weights, key=lambda w: math.prod(w.shape)).dtype if weights else ""
        dtypes = layer.compute_dtype, stored if formats.is_16_bit(stored) else layer.variable_dtype
        size = footprint.bytes_of(weights)
        lines.append(Line(path, type(layer).__name__, *dtypes, size, note))
    return lines


def _narrow_share(layers: layer_tree.Layers, flow: Flow) -> float | None:
    plan = plan_of(layers)
    counts = flow.multiplications
    # A tied embedding with a 16-bit table multiplies in float32.
    narrow = (path for path in counts if plan.is_narrow(path) and not plan.settings[path].is_tied)
    return sum(counts[path] for path in narrow) / counts.total() if counts else None


def _savings(layer: keras.Layer) -> list[str]:
    record = record_of(layer)
    savings = []
    if record.recomputed == "whole":
        savings.append("recomputed")
    elif record.recomputed == "segments":
        savings.append("recomputed in segments")
    if record.is_chunked_head:
        savings.append("in chunks")
    return savings


def _data_for_forecast(model: keras.Layer, x: Any, y: Any) -> Batches:
    if not getattr(model, "compiled", False):
        raise ValueError(
            f"A forecast needs the optimizer and the loss. Received {model.name!r}, which is not "
            "compiled. Call `model.compile(...)` first."
        )
    data = Batches(model, x, y, batch_size=1, most=1)
    if not data.first.has_rows:
        raise validation.invalid("x", x, "dense tensors with a row for each sample, for a forecast")
    if data.first.y is None and model.loss is not None and not has_own(model, "train_step"):
        raise validation.invalid("y", y, "the targets that the loss needs")
    return data


def _forecast(model: keras.Layer, data: Batches, size: int, memory: int) -> dict[str, Any]:
    size = data.first.size if data.is_batched else size
    forecast = Forecast(model, data.first)
    peak = forecast.peak(size)
    advice = forecast.advice(size, memory) if peak > memory else []
    return {
        "training": forecast.parts(size),
        "peak_bytes": peak,
        "memory": memory,
        "advice": advice,
    }
