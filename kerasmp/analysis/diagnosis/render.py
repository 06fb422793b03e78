"""Renders the `to_dict()` of a report as text, as HTML and as a picture."""

import math
import textwrap
from html import escape
from typing import Any

import numpy as np

from kerasmp._internal import formats, plotting, tables, validation

Plain = dict[str, Any]

# Histograms show these exponents. Values beyond them are counted in the first or the last bar.
_EXPONENTS = range(-40, 32)
_MOST_LABELS = 60


def text(report: Plain) -> str:
    lines = [_headline(report)]
    for number, finding in enumerate(report["findings"], 1):
        lines += ["", f"{number}. {_title(finding)}"]
        lines += textwrap.wrap(
            finding["message"], 96, initial_indent="   ", subsequent_indent="   "
        )
    cure = _cure(report)
    if cure:
        lines += ["", "Cure:", *(f"    {line}" for line in cure)]
    remarks = _remarks(report)
    if remarks:
        lines += ["", *(line for remark in remarks for line in textwrap.wrap(remark, 96))]
    return "\n".join(map(tables.printable, lines))


def fragment(report: Plain) -> str:
    """Returns the report as a piece of HTML, for a notebook or a page."""
    items = "".join(
        f"<li><b>{escape(_title(finding))}</b><br>{escape(finding['message'])}</li>"
        for finding in report["findings"]
    )
    cure = escape("\n".join(_cure(report)))
    colour = "#2b9348" if report["ok"] else "#e5484d"
    header = ["Layer", "Range", "Overflow", "Underflow", "Exponents"]
    kinds = _kinds(report)
    if "gradients" in kinds:
        header += ["Gradient range", "Overflow", "Underflow", "Exponents"]
    rows = [
        [path, *(cell for kind in kinds for cell in _cells(layer[kind], _format(report)))]
        for path, layer in report["layers"].items()
    ]
    blamed = {finding["layer"] for finding in report["findings"]}
    table = tables.as_html(
        header, rows, (2, 3, 6, 7), [path in blamed for path in report["layers"]]
    )
    cure_block = f"<p><b>Cure</b></p><pre>{cure}</pre>" if cure else ""
    remarks = "".join(f"<p>{escape(remark)}</p>" for remark in _remarks(report))
    details = "<details open>" if len(rows) <= 30 else "<details>"
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f'<h3 style="color:{colour}">{escape(_headline(report))}</h3><ol>{items}</ol>'
        f"{cure_block}{remarks}{details}<summary>{len(rows)} layers, in float32. "
        f"The shaded band is the range of {_format(report).name}.</summary>{table}</details></div>"
    )


def figure(report: Plain) -> Any:
    """Draws one row for each layer, which shows how its values spread over the exponents."""
    layers = report["layers"]
    kinds = _kinds(report)
    format = _format(report)
    height = 1.8 + 0.19 * min(len(layers), _MOST_LABELS)
    figure = plotting.new_figure(3 + 4 * len(kinds), height, "`Report.plot`")
    panels = figure.subplots(1, len(kinds), sharey=True, squeeze=False)[0]
    for panel, kind in zip(panels, kinds, strict=True):
        shares = np.array([_bars(layer[kind]) for layer in layers.values()] or [_bars(None)])
        extent = _EXPONENTS.start, _EXPONENTS.stop, len(shares) - 0.5, -0.5
        # The square root keeps a thin tail visible, which matters since the tail is what overflows.
        shade = np.where(shares > 0, 0.2 + 0.8 * np.sqrt(shares), 0)
        panel.imshow(shade, "Blues", aspect="auto", extent=extent, interpolation="nearest", vmax=1)
        low, high = _band(format)
        for start, stop in ((_EXPONENTS.start, low), (high, _EXPONENTS.stop)):
            panel.axvspan(start, stop, color="tab:red", alpha=0.1, linewidth=0)
        panel.set(title=f"{kind} in float32", xlabel="log2 of the magnitude")
    names = list(map(tables.printable, layers))
    blamed = {finding["layer"] for finding in report["findings"]}
    stride = math.ceil(len(names) / _MOST_LABELS) or 1
    marked = [i for i, name in enumerate(layers) if name in blamed]
    others = [i for i in range(0, len(names), stride) if all(abs(i - m) >= stride for m in marked)]
    labels = [names[i] if len(names[i]) <= 48 else f"…{names[i][-47:]}" for i in marked + others]
    panels[0].set_yticks(marked + others, labels, fontsize=8, parse_math=False)
    for label in panels[0].get_yticklabels()[: len(marked)]:
        label.set(color="tab:red", fontweight="bold")
    figure.suptitle(f"Red: outside the range of {format.name}", fontsize="medium")
    return figure


