"""The backup's folder. At any moment it holds a whole backup, if it ever had one.

Two slots are written in turn and in place. Google Drive uploads a file long after it was written,
and counts each deleted one against the quota, so nothing is renamed or deleted until the end.
"""

import contextlib
import errno
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import final

from kerasmp.training.backup.backup_file import Backup, DamagedError, was_finished

_SLOTS = "a.backup", "b.backup"
_UNNUMBERED = "latest.backup", "previous.backup"  # They are read, and never written.


@final
class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._files = [path / name for name in (*_SLOTS, *_UNNUMBERED)]
        self._number = 0
        self._free_slot = 0

    def open(self) -> Backup | None:
        """The newest whole backup, or None if the folder has none at all."""
        errors = list[DamagedError]()
        found = list[Backup]()
        for path in filter(Path.exists, self._files):
            if path.name in _SLOTS and not was_finished(path):
                continue
            try:
                found.append(Backup(path))
            except DamagedError as error:
                errors.append(error)
        if found:
            backup = max(found, key=lambda each: each.number)
            if errors:
                warnings.warn(f"{errors[0]} The run resumes from {backup.path.name}.", stacklevel=2)
            self._number = backup.number
            self._free_slot = int(backup.path.name == _SLOTS[0])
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
            if not os.access(self.path, os.W_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        except OSError as error:
            raise type(error)(
                f"Cannot write backups: {error.strerror}. Received: backup_dir={str(self.path)!r}. "
                "Choose a folder that can be written."
            ) from error

    def add(self, write: Callable[[Path, int], None]) -> None:
        """It takes the older backup's place. If `write` raises, the newer one is still there."""
        write(self._files[self._free_slot], self._number + 1)
        self._number = self._number + 1
        self._free_slot = 1 - self._free_slot

    def delete(self) -> None:
        """Other files stay, and with them the folder."""
        newest = self._files[1 - self._free_slot]  # Last, so that no cut leaves an older one alone.
        for path in sorted(reversed(self._files), key=lambda path: path == newest):
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.path.rmdir()
