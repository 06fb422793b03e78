"""Describes the machine as PyTorch sees it."""

from typing import final

import torch

from kerasmp._keras.variables import scoped_value
from kerasmp.backend.interfaces.devices import Accelerator, Devices
from kerasmp.backend.interfaces.ops import Variable
from kerasmp.backend.torch import private


@final
class TorchDevices(Devices):
    name = "torch"
    version = str(torch.__version__)
    memory_errors = MemoryError, torch.OutOfMemoryError

    def is_on_cpu(self, variable: Variable) -> bool:
        return scoped_value(variable).is_cpu

    def accelerators(self) -> list[Accelerator]:
        device = private.current_device()
        if device.type != "cuda":
            name = "Apple's GPU" if device.type == "mps" else str(device)
            return [] if device.type == "cpu" else [Accelerator(name)]
        gpu = torch.cuda.get_device_properties(device)
        # ROCm reports numbers in the place of the compute capability that are not CUDA's.
        return [Accelerator(gpu.name, False, None if torch.version.hip else (gpu.major, gpu.minor))]

    def accelerator_peak_bytes(self) -> int | None:
        device = private.current_device()
        return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None

    def accelerator_bytes(self) -> int | None:
        device = private.current_device()
        return (
            torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
        )

    def reset_accelerator_peak(self) -> bool:
        device = private.current_device()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        return device.type == "cuda"


DEVICES = TorchDevices()
