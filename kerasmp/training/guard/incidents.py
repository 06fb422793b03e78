"""Defines `Incident`, keeps a bounded list of incidents, and saves them to a folder."""

import dataclasses
import json
from pathlib import Path
from typing import Any, final
from zipfile import ZipFile

import keras
import numpy as np

from kerasmp._internal import files
from kerasmp._keras.layers import symbolic_inputs
from kerasmp.analysis.diagnosis.report import Report
from kerasmp.sandbox.batches import Batch

# Within each of these limits, half of the places go to the first incidents and half to the latest.
_MOST_INCIDENTS = 1000
_MOST_BATCHES = 8


@final
@dataclasses.dataclass(eq=False)
class Incident:
    """Describes a step that has failed, other than by an ordinary overflow of the loss scale.

    Args:
        step: The step's number, counted from 0 as in the logger's history.
        kind: "data" for bad data, "precision" if only 16 bits fail, or "model" if float32 fails
            too. It is None if the batch was not diagnosed.
        rows: The rows of the batch that show the fault, if only some rows do.
        layer: The path of the layer at fault.
        op: The op at fault.
        batch: What `train_step` was given, as NumPy arrays.
        report: The `Report` of the batch's diagnosis. Only the first four incidents and the latest
            four keep their report and their batch.
        action: What the guard did, in words.

    >>> Incident(3, "data", rows=(5,)).rows
    (5,)
    """

    step: int
    kind: str | None = None
    rows: tuple[int, ...] = ()
    layer: str | None = None
    op: str | None = None
    batch: Any = dataclasses.field(default=None, repr=False)
    report: Report | None = dataclasses.field(default=None, repr=False)
    action: str = "The batch was skipped."


def add(incidents: list[Incident], incident: Incident, spared: Incident | None) -> None:
    """Appends an incident, and drops the batches and reports of older ones to bound the memory.

    The `spared` incident keeps its batch in any case, since it may yet be diagnosed.
    """
    incidents.append(incident)
    for older in incidents[_MOST_BATCHES // 2 : -_MOST_BATCHES // 2]:
        if older is not spared:
            older.batch = None
            older.report = None
    if len(incidents) > _MOST_INCIDENTS:
        del incidents[_MOST_INCIDENTS // 2]


def save(incident: Incident, model: keras.Model, folder: Path, stem: str) -> None:
    """Writes the batch as `kerasmp diagnose` reads it, and the rest, with the report, as JSON."""
    if incident.batch is not None:
        # `np.savez` would take an array named "file" or "allow_pickle" for its own argument.
        with files.replacing(folder / f"{stem}.npz") as draft, ZipFile(draft, "w") as archive:
            for name, array in _named_arrays(Batch(incident.batch), model).items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, array, allow_pickle=False)
    report = incident.report.to_dict() if incident.report else None
    plain = vars(incident) | {"report": report}
    del plain["batch"]
    with files.replacing(folder / f"{stem}.json") as draft:
        draft.write_text(json.dumps({"format_version": 1, **plain}), "utf-8")


def free_stem(folder: Path, step: int) -> str:
    """Returns a file name for a step's incident that no earlier run has used."""
    stem = f"step_{step}"
    number = 0
    while (folder / f"{stem}.json").exists():
        number += 1
        stem = f"step_{step}_{number}"
    return stem


def _named_arrays(batch: Batch, model: keras.Model) -> dict[str, Any]:
    """Returns a batch's arrays under the names by which `kerasmp diagnose` reads a `.npz` file."""
    inputs = keras.tree.flatten(symbolic_inputs(model))
    known = {
        "x": [t.name for t in inputs if t is not None],
        "y": getattr(model, "output_names", ()),
    }
    arrays: dict[str, Any] = {}
    for part, value in batch.parts.items():
        leaves = keras.tree.flatten(value)
        if isinstance(value, dict) and len(value) == len(leaves) and part in known:
            names = list(value)
            leaves = list(value.values())
        elif len(leaves) == 1:
            names = [part]
        else:
            names = list(known.get(part) or ())
        if len(names) != len(leaves) or any(name in arrays for name in names):
            names = [f"{part}_{number}" for number in range(len(leaves))]
        arrays |= {name: leaf for name, leaf in zip(names, leaves, strict=True) if leaf is not None}
    # Without pickle, NumPy saves text only at a fixed width.
    return {str(k): _fixed_width(v) if v.dtype == object else v for k, v in arrays.items()}


def _fixed_width(text: np.ndarray) -> np.ndarray:
    return text.astype(bytes if any(isinstance(item, bytes) for item in text.flat) else str)
