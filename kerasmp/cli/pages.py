"""Writes the HTML page that a command's `--html` asks for."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from kerasmp._internal import files, tables


@contextlib.contextmanager
def writing(
    path: str | None, sources: Sequence[str]
) -> Iterator[Callable[[str, str], object] | None]:
    """Yields a function that writes a page from a title and a body, or None if there is no path.

    A bad path is refused before the block begins its work.
    """
    if not path:
        yield None
        return
    if any(Path(path).resolve() == Path(source).resolve() for source in sources):
        raise ValueError(f"Writing {path} would replace an input. Choose another name.")
    with files.replacing(path) as draft:
        yield lambda title, body: draft.write_text(
            tables.as_page(title, body), "utf-8", "backslashreplace"
        )
