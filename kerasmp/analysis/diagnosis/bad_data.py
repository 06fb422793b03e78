"""Tells bad data from the NaN or Inf that a model expects, such as a missing label that the loss
masks. Data is bad only if float32 fails on it too."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from kerasmp._internal import validation
from kerasmp.analysis.diagnosis.findings import Finding
from kerasmp.backend import inspector, structures
from kerasmp.sandbox.batches import Batch


def suspects(batch: Batch) -> list[int]:
    """The places, among the batch's flattened arrays, of those that hold NaN or Inf."""
    leaves = enumerate(keras.tree.flatten(batch.data))
    return [
        place for place, leaf in leaves if structures.is_float(leaf) and _not_finite(leaf).any()
    ]


def culprits(batch: Batch, fails_in_float32: Callable[[Batch], bool]) -> list[int]:
    """The `suspects` whose values make float32 fail."""
    found = suspects(batch)
    if not found or not fails_in_float32(batch):
        return []
    if len(found) == 1:
        return found
    alone = [p for p in found if fails_in_float32(_with_zeros(batch, set(found) - {p}))]
    return alone or found


def finding(batch: Batch, places: list[int], number: int) -> Finding:
    """The finding for these `culprits` of the batch of that number."""
    leaves = keras.tree.flatten(batch.data)
    guilty = [leaves[place] for place in places]
    counts = dict[str, int]()
    rows = set[int]()
    for name, part in batch.parts.items():
        for tensor in (t for t in structures.floats_in(part) if any(t is leaf for leaf in guilty)):
            bad = _not_finite(tensor)
            counts[name] = counts.get(name, 0) + int(bad.sum())
            rows.update(np.nonzero(bad)[0].tolist() if bad.ndim else ())
    held = " and ".join(f"`{name}` holds {count}" for name, count in counts.items())
    where = f"first in sample {min(rows)}" if rows else "a scalar"
    message = f"{held} NaN or Inf value(s) in batch {number} ({where}). No dtype can help: "
    return Finding("bad_input", None, None, message + "clean the data.", rows=tuple(sorted(rows)))


def describe_bad_inputs(batch: Batch, places: list[int]) -> str:
    """Names the arrays at these places, and the columns of their last axis that hold NaN or Inf."""
    leaves = keras.tree.flatten(batch.data)
    found = []
    for name, part in batch.parts.items():
        for path, tensor in keras.tree.flatten_with_path(part):
            is_guilty = any(tensor is leaves[place] for place in places)
            if not (is_guilty and (bad := _not_finite(tensor)).any()):
                continue
            words = f"`{name}{''.join(f'[{key!r}]' for key in path)}`"
            if bad.ndim > 1:
                columns = np.unique(np.nonzero(bad)[-1]).tolist()
                words += f", {validation.listed(f'column {column}' for column in columns)}"
            found.append(words)
    return " and in ".join(found)


def without_rows(batch: Batch, bad: tuple[int, ...]) -> tuple[Batch, list[int]]:
    """The other rows, since they can still show other faults, and their places in the batch."""
    if not batch.has_rows:
        return batch, []
    rows = np.setdiff1d(np.arange(batch.size), bad)
    return batch.rows(rows), rows.tolist()


def _with_zeros(batch: Batch, places: set[int]) -> Batch:
    leaves = [
        keras.ops.nan_to_num(leaf, posinf=0.0, neginf=0.0) if place in places else leaf
        for place, leaf in enumerate(keras.tree.flatten(batch.data))
    ]
    return Batch(keras.tree.pack_sequence_as(batch.data, leaves))


def _not_finite(tensor: Any) -> np.ndarray:
    return ~np.isfinite(inspector.as_numpy(tensor))
