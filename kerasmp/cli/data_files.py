"""Reads the `.npy` or `.npz` file that a command is given, without pickle and without a copy."""

import contextlib
import math
import warnings
import zipfile
from pathlib import Path
from typing import IO, Any

import keras
import numpy as np
import psutil
from numpy.lib import format as npy

from kerasmp._keras.layers import symbolic_inputs
from kerasmp.cli.inputs import blaming, existing


def load(path: str, model: keras.Model) -> tuple[Any, Any, Any]:
    """Returns `x`, `y` and `sample_weight` from a file, with None for what it lacks.

    The arrays may also be named after the model's inputs and outputs.
    """
    file = existing(path)
    problem = f"Cannot read {path}, which must be a whole .npz or .npy file of numbers"
    with contextlib.ExitStack() as stack:
        with blaming(problem, with_cause=False):
            streams = _open(file, stack)
            sizes = {name: _size(*opened) for name, opened in streams.items()}
        weights = "sample_weight" if "sample_weight" in streams else None
        chosen = *_choose(path, [name for name in streams if name != weights], model), weights
        unused = sorted(set(streams) - set(keras.tree.flatten(chosen)))
        if unused:
            lack = ' has no "y", and' if chosen[1] is None else ":"
            warnings.warn(f"{path}{lack} {unused} are not used.", stacklevel=2)
        _require_memory(path, sum(sizes[name] for name in keras.tree.flatten(chosen) if name))
        with blaming(problem, with_cause=False):
            return keras.tree.map_structure(
                lambda name: _read(streams[name][0]) if name else None, chosen
            )


def _open(file: Path, stack: contextlib.ExitStack) -> dict[str, tuple[IO[bytes], int]]:
    """Returns each array's stream and its length in bytes, by the array's name."""
    stream = stack.enter_context(open(file, "rb"))  # noqa: SIM115
    if stream.peek().startswith(npy.MAGIC_PREFIX):
        return {"x": (stream, file.stat().st_size)}
    archive = stack.enter_context(zipfile.ZipFile(stream))
    return {
        entry.filename.removesuffix(".npy"): (
            stack.enter_context(archive.open(entry)),
            entry.file_size,
        )
        for entry in archive.infolist()
    }


def _size(stream: IO[bytes], length: int) -> int:
    """Returns an array's size in bytes, read from its header."""
    if npy.read_magic(stream) == (1, 0):
        shape, _, dtype = npy.read_array_header_1_0(stream)
    else:
        shape, _, dtype = npy.read_array_header_2_0(stream)
    size = math.prod(shape) * dtype.itemsize
    if size > length and not dtype.hasobject:
        raise EOFError
    return size


def _read(stream: IO[bytes]) -> np.ndarray:
    stream.seek(0)
    array = npy.read_array(stream, allow_pickle=False)
    if array.dtype.isnative:
        return array
    return array.byteswap(inplace=True).view(array.dtype.newbyteorder("="))


def _require_memory(path: str, size: int) -> None:
    try:
        if size > min(psutil.virtual_memory().available, _container_limit()):
            raise MemoryError
        # An empty array takes no memory yet, but it counts against the process's own limit.
        np.empty(size, np.uint8)
    except MemoryError:
        raise ValueError(
            f"The arrays of {path} take {size / 1e6:,.0f} MB, which does not fit in the memory "
            "that is free. Save a part of them: a few batches, with the extreme cases, are enough."
        ) from None


def _container_limit() -> float:
    """Returns the bytes that the container still allows.

    psutil reports the whole machine's memory, even in a container that may use less.
    """
    try:
        return (
            int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss
        )
    except (OSError, ValueError):
        return math.inf


def _choose(path: str, found: list[str], model: keras.Model) -> tuple[Any, Any]:
    """Returns the names of the arrays for `x` and `y`, in the structures that the model expects."""
    inputs = symbolic_inputs(model)
    names = [tensor.name for tensor in keras.tree.flatten(inputs) if tensor is not None]
    names = list(inputs) if isinstance(inputs, dict) else names
    x: Any
    if names and set(names) <= set(found):
        x = {name: name for name in names}
    elif "x" in found and len(names) <= 1:
        x = "x"
    else:
        wanted = f"arrays named {names}" if len(names) > 1 else 'an array named "x"'
        raise ValueError(
            f"{path} must hold {wanted}. Received: {sorted(found)}. "
            'Name them when you save: `np.savez("batch.npz", x=x, y=y)`.'
        )
    rest = set(found) - set(keras.tree.flatten(x))
    outputs = list(getattr(model, "output_names", None) or ())
    if "y" in rest:
        return x, "y"
    if outputs and set(outputs) <= rest:
        if len(outputs) == 1:
            return x, outputs[0]
        return x, {name: name for name in outputs}
    return x, None
