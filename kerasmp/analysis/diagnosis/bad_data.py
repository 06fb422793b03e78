"""Tells bad data apart from NaN or Inf values that a model expects.

A missing label that the loss masks is such an expected value. Data counts as bad only if float32
fails on it too. An array's *place* is its index in the flattened batch.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from kerasmp._internal import validation
from kerasmp.analysis.diagnosis.findings import Finding
from kerasmp.backend import inspector, structures
from kerasmp.sandbox.batches import Batch


def nonfinite_arrays(batch: Batch) -> list[int]:
    """Returns the places of the batch's arrays that hold NaN or Inf."""
    leaves = enumerate(keras.tree.flatten(batch.data))
    return [
        place for place, leaf in leaves if structures.is_float(leaf) and _not_finite(leaf).any()
    ]


def bad_arrays(batch: Batch, fails_in_float32: Callable[[Batch], bool]) -> list[int]:
    """Returns the places of the arrays whose NaN or Inf values make float32 fail.

    If several arrays hold such values, each is tried with those of the others replaced by zeros.
    """
    found = nonfinite_arrays(batch)
    if not found or not fails_in_float32(batch):
        return []
    if len(found) == 1:
        return found
    alone = [p for p in found if fails_in_float32(_with_zeros(batch, set(found) - {p}))]
    return alone or found


def finding(batch: Batch, places: list[int], number: int) -> Finding:
    """Returns the finding for the bad arrays at these places, in the batch with that number."""
    leaves = keras.tree.flatten(batch.data)
    bad_leaves = [leaves[place] for place in places]
    counts = dict[str, int]()
    rows = set[int]()
    for name, part in batch.parts.items():
        for tensor in (
            t for t in structures.floats_in(part) if any(t is leaf for leaf in bad_leaves)
        ):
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
            is_bad = any(tensor is leaves[place] for place in places)
            if not is_bad:
                continue
            bad = _not_finite(tensor)
            if not bad.any():
                continue
            words = f"`{name}{''.join(f'[{key!r}]' for key in path)}`"
            if bad.ndim > 1:
                columns = np.unique(np.nonzero(bad)[-1]).tolist()
                words += f", {validation.listed(f'column {column}' for column in columns)}"
            found.append(words)
    return " and in ".join(found)


def without_rows(batch: Batch, bad: tuple[int, ...]) -> tuple[Batch, list[int]]:
    """Returns a batch of the other rows, which may still show other faults, and their indices."""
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
