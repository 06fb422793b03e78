"""Makes Matplotlib figures without pyplot, so they open no window and show once in a notebook."""

import functools
import io
from pathlib import Path
from types import ModuleType
from typing import Any

from kerasmp._internal import validation


def require(feature: str) -> ModuleType:
    return validation.optional_import("matplotlib.figure", extra="plot", feature=feature)


def new_figure(width: float, height: float, feature: str) -> Any:
    figure = require(feature).Figure(figsize=(width, height), layout="constrained")
    # A notebook only learns to display figures when pyplot is imported, so the figure displays
    # itself.
    figure._repr_png_ = functools.partial(_png, figure)
    return figure


def _png(figure: Any) -> bytes:
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return png.getvalue()


def require_format(path: Path) -> None:
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise validation.invalid(
            "plot", path.name, "a picture's name, ending in .png, .svg or .pdf"
        )
