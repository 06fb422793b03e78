"""Searches for a small set of layers to keep in float32, and tests each guess with a run."""

import bisect
import collections
import dataclasses
import fnmatch
import math
import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from kerasmp._internal import formats
from kerasmp._keras.layers import casts_inputs, is_graph, own_weights
from kerasmp.analysis.diagnosis import findings
from kerasmp.analysis.diagnosis.findings import FindingList
from kerasmp.analysis.diagnosis.recording.runs import Case, RecordedRun, Runner, ScaleOf
from kerasmp.analysis.diagnosis.run_differences import LocatedFinding, PairedRun
from kerasmp.backend.errors import attempting
from kerasmp.plan import dtype_mismatches, paying_layers, planner
from kerasmp.plan.float32_rules import KEPT
from kerasmp.plan.layer_plan import LayerPlan
from kerasmp.sandbox.tracing import ModelTrace

T = TypeVar("T")


class Float32Search:
    """Adds layers to `keep` until the runs are close to float32, and then drops needless ones.

    Attributes:
        keep: The paths of the layers in the cure so far.
        failed: Whether a fault has turned up that no choice of float32 layers cures.
    """

    def __init__(
        self,
        runner: Runner,
        trace: ModelTrace,
        policy: str,
        extra_narrow: set[str],
        found: FindingList,
    ) -> None:
        """Starts a search. The layers in `extra_narrow` are 16-bit even if they run no product."""
        self._extra_narrow = extra_narrow
        self.policy = policy
        self.keep: set[str] = set()
        self.failed = False
        self._layers = runner.layers
        self._trace = trace
        self._runner = runner
        self._found = found
        # The reference run shows values in these layers that are too large, so they are never
        # pruned.
        self._certain: set[str] = set()
        self._guess_size = 1
        # This has each layer's mismatch by its path, with the number of the batch that showed it.
        self._mismatches: dict[str, tuple[dtype_mismatches.DtypeMismatch, int]] = {}
        # This caches the plan for each `keep`.
        self._plans: dict[frozenset[str], LayerPlan] = {}
        # These layers raise in 16 bits whatever the other layers' policies are.
        self._always_failing: dict[str, str] = {}

    @property
    def wide(self) -> set[str]:
        """Returns all layers that are float32 with the cure, including the planner's choice."""
        return set(self.plan_with(self.keep).reasons)

    def for_policy(self, policy: str) -> "Float32Search":
        return Float32Search(self._runner, self._trace, policy, self._extra_narrow, FindingList())

    def plan_with(self, keep: set[str]) -> LayerPlan:
        """Returns the plan that `convert` would make with `keep`, as far as that is known yet."""
        key = frozenset(keep)
        if key not in self._plans:
            self._plans[key] = planner.by_rules(
                self._layers,
                self._runner.own,
                self.policy,
                self._trace.flow,
                dict.fromkeys(keep, KEPT),
                self._extra_narrow,
            )
        plan = self._plans[key]
        if not any(map(plan.is_narrow, self._always_failing)):
            return plan
        plan = plan.keeping(self._always_failing)
        return paying_layers.with_result_casts(self._layers, self._trace.flow, plan)

    def run(
        self, case: Case, scale_of: ScaleOf | None = None, keep: set[str] | None = None
    ) -> RecordedRun:
        """Runs a case under the cure, and first moves to float32 any layers that raise."""
        keep = self.keep if keep is None else keep
        plan = self.plan_with(keep)
        # An error that is not the policy's fault is raised again below.
        with attempting():
            run = self._runner.run(case, plan, scale_of)
            if not run.adds_narrow_loss:
                return run
        model_call = self._runner.model_call(case, scale_of)
        plan, mismatches = dtype_mismatches.resolve(
            self._layers, plan, self._trace.flow, [model_call]
        )
        for mismatch in mismatches:
            self._mismatches.setdefault(mismatch.path, (mismatch, case.seed))
            if not keep and mismatch.moved == [mismatch.path]:
                self._always_failing |= dict.fromkeys(mismatch.moved, "needs float32")
        self._plans[frozenset(keep)] = plan
        return self._runner.run(case, plan, scale_of)

    def cure(self, pair: PairedRun, run: RecordedRun, scale_of: ScaleOf | None) -> None:
        """Extends the cure until the case's run is close to float32.

        With `scale_of`, the whole step must be close. Without it, only the forward pass must be.
        """

        def distance(run: RecordedRun) -> float:
            return pair.distance(run, whole_step=scale_of is not None)

        before = set(self.keep)
        self._guess_size = 1
        faults = collections.Counter[str]()
        while distance(run) > 1:
            located = pair.locate_fault(run)
            self._found.add(located.finding)
            attempts = map(self._still_narrow, self._attempts(located, pair.reference))
            new = next(filter(None, attempts), None)
            if not new:
                self.failed = True
                return
            # A kind of fault that returns in the next layer may return in every layer. So from its
            # third occurrence on, the layers ahead are kept too, twice as many each time.
            ahead = 2 ** faults[located.finding.kind] // 2
            faults[located.finding.kind] += 1
            self.keep |= set(new)
            if ahead > 1:
                onward = self._narrow_near(located, pair.reference, onward=True)
                self.keep |= set(onward[:ahead])
            run = self.run(pair.case, scale_of)
        allowed = min(1.0, max(0.25, 1.5 * distance(run)))
        self._prune(
            self.keep - before,
            lambda keep: distance(self.run(pair.case, scale_of, keep)) <= allowed,
        )
        self._round_up()

    def keep_what_it_takes(self, works: Callable[[set[str]], bool]) -> list[str]:
        """Extends the cure by bisection, and returns the additions.

        This is for a fault that no run can locate.

        `works` must be true when all layers are kept. The search first finds the classes of layers
        that are needed, and then bisects the layers of those classes.
        """
        narrow = self._still_narrow(self._layers)
        by_class = collections.defaultdict(list)
        for path in narrow:
            by_class[type(self._layers[path])].append(path)
        classes = sorted(by_class.values(), key=self._size)
        classes = _needed(classes, lambda some: works(self.keep.union(*some)))
        paths = [path for path in narrow if any(path in group for group in classes)]
        middle = len(paths) // 2
        halves = [paths[:middle], paths[middle:]] if middle else []
        for half in halves:
            if works(self.keep | set(half)):
                paths = _needed(half, lambda some: works(self.keep | set(some)))
                break
        self.keep |= set(paths)
        return paths

    def finish(self, case: Case, scale_of: ScaleOf) -> None:
        """Adds to the cure the layers that raise only on the real data.

        `convert` cannot see those, since it has no such data.
        """
        if not self._mismatches:
            return
        self.run(case, scale_of)
        as_converted = planner.runnable(
            self._layers,
            self._runner.own,
            self.policy,
            self._trace,
            dict.fromkeys(self.keep, KEPT),
            self._extra_narrow,
        )
        unseen = self.wide - set(as_converted.reasons)
        self.keep |= unseen
        format = formats.of_policy(self.policy)
        for path, (mismatch, batch) in self._mismatches.items():
            blocking = not unseen.isdisjoint(mismatch.moved)
            is_penalty = mismatch.cause == "loss" and self._layers[path].activity_regularizer
            if blocking or (path in self._always_failing and not is_penalty):
                finding = findings.dtype_error(mismatch, format, blocking=blocking)
                self._found.add(dataclasses.replace(finding, batch=batch))

    def narrow_share(self) -> tuple[int, int]:
        """Counts the layers that have weights.

        It returns how many of them are 16-bit under the cure, and how many there are in all.
        """
        weighted = {p for p, layer in self._layers.items() if own_weights(layer)}
        return len(weighted - self.wide - self.keep), len(weighted)

    def _prune(self, new: set[str], is_close: Callable[[set[str]], bool]) -> None:
        """Removes from the cure the new layers that it does not need.

        It tries whole classes of layers first, starting with the class that has the most weights.
        """
        by_class = collections.defaultdict(list)
        for path in self._layers:
            if path in new - self._certain and len(new) > 1:
                by_class[type(self._layers[path])].append(path)
        total = self._size(list(self._layers))
        queue = collections.deque(sorted(by_class.values(), key=self._size, reverse=True))
        for _ in range(len(by_class) + 2 * len(new).bit_length()):
            if not queue:
                break
            group = queue.popleft()
            if is_close(self.keep - set(group)):
                self.keep -= set(group)
            # A large group with hardly any weights is not worth the runs that halving it takes.
            elif len(group) > 1 and (len(group) <= 4 or self._size(group) > total / 100):
                queue.extend([group[len(group) // 2 :], group[: len(group) // 2]])

    def _round_up(self) -> None:
        """Completes a numbered series of cheap layers, such as norms, if most of it is kept.

        That shortens the list for `convert`, and protects the rest of the series on other data.
        """
        for path in list(self.keep):
            series = self._series(path)[1]
            layers = [self._layers[p] for p in series]
            cheap = all(w.ndim <= 1 for layer in layers for w in layer.weights)
            if cheap and 4 * len(series & self.keep) >= 3 * len(series):
                self.keep |= series

    def entries(self) -> list[str]:
        """Returns the cure as `convert` takes it.

        Three or more numbered layers are given as one pattern.
        """
        entries = []
        covered = set[str]()
        for path in self._layers:
            if path in self.keep - covered:
                pattern, series = self._series(path)
                if len(series) < 3 or not series <= self.keep:
                    pattern = path
                    series = {path}
                entries.append(pattern)
                covered |= series
        return entries

    def _series(self, path: str) -> tuple[str, set[str]]:
        """Returns the pattern that leaves a path's numbers open, and the layers that match it."""
        pattern = re.sub(r"(?<=[_/])\d+(?=[_/]|$)", "*", path)
        matched = {p for p in self._layers if fnmatch.fnmatchcase(p, pattern)}
        return (pattern, matched) if path in matched else (path, {path})

    def _attempts(self, located: LocatedFinding, reference: RecordedRun) -> Iterable[Iterable[str]]:
        """Yields guesses at the layers that would cure a fault, starting with the likeliest."""

        def kind(violation_path: str, op: str) -> tuple[type, str]:
            return type(self._runner.operations.get(violation_path)), op

        # The reference run shows where such large values arise and which layers they reach. All
        # places with the same class of layer and the same op are cured at once.
        violations = reference.violations if located.finding.op else []
        kinds = {kind(e.path, e.op) for e in violations if located.path in e.touched}
        alike = [e for e in violations if kind(e.path, e.op) in kinds]
        self._certain.update(p for e in alike if e.source != "constant" for p in e.touched)
        yield {located.path}.union(*(violation.touched for violation in alike))
        yield located.makers
        # With no better clue, take the layers that ran just before, twice as many each time.
        self._guess_size *= 2
        yield self._narrow_near(located, reference, onward=False)[: self._guess_size]

    def _narrow_near(
        self, located: LocatedFinding, reference: RecordedRun, *, onward: bool
    ) -> list[str]:
        """Returns the 16-bit layers in the order of their distance from the fault.

        With `onward`, the layers that the faulty values go to come first. Otherwise the layers that
        they come from do.
        """
        order = [path for path, _ in reference.calls]
        place = order.index(located.path) if located.path in order else len(order)
        earlier = order[:place][::-1]
        later = order[place:]
        nearest = later + earlier if located.is_backward != onward else earlier + later
        return self._still_narrow(nearest)

    def _still_narrow(self, found: Iterable[str]) -> list[str]:
        """Returns those of the paths that are 16-bit layers whose policy has an effect."""
        wide = self.wide | self.keep
        layers = {p: self._layers[p] for p in found if p in self._layers and p not in wide}
        return [
            path for path, layer in layers.items() if casts_inputs(layer) or not is_graph(layer)
        ]

    def _size(self, group: list[str]) -> int:
        weights = [w for path in group for w in own_weights(self._layers[path])]
        return sum(math.prod(weight.shape) for weight in weights)


def _needed(items: list[T], works: Callable[[list[T]], bool]) -> list[T]:
    """Returns a small part of `items` with which it still `works`, preferring early items.

    Each item that is needed is found by bisection.
    """
    needed: list[T] = []
    while items and not works(needed):
        count = bisect.bisect_left(
            range(1, len(items)), True, key=lambda n: works(needed + items[:n])
        )
        needed = [*needed, items[count]]
        items = items[:count]
    return needed
