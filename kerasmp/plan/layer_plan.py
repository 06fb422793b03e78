"""Defines `LayerPlan`, which says how each layer computes, and gives such a plan to a model.

A plan is an immutable value. There are three ways to put it into force:

- `apply` changes the layers themselves, as `convert` does.
- `view_of` makes a view of it, in which the training step runs.
- `try_out`, inside `trying_plans`, shows it to the calling thread alone.

To undo a change, give the model its earlier plan again.
"""

import contextlib
import dataclasses
import itertools
import statistics
from collections.abc import Callable, Container, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, final

import keras

from kerasmp._internal import formats, validation
from kerasmp._internal.interrupts import uninterrupted
from kerasmp._keras import quantized, views
from kerasmp._keras.calls import with_descendants
from kerasmp._keras.layer_tree import ROOT, Layers, layer_paths
from kerasmp._keras.layers import (
    demands_flash_attention,
    drop_functions,
    has_lora,
    is_under_remat_scope,
    own_weights,
    recompute_normalization,
    set_attribute,
    set_policy,
    set_symbolic_dtype,
    symbolic_inputs,
    symbolic_outputs,
)
from kerasmp._keras.records import LayerRecord, note, record_of
from kerasmp._keras.stock_layers import has_stock_product
from kerasmp._keras.variables import stored_dtype
from kerasmp._keras.views import Precision, View, precision_of
from kerasmp.backend import inspector, trainer
from kerasmp.plan import layer_stages, weight_storage
from kerasmp.transforms import saved_config

_INPUT = "(input)"


class LayerSetting(NamedTuple):
    """Holds one layer's part of a plan.

    Attributes:
        policy: The layer's dtype policy.
        stored: The dtype of each of the layer's own weights.
        reason: Why the layer is float32, such as "output". It is "" if the planner has given it the
            model's policy, and None if it still has the policy that it was made with.
        logits_dtype: The dtype in which a tied embedding computes logits, if one was chosen.
        is_tied: Whether it is a tied embedding whose logits are float32 under a 16-bit policy.
        widens_result: Whether it is an output layer that computes only its product in 16 bits.
        result_dtype: The dtype to which its result is cast for its parent's code, or None.
        narrow_tensors: The attribute and the dtype of each 16-bit tensor that it made in `build`.
            The input of a Sequential that was built without an `Input` counts as one.
        recomputed: "whole" if it runs again in the backward pass, "segments" for a graph whose
            parts do, or "" if it is not recomputed.
        chunk_rows: For a model under `chunk_loss`, the `rows` that it was given.
        is_chunked_head: Whether it is the output layer of such a model, or a graph whose last
            `matmul` plays that part.
        is_factored: Whether kerasmp computes its product, because it has LoRA or is quantized.
        keeps_lora: Whether kerasmp saves its LoRA factors, or those of its children, in files.
        serves_remat: Whether kerasmp recomputes it in place of Keras's `RematScope`.
        serves_flash: Whether it demands flash attention, which must be off while it is float32.
        cured_from: For a cured model, the policy that it had before. A cure may change its format.
    """

    policy: keras.DTypePolicy
    stored: tuple[str, ...]
    reason: str | None
    logits_dtype: str | None
    is_tied: bool
    widens_result: bool
    result_dtype: str | None
    narrow_tensors: tuple[tuple[str, str], ...]
    recomputed: str
    chunk_rows: int | str | None
    is_chunked_head: bool
    is_factored: bool
    keeps_lora: bool
    serves_remat: bool
    serves_flash: bool
    cured_from: str | None

    def under(self, policy: str, reason: str | None) -> "LayerSetting":
        """Returns this setting with another policy and reason."""
        # A layer that computes in strings, integers or float64 needs that dtype, and keeps it.
        is_float = self.policy.compute_dtype in formats.FORMATS
        return self._replace(
            policy=quantized.policy_like(self.policy, policy) if is_float else self.policy,
            reason=reason,
        )


# These fields of a setting are kept in the `LayerRecord`, since Keras has no place for them. A view
# can replace the first group, but not the second.
_VIEWED = [name for name in Precision._fields if name != "policy"]
_RECORDED = [
    field.name
    for field in dataclasses.fields(LayerRecord)
    if field.name in LayerSetting._fields and field.name not in _VIEWED
]


