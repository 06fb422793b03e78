"""Defines `Comparison`, the result of `compare`, and how it is shown."""

import dataclasses
import html
from typing import Any, final

from kerasmp._internal import plotting, tables

_HEADER = ("Policy", "Step", "Speed", "Peak memory", "Loss error", "Cure", "Verdict")
_RIGHT = 1, 2, 3, 4
# Policies are timed one after another, and a machine's speed wanders by this much meanwhile.
_LEAST_NOISE = 0.05


@final
@dataclasses.dataclass
class PolicyResult:
    """Holds one policy's measurements. A figure is None if it could not be taken."""

    policy: str
    seconds: float | None = None
    spread: float = 0.0
    peak_bytes: int | None = None
    loss_error: float | None = None
    keep_float32: list[str] = dataclasses.field(default_factory=list)
    code: str = ""
    problem: str = ""

    @property
    def ok(self) -> bool:
        return not self.problem


@final
@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Comparison:
    """Holds what `compare` has measured.

    Print it, or end a notebook cell with it.

    Args:
        model: The model's name.
        setting: The backend, the device and the batch size, in words.
        results: The measurements for each policy, by its name. `seconds` is a step's median time,
            and `spread` is the distance between the quartiles of those times. `peak_bytes` is the
            peak of memory, and `loss_error` is the loss's relative error against float32.
            `keep_float32` is the cure, and `code` is the `convert` call. If the policy is not `ok`,
            `problem` says why.
        notes: Remarks that help to read the figures.

    >>> slow = PolicyResult("float32", 0.3)
    >>> fast = PolicyResult("float16", 0.1)
    >>> results = {"float32": slow, "float16": fast}
    >>> Comparison(model="m", setting="", results=results, notes=[]).best
    'float16'
    """

    model: str
    setting: str
    results: dict[str, PolicyResult]
    notes: list[str]

    @property
    def best(self) -> str | None:
        """Returns the name of the fastest policy that is `ok`, or None if none is."""
        times = {name: r.seconds for name, r in self.results.items() if r.ok and r.seconds}
        return min(times, key=times.__getitem__, default=None)

    def to_dict(self) -> dict[str, Any]:
        """Returns the comparison as plain values, for JSON."""
        plain = dataclasses.asdict(self)
        for name, result in self.results.items():
            plain["results"][name]["ok"] = result.ok
        return {"format_version": 1, "best": self.best, "tied": self._tied(), **plain}

    def plot(self) -> Any:
        """Draws each policy's time and memory as bars.

        Returns:
            A Matplotlib figure.

        Raises:
            ImportError: Without Matplotlib.
        """
        results = self.results.values()
        figure = plotting.new_figure(8, 0.9 + 0.45 * len(results), "`Comparison.plot`")
        names = [r.policy + ("" if r.ok else " (fails)") for r in results]
        colours = [self._colour(result) for result in results]
        sizes = {
            "milliseconds a step": [(r.seconds or 0) * 1e3 for r in results],
            "peak memory, MiB": [(r.peak_bytes or 0) / 2**20 for r in results],
        }
        panels = figure.subplots(1, 2, sharey=True)
        for panel, (label, values) in zip(panels, sizes.items(), strict=True):
            panel.bar_label(
                panel.barh(names, values, color=colours), list(map(_figure, values)), padding=3
            )
            panel.set(xlabel=label, xlim=(0, 1.2 * max(values) or 1))
        panels[0].invert_yaxis()
        return figure

    def __repr__(self) -> str:
        table = tables.as_text(_HEADER, self._rows(), _RIGHT)
        remarks = "\n".join(map(tables.printable, self._remarks()))
        return "\n\n".join(
            filter(None, [tables.printable(self._title()), table, remarks, self._code()])
        )

    def _repr_html_(self) -> str:
        failed = [not result.ok for result in self.results.values()]
        title, *remarks = (
            f"<p>{html.escape(text)}</p>" for text in (self._title(), *self._remarks())
        )
        table = tables.as_html(_HEADER, self._rows(), _RIGHT, failed)
        body = f"{title}{table}{''.join(remarks)}<pre>{html.escape(self._code())}</pre>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'

    def _colour(self, result: PolicyResult) -> str:
        if result.policy == self.best:
            return "tab:green"
        return "tab:blue" if result.ok else "silver"

    def _title(self) -> str:
        return f"Training {self.model} with {self.setting}."

    def _rows(self) -> list[list[str]]:
        """Returns the cells of the table, with one row for each policy."""
        base = self.results.get("float32")
        tied = self._tied()

        def verdict(name: str, r: PolicyResult) -> str:
            if not r.ok:
                return "FAILS"
            if name in tied:
                return "tie"
            return "best" if name == self.best else "ok"

        def speed(r: PolicyResult) -> str:
            if not (base and base.seconds and r.seconds):
                return "-"
            return (
                "tie" if r is not base and _is_tie(r, base) else f"{base.seconds / r.seconds:.2f}x"
            )

        return [
            [
                name,
                f"{_figure(r.seconds * 1e3)} ms" if r.seconds else "-",
                speed(r),
                f"{r.peak_bytes / 2**20:,.0f} MiB" if r.peak_bytes else "-",
                "-" if r.loss_error is None or r is base else f"{r.loss_error:.2%}",
                f"{len(r.keep_float32)} kept" if r.keep_float32 else "-",
                verdict(name, r),
            ]
            for name, r in self.results.items()
        ]

    def _tied(self) -> list[str]:
        """Returns the policies that tie for the fastest, or an empty list if there is no tie."""
        best = self.results.get(self.best or "")
        found = [name for name, r in self.results.items() if best and r.ok and _is_tie(r, best)]
        return found if len(found) > 1 else []

    def _remarks(self) -> list[str]:
        problems = [f"{name}: {r.problem}" for name, r in self.results.items() if not r.ok]
        tied = self._tied()
        if self.best is None:
            verdict = "No policy trains this model on this data."
        elif tied:
            verdict = (
                f"It is a tie between {' and '.join(tied)}: they differ by less than the noise."
            )
        else:
            verdict = f"{self.best} is the fastest."
        return [*problems, *self.notes, verdict]

    def _code(self) -> str:
        """Returns the best policy's `convert` call. In a tie with float32, that is float32's."""
        name = "float32" if "float32" in self._tied() else self.best
        return self.results[name].code if name else ""


def _is_tie(a: PolicyResult, b: PolicyResult) -> bool:
    if not (a.seconds and b.seconds):
        return False
    noise = max((a.spread + b.spread) / 2, _LEAST_NOISE * max(a.seconds, b.seconds))
    return abs(a.seconds - b.seconds) <= noise


def _figure(value: float) -> str:
    if not value:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
