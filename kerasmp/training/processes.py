"""Lets the processes of one `fit` come to a common decision on the host.

They exchange values through the framework's own collectives, so all of them must ask at the same
points. A process that fails on the way sends its error in place of its next value. So no other
process waits for it in vain.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar, final

import keras

from kerasmp._internal import validation
from kerasmp._keras.layer_tree import layer_paths
from kerasmp.backend import trainer
from kerasmp.plan import weight_storage
from kerasmp.plan.model_optimizers import wrapped_optimizers
from kerasmp.sandbox.inventory import Inventory
from kerasmp.step.step_log import log_of

T = TypeVar("T")


class FailedElsewhereError(RuntimeError):
    """Reports that another process has raised, inside a block that all of them had to finish."""


@final
class Processes:
    """Coordinates the processes of a `fit`. With a single process, its methods do nothing."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._replicas = log_of(wrapped_optimizers(model, walks=False)[0].scaler).replicas
        self.is_one = self._replicas.is_one_process
        self._known_to_all: Exception | None = None
        self._depth = 0

    @property
    def index(self) -> int:
        return self._replicas.process_index

    @property
    def is_chief(self) -> bool:
        return self._replicas.is_chief

    def gather(self, value: T) -> list[T]:
        """Returns the value of each process, in the order of the processes.

        Raises:
            FailedElsewhereError: If a process has left a `together` block with an error instead.
        """
        if self.is_one:
            return [value]
        found = self._replicas.gather((None, value))
        for index, (error, _) in enumerate(found):
            if error is not None:
                self._known_to_all = FailedElsewhereError(f"In process {index}, {error}")
                raise self._known_to_all
        return [each for _, each in found]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Runs a block that raises in all processes if it raises in one.

        Inside the block, call `gather` or `meet` before any of the framework's own collectives,
        such as those of a step.
        """
        if self.is_one:
            yield
            return
        self._depth += 1
        try:
            yield
            self.gather(None)
        except Exception as error:
            if error is not self._known_to_all:
                self._known_to_all = error
                text = f"{type(error).__name__}: {validation.plain_message(error)}"
                self._replicas.gather((text, None))
            raise
        finally:
            self._depth -= 1
            if not self._depth:
                self._known_to_all = None
                rejoin(self._model)

    def meet(self) -> None:
        """Waits for all processes before a step inside `together`, and raises if one has failed."""
        if not self.is_one:
            self.gather(None)
            rejoin(self._model)

    def alone(self) -> contextlib.AbstractContextManager[Any]:
        """Lets this process run the model without the others for one block, but not change it."""
        if self.is_one:
            return contextlib.nullcontext()
        found = Inventory(self._model)
        of_optimizers = [v for each in found.optimizers for v in getattr(each, "variables", ())]
        return self._replicas.alone([*found.variables, *of_optimizers])


def rejoin(model: keras.Model) -> None:
    """Reconnects the processes after a check, which may have replaced the model's 16-bit weights.

    All processes must call it.
    """
    if trainer.joins_by_dtype(model) and weight_storage.narrow_weights(layer_paths(model)):
        trainer.rejoin(model)