@final
@dataclasses.dataclass(frozen=True)
class LayerPlan:
    """Maps each layer's path to its `LayerSetting`.

    The methods that change it return a new plan.

    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, name="a")])
    >>> layers = layer_paths(model)
    >>> before = plan_of(layers)
    >>> apply(layers, before.mixed("mixed_bfloat16", {}))
    >>> model.layers[0].compute_dtype
    'bfloat16'
    >>> apply(layers, before)
    >>> plan_of(layers) == before
    True
    """

    settings: Mapping[str, LayerSetting]

    def __post_init__(self) -> None:
        object.__setattr__(self, "settings", MappingProxyType(dict(self.settings)))

    @property
    def reasons(self) -> dict[str, str]:
        """Returns the layers that are float32 on purpose, with their reasons."""
        return {path: own.reason for path, own in self.settings.items() if own.reason}

    @property
    def with_float32_results(self) -> set[str]:
        """Returns the layers whose results are float32 under any policy."""
        return {path for path, own in self.settings.items() if own.is_tied or own.widens_result}

    def compute_dtype(self, path: str) -> str:
        return self.settings[path].policy.compute_dtype

    def is_narrow(self, path: str) -> bool:
        """Says whether the layer computes in 16 bits."""
        return formats.is_16_bit(self.compute_dtype(path))

    def changing(self, change: Callable[[str, LayerSetting], LayerSetting]) -> "LayerPlan":
        return LayerPlan({path: change(path, own) for path, own in self.settings.items()})

    def mixed(self, policy: str, reasons: Mapping[str, str]) -> "LayerPlan":
        """Returns a plan with that policy in all layers but the float32 ones in `reasons`."""
        return self.changing(
            lambda path, own: own.under(
                "float32" if path in reasons else policy, reasons.get(path, "")
            )._replace(narrow_tensors=(), result_dtype=None)
        )

    def float32(self) -> "LayerPlan":
        return self.mixed("float32", {})

    def keeping(self, reasons: Mapping[str, str]) -> "LayerPlan":
        """Returns a plan in which these layers are float32 too."""
        moved = set(filter(self.is_narrow, reasons))
        return self.changing(lambda p, own: own.under("float32", reasons[p]) if p in moved else own)

    def cured(self, former_policy: str | None) -> "LayerPlan":
        """Returns a plan that notes the policy that the model had before its first cure."""
        return self.changing(
            lambda path, own: own._replace(cured_from=former_policy) if path == ROOT else own
        )

    def served(self, layers: Layers) -> "LayerPlan":
        """Returns a plan that turns on the stages that each layer needs as it is now.

        Those are the stages for LoRA, quantized weights, `RematScope` and flash attention.
        """

        def change(path: str, own: LayerSetting) -> LayerSetting:
            layer = layers[path]
            is_quantized = layer.quantization_mode in quantized.MODES
            gains = is_quantized or (has_lora(layer) and layer.quantization_mode is None)
            return own._replace(
                is_factored=gains and has_stock_product(layer),
                keeps_lora=has_lora(layer)
                or any(x.quantization_mode for x in with_descendants([layer])),
                serves_remat=is_under_remat_scope(layer),
                serves_flash=demands_flash_attention(layer),
            )

        return self.changing(change)

    def tying(self, paths: Container[str]) -> "LayerPlan":
        """Returns a plan in which exactly these embeddings compute their logits in float32."""
        return self.changing(
            lambda path, own: own._replace(
                is_tied=path in paths, logits_dtype="float32" if path in paths else own.logits_dtype
            )
        )

    def storing(self, layers: Layers, dtypes: Mapping[int, str]) -> "LayerPlan":
        """Returns a plan that stores weights in these dtypes, which are given by weight id."""

        def change(path: str, own: LayerSetting) -> LayerSetting:
            # A layer that has been built since the plan was made has more weights.
            pairs = itertools.zip_longest(own_weights(layers[path]), own.stored)
            stored = (dtypes.get(id(w), dtype or stored_dtype(w)) for w, dtype in pairs)
            return own._replace(stored=tuple(stored))

        return self.changing(change)


def plan_of(layers: Layers) -> LayerPlan:
    """Returns the plan that these layers have now, as this thread sees them."""
    return LayerPlan({path: _setting_of(layer) for path, layer in layers.items()})


