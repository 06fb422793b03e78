"""Gives each layer of a model a path that is unique and survives saving and loading.

Keras's own `layer.path` is neither. Here each part of a path is the layer's name if that name
survives a reload, and otherwise the attribute that holds the layer.
"""

import fnmatch
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import keras

from kerasmp._internal import validation
from kerasmp._keras.layers import (
    default_name,
    is_saved_by_config,
    own_attributes,
    own_statistics,
    sublayers,
)

ROOT = "(model)"

Layers = dict[str, keras.Layer]


def layer_paths(model: keras.Layer) -> Layers:
    """Returns every layer by its path, parents first. A shared layer gets its first path."""
    layers = {ROOT: model}
    seen = {id(model)}

    def visit(parent: keras.Layer, prefix: str, saved: bool, unstable: list[str]) -> None:
        saved = saved and is_saved_by_config(parent)
        for step, child in _steps(parent, saved, unstable):
            if id(child) not in seen:
                seen.add(id(child))
                path = unique(prefix + step, layers)
                layers[path] = child
                numbered = [child.name] if not saved and _is_default_name(child) else []
                visit(child, path + "/", saved, unstable + numbered)

    visit(model, "", True, [])
    return layers


def require_model(model: Any) -> keras.Layer:
    if not isinstance(model, keras.Layer):
        raise validation.invalid(
            "model", model, "a Keras model; load a file with `load_model` first"
        )
    return model


def unique(path: str, taken: Iterable[str]) -> str:
    """Returns the path, with a number appended if it is already taken."""
    candidate = path
    number = 0
    while candidate in taken:
        number += 1
        candidate = f"{path}_{number}"
    return candidate


def children(layer: keras.Layer) -> list[keras.Layer]:
    return [c for c in sublayers(layer) if not isinstance(c, keras.layers.InputLayer)]


def statistics_of(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the variables that a layer updates by itself in training, such as a moving mean."""
    return own_statistics(layer) if layer.trainable else []


def matching(layers: Layers, entries: Any, argument: str = "keep_float32") -> set[str]:
    """Returns the paths of the layers that the entries of a user's argument stand for."""
    if isinstance(entries, str | type | keras.Layer):
        entries = [entries]
    if not isinstance(entries, Iterable):
        raise validation.invalid(argument, entries, _EXPECTED)
    return {path for entry in entries for path in _match(layers, entry, argument)}


_EXPECTED = "a list of layer names, layer paths, glob patterns on paths, or layer classes"


def _match(layers: Layers, entry: Any, argument: str) -> list[str]:
    """Returns the paths of the layers that one entry of an argument such as `keep_float32` means.

    An entry may be a class, a layer or a string. A string is tried as a path, then as a layer's
    name, then as a pattern of paths, and last as the name of a class.
    """
    if isinstance(entry, type):
        found = [path for path, layer in layers.items() if isinstance(layer, entry)]
    elif isinstance(entry, keras.Layer):
        found = [path for path, layer in layers.items() if layer is entry]
    elif not isinstance(entry, str):
        raise validation.invalid(argument, entry, _EXPECTED)
    elif entry in layers:
        found = [entry]
    else:
        found = [path for path, layer in layers.items() if layer.name == entry]
        found = found or [path for path in layers if fnmatch.fnmatchcase(path, entry)]
        found = found or [path for path, layer in layers.items() if type(layer).__name__ == entry]
    if not found:
        word = entry if isinstance(entry, str) else getattr(entry, "__name__", type(entry).__name__)
        known = [n for p, layer in layers.items() for n in (p, layer.name, type(layer).__name__)]
        raise ValueError(
            f"An entry of `{argument}` matches no layer. Received: {entry!r}."
            f"{validation.suggestion(word, known, most=3)} "
            "`kerasmp.summary(model)` lists the paths."
        )
    return found


def _steps(
    parent: keras.Layer, saved: bool, unstable: list[str]
) -> Iterator[tuple[str, keras.Layer]]:
    """Yields each child of a layer with the part that it adds to the path.

    Args:
        parent: The layer.
        saved: Whether a saved file lists the names of these children.
        unstable: The automatic names of ancestors, such as `block_3`, that change on a reload. A
            child's name that contains one of them changes too.
    """
    layers = children(parent)
    names = Counter(layer.name for layer in layers)
    holders = {} if is_saved_by_config(parent) else _holders(parent)
    if _is_default_name(parent) and not saved:
        unstable = [*unstable, parent.name]
    for layer in layers:
        derived = any(name in layer.name for name in unstable)
        chosen = names[layer.name] == 1 and not (_is_default_name(layer) or derived)
        if saved or chosen:
            yield layer.name, layer
        else:
            yield holders.get(id(layer), default_name(type(layer))), layer


def _is_default_name(layer: keras.Layer) -> bool:
    return bool(re.fullmatch(rf"{re.escape(default_name(type(layer)))}(_\d+)?", layer.name))


def _holders(parent: keras.Layer) -> dict[int, str]:
    """Returns the attribute that holds each child, by the child's id.

    That is `head` for a plain attribute, or `blocks/2` for a child in a list.
    """
    holders: dict[int, str] = {}

    def look(value: Any, step: str) -> None:
        if isinstance(value, keras.Layer):
            holders.setdefault(id(value), step)
        elif isinstance(value, list | tuple | dict):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                look(item, f"{step}/{key}")

    for name, value in own_attributes(parent).items():
        look(value, name.lstrip("_"))
    return holders
