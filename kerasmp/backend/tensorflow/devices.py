"""Describes the machine as TensorFlow sees it."""

from typing import final

import tensorflow as tf

from kerasmp.backend.interfaces.devices import Accelerator, Devices
from kerasmp.backend.interfaces.ops import Variable
from kerasmp.backend.tensorflow import private, programs


@final
class TensorFlowDevices(Devices):
    name = "tensorflow"
    version = tf.__version__
    memory_errors = MemoryError, tf.errors.ResourceExhaustedError

    def is_on_cpu(self, variable: Variable) -> bool:
        return programs.is_on_cpu(private.local(variable))

    def accelerators(self) -> list[Accelerator]:
        if private.chosen_device().device_type == "CPU":
            return []
        gpus = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
        return [
            Accelerator(gpu.get("device_name", "GPU"), False, gpu.get("compute_capability"))
            for gpu in gpus
        ]

    def accelerator_peak_bytes(self) -> int | None:
        return tf.config.experimental.get_memory_info(_current_gpu())["peak"]

    def accelerator_bytes(self) -> int | None:
        return private.gpu_bytes(private.chosen_device().device_index or 0)

    def add_to_message(self, error: Exception, text: str) -> None:
        if isinstance(error, tf.errors.OpError):
            private.add_to_message(error, text)
        else:
            super().add_to_message(error, text)

    def reset_accelerator_peak(self) -> bool:
        tf.config.experimental.reset_memory_stats(_current_gpu())
        return True


def _current_gpu() -> str:
    return f"GPU:{private.chosen_device().device_index or 0}"


DEVICES = TensorFlowDevices()
