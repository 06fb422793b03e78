"""A model's precision as a value, and the functions that give a model such a value.

A `LayerPlan` lasts in one of three ways. `apply` changes the layers for good, as `convert` does.
`view_of` makes a view of it, in which the training step runs. Inside `trying_plans`, `try_out`
shows it to the calling thread alone. To undo a change is to give the earlier plan again.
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
from kerasmp.plan import stages, weight_storage
from kerasmp.transforms import saved_config

_INPUT = "(input)"


class LayerSetting(NamedTuple):
    """One layer's part of a plan.

    Attributes:
        policy: Its dtype policy.
        stored: The dtype of each of its own weights.
        reason: Why it is float32, such as "output"; "" if it has the model's policy; None if it
            has the policy that it was made with.
        logits_dtype: The dtype in which a tied embedding computes logits, if it has chosen one.
        is_tied: Whether it is such an embedding, whose logits are float32 under a 16-bit policy.
        widens_result: Whether it is an output layer that computes only its product in 16 bits.
        result_dtype: The dtype that its result is cast to for its parent's code, or None.
        narrow_tensors: The 16-bit tensors that it made in `build`, by attribute, with their dtype.
            A Sequential without an Input has made its input so.
        recomputed: "whole" if it runs again in the backward pass, "segments" for a graph whose
            parts do, or "".
        chunk_rows: For a model under `chunk_loss`, that call's `rows`.
        is_chunked_head: Whether it is such a model's output layer, or a graph whose last `matmul`
            is in that place.
        is_factored: Whether kerasmp computes its product, since it has LoRA or is quantized.
        keeps_lora: Whether kerasmp sees to it that files keep its LoRA, or that of its children.
        serves_remat: Whether kerasmp's second run takes the place of `RematScope`'s.
        serves_flash: Whether it gives up the flash attention that it demands while it is float32.
        cured_from: For a cured model: the policy that it had before. A cure may change its format.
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
        # A layer of strings, integers or float64 has its dtype for a reason of its own.
        is_float = self.policy.compute_dtype in formats.FORMATS
        return self._replace(
            policy=quantized.policy_like(self.policy, policy) if is_float else self.policy,
            reason=reason,
        )


# The parts of a setting that Keras has no place for: those that a view can replace, and the others.
_VIEWED = [name for name in Precision._fields if name != "policy"]
_RECORDED = [
    field.name
    for field in dataclasses.fields(LayerRecord)
    if field.name in LayerSetting._fields and field.name not in _VIEWED
]


