"""Times contenders in turns, so that whatever else the machine does slows them alike."""

import dataclasses
import random
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


@dataclasses.dataclass
class Contender:
    """One of the things that are timed against each other.

    Attributes:
        step: Does the work once, and returns when the device has finished.
        weights: Returns the weights, to check that all contenders did the same work.
        times_itself: Whether `step` returns its own seconds.
        peak_bytes: Returns the contender's peak memory, if that can be measured.
    """

    step: Callable[[], Any]
    weights: Callable[[], np.ndarray] | None = None
    times_itself: bool = False
    peak_bytes: Callable[[], int | None] = lambda: None


@dataclasses.dataclass
class Timing:
    """A contender's times in seconds. The spread is the distance between the quartiles."""

    median: float
    spread: float
    # The time of the first call, which traces and compiles.
    first: float
    peak_bytes: int | None = None


@dataclasses.dataclass
class Ratio:
    """The ratio of two measurements, and the highest value that meets the target."""

    what: str
    ratio: float
    target: float | None = None


@dataclasses.dataclass
class Footprint:
    """A recipe's bytes for each parameter, or None if unknown, and the target for them."""

    what: str
    bytes: float | None
    target: float | None = None


def misses(figure: float, target: float | None) -> bool:
    """Says whether a figure has a target, and fails to stay within it."""
    return target is not None and not figure <= target


@dataclasses.dataclass
class Result:
    """One table of the benchmark."""

    title: str
    timings: dict[str, Timing]
    ratios: list[Ratio] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    footprints: list[Footprint] = dataclasses.field(default_factory=list)

    def compare(self, ours: str, peer: str, target: float | None = None) -> None:
        if peer in self.timings:
            ratio = self.timings[ours].median / self.timings[peer].median
            self.ratios.append(Ratio(f"{ours} / {peer}", ratio, target))

    def compare_first(self, ours: str, peer: str, target: float | None = None) -> None:
        ratio = self.timings[ours].first / self.timings[peer].first
        self.ratios.append(Ratio(f"first step: {ours} / {peer}", ratio, target))


class Disagreement(RuntimeError):
    """The contenders did different work, so their times cannot be compared."""


def race(title: str, contenders: Mapping[str, Contender], rounds: int) -> Result:
    """Times the contenders in turns, after a first call and a warm-up, and checks their weights."""
    print(title, file=sys.stderr)
    first = {}
    for name, contender in contenders.items():
        print(f"  preparing {name}", file=sys.stderr, flush=True)
        start = time.perf_counter()
        contender.step()
        first[name] = time.perf_counter() - start
        _timed(contender)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    # The order is shuffled, so that no contender always inherits the same neighbour's cache and
    # threads.
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(contenders), len(contenders)):
            times[name].append(_timed(contenders[name]))
    quartiles = {name: np.percentile(each, [25, 50, 75]).tolist() for name, each in times.items()}
    timings = {
        name: Timing(q[1], q[2] - q[0], first[name], contenders[name].peak_bytes())
        for name, q in quartiles.items()
    }
    return Result(title, timings, notes=_check_weights(contenders))


def _timed(contender: Contender) -> float:
    start = time.perf_counter()
    seconds = contender.step()
    return seconds if contender.times_itself else time.perf_counter() - start


def _check_weights(contenders: Mapping[str, Contender]) -> list[str]:
    found = {name: c.weights().astype("float64") for name, c in contenders.items() if c.weights}
    if len(found) < 2:
        return []
    (reference, expected), *others = found.items()
    errors = {name: np.linalg.norm(w - expected) / np.linalg.norm(expected) for name, w in others}
    for name, error in errors.items():
        if not error < 1e-4:
            raise Disagreement(f"The weights of {name} are {error:.2g} off those of {reference}.")
    return [f"All reached the same weights, to {max(errors.values()):.1g}."]
