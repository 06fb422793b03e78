"""One `fit` under `BackupAndRestore`: when it writes a backup, and how it resumes from one."""

import collections
import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, final

import keras

from kerasmp._internal import tables
from kerasmp._keras.callbacks import has_averages_in_model
from kerasmp._keras.epochs import TrainingData, around_first_read, starting_at
from kerasmp._keras.interception import Stage, intercepting
from kerasmp._keras.trainer import is_validation_of_fit
from kerasmp._keras.variables import storage_of
from kerasmp.backend import backend, trainer
from kerasmp.sandbox import sandbox
from kerasmp.training.backup import backup_file, callback_state, frozen, replica_state
from kerasmp.training.backup.backup_file import Backup
from kerasmp.training.backup.data_position import DataPosition
from kerasmp.training.backup.folder import Folder
from kerasmp.training.backup.model_state import MisfitError, ModelState, Variables
from kerasmp.training.backup.run_identity import RunIdentity
from kerasmp.training.processes import Processes
from kerasmp.training.run import Listener, TrainingRun

_CHANGES = {
    "order": "The order of the data cannot be repeated: the run goes on from the same step, but "
    "with other batches than it would have had. To repeat it, start the script with "
    "`keras.utils.set_random_seed`, and make the data anew.",
    "size": "The data has another size than when the backup was written: the run goes on from the "
    "same step, but with other batches than it would have had. To start afresh, choose another "
    "`backup_dir`.",
}