@final
@dataclasses.dataclass(frozen=True)
class LayerPlan:
    """A `LayerSetting` for each layer, by its path. Each method returns a new plan.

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
        """The layers that are float32 on purpose, and why."""
        return {path: own.reason for path, own in self.settings.items() if own.reason}

    @property
    def with_float32_results(self) -> set[str]:
        """The layers whose results are float32 under any policy."""
        return {path for path, own in self.settings.items() if own.is_tied or own.widens_result}

    def compute_dtype(self, path: str) -> str:
        return self.settings[path].policy.compute_dtype

    def is_narrow(self, path: str) -> bool:
        """Whether that layer computes in 16 bits."""
        return formats.is_16_bit(self.compute_dtype(path))

    def changing(self, change: Callable[[str, LayerSetting], LayerSetting]) -> "LayerPlan":
        return LayerPlan({path: change(path, own) for path, own in self.settings.items()})

    def mixed(self, policy: str, reasons: Mapping[str, str]) -> "LayerPlan":
        """With that policy in all layers but those of `reasons`, which are float32."""
        return self.changing(
            lambda path, own: own.under(
                "float32" if path in reasons else policy, reasons.get(path, "")
            )._replace(narrow_tensors=(), result_dtype=None)
        )

    def float32(self) -> "LayerPlan":
        return self.mixed("float32", {})

    def keeping(self, reasons: Mapping[str, str]) -> "LayerPlan":
        """With these layers in float32 too."""
        moved = set(filter(self.is_narrow, reasons))
        return self.changing(lambda p, own: own.under("float32", reasons[p]) if p in moved else own)

    def cured(self, former_policy: str | None) -> "LayerPlan":
        """With the policy that the model had before its first cure."""
        return self.changing(
            lambda path, own: own._replace(cured_from=former_policy) if path == ROOT else own
        )

    def served(self, layers: Layers) -> "LayerPlan":
        """With kerasmp's own product, entry in a file and second run, where a layer needs them."""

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
        """With just these as the embeddings that compute their logits in float32."""
        return self.changing(
            lambda path, own: own._replace(
                is_tied=path in paths, logits_dtype="float32" if path in paths else own.logits_dtype
            )
        )

    def storing(self, layers: Layers, dtypes: Mapping[int, str]) -> "LayerPlan":
        """With those dtypes, by the weights' ids."""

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
    """Gives the layers that plan, whole or not at all. The model's optimizers keep their state.

    After an error the model has the plan that it had. Rounding cannot be taken back, so after an
    interruption the change is finished instead.

    Args:
        layers: The model's, from `layer_paths`.
        plan: A plan for them.
        lasting: Also makes the plan count in `fit`, in `predict` and in saved files. That drops
            the model's compiled functions, so a plan that is soon taken back leaves it False.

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
    """Inside, this thread may `try_out` plans. Afterwards the model is as it was."""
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
    """`trying_plans`, where the model also sees its weights as float32.

    `copied` and `without_gradients` are those of `weight_storage.as_float32`.

    Yields:
        The model's own plan on those terms, with mixed policies in place of pure ones, and served.
    """
    with (
        trying_plans(layers),
        weight_storage.as_float32(layers, copied=copied, without_gradients=without_gradients),
    ):
        own = plan_of(layers).changing(_with_float32_weights).served(layers)
        try_out(layers, own)
        yield own


def try_out(layers: Layers, plan: LayerPlan) -> None:
    """Inside `trying_plans`, gives the layers that plan. Other threads see their own dtypes."""
    views.replace_entered(View(_readied_for_view(layers, plan), is_trial=True))
    for path, layer in layers.items():
        _set_all_but_precision(layer, plan.settings[path])


def policy_of(model: keras.Layer) -> str:
    """That of most of its 16-bit layers, or "float32". It is pure if any layer's is."""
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
    """Returns each layer's precision, and adds the stages that it needs. Outside the view, those
    stages only pass a call on."""
    precisions = []
    for path, layer in layers.items():
        setting = plan.settings[path]
        precisions.append((layer, Precision(*(getattr(setting, n) for n in Precision._fields))))
        is_cast = setting.widens_result or setting.result_dtype
        if is_cast and not record_of(layer).is_cast_in_a_view:
            note(layer, is_cast_in_a_view=True)
            stages.follow_record(layer)
    return precisions


def _set(layers: Layers, plan: LayerPlan) -> None:
    """Changes what differs, so a second call finishes or undoes a first that was cut short."""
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
    stages.follow_record(layer)


def _set_built_tensors(layer: keras.Layer, narrow: Mapping[str, str]) -> None:
    for name, tensor in _built_tensors(layer).items():
        dtype = narrow.get(name, "float32" if formats.is_16_bit(tensor.dtype) else None)
        if dtype in (None, formats.dtype_name(tensor.dtype)):
            continue
        if name == _INPUT:
            set_symbolic_dtype(tensor, dtype)
        elif isinstance(layer, keras.layers.Normalization):  # It has their digits elsewhere.
            recompute_normalization(layer)
        else:
            set_attribute(layer, name, keras.ops.cast(tensor, dtype))


def _publish(layers: Layers) -> None:
    used = "train_function", "test_function", "predict_function", "history"
    models = [layer for layer in layers.values() if isinstance(layer, keras.Model)]
    if any(getattr(model, name, None) is not None for model in models for name in used):
        for model in models:
            trainer.forget_traces(model)
    left_out = set(map(id, saved_config.layers_without_policy(layers)))
    for layer in layers.values():
        note(layer, unsaved_policy=layer.dtype_policy if id(layer) in left_out else None)
        stages.follow_record(layer)
        drop_functions(layer)
    for output in symbolic_outputs(layers[ROOT]):
        if formats.is_16_bit(output.dtype):
            set_symbolic_dtype(output, "float32")
