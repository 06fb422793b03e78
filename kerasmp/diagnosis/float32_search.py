"""Searches for a small set of layers that must stay in float32. Every claim is checked by a run."""

import collections
import fnmatch
import math
import re
from collections.abc import Callable, Iterable, Sequence

from kerasmp._internal import keras_private
from kerasmp.backend import backend
from kerasmp.conversion import layer_paths
from kerasmp.conversion.assignment import Assignment
from kerasmp.conversion.dataflow import Flow
from kerasmp.diagnosis.comparator import Fault, RunComparator
from kerasmp.diagnosis.findings import Finding
from kerasmp.diagnosis.runs import Case, Run, Runner

_PRUNING_RUNS = 20


class Float32Search:
    """Grows `keep` until the runs are close to float32, and then shrinks it as far as it can."""

    def __init__(
        self,
        assignment: Assignment,
        flow: Flow,
        policy: str,
        runner: Runner,
        comparator: RunComparator,
        tick: Callable[[], None],
    ) -> None:
        self.keep: set[str] = set()
        self.findings: list[Finding] = []
        self.failed = False
        self._assignment = assignment
        self._layers = assignment.layers
        self._flow = flow
        self._policy = policy
        self._runner = runner
        self._comparator = comparator
        self._tick = tick
        self._certain: set[str] = set()  # They hold activations that float32 shows to be too large.
        self._guess_size = 1
        self._mended: dict[tuple[frozenset[str], bool], dict[str, str]] = {}

    def run(self, case: Case, keep: set[str] | None = None, scale: float | None = None) -> Run:
        """A run of the model as `convert` would leave it."""
        self._tick()
        keep = self.keep if keep is None else keep
        self._assignment.set_mixed(self._policy, self._flow, keep)
        key = frozenset(keep), case.training
        if key not in self._mended:
            with backend.inspector().harmless(self._assignment.model), self._assignment.mending():
                keras_private.call(self._assignment.model, case.batch.x, case.training)
            self._mended[key] = dict(self._assignment.reasons)
        self._assignment.keep_in_float32(self._mended[key])
        return self._runner.run(case, scale=scale)

    def treat(self, case: Case, reference: Run, run: Run) -> Run:
        """Adds to `keep` until the forward pass is close, starting from `run`, which is not."""
        while self._comparator.distance(run, reference) > 1 and self.keep_more(
            self._comparator.fault(run, reference), reference
        ):
            run = self.run(case)
        return run

    def keep_more(self, fault: Fault, reference: Run) -> bool:
        """Takes the mildest step that is left against a fault. False if there is none."""
        self.note(fault.finding)
        for attempt in self._attempts(fault, reference):
            if new := self._still_narrow(attempt):
                self.keep |= new
                return True
        self.failed = True
        return False

    def note(self, finding: Finding) -> None:
        if not any((f.kind, f.layer) == (finding.kind, finding.layer) for f in self.findings):
            self.findings.append(finding)

    def prune(self, cases: Sequence[tuple[Case, Run]]) -> None:
        """Gives back to 16 bits what the cure does not need: by class, the heaviest first."""
        by_class = collections.defaultdict(list)
        for path in self._layers:
            if path in self.keep - self._certain:
                by_class[type(self._layers[path])].append(path)
        if self.failed or not by_class or len(self.keep) == 1:
            return

        def distance(keep: set[str]) -> float:
            return max(
                self._comparator.distance(self.run(case, keep), reference)
                for case, reference in cases
            )

        allowed = min(1.0, max(0.25, 1.5 * distance(self.keep)))
        total = self._size(list(self._layers))
        queue = collections.deque(sorted(by_class.values(), key=self._size, reverse=True))
        for _ in range(_PRUNING_RUNS):
            if not queue:
                break
            group = queue.popleft()
            if distance(self.keep - set(group)) <= allowed:
                self.keep -= set(group)
            # Many runs are not worth spending on many layers that hold next to no weights.
            elif len(group) > 1 and (len(group) <= 4 or self._size(group) > total / 100):
                queue.extend([group[len(group) // 2 :], group[: len(group) // 2]])

    def round_up(self) -> None:
        """Completes a numbered series that is mostly kept and costs little, such as norms.

        That shortens the list, and spares the rest of them an overflow on other data.
        """
        for path in list(self.keep):
            series = self._series(path)[1]
            layers = [self._layers[p] for p in series]
            cheap = all(w.ndim <= 1 for layer in layers for w in layer.weights)
            if cheap and 4 * len(series & self.keep) >= 3 * len(series):
                self.keep |= series

    def entries(self) -> list[str]:
        """`keep` for `convert`, with a pattern in place of three or more numbered layers."""
        entries, covered = [], set[str]()
        for path in self._layers:
            if path in self.keep - covered:
                pattern, series = self._series(path)
                if len(series) < 3 or not series <= self.keep:
                    pattern, series = path, {path}
                entries.append(pattern)
                covered |= series
        return entries

    def _series(self, path: str) -> tuple[str, set[str]]:
        """The pattern that leaves a path's numbers open, and the layers that it matches."""
        pattern = re.sub(r"(?<=[_/])\d+(?=[_/]|$)", "*", path)
        matched = {p for p in self._layers if fnmatch.fnmatchcase(p, pattern)}
        return (pattern, matched) if path in matched else (path, {path})

    def _attempts(self, fault: Fault, reference: Run) -> Iterable[Iterable[str]]:
        # Float32 has shown where such values arise and travel: treat all of that kind at once.
        def kind(event_path: str, op: str) -> tuple[type, str]:
            return type(self._runner.operations.get(event_path)), op

        events = reference.watcher.events if fault.finding.op else []
        kinds = {kind(e.path, e.op) for e in events if fault.path in e.touched}
        alike = [e for e in events if kind(e.path, e.op) in kinds]
        self._certain.update(p for e in alike if e.source != "constant" for p in e.touched)
        yield {fault.path}.union(*(event.touched for event in alike))
        yield fault.makers
        # Nothing points anywhere: take the layers that ran last before it, twice as many each time.
        order = [path for path, _ in reference.watcher.calls]
        place = order.index(fault.path) if fault.path in order else len(order)
        nearest = [*reversed(order[:place]), *order[place:]]
        if fault.finding.kind.startswith("gradient"):  # Gradients come from the other side.
            nearest = [*order[place:], *reversed(order[:place])]
        narrow = [path for path in dict.fromkeys(nearest) if self._still_narrow([path])]
        self._guess_size *= 2
        yield narrow[: self._guess_size]

    def _still_narrow(self, found: Iterable[str]) -> set[str]:
        """Those of the paths that are layers in 16 bits, and whose policy makes a difference."""
        layers = {p: self._layers[p] for p in found if p in self._layers and p not in self.keep}
        return {
            path
            for path, layer in layers.items()
            if path not in self._assignment.reasons
            and (keras_private.casts_inputs(layer) or not keras_private.is_graph(layer))
        }

    def _size(self, group: list[str]) -> int:
        weights = [w for path in group for w in keras_private.own_weights(self._layers[path])]
        return sum(math.prod(weight.shape) for weight in weights)


def narrow_share(layers: layer_paths.Layers, float32: Iterable[str]) -> tuple[int, int]:
    """How many of the layers with weights compute in 16 bits, and how many there are."""
    weighted = {path for path, layer in layers.items() if keras_private.own_weights(layer)}
    return len(weighted - set(float32)), len(weighted)
