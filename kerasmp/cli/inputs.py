"""Opens the models that commands are given, in safe mode and with plain errors."""

import contextlib
import importlib.util
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from kerasmp._internal.validation import plain_message
from kerasmp._keras.saving import load_in_safe_mode


def load_model(path: str) -> keras.Model:
    """Loads a `.keras` file, or the folder that `model.save(path, zipped=False)` writes."""
    file = Path(path)
    is_folder = (file / "config.json").is_file()
    if not is_folder and (
        existing(path).suffix.lower() != ".keras" or not zipfile.is_zipfile(file)
    ):
        raise ValueError(
            f"{path} is not a whole .keras file: it is cut short or of another kind. "
            'Save the model with `model.save("model.keras")`.'
        )
    with blaming(f"Cannot load {path}"), contextlib.ExitStack() as stack:
        source: Any = path if is_folder else stack.enter_context(open(file, "rb"))
        config = ((file if is_folder else zipfile.Path(source)) / "config.json").read_bytes()
        if b'"keras_hub' in config and importlib.util.find_spec("keras_hub"):
            importlib.import_module("keras_hub")
        model = load_in_safe_mode(source)
    if not isinstance(model, keras.Model):
        raise ValueError(f"{path} holds a {type(model).__name__}, not a model.")
    return model


@contextlib.contextmanager
def blaming(problem: str, *, with_cause: bool = True) -> Iterator[None]:
    """Turns any error in the block into a usage error that begins with `problem`.

    A user's file can make Keras or NumPy raise nearly anything.
    """
    try:
        yield
    except MemoryError as error:
        raise ValueError(f"{problem.partition(',')[0]}: the memory ran out.") from error
    except Exception as error:
        cause = plain_message(error)
        raise ValueError(f"{problem}: {cause}" if with_cause else f"{problem}.") from error


def existing(path: str) -> Path:
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}. Check the path.")
    return Path(path)
