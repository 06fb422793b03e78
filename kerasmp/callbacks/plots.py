"""Where a history is shown: a figure and a notebook cell."""

import io
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from kerasmp._internal import plotting
from kerasmp.callbacks.history import Columns


def figure(columns: Columns, feature: str = "`LossScaleLogger.plot`") -> Any:
    """A panel for each column over the steps, with the skipped steps marked on the scale."""
    names = [name for name in columns if name not in ("step", "skipped")]
    figure = plotting.new_figure(7.5, 1.7 * len(names) + 0.4, feature)
    panels = dict(zip(names, figure.subplots(len(names), sharex=True), strict=True))
    steps, skipped = columns["step"], columns["skipped"]
    for name, panel in panels.items():
        values = np.where(np.isfinite(columns[name]), columns[name], np.nan)
        is_scale = name == "loss_scale"
        panel.plot(steps, values, linewidth=1.1, drawstyle="steps-post" if is_scale else "default")
        panel.set_ylabel(name.replace("_", " "), parse_math=False)
        panel.grid(alpha=0.25)
        positive = values[values > 0]
        if len(positive) and is_scale:
            panel.set_yscale("log", base=2)
            panel.set_ylim(positive.min() / 2.5, positive.max() * 2.5)
        elif len(positive) and not (values < 0).any() and positive.max() > 30 * positive.min():
            panel.set_yscale("log", nonpositive="mask")
    if skipped.any():
        label = f"skipped ({skipped.sum()} of {len(steps)})"
        marks = steps[skipped], columns["loss_scale"][skipped]
        panels["loss_scale"].plot(*marks, "x", color="tab:red", markersize=5, label=label)
        panels["loss_scale"].legend(loc="best", fontsize="small")
    panels[names[-1]].set_xlabel("step")
    figure.align_ylabels()
    return figure


class LivePlot:
    """Redraws one output of a notebook cell. Outside a notebook it does nothing."""

    def __init__(self, columns: Callable[[], Columns]) -> None:
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        self._in_notebook = hasattr(shell, "kernel")
        self._columns = columns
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
        figure(self._columns()).savefig(png, format="png", dpi=90)
        image = display.Image(png.getvalue())
        if self._output is None:
            self._output = display.display(image, display_id=True)
        else:
            self._output.update(image)
        # At most once a second, and at most a tenth of the time.
        self._not_before = start + max(1.0, 10 * (time.monotonic() - start))
