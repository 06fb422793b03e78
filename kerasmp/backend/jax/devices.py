"""Describes the machine as JAX sees it."""

from typing import Any, final

import jax
import keras

from kerasmp.backend.interfaces.devices import Accelerator, Devices
from kerasmp.backend.interfaces.ops import Variable
from kerasmp.backend.jax import private


@final
class JaxDevices(Devices):
    name = "jax"
    version = jax.__version__

    def is_on_cpu(self, variable: Variable) -> bool:
        return current_device().platform == "cpu"

    def accelerators(self) -> list[Accelerator]:
        if current_device().platform == "cpu":
            return []
        return [_accelerator(d) for d in jax.local_devices() if d.platform != "cpu"]

    def accelerator_peak_bytes(self) -> int | None:
        return (current_device().memory_stats() or {}).get("peak_bytes_in_use")

    def accelerator_bytes(self) -> int | None:
        return (current_device().memory_stats() or {}).get("bytes_limit")

    def is_out_of_memory(self, error: Exception) -> bool:
        # Only the message shows this. A jitted call that has run before raises a `ValueError` for
        # it.
        is_of_runtime = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
        is_exhausted = is_of_runtime and str(error).startswith("RESOURCE_EXHAUSTED:")
        return is_exhausted or super().is_out_of_memory(error)

    def planned_step_bytes(self, model: keras.Model, batch: Any) -> int | None:
        state = tuple([v.value for v in group] for group in private.state_variables(model))
        step = jax.jit(lambda *args: model.train_step(*args), donate_argnums=0, keep_unused=True)
        held = step.lower(state, batch).compile().memory_analysis()
        new = held.output_size_in_bytes - held.alias_size_in_bytes
        return held.argument_size_in_bytes + new + held.temp_size_in_bytes


def current_device() -> Any:
    """Returns the device of the enclosing `keras.device`, or else the first device."""
    chosen = jax.config.jax_default_device
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def _accelerator(device: Any) -> Accelerator:
    # ROCm puts the name of an architecture, such as "gfx90a", in the place of CUDA's "8.0".
    major, dot, minor = str(getattr(device, "compute_capability", "")).partition(".")
    capability = (int(major), int(minor)) if dot else None
    return Accelerator(device.device_kind, device.platform == "tpu", capability)


DEVICES = JaxDevices()
