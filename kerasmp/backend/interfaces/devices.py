"""What a framework knows of the machine. The policy "auto" and all measuring of memory use this."""

import abc
from typing import Any, NamedTuple

import keras

from kerasmp.backend.interfaces.ops import Variable


class Accelerator(NamedTuple):
    """A GPU or a TPU, as far as the choice of a policy needs it."""

    name: str
    is_tpu: bool = False
    capability: tuple[int, int] | None = None  # CUDA's.


class Devices(abc.ABC):
    """`kerasmp.backend.devices` is the one of the framework in use."""

    name: str
    version: str
    memory_errors: tuple[type[Exception], ...] = (MemoryError,)

    @abc.abstractmethod
    def is_on_cpu(self, variable: Variable) -> bool: ...

    @abc.abstractmethod
    def accelerators(self) -> list[Accelerator]:
        """The GPUs or TPUs that training would use here: none inside `keras.device("cpu")`."""

    @abc.abstractmethod
    def accelerator_peak_bytes(self) -> int | None:
        """The most that has been allocated on the first of `accelerators`, if it keeps count."""

    @abc.abstractmethod
    def accelerator_bytes(self) -> int | None:
        """What the framework may allocate on the first of `accelerators`, if it has its own."""

    def add_to_message(self, error: Exception, text: str) -> None:
        error.args = (f"{error}{text}",)

    def reset_accelerator_peak(self) -> bool:
        """False where that cannot be done."""
        return False

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, self.memory_errors)

    def planned_step_bytes(self, model: keras.Model, batch: Any) -> int | None:
        """What the compiler allocates for a training step, where no peak can be reset."""
        return None
