"""Writes a file completely or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a temporary path to write to, and moves that file to `path` if the block succeeds.

    The new file keeps the permissions of the one that it replaces. The temporary file has the same
    name as `path`, with its suffix in lower case. Errors that mention the temporary path are
    reworded to mention `path`, since the user has never seen the other.
    """
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: its folder does not exist. Create it first.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path}: it is not a plain file. Give a file name.")
    draft_prefix = str(target.parent / ".kerasmp-")
    draft = target
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".kerasmp-") as folder:
            draft = Path(folder, Path(path).stem + Path(path).suffix.lower())
            yield draft
            if target.exists():
                shutil.copymode(target, draft)
            os.replace(draft, target)
    except OSError as error:
        if draft_prefix not in str(error.filename or error):
            raise
        reason = os.strerror(error.errno) if error.errno else str(error).replace(str(draft), "it")
        raise type(error)(f"Cannot write {path}: {reason}.") from error
    except ValueError as error:
        if draft_prefix not in str(error):
            raise
        raise ValueError(str(error).replace(str(draft), os.fspath(path))) from error
