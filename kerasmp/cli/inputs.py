"""Reads the files that commands are given: in safe mode, without pickle, and with plain errors."""

import contextlib
import importlib.util
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerasmp import _keras


def load_model(path: str) -> keras.Model:
    file = _existing(path)
    if file.suffix != ".keras" or not zipfile.is_zipfile(file):
        raise ValueError(
            f"{path} is not a whole .keras file: it is cut short or of another kind. "
            'Save the model with `model.save("model.keras")`.'
        )
    with blaming(f"Cannot load {path}"):
        with zipfile.ZipFile(file) as archive:
            if b'"keras_hub' in archive.read("config.json") and importlib.util.find_spec(
                "keras_hub"
            ):
                importlib.import_module("keras_hub")
        model = keras.saving.load_model(file, safe_mode=True)
    if not isinstance(model, keras.Model):
        raise ValueError(f"{path} holds a {type(model).__name__}, not a model.")
    return model


def load_data(path: str, model: keras.Model) -> tuple[Any, Any]:
    """The inputs and the targets, or None: arrays `x` and `y`, or named as the model's own."""
    file = _existing(path)
    problem = f"Cannot read {path}, which must be a whole .npz or .npy file of numbers"
    with blaming(problem, with_cause=False), open(file, "rb") as stream:
        loaded = np.load(stream, allow_pickle=False)
        arrays = {"x": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        arrays = {name: a.astype(a.dtype.newbyteorder("=")) for name, a in arrays.items()}

    inputs = _keras.symbolic_inputs(model)
    names = [tensor.name for tensor in keras.tree.flatten(inputs) if tensor is not None]
    names = list(inputs) if isinstance(inputs, dict) else names
    x: Any
    if names and set(names) <= set(arrays):
        x = {name: arrays.pop(name) for name in names}
    elif "x" in arrays and len(names) <= 1:
        x = arrays.pop("x")
    else:
        wanted = f"arrays named {names}" if len(names) > 1 else 'an array named "x"'
        raise ValueError(
            f"{path} must hold {wanted}. Received: {sorted(arrays)}. "
            'Name them when you save: `np.savez("batch.npz", x=x, y=y)`.'
        )
    outputs = list(getattr(model, "output_names", None) or ())
    if "y" not in arrays and outputs and set(outputs) <= set(arrays):
        return x, {name: arrays[name] for name in outputs} if outputs[1:] else arrays[outputs[0]]
    if "y" not in arrays and arrays:
        warnings.warn(f'{path} has no "y", and {sorted(arrays)} are not used.', stacklevel=2)
    return x, arrays.get("y")


@contextlib.contextmanager
def blaming(problem: str, *, with_cause: bool = True) -> Iterator[None]:
    """Whatever a user's file makes Keras or NumPy raise is a usage error."""
    try:
        yield
    except Exception as error:
        # Keras puts the whole config of the model before the cause, and of the layer after it.
        cause = str(error).split("Exception encountered: ")[-1]
        cause = re.split(r"Full object config|\n\nconfig=", cause)[0].strip()
        raise ValueError(f"{problem}: {cause}" if with_cause else f"{problem}.") from error


def require_other_file(output: str, *inputs: str) -> None:
    if any(Path(output).resolve() == Path(path).resolve() for path in inputs):
        raise ValueError(f"Writing {output} would replace an input. Choose another name.")


def _existing(path: str) -> Path:
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}. Check the path.")
    return Path(path)
