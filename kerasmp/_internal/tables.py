"""Formats tables as text and as HTML, and escapes the contents of their cells."""

import html
import io
from collections.abc import Sequence

from rich.box import Box
from rich.console import Console
from rich.table import Table
from rich.text import Text

# In the notation of `rich`, this draws a rule under the header and no other border.
_RULED_HEADER = Box("    \n    \n -  \n    \n    \n    \n    \n    \n", ascii=True)


def printable(text: str) -> str:
    """Escapes the control characters in a user's text, which a terminal would otherwise obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def as_text(header: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Returns a plain-text table. `right` has the indices of the right-aligned columns."""
    table = Table(box=_RULED_HEADER, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for number, name in enumerate(header):
        table.add_column(Text(name), justify="right" if number in right else "left")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    text = io.StringIO()
    Console(file=text, width=2**16, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


class Markup(str):
    """Marks a cell that is already HTML, so that it is not escaped."""


def as_html(
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    right: Sequence[int] = (),
    marked: Sequence[bool] = (),
) -> str:
    """Returns an HTML table.

    Args:
        header: The titles of the columns.
        rows: The cells of each row.
        right: The indices of the right-aligned columns.
        marked: For each row, whether it is highlighted in red. By default none is.
    """

    def line(row: Sequence[str], tag: str, mark: bool) -> str:
        cells = "".join(
            f'<{tag} style="text-align:{"right" if i in right else "left"};padding:2px 8px">'
            f"{cell if isinstance(cell, Markup) else html.escape(cell)}</{tag}>"
            for i, cell in enumerate(row)
        )
        return f'<tr style="background:#e5484d33">{cells}</tr>' if mark else f"<tr>{cells}</tr>"

    body = "".join(line(row, "td", bool(marked) and marked[i]) for i, row in enumerate(rows))
    return (
        '<table class="tex2jax_ignore mathjax_ignore" style="border-collapse:collapse">'
        f"<thead>{line(header, 'th', False)}</thead><tbody>{body}</tbody></table>"
    )


def as_page(title: str, body: str) -> str:
    """Returns a self-contained HTML page around `body`, which must already be HTML."""
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{html.escape(title)}</title><style>"
        "body{font:15px/1.45 system-ui,sans-serif;margin:2em}li,p{max-width:60em;margin:.6em 0}"
        "pre{background:#8881;padding:1em;overflow:auto}table{font-size:13px;white-space:nowrap}"
        f"</style></head><body><h2>{html.escape(title)}</h2>{body}</body></html>\n"
    )
