"""Runs the guard's checks on all processes, so that all of them get the same answer.

Each process looks at its own rows. Each method does for the global batch what the function of the
same name in `periodic_check` or `bad_data` does for one process's. Rows are numbered within the
global batch, starting with those of the first process. All methods must be called inside
`Processes.together`.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar, final

import keras
import numpy as np

from kerasmp.analysis.diagnosis import bad_data
from kerasmp.analysis.diagnosis.findings import Finding
from kerasmp.analysis.diagnosis.pipeline import Diagnosis
from kerasmp.analysis.diagnosis.recommendation import Cure
from kerasmp.plan import step_plan
from kerasmp.sandbox import batches
from kerasmp.sandbox.batches import Batch
from kerasmp.training.guard import periodic_check
from kerasmp.training.guard.periodic_check import CheckResult
from kerasmp.training.processes import Processes

T = TypeVar("T")


@final
class JointCheck:
    """Joins the results of the processes' checks. Each `batch` argument has this process's rows."""

    def __init__(self, model: keras.Model, processes: Processes) -> None:
        self._model = model
        self._processes = processes

    def check(self, batch: Batch, turn: int = 0, **options: Any) -> CheckResult:
        found = self._each(periodic_check.check, batch, turn, **options).values()
        scales = [each.scale for each in found if each.scale is not None]
        return CheckResult(max(each.distance for each in found), min(scales, default=None))

    def may_wait(self, batch: Batch) -> bool:
        return all(self._processes.gather(periodic_check.may_wait(self._model, batch)))

    def overflows_at_any_scale(self, batch: Batch) -> bool:
        return any(self._each(periodic_check.overflows_at_any_scale, batch).values())

    def loss_of(self, batch: Batch) -> float:
        losses = self._each(periodic_check.loss_of, batch).values()
        return sum(losses) / len(losses)

    def headroom(self, batch: Batch) -> dict[str, float]:
        """Returns each layer's least headroom in any process, with the fullest layer first."""
        found = self._each(periodic_check.headroom, batch).values()
        least = dict[str, float]()
        for path, left in (pair for each in found for pair in each.items()):
            least[path] = min(left, least.get(path, math.inf))
        return dict(sorted(least.items(), key=lambda pair: pair[1]))

    def diagnose(self, batch: Batch, *, compiles: bool = False) -> Diagnosis:
        """Returns the diagnosis of the first process with a fault, with all cures joined."""
        found = self._each(periodic_check.diagnose, batch, compiles=compiles)
        start = min(found, key=lambda start: (found[start].report.ok, not found[start].cure))
        report, cure, needs_x = found[start]
        report.findings[:] = [_from_row(start, finding) for finding in report.findings]
        if cure:
            cures = [x.cure for x in found.values() if x.cure and x.cure.policy == cure.policy]
            kept = dict.fromkeys(path for each in cures for path in each.keep_float32)
            cure = Cure(cure.policy, list(kept))
        return Diagnosis(report, cure, needs_x)

    def nonfinite_arrays(self, batch: Batch) -> list[int]:
        return sorted(set().union(*self._processes.gather(bad_data.nonfinite_arrays(batch))))

    def bad_arrays(self, batch: Batch) -> list[int]:
        return sorted(set().union(*self._each(periodic_check.bad_arrays, batch).values()))

    def bad_rows(self, batch: Batch, places: list[int]) -> tuple[int, ...]:
        found = self._by_first_row(batch, bad_data.finding(batch, places, 0))
        return tuple(row for start, each in found.items() for row in _from_row(start, each).rows)

    def describe_bad_inputs(self, batch: Batch, places: list[int]) -> str:
        found = self._processes.gather(bad_data.describe_bad_inputs(batch, places))
        return next(filter(None, found), "")

    def writes_weights(self, batch: Batch) -> bool:
        return any(self._each(periodic_check.writes_weights, batch).values())

    def global_batch(self, batch: Batch) -> Any:
        """Returns the rows of all processes on the host.

        If they cannot be joined, it returns only this process's rows.
        """
        own = batches.as_numpy(batch)
        found = self._processes.gather((own, _shape_of_rows(batch)))
        if len(found) == 1 or any(form is None or form != found[0][1] for _, form in found):
            return own

        def join(*parts: Any) -> Any:
            return None if parts[0] is None else np.concatenate(parts)

        return keras.tree.map_structure(join, *(part for part, _ in found))

    def own_part(self, data: Any) -> Batch:
        """Returns this process's share of a `global_batch`."""
        batch = batches.as_batch(data)
        count = len(self._processes.gather(None))
        if count == 1 or not batch.has_rows:
            return batch
        return batch.rows(np.array_split(np.arange(batch.size), count)[self._processes.index])

    def _each(
        self, function: Callable[..., T], batch: Batch, *args: Any, **kwargs: Any
    ) -> dict[int, T]:
        with self._processes.alone(), step_plan.as_in_step(self._model):
            found = function(self._model, batch, *args, **kwargs) if batch.size else None
        return self._by_first_row(batch, found)

    def _by_first_row(self, batch: Batch, value: Any) -> dict[int, Any]:
        """Gathers a value from each process that has rows, by the number of its first row.

        A short last batch may leave a process without any rows.
        """
        found = {}
        start = 0
        for size, each in self._processes.gather((batch.size, value)):
            if size:
                found[start] = each
            start += size
        return found


def _from_row(start: int, finding: Finding) -> Finding:
    return dataclasses.replace(finding, rows=tuple(start + row for row in finding.rows))


def _shape_of_rows(batch: Batch) -> list[Any] | None:
    leaves = (leaf for leaf in keras.tree.flatten(batch.data) if leaf is not None)
    return [tuple(leaf.shape[1:]) for leaf in leaves] if batch.has_rows else None
