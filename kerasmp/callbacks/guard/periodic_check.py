"""Looks at a model in the middle of its training, on one batch, under the policy that it has."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import keras
import numpy as np

from kerasmp._internal import formats
from kerasmp._internal.keras_private.layers import is_graph
from kerasmp.conversion import layer_plan
from kerasmp.diagnosis import bad_data, cases, examination
from kerasmp.diagnosis.examination import Diagnosis
from kerasmp.diagnosis.findings import Finding
from kerasmp.diagnosis.recording.runs import Case, Runner
from kerasmp.diagnosis.run_differences import PairedRun
from kerasmp.tracing import layer_paths
from kerasmp.tracing.batches import Batch
from kerasmp.tracing.dataflow import Flow
from kerasmp.tracing.sandbox import built_sandbox


class CheckResult(NamedTuple):
    """What one forward pass in training mode shows."""

    fault: Finding | None
    headroom: dict[str, float]  # Of each 16-bit layer, in powers of two, the fullest first.


def examine(model: keras.Model, batch: Batch, *, compiles: bool = False) -> Diagnosis:
    """`diagnose`, by default without its compiled run: the caller is about to make a real one."""
    return examination.examine(
        built_sandbox(model, batch), layer_plan.policy_of(model), batch, [batch], compiles=compiles
    )


def bad_arrays(model: keras.Model, batch: Batch) -> list[int]:
    """`bad_data.culprits`, for a model that is in the middle of its training."""
    with _training_case(model, batch) as (runner, case):
        return bad_data.culprits(batch, lambda b: runner.fails_in_float32(case._replace(batch=b)))


def check(model: keras.Model, batch: Batch) -> CheckResult:
    """Two runs in all, where the model is healthy."""
    with _training_case(model, batch) as (runner, case):
        pair = PairedRun.of(case, runner, None)
        run = runner.run(case, runner.own)
        is_off = pair.reference.finite and pair.distance(run, whole_step=False) > 1
        fault = pair.fault(run).finding if is_off else None
    headroom = {
        path: math.log2(runner.format.largest / peak)
        for path, peak in sorted(run.fullness.items(), key=lambda item: -item[1])
        if path in runner.layers
        and runner.own.is_narrow(path)
        and not is_graph(runner.layers[path])
    }
    return CheckResult(fault, headroom)


@contextlib.contextmanager
def _training_case(model: keras.Model, batch: Batch) -> Iterator[tuple[Runner, Case]]:
    sandbox, layers = built_sandbox(model, batch), layer_paths.of(model)
    format = formats.of_policy(layer_plan.policy_of(model))
    layer_plan.require_convertible(layers)
    with layer_plan.experimenting(layers, copied=True) as own, np.errstate(all="ignore"):
        runner = Runner(sandbox, layers, own, format)
        yield runner, cases.choose(sandbox, Flow(), batch, runner.try_out)[0][-1]
