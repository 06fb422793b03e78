"""The backup's folder. At any moment it holds a whole backup, if it ever had one.

It has at most three files, and needs no more of a file system than a rename.
"""

import contextlib
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import final

from kerasmp.training.backup.backup_file import Backup, DamagedError


@final
class Folder:
    """With `keeps_two`, the backup before the latest stays too."""

    def __init__(self, path: Path, *, keeps_two: bool) -> None:
        self.path = path
        self._latest, self._previous = path / "latest.backup", path / "previous.backup"
        self._draft = path / "draft.backup"
        self._keeps_two, self._is_latest_damaged = keeps_two, False

    def open(self) -> Backup | None:
        """The newest whole backup, or None if the folder has none at all."""
        errors: list[DamagedError] = []
        for path in filter(Path.exists, (self._latest, self._previous)):
            try:
                backup = Backup(path)
            except DamagedError as error:
                errors.append(error)
                continue
            if errors:
                warnings.warn(f"{errors[0]} The run resumes from the one before.", stacklevel=2)
            self._is_latest_damaged = bool(errors)
            return backup
        if errors:
            raise ValueError(
                f"{errors[0]} It is left as it is, and so is the model. To start afresh, delete it "
                "or choose another `backup_dir`."
            ) from errors[0]
        if (self.path / "latest.weights.h5").exists():
            raise ValueError(
                f"{self.path} has a backup of `keras.callbacks.BackupAndRestore`. Finish that run "
                "with Keras's callback, or choose another `backup_dir`."
            )
        return None

    def require_writable(self) -> None:
        """So that a wrong path shows before the training, and not at its first backup."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._draft.touch()
            self._draft.unlink()
        except OSError as error:
            raise type(error)(
                f"Cannot write backups: {error.strerror}. Received: backup_dir={str(self.path)!r}. "
                "Choose a folder that can be written."
            ) from error

    def add(self, write: Callable[[Path], None]) -> None:
        """If `write` raises, the folder is as it was."""
        try:
            write(self._draft)
            if self._keeps_two and self._latest.exists() and not self._is_latest_damaged:
                os.replace(self._latest, self._previous)
            os.replace(self._draft, self._latest)
            self._is_latest_damaged = False
        finally:
            self._draft.unlink(missing_ok=True)

    def delete(self) -> None:
        """Other files stay, and with them the folder."""
        for path in (self._previous, self._latest):
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.path.rmdir()