def apply(layers: Layers, plan: LayerPlan, *, lasting: bool = False) -> None:
    """Gives the layers a plan, completely or not at all.

    The optimizers keep their state.

    After an error the model has its earlier plan again. After an interruption the change is
    finished instead, because the rounding of weights cannot be undone.

    Args:
        layers: The model's layers, from `layer_paths`.
        plan: A plan for them.
        lasting: Whether the plan is also to count in `fit`, in `predict` and in saved files. That
            drops the model's compiled functions, so leave it False for a short-lived plan.

    Raises:
        ValueError: If a weight does not fit float16.
    """
    changes = _changed_weights(layers, plan)
    weight_storage.require_fit(layers, changes)
    before = plan_of(layers) if changes or lasting else plan
    with uninterrupted():
        try:
            _set(layers, plan)
        except BaseException as error:
            _set(layers, before if isinstance(error, Exception) else plan)
            raise
        finally:
            if lasting:
                _publish(layers)
    if lasting and changes and trainer.joins_by_dtype(layers[ROOT]):
        trainer.rejoin(layers[ROOT])


def view_of(layers: Layers, plan: LayerPlan) -> View:
    """Returns a view in which the layers have the plan's precision."""
    return View(_readied_for_view(layers, plan))


@contextlib.contextmanager
def trying_plans(layers: Layers) -> Iterator[None]:
    """Lets this thread `try_out` plans inside the block, and restores the model afterwards."""
    before = plan_of(layers)
    records = {path: record_of(layer) for path, layer in layers.items()}
    try:
        with views.entered(views.current()):
            yield
    finally:
        with uninterrupted():
            for path, layer in layers.items():
                note(layer, **vars(records[path]))
                _set_all_but_precision(layer, before.settings[path])


@contextlib.contextmanager
def experimenting(
    layers: Layers, *, copied: bool, without_gradients: bool = False
) -> Iterator[LayerPlan]:
    """Does what `trying_plans` does, and also has the model see its weights as float32.

    `weight_storage.as_float32` explains `copied` and `without_gradients`.

    Yields:
        The model's own plan, with mixed policies in place of pure ones.
    """
    with (
        trying_plans(layers),
        weight_storage.as_float32(layers, copied=copied, without_gradients=without_gradients),
    ):
        own = plan_of(layers).changing(_with_float32_weights).served(layers)
        try_out(layers, own)
        yield own


def try_out(layers: Layers, plan: LayerPlan) -> None:
    """Puts a plan into force for this thread, inside `trying_plans`."""
    views.replace_entered(View(_readied_for_view(layers, plan), is_trial=True))
    for path, layer in layers.items():
        _set_all_but_precision(layer, plan.settings[path])


def policy_of(model: keras.Layer) -> str:
    """Returns the policy of most of the model's 16-bit layers, or "float32" if it has none.

    The policy is a pure one if any layer stores its weights in 16 bits.
    """
    layers = layer_paths(model).values()
    narrow = [layer.compute_dtype for layer in layers if formats.is_16_bit(layer.compute_dtype)]
    if not narrow:
        return "float32"
    is_pure = any(formats.is_16_bit(layer.variable_dtype) for layer in layers)
    return statistics.mode(narrow) if is_pure else f"mixed_{statistics.mode(narrow)}"


def require_convertible(layers: Layers) -> None:
    known = None, *quantized.MODES
    others = [path for path, layer in layers.items() if layer.quantization_mode not in known]
    if others:
        raise ValueError(
            "Of the quantized layers, only int8 and int4 ones can change their policy. Received: "
            f"{validation.listed(others)}. Convert the float model first, and then quantize it."
        )


def _with_float32_weights(_: str, own: LayerSetting) -> LayerSetting:
    name = quantized.plain_name(own.policy)
    if not formats.is_16_bit(name):
        return own
    is_narrow = formats.is_16_bit(own.policy.compute_dtype)
    return own.under(f"mixed_{name}" if is_narrow else "float32", own.reason)


