"""Writes and reads one backup: a zip file with no pickle in it.

`docs/files.md` gives the format.

The file is written in place. So a mark in front of the zip tells a file whose writing was cut off
from one that was damaged later.

A backup consists of a `state` of plain values and arrays, and the values of variables. To save host
memory, variables are written in slices and read one at a time.
"""

import json
import math
import os
import zipfile
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple, final

import keras
import numpy as np

from kerasmp._internal import formats
from kerasmp.backend import Variable, backend

FORMAT_VERSION = 1
# The number of elements that are copied to the host at once.
_SLICE = 2**19
_UNFINISHED = b"writing\n"
_FINISHED = b"kerasmp\n"


class Checksum(NamedTuple):
    """The checksum of a variable after a cast to `dtype`.

    The dtype is kept so that the checksum still matches after a cure has widened the variable.
    """

    dtype: str
    crc: int
    is_finite: bool


class NotFiniteError(Exception):
    """A variable has NaN or Inf in it. The exception's argument is that variable's key."""


class DamagedError(ValueError):
    """The file has changed since it was written."""


def slices(variable: Variable, dtype: str) -> Iterator[np.ndarray]:
    """Yields a variable's elements in order, as flat arrays on the host."""
    value = backend.read(variable)
    shape = tuple(variable.shape)
    rows = max(_SLICE // max(math.prod(shape[1:]), 1), 1)
    is_small = math.prod(shape) <= _SLICE
    if is_small:
        parts: Iterable[Any] = [value]
    else:
        parts = (value[start : start + rows] for start in range(0, shape[0], rows))
    for part in parts:
        in_dtype = keras.ops.cast(part, dtype) if formats.is_float(dtype) else part
        yield np.ravel(backend.gathered(in_dtype)).astype(dtype, copy=False)


def contents(variables: Mapping[str, Variable]) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the `slices` of all the variables, each with its variable's key."""
    for key, variable in variables.items():
        for part in slices(variable, formats.dtype_name(variable.dtype)):
            yield key, part


def is_finite(array: np.ndarray) -> bool:
    return not formats.is_float(array.dtype) or bool(np.isfinite(array).all())


def checksum(variable: Variable, dtype: str) -> Checksum:
    crc = 0
    are_finite = True
    for part in slices(variable, dtype):
        crc = zlib.crc32(part.view(np.uint8).data, crc)
        are_finite = are_finite and is_finite(part)
    return Checksum(dtype, crc, are_finite)


def write(
    path: Path,
    number: int,
    state: Any,
    variables: Mapping[str, Variable],
    parts: Iterable[tuple[str, np.ndarray]],
    finite: Container[str],
) -> None:
    """Writes a backup, and returns only when the file is on the disk.

    A later backup must have a higher `number`. `parts` is what `contents` gives for the variables.

    Raises:
        NotFiniteError: If a variable whose key is in `finite` has NaN or Inf in it.
    """
    arrays: list[np.ndarray] = []
    listed = {key: [formats.dtype_name(v.dtype), list(v.shape)] for key, v in variables.items()}
    head = {
        "format_version": FORMAT_VERSION,
        "number": number,
        "variables": listed,
        "state": _encode(state, arrays),
    }
    with path.open("wb") as file:
        file.write(_UNFINISHED)
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("state.json", json.dumps(head), zipfile.ZIP_DEFLATED)
            with archive.open("arrays", "w", force_zip64=True) as entry:
                entry.writelines(np.ravel(array).view(np.uint8).data for array in arrays)
            with archive.open("variables", "w", force_zip64=True) as entry:
                for key, part in parts:
                    if key in finite and not is_finite(part):
                        raise NotFiniteError(key)
                    entry.write(part.view(np.uint8).data)
        _sync(file)
        file.seek(0)
        file.write(_FINISHED)
        _sync(file)


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def was_finished(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_UNFINISHED)) not in (b"", _UNFINISHED)


@final
class Backup:
    """A backup file that has been opened, and whose checksums are right.

    Attributes:
        number: The number that was given to `write`, or 0 if the file has none.
        state: The state that was given to `write`.
        variables: The dtype and the shape of each variable, by its key.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    head = json.loads(archive.read("state.json"))
                    is_known = head["format_version"] <= FORMAT_VERSION
                    if is_known:
                        with archive.open("variables") as entry:
                            # zipfile verifies an entry's checksum when it reaches the entry's end.
                            while entry.read(_SLICE):
                                pass
                        with archive.open("arrays") as entry:
                            self.state = _decode(head["state"], entry)
                            entry.read()
            except _SIGNS_OF_DAMAGE as error:
                raise DamagedError(f"The backup {path} is damaged: {error}.") from error
        if not is_known:
            raise ValueError(
                f"The backup {path} has format version {head['format_version']}, and this kerasmp "
                f"reads up to {FORMAT_VERSION}. Upgrade kerasmp."
            )
        self.number: int = head.get("number", 0)
        self.variables = {key: (d, tuple(shape)) for key, (d, shape) in head["variables"].items()}

    def values(self) -> Iterator[tuple[str, np.ndarray]]:
        with zipfile.ZipFile(self.path) as archive, archive.open("variables") as entry:
            for key, (dtype, shape) in self.variables.items():
                yield key, _read_array(entry, dtype, shape)


# The list is long because zipfile may take a wrong byte for encryption, for another kind of
# compression, or for an offset outside the file.
_SIGNS_OF_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    ValueError,
    RuntimeError,
    OSError,
)


def _read_array(entry: IO[bytes], dtype: str, shape: Any) -> np.ndarray:
    array = np.empty(shape, dtype)
    target = array.reshape(-1).view(np.uint8)
    for start in range(0, len(target), _SLICE):
        part = target[start : start + _SLICE]
        part[:] = np.frombuffer(entry.read(len(part)), np.uint8)
    return array


def _encode(value: Any, arrays: list[np.ndarray]) -> Any:
    """Returns a value in a form that JSON can hold, and moves its arrays to `arrays`.

    A value for which JSON has no type becomes `{kind: content}`.
    """
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
        return {"text": _encode(value.tolist(), arrays)}
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {"array": [value.dtype.name, value.shape]}
    if isinstance(value, keras.KerasTensor):
        return {"shape": [value.shape, value.dtype]}
    if isinstance(value, bytes):
        return {"bytes": value.decode("latin-1")}
    if isinstance(value, dict):
        return {"dict": [_encode(list(pair), arrays) for pair in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, arrays) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    return value.item() if isinstance(value, np.generic) else value


def _decode(value: Any, arrays: IO[bytes]) -> Any:
    if isinstance(value, list):
        return [_decode(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    return {
        "text": lambda: np.array(_decode(content, arrays), object),
        "array": lambda: _read_array(arrays, *content),
        "shape": lambda: keras.KerasTensor(*content),
        "bytes": lambda: content.encode("latin-1"),
        "dict": lambda: dict(_decode(content, arrays)),
        "tuple": lambda: tuple(_decode(content, arrays)),
    }[kind]()