@final
class BackedUpFit:
    """Writes the backups of one `fit`, and resumes that `fit` from an earlier backup.

    It is created before Keras's `fit` begins. `every` is the number of batches between two backups,
    or None for one backup after each epoch.

    Attributes:
        epoch: The number of the epoch that is running.
    """

    def __init__(
        self,
        model: keras.Model,
        run: TrainingRun,
        callbacks: Sequence[Any],
        folder: Folder,
        every: int | None,
        identity: RunIdentity,
    ) -> None:
        self.epoch = 0
        self._model = model
        self._run = run
        self._callbacks = callbacks
        self._folder = folder
        self._every = every
        self._identity = identity
        self._processes = Processes(model)
        self._is_chief = self._processes.is_chief
        self._thread = threading.get_ident()
        self._backup = self._open()
        self._state = ModelState(model)
        self._position: DataPosition
        self._unsaved = 0
        self._is_cut_short = False
        # A traced graph goes on training what was trainable when it was traced. So this pair holds
        # the traced function, and the `trainable` flags of that moment.
        self._traced: tuple[Any, frozen.Trainable | None] = None, None
        run.at_exit.enter_context(around_first_read(model, self._following))
        run.at_exit.enter_context(intercepting(model, Stage.BACKUP, evaluate=self._evaluate))
        self._listen()

    def begin(self, params: dict[str, Any]) -> None:
        """Resumes from the backup, or starts afresh if there is none.

        Call it after the other callbacks have reset their counters in `on_train_begin`.
        """
        backup = self._backup
        self._backup = None
        if backup is None:
            self._state.begin()
            self._identity.begin()
            self._say(params, f"Starting afresh: {self._folder.path} has no backup.")
            return
        state, is_own = self._as_for_this_process(backup)
        # The first process decides for all, since each process has its own data.
        if not self._processes.gather(self._identity.adopt(state.get("identity")))[0]:
            raise ValueError(
                f"The backup {backup.path} is of another run: that began with other weights or "
                "other data. It is left as it is, and so is the model. Give each `fit` its own "
                "`backup_dir`, and rename this folder to that of the `fit` that was cut off."
            )
        try:
            with self._processes.together():
                self._state.restore(backup, state["data"]["shapes"], state.get("copies", {}))
        except MisfitError as error:
            raise ValueError(
                f"The backup {backup.path} is of another run: {error}. It is left as it is, and so "
                "is the model. Build the model as before, or choose another `backup_dir`."
            ) from None
        callback_state.restore(self._callbacks, state["callbacks"], self._model)
        has_graph = not (trainer.is_eager or trainer.is_stateless or self._model.run_eagerly)
        if state.get("traced") and has_graph:
            self._traced = self._run.plain_function, frozen.Trainable(*state["traced"])
            self._run.listen(frozen, Listener(step=(Stage.BACKUP, self._as_traced)))
        in_epoch = state["in_epoch"]
        logs = state["logs"]
        draws = state["layer_generators"]
        self._unsaved = state["unsaved"]
        epoch = state["epoch"] if in_epoch else state["epoch"] + 1
        if not in_epoch and callback_state.has_stopped_early(self._callbacks):
            epoch = params["epochs"]
        self._run.at_exit.enter_context(starting_at(self._model, epoch))
        place = "in" if in_epoch else "after"
        self._say(params, f"Resuming from {backup.path}, {place} epoch {state['epoch'] + 1}.")

        def on_arrival(change: str) -> None:
            if in_epoch:
                self._state.resume_epoch()
                self._run.skip_next_call(logs)
            # A process that the backup does not know has other data, and needs its own random
            # numbers.
            if is_own:
                trainer.set_generator_states(draws)
            if is_own and change:
                warnings.warn(_CHANGES[change], stacklevel=2)

        if epoch < params["epochs"]:
            self._position.resume(
                in_epoch=in_epoch, may_hurry=self._processes.is_one, on_arrival=on_arrival
            )

    def after_batch(self) -> None:
        """Writes a backup if enough batches have passed.

        Keras may call the callbacks on another thread. The backup then waits for the thread of
        `fit`, which also calls this method before it takes the next batch.
        """
        if self._every and self._unsaved >= self._every and threading.get_ident() == self._thread:
            self._unsaved = 0
            self._save(in_epoch=True)

    def after_epoch(self) -> None:
        self._position.after_validation_was_made(is_made=False)
        is_due = self._every is None or self._model.stop_training
        if is_due and not self._is_cut_short:
            with self._trained_weights_in_model():
                self._save(in_epoch=False)

    def delete(self) -> None:
        """Deletes the backup at the end of `fit`, unless the run was stopped within an epoch."""
        if self._is_chief and not self._is_cut_short:
            self._folder.delete()

    def _open(self) -> Backup | None:
        """Returns the folder's newest backup, after checking that all processes find that one."""
        # This waits until the first process has finished with the folder of an earlier `fit`.
        self._processes.gather(None)
        with self._processes.together():
            backup = self._folder.open()
            if self._is_chief:
                self._folder.require_writable()
        found = self._processes.gather(backup and (backup.path.name, backup.number))
        if len(set(found)) > 1:
            raise ValueError(
                f"The processes find different backups in {self._folder.path}. Received the files "
                f"and their numbers {found}. Give all of them one shared folder, or copy the first "
                "process's files to the others."
            )
        return backup

    def _as_for_this_process(self, backup: Backup) -> tuple[dict[str, Any], bool]:
        """Returns the backup's state for this process, and whether this process wrote that state.

        A process that the backed-up run did not have gets the first process's state.
        """
        state = backup.state
        index = self._processes.index
        others = state.get("others", [])
        if not 0 < index <= len(others):
            return state, index == 0
        own = others[index - 1]
        merged = {name: state[name] | own[name] for name in ("data", "callbacks")}
        return state | own | merged, True

    @contextlib.contextmanager
    def _following(self, data: TrainingData) -> Iterator[None]:
        """Starts to track the position in the data.

        The block is Keras's first read of that data.
        """
        saved = self._as_for_this_process(self._backup)[0]["data"] if self._backup else None
        self._position = DataPosition(data, self._run.feed, saved)
        self._position.after_execution = self.after_batch
        self._position.around_empty_call = self._without_batch_callbacks
        yield
        self._position.follow_epochs()

    @contextlib.contextmanager
    def _without_batch_callbacks(self) -> Iterator[None]:
        idle = dict.fromkeys(("on_train_batch_begin", "on_train_batch_end"), lambda *_, **__: None)
        with contextlib.ExitStack() as stack:
            for callback in self._callbacks:
                stack.enter_context(intercepting(callback, Stage.STAND_IN, **idle))
            yield

    def _listen(self) -> None:
        listener = Listener(
            self._count, at_epoch_end=self._before_validation, on_recompile=self._listen
        )
        self._run.listen(BackedUpFit, listener)

    def _count(self) -> dict[str, Any]:
        """Counts an execution's batches, and notes what was trainable if its function is new."""
        self._unsaved += self._model.steps_per_execution
        if self._traced[0] is not self._run.plain_function:
            self._traced = self._run.plain_function, frozen.flags_of(self._model)
        return {}

    def _as_traced(self, run: Callable[[], Any], _data: Any) -> Any:
        """Runs the step with the `trainable` flags that the backed-up run's graph was traced with.

        This is a `StepWrapper`. It gives the resumed run the same graph as the first run had.
        """
        function, flags = self._traced
        if flags is None or function is not self._run.plain_function:
            return run()
        with frozen.with_flags(self._model, flags):
            return run()

    def _evaluate(self, proceed: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_validation_of_fit(kwargs):
            self._position.after_validation_was_made(is_made=True)
        return proceed(*args, **kwargs)

    def _before_validation(self) -> None:
        """Writes a backup if a callback has stopped the run in the middle of the epoch.

        That happens at a time limit, for example. Such an epoch does not count as finished.
        """
        self._is_cut_short = self._model.stop_training and self._position.is_cut_short()
        if self._is_cut_short:
            self._save(in_epoch=True)
        self._position.before_validation_is_made()

    def _save(self, *, in_epoch: bool) -> None:
        """Gathers and writes the state of the model, the data, the callbacks and all processes."""
        self._run.feed.release_state()
        model, variables, finite = self._state.collect()
        changed = self._state.positions_of_changed(variables)
        state: dict[str, Any] = {
            "epoch": self.epoch,
            "in_epoch": in_epoch,
            "unsaved": self._unsaved,
            "logs": self._run.latest_logs(),
            "layer_generators": trainer.generator_states() if sandbox.seeds_of(self._model) else {},
            "model": model,
            "identity": self._identity.state(),
            "traced": self._traced[1] and list(self._traced[1]),
            "data": self._position.state(),
            "callbacks": callback_state.collect(self._callbacks, changed),
            "copies": replica_state.differing(
                self._state.of_each_replica(variables), self._processes
            ),
        }
        own = {name: state[name] for name in ("logs", "layer_generators", "copies")} | {
            "data": {name: value for name, value in state["data"].items() if name != "shapes"},
            "callbacks": callback_state.of_each_process(state["callbacks"]),
        }
        state["others"] = self._processes.gather(None if self._is_chief else own)[1:]
        self._write(state, variables, finite)

    def _write(self, state: dict[str, Any], variables: Variables, finite: dict[str, str]) -> None:
        is_sharded = any(backend.is_across_processes(storage_of(v)) for v in variables.values())
        parts = backup_file.contents(variables)
        # A failed write only warns, because an error would end a run that may well finish.
        try:
            if self._is_chief:
                with contextlib.nullcontext() if is_sharded else self._processes.alone():
                    self._folder.add(
                        lambda path, n: backup_file.write(path, n, state, variables, parts, finite)
                    )
        except backup_file.NotFiniteError as error:
            self._warn(f"{finite[error.args[0]]} has NaN or Inf in it")
        except OSError as error:
            self._warn(error.strerror or str(error))
        finally:
            # Every process must take part in gathering each slice, even one that is not written.
            if is_sharded:
                collections.deque(parts, maxlen=0)

    def _say(self, params: dict[str, Any], message: str) -> None:
        if params.get("verbose") and self._is_chief:
            print(tables.printable(message), flush=True)

    def _warn(self, reason: str) -> None:
        warnings.warn(
            f"No backup was written to {self._folder.path} in epoch {self.epoch + 1}: {reason}. "
            "An earlier one is still there, if there was any, and the run goes on.",
            stacklevel=3,
        )

    @contextlib.contextmanager
    def _trained_weights_in_model(self) -> Iterator[None]:
        """Gives the model its trained weights for the block.

        At the end of an epoch, `SwapEMAWeights` may have replaced them by their averages.
        """
        swapping = [each for each in self._callbacks if has_averages_in_model(each)]
        for callback in swapping:
            callback.on_epoch_begin(self.epoch)
        yield
        for callback in swapping:
            callback.on_epoch_end(self.epoch)
