"""Draws a history, as a figure or live in a notebook's cell."""

import io
import sys
import time
from typing import Any

import numpy as np

from kerasmp._internal import plotting
from kerasmp.training.logger.history import History

# A panel has no room for more labels than this on a logarithmic axis.
_MOST_LABELS = 5


def figure(history: History, feature: str = "`LossScaleLogger.plot`") -> Any:
    """Draws one panel for each column, and marks the skipped steps on the loss scale's panel."""
    columns = history.columns()
    names = [name for name in columns if name not in ("step", "skipped", "spike")]
    figure = plotting.new_figure(7.5, 1.7 * len(names) + 0.4, feature)
    panels = dict(zip(names, figure.subplots(len(names), sharex=True), strict=True))
    steps = columns["step"]
    spikes = columns.get("spike", np.zeros_like(columns["skipped"]))
    skipped = columns["skipped"] & ~spikes
    for name, panel in panels.items():
        values = np.where(np.isfinite(columns[name]), columns[name], np.nan)
        is_scale = name == "loss_scale"
        style = {"drawstyle": "steps-post" if is_scale else "default", "linewidth": 1.1}
        if name == "headroom":
            # Only the steps that the guard has checked have a value.
            panel.plot(steps[~np.isnan(values)], values[~np.isnan(values)], ".-", **style)
            panel.set_ylim(bottom=0)
        else:
            panel.plot(steps, values, **style)
            _choose_axis(panel, values, is_scale)
        panel.set_ylabel(name.replace("_", " "), parse_math=False)
        panel.grid(alpha=0.25)
    if skipped.any():
        label = f"skipped ({skipped.sum()} of {len(steps)})"
        marks = steps[skipped], columns["loss_scale"][skipped]
        panels["loss_scale"].plot(*marks, "x", color="tab:red", markersize=5, label=label)
        panels["loss_scale"].legend(loc="best", fontsize="small")
    if spikes.any():
        marks = steps[spikes], columns["grad_norm"][spikes]
        panels["grad_norm"].plot(*marks, "x", color="tab:red", markersize=5, label="spike, skipped")
        panels["grad_norm"].legend(loc="best", fontsize="small")
    _mark_incidents(list(panels.values()), history.annotations)
    panels[names[-1]].set_xlabel("step")
    figure.align_ylabels()
    return figure


def _choose_axis(panel: Any, values: np.ndarray, is_scale: bool) -> None:
    """Makes the vertical axis logarithmic for the loss scale, and for values of a wide range."""
    positive = values[values > 0]
    if not len(positive):
        return
    if is_scale:
        panel.set_yscale("log", base=2)
        panel.set_ylim(positive.min() / 2.5, positive.max() * 2.5)
    elif not (values < 0).any() and positive.max() > 30 * positive.min():
        panel.set_yscale("log", nonpositive="mask")
        panel.locator_params(axis="y", numticks=_MOST_LABELS)
        panel.tick_params(axis="y", which="minor", labelleft=False)


def _mark_incidents(panels: list[Any], annotations: dict[str, dict[int, float]]) -> None:
    cures = set(annotations.get("cure", ()))
    others = set(annotations.get("incident", ())) - cures
    for label, steps, colour in (("incident", others, "tab:orange"), ("cure", cures, "tab:green")):
        if not steps:
            continue
        style = {"color": colour, "linewidth": 1, "linestyle": "--", "alpha": 0.8}
        for panel in panels:
            named = {"label": label} if panel is panels[0] else {}
            panel.vlines(
                sorted(steps), 0, 1, transform=panel.get_xaxis_transform(), **style, **named
            )
    if cures or others:
        panels[0].legend(loc="best", fontsize="small")


class LivePlot:
    """Redraws one output of a notebook cell. Outside a notebook it does nothing."""

    def __init__(self, history: History) -> None:
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        self._in_notebook = hasattr(shell, "kernel")
        self._history = history
        self._output: Any = None
        self._not_before = 0.0
        if self._in_notebook:
            plotting.require("`LossScaleLogger(live=True)`")

    def draw(self, *, final: bool = False) -> None:
        start = time.monotonic()
        if not self._in_notebook or (start < self._not_before and not final):
            return
        from IPython import display

        png = io.BytesIO()
        figure(self._history).savefig(png, format="png", dpi=90)
        image = display.Image(png.getvalue())
        if self._output is None:
            self._output = display.display(image, display_id=True)
        else:
            self._output.update(image)
        # Redraw at most once a second, and spend at most a tenth of the time on it.
        self._not_before = start + max(1.0, 10 * (time.monotonic() - start))
