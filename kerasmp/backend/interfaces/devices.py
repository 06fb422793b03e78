"""Declares what a framework tells about the machine, for the policy "auto" and for memory."""

import abc
from typing import Any, NamedTuple

import keras

from kerasmp.backend.interfaces.ops import Variable


class Accelerator(NamedTuple):
    """Describes a GPU or a TPU. `capability` is CUDA's compute capability, if there is one."""

    name: str
    is_tpu: bool = False
    capability: tuple[int, int] | None = None


class Devices(abc.ABC):
    """Describes the devices. `kerasmp.backend.devices` is the instance for the chosen framework."""

    name: str
    version: str
    memory_errors: tuple[type[Exception], ...] = (MemoryError,)

    @abc.abstractmethod
    def is_on_cpu(self, variable: Variable) -> bool: ...

    @abc.abstractmethod
    def accelerators(self) -> list[Accelerator]:
        """Returns the GPUs or TPUs that training would use.

        Inside `keras.device("cpu")`, there are none.
        """

    @abc.abstractmethod
    def accelerator_peak_bytes(self) -> int | None:
        """Returns the peak of memory on the first accelerator, or None if it is not counted."""

    @abc.abstractmethod
    def accelerator_bytes(self) -> int | None:
        """Returns the memory that the framework may use on the first accelerator, or None."""

    def add_to_message(self, error: Exception, text: str) -> None:
        error.args = (f"{error}{text}",)

    def reset_accelerator_peak(self) -> bool:
        """Restarts the count of the peak, and says whether the framework can do that."""
        return False

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, self.memory_errors)

    def planned_step_bytes(self, model: keras.Model, batch: Any) -> int | None:
        """Returns the compiler's estimate of a step's memory, for when no peak can be reset."""
        return None