def _setting_of(layer: keras.Layer) -> LayerSetting:
    logits_dtype = getattr(layer, "reverse_dtype", None)
    record = record_of(layer)
    dtypes = ((name, formats.dtype_name(t.dtype)) for name, t in _built_tensors(layer).items())
    return LayerSetting(
        **precision_of(layer)._asdict(),
        stored=tuple(map(stored_dtype, own_weights(layer))),
        logits_dtype=logits_dtype,
        is_tied=logits_dtype == "float32" and formats.is_16_bit(layer.compute_dtype),
        narrow_tensors=tuple(pair for pair in dtypes if formats.is_16_bit(pair[1])),
        **{name: getattr(record, name) for name in _RECORDED},
    )


def _built_tensors(layer: keras.Layer) -> dict[str, Any]:
    found = {name: value for name, value in vars(layer).items() if inspector.is_dense(value)}
    inputs = symbolic_inputs(layer) if isinstance(layer, keras.Sequential) else None
    return found | ({_INPUT: inputs} if isinstance(inputs, keras.KerasTensor) else {})


def _changed_weights(layers: Layers, plan: LayerPlan) -> weight_storage.Dtypes:
    # A layer that has been built since the plan was made has more weights.
    pairs = (
        p
        for path, x in layers.items()
        for p in zip(own_weights(x), plan.settings[path].stored, strict=False)
    )
    return list({id(w): (w, dtype) for w, dtype in pairs if stored_dtype(w) != dtype}.values())


def _readied_for_view(layers: Layers, plan: LayerPlan) -> list[tuple[keras.Layer, Precision]]:
    """Returns each layer's precision under the plan, and adds the stages that it needs.

    Outside the view, those stages only pass calls on.
    """
    precisions = []
    for path, layer in layers.items():
        setting = plan.settings[path]
        precisions.append((layer, Precision(*(getattr(setting, n) for n in Precision._fields))))
        is_cast = setting.widens_result or setting.result_dtype
        if is_cast and not record_of(layer).is_cast_in_a_view:
            note(layer, is_cast_in_a_view=True)
            layer_stages.follow_record(layer)
    return precisions


def _set(layers: Layers, plan: LayerPlan) -> None:
    """Changes whatever differs from the plan, so a second call can finish or undo a first."""
    for path, layer in layers.items():
        setting = plan.settings[path]
        set_policy(layer, setting.policy)
        note(layer, **{name: getattr(setting, name) for name in _VIEWED})
        _set_all_but_precision(layer, setting)
    weight_storage.store(layers[ROOT], _changed_weights(layers, plan))


def _set_all_but_precision(layer: keras.Layer, setting: LayerSetting) -> None:
    note(layer, **{name: getattr(setting, name) for name in _RECORDED})
    if getattr(layer, "reverse_dtype", None) != setting.logits_dtype:
        set_attribute(layer, "reverse_dtype", setting.logits_dtype)
    _set_built_tensors(layer, dict(setting.narrow_tensors))
    layer_stages.follow_record(layer)


def _set_built_tensors(layer: keras.Layer, narrow: Mapping[str, str]) -> None:
    for name, tensor in _built_tensors(layer).items():
        dtype = narrow.get(name, "float32" if formats.is_16_bit(tensor.dtype) else None)
        if dtype in (None, formats.dtype_name(tensor.dtype)):
            continue
        if name == _INPUT:
            set_symbolic_dtype(tensor, dtype)
        elif isinstance(layer, keras.layers.Normalization):
            # This layer keeps a precise copy of its statistics, which a cast would not use.
            recompute_normalization(layer)
        else:
            set_attribute(layer, name, keras.ops.cast(tensor, dtype))


def _publish(layers: Layers) -> None:
    """Makes the layers' present plan count in compiled functions and in saved files."""
    used = "train_function", "test_function", "predict_function", "history"
    models = [layer for layer in layers.values() if isinstance(layer, keras.Model)]
    if any(getattr(model, name, None) is not None for model in models for name in used):
        for model in models:
            trainer.forget_traces(model)
    left_out = set(map(id, saved_config.layers_without_policy(layers)))
    for layer in layers.values():
        note(layer, unsaved_policy=layer.dtype_policy if id(layer) in left_out else None)
        layer_stages.follow_record(layer)
        drop_functions(layer)
    for output in symbolic_outputs(layers[ROOT]):
        if formats.is_16_bit(output.dtype):
            set_symbolic_dtype(output, "float32")
