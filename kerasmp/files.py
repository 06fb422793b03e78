"""Writes a file whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a draft of the same name, which becomes `path` if the block succeeds."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: its folder does not exist. Create it first.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path}: it is not a plain file. Give a file name.")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".kerasmp-") as folder:
        draft = Path(folder, target.name)
        yield draft
        os.replace(draft, target)
