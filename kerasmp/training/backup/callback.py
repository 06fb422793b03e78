"""The callback that lets a script which is run again continue where it was cut off."""

import os
from pathlib import Path
from typing import Any, final

import keras

from kerasmp._internal import validation
from kerasmp.training.backup import callback_state
from kerasmp.training.backup.backed_up_fit import BackedUpFit
from kerasmp.training.backup.folder import Folder
from kerasmp.training.backup.run_identity import RunIdentity
from kerasmp.training.run import TrainingRun, require_wrapped


@final
class BackupAndRestore(keras.callbacks.BackupAndRestore):
    """Backs up what training changes, so that the same script can resume at the same batch.

    The order of the data, the epoch's metrics, the optimizer, any cure that the guard has made, the
    logger's history and the counters of `EarlyStopping`, `ReduceLROnPlateau` and `ModelCheckpoint`
    all come back. Frozen weights are not written, so the script must give the model the same frozen
    weights again. Each backup reads them once, to compute their checksums. With
    `restore_best_weights`, the backup holds a second copy of the weights that train.

    Args:
        backup_dir: A folder for this `fit` alone, such as one on a mounted Google Drive.
        save_freq: "epoch", or the number of batches between two backups.
        double_checkpoint: Accepted as in Keras's callback. It changes nothing here, because the
            backup before the latest is always kept.
        delete_checkpoint: Deletes the backup when `fit` has come to its end. It stays if a callback
            has stopped the run in the middle of an epoch, as at a time limit.

    Raises:
        ValueError: If an argument is not as described above. Also from `fit`, if no optimizer is
            wrapped, or if the backup is damaged or belongs to another run. Nothing has changed
            then.
        OSError: From `fit`, if the folder cannot be written.

    >>> import kerasmp, numpy as np, tempfile
    >>> folder, x = tempfile.mkdtemp(), np.ones((8, 1))
    >>> def script(epochs):
    ...     model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    ...     model.compile(kerasmp.wrap("sgd"), "mse")
    ...     backup = BackupAndRestore(folder, delete_checkpoint=epochs == 3)
    ...     return model.fit(x, x, epochs=epochs, verbose=0, callbacks=[backup]).epoch
    >>> script(epochs=2), script(epochs=3)
    ([0, 1], [2])
    """

    async_safe = True  # Without this, a batch-end hook makes Keras wait for the device every step.

    def __init__(
        self,
        backup_dir: str | os.PathLike[str],
        save_freq: str | int = "epoch",
        double_checkpoint: bool = False,
        delete_checkpoint: bool = True,
    ) -> None:
        is_path = isinstance(backup_dir, str | os.PathLike)
        if not (is_path and backup_dir) or "://" in os.fspath(backup_dir):
            raise validation.invalid(
                "backup_dir", backup_dir, "the path of a local or mounted folder"
            )
        if isinstance(save_freq, str) and save_freq != "epoch":
            raise validation.invalid(
                "save_freq", save_freq, '"epoch" or a number of batches', ["epoch"]
            )
        super().__init__(
            os.fspath(backup_dir),
            save_freq if save_freq == "epoch" else validation.count("save_freq", save_freq),
            validation.flag("double_checkpoint", double_checkpoint),
            validation.flag("delete_checkpoint", delete_checkpoint),
        )
        self._fit: BackedUpFit | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        require_wrapped(self.model, "kerasmp.BackupAndRestore")
        if self._fit is None:
            raise ValueError(
                "`kerasmp.BackupAndRestore` works inside Keras's `fit` only. In a custom loop, "
                "use `save_weights` and `load_weights`."
            )
        self._fit.begin(self.params)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._fit:
            self._fit.epoch = epoch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._fit:
            self._fit.after_batch()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._fit:
            self._fit.after_epoch()

    def on_train_end(self, logs: Any = None) -> None:
        if self._fit and self.delete_checkpoint:
            self._fit.delete()


def before_fit(
    model: keras.Model, run: TrainingRun, callbacks: list[Any], given: dict[str, Any]
) -> None:
    """Opens the backup, if a `BackupAndRestore` is among the callbacks.

    That callback is also moved behind the callbacks whose state it saves, so that it sees their
    latest counts. `given` holds the arguments of `fit` by name.
    """
    ours = [each for each in callbacks if isinstance(each, BackupAndRestore)]
    if not ours:
        return
    if sum(isinstance(each, keras.callbacks.BackupAndRestore) for each in callbacks) > 1:
        raise ValueError("`fit` can resume from one backup only. Leave out one `BackupAndRestore`.")
    backup = ours[0]
    order = list(callbacks)
    last = max(i for i, x in enumerate(order) if x is backup or isinstance(x, callback_state.KINDS))
    callbacks.insert(last, callbacks.pop(order.index(backup)))
    run.at_exit.callback(callbacks.__setitem__, slice(None), order)
    folder = Folder(Path(backup.backup_dir).expanduser().absolute())
    every = None if backup.save_freq == "epoch" else backup.save_freq
    identity = RunIdentity(folder.path, model, given)
    backup._fit = BackedUpFit(model, run, callbacks, folder, every, identity)  # noqa: SLF001
    run.at_exit.callback(setattr, backup, "_fit", None)
