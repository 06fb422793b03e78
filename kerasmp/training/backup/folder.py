"""The folder of a run's backups.

Once it has held a whole backup, it holds one at every moment.

Two files, the slots, are written in turn and in place. Google Drive uploads a file long after it
was written, and counts each deleted file against the quota. So nothing is renamed or deleted until
the run ends.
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
# Backups of an earlier format have these names. They are read, but never written.
_UNNUMBERED = "latest.backup", "previous.backup"


@final
class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._files = [path / name for name in (*_SLOTS, *_UNNUMBERED)]
        self._number = 0
        self._free_slot = 0

    def open(self) -> Backup | None:
        """Returns the newest whole backup, or None if the folder has no backup at all."""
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
        """Raises if the folder cannot be written, so that a wrong path shows before training."""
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
        """Writes a backup over the older of the two.

        If `write` raises, the newer one is still there.
        """
        write(self._files[self._free_slot], self._number + 1)
        self._number += 1
        self._free_slot = 1 - self._free_slot

    def delete(self) -> None:
        """Deletes the backups, and the folder too unless it has other files."""
        # The newest goes last, so that an interruption never leaves only an older backup.
        newest = self._files[1 - self._free_slot]
        for path in sorted(reversed(self._files), key=lambda path: path == newest):
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.path.rmdir()
