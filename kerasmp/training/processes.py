"""The processes of one `fit`, as far as they must come to one decision on the host.

They exchange values on the framework's own collectives, so all must ask at the same points. One
that fails on the way says so in place of its next value, and no other waits for it in vain.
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
    """Another process has raised, inside a block that all were to finish."""


@final
class Processes:
    """With a single process, no method does anything but hand its argument on."""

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
        """Each one's value, in their order.

        Raises:
            FailedElsewhereError: If one has left a `together` with an error instead.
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
        """If the block raises in one process, it raises in all. Before any collective of the
        framework's own, such as a step's, it must `gather` or `meet`."""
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
        """Inside `together`, before a step."""
        if not self.is_one:
            self.gather(None)
            rejoin(self._model)

    def alone(self) -> contextlib.AbstractContextManager[Any]:
        """Inside, this process can run the model without the others, but not change it."""
        if self.is_one:
            return contextlib.nullcontext()
        found = Inventory(self._model)
        of_optimizers = [v for each in found.optimizers for v in getattr(each, "variables", ())]
        return self._replicas.alone([*found.variables, *of_optimizers])


def rejoin(model: keras.Model) -> None:
    """On all processes, after the model was examined, which may have widened its weights."""
    if trainer.joins_by_dtype(model) and weight_storage.narrow_weights(layer_paths(model)):
        trainer.rejoin(model)
