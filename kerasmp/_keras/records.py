"""Stores kerasmp's own records on a layer, a model or an optimizer.

A record is an attribute of the object that it describes, so it is freed with that object.
"""

import dataclasses
from typing import Any, TypeVar

import keras

R = TypeVar("R")


@dataclasses.dataclass(frozen=True)
class LayerRecord:
    """Holds what kerasmp knows about one layer.

    The first group of fields are those of the layer's `LayerSetting` for which Keras has no
    attribute. That class explains them.

    Attributes:
        is_cast_in_a_view: Whether some view, such as a training step's, casts the layer's result.
        cuts: For a graph that is recomputed in segments, the nodes at which the segments begin.
        is_never_built: Whether the layer was still not built after its parent had run. That marks a
            layer that the model does not use.
        repeats: Whether a trial has shown that two runs of the layer give the same result.
        is_left_out: Whether the layer is not recomputed, since its first run could not be repeated.
        is_read_directly: Whether code other than the layer's own has read its quantized kernel.
        unsaved_policy: The layer's policy, if that must be left out of its config.
    """

    reason: str | None = None
    widens_result: bool = False
    result_dtype: str | None = None
    recomputed: str = ""
    chunk_rows: int | str | None = None
    is_chunked_head: bool = False
    is_factored: bool = False
    keeps_lora: bool = False
    serves_remat: bool = False
    serves_flash: bool = False
    cured_from: str | None = None

    is_cast_in_a_view: bool = False
    cuts: tuple[int, ...] = ()
    is_never_built: bool = False
    repeats: bool = False
    is_left_out: bool = False
    is_read_directly: bool = False
    unsaved_policy: keras.DTypePolicy | None = None


_BLANK = LayerRecord()


def record_of(layer: keras.Operation) -> LayerRecord:
    return attached(layer, LayerRecord) or _BLANK


def note(layer: keras.Operation, **changes: Any) -> None:
    """Changes some fields of a layer's record. A record with only default values is removed."""
    old = record_of(layer)
    # The values are compared by identity, because Keras cannot compare two maps of policies.
    if any(getattr(old, name) is not value for name, value in changes.items()):
        new = dataclasses.replace(old, **changes)
        attach(layer, new)
        if new == _BLANK:
            detach(layer, LayerRecord)


def attached(owner: Any, kind: type[R]) -> R | None:
    """Returns the owner's record of that class, or None if it has none."""
    return vars(owner).get(_name(kind))


def attach(owner: Any, record: R) -> R:
    """Stores a record on its owner, in place of any earlier one of that class, and returns it."""
    vars(owner)[_name(type(record))] = record
    return record


def attached_or_new(owner: Any, kind: type[R]) -> R:
    """Returns the owner's record of that class, and first attaches a new one if it has none."""
    record = attached(owner, kind)
    return attach(owner, kind()) if record is None else record


def detach(owner: Any, kind: type) -> None:
    vars(owner).pop(_name(kind), None)


def _name(kind: type) -> str:
    return f"_kerasmp_{kind.__name__}"
