"""What kerasmp knows of a layer, a model or an optimizer. It lies in that, and dies with it."""

import dataclasses
from typing import Any, TypeVar

import keras

R = TypeVar("R")


@dataclasses.dataclass(frozen=True)
class LayerRecord:
    """The first fields are those of the layer's `LayerSetting` that Keras has no place for.

    Attributes:
        is_cast_in_a_view: Whether its result is cast in some view, such as a training step's.
        cuts: Of a graph that is recomputed in segments: the nodes at which those begin.
        is_never_built: Whether it was still not built when its parent had run, as unused ones are.
        repeats: Whether a trial has shown that its runs are alike.
        is_left_out: Whether it is not recomputed, since its first run could not be repeated.
        unsaved_policy: Its policy, if that must be left out of its config.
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
    """A layer of which there is nothing to know has no record."""
    old = record_of(layer)
    # Keras cannot compare two of its maps of policies.
    if any(getattr(old, name) is not value for name, value in changes.items()):
        new = dataclasses.replace(old, **changes)
        attach(layer, new)
        if new == _BLANK:
            detach(layer, LayerRecord)


def attached(owner: Any, kind: type[R]) -> R | None:
    return vars(owner).get(_name(kind))


def attach(owner: Any, record: R) -> R:
    """It takes the place of an earlier one of its class. Keras does not track it."""
    vars(owner)[_name(type(record))] = record
    return record


def detach(owner: Any, kind: type) -> None:
    vars(owner).pop(_name(kind), None)


def _name(kind: type) -> str:
    return f"_kerasmp_{kind.__name__}"