def _headline(report: Plain) -> str:
    verdict = "is safe" if report["ok"] else "is NOT safe"
    batches = f"{report['batches']} {validation.plural(report['batches'], 'batch', 'batches')}"
    when = ", after `kerasmp.convert`" if report["ok"] and report["needs_convert"] else ""
    return f"{report['model']} {verdict} under {report['policy']} on this data ({batches}){when}."


def _title(finding: Plain) -> str:
    where = f" in {finding['layer']}" if finding["layer"] else ""
    op = f" ({finding['op']})" if finding["op"] else ""
    lead = "" if finding["blocking"] else "Remark: "
    return f"{lead}{finding['kind']}{where}{op}{_place(finding)}"


def _place(finding: Plain) -> str:
    if finding["batch"] is None:
        return ""
    place = f": batch {finding['batch']}"
    rows = finding["rows"]
    if rows:
        noun = validation.plural(len(rows), "row", "rows")
        place += f", {noun} {validation.listed(map(str, rows))}"
    return place


def _cure(report: Plain) -> list[str]:
    return report["cure"].split("\n") if report["cure"] else []


def _remarks(report: Plain) -> list[str]:
    remarks = list(filter(None, [report["evidence"], *report["notes"]]))
    if report["loss_scale"] is not None:
        remarks.append(f"Recommended loss scale: 2**{math.log2(report['loss_scale']):.0f}.")
    return remarks


def _kinds(report: Plain) -> list[str]:
    has_gradients = any(layer["gradients"] for layer in report["layers"].values())
    return ["activations", "gradients"] if has_gradients else ["activations"]


def _format(report: Plain) -> formats.Format:
    return formats.of_policy(report["policy"])


def _band(format: formats.Format) -> tuple[float, float]:
    low = math.log2(format.smallest)
    high = math.log2(format.largest)
    return max(low, _EXPONENTS.start), min(high, _EXPONENTS.stop)


def _bars(distribution: Plain | None) -> np.ndarray:
    """Returns the histogram over `_EXPONENTS`, scaled so that its highest bar is 1."""
    bars = np.zeros(len(_EXPONENTS))
    histogram = distribution["histogram"] if distribution else {}
    for exponent, count in histogram.items():
        bars[np.clip(int(exponent) - _EXPONENTS.start, 0, len(bars) - 1)] += count
    return bars / max(bars.max(), 1)


def _cells(distribution: Plain | None, format: formats.Format) -> list[str]:
    """Returns the HTML cells for one distribution: its range, two shares and a small histogram."""
    if distribution is None or distribution["min"] is None:
        return [""] * 4
    low, high = (2 * (end - _EXPONENTS.start) for end in _band(format))
    bars = "".join(
        f"M{2 * i + 1} 18v-{2 + 16 * bar:.0f}" for i, bar in enumerate(_bars(distribution)) if bar
    )
    svg = (
        f'<svg width="{2 * len(_EXPONENTS)}" height="18">'
        f'<rect x="{low:.0f}" width="{high - low:.0f}" height="18" fill="#2b934826"/>'
        f'<path d="{bars}" stroke="#3e63dd" stroke-width="2"/></svg>'
    )
    shares = [distribution["overflow"], distribution["underflow"]]
    percents = [f"{100 * share:.3g}%" if share else "0" for share in shares]
    return [
        f"{distribution['min']:.3g} to {distribution['max']:.3g}",
        *percents,
        tables.Markup(svg),
    ]
