"""Looks at a model in the middle of its training, on one batch, under the policy that it has."""

import math
from typing import NamedTuple

import keras
import numpy as np

from kerasmp._internal import formats, keras_private
from kerasmp.conversion import layer_paths, storage
from kerasmp.conversion.assignment import Assignment, policy_of
from kerasmp.conversion.batches import Batch
from kerasmp.conversion.convert import built_sandbox
from kerasmp.conversion.dataflow import Flow
from kerasmp.diagnosis import bad_data, cases
from kerasmp.diagnosis.comparator import RunComparator
from kerasmp.diagnosis.examination import examining
from kerasmp.diagnosis.findings import Finding
from kerasmp.diagnosis.report import Report
from kerasmp.diagnosis.runs import Runner
from kerasmp.diagnosis.verdict import Cure


class Checkup(NamedTuple):
    """What one forward pass in training mode shows."""

    fault: Finding | None
    headroom: dict[str, float]  # Of each 16-bit layer, in powers of two, the fullest first.


def examine(
    model: keras.Model, batch: Batch, *, compiles: bool = False
) -> tuple[Report, Cure | None]:
    """`diagnose`, by default without its compiled run: the caller is about to make a real one."""
    sandbox = built_sandbox(model, batch)
    with examining(sandbox, policy_of(model), batch, compiles=compiles) as examination:
        return examination.report([batch], 1, 1), examination.cure


def bad_arrays(model: keras.Model, batch: Batch) -> list[int]:
    """`bad_data.culprits`, for a model that is in the middle of its training."""
    sandbox = built_sandbox(model, batch)
    with storage.as_float32(layer_paths.of(model), copied=True), np.errstate(all="ignore"):
        assignment = Assignment(model)
        runner = Runner(sandbox, assignment.layers, formats.FLOAT32, lambda: None)
        try:
            assignment.set_float32()
            case = cases.choose(sandbox, Flow(), batch, runner.try_out)[0][-1]
            return bad_data.culprits(batch, lambda some: runner.fails(case._replace(batch=some)))
        finally:
            assignment.undo()


def check(model: keras.Model, batch: Batch) -> Checkup:
    """Two runs in all, where the model is healthy."""
    sandbox, format = built_sandbox(model, batch), formats.of_policy(policy_of(model))
    with storage.as_float32(layer_paths.of(model), copied=True), np.errstate(all="ignore"):
        assignment = Assignment(model)
        runner = Runner(sandbox, assignment.layers, format, lambda: None)
        narrow = set(filter(assignment.is_narrow, assignment.layers))
        try:
            assignment.set_float32()
            case = cases.choose(sandbox, Flow(), batch, runner.try_out)[0][-1]
            comparator = RunComparator.of(case, assignment, runner, format, None)
            assignment.undo()
            run = runner.run(case)
            is_off = comparator.reference.finite and comparator.distance(run, whole_step=False) > 1
            fault = comparator.fault(run).finding if is_off else None
        finally:
            assignment.undo()
    headroom = {
        path: math.log2(format.largest / peak)
        for path, peak in sorted(run.fullness.items(), key=lambda item: -item[1])
        if path in narrow and not keras_private.is_graph(assignment.layers[path])
    }
    return Checkup(fault, headroom)
