"""The interface, in PyTorch."""

import math
from collections.abc import Callable, Sequence
from typing import Any, final

import keras
import torch
from torch import distributed

from kerasmp._internal import formats, keras_private, validation
from kerasmp.backend import interface
from kerasmp.backend.interface import F, Gradient, T, Tensor, Variable
from kerasmp.backend.replicas import Replicas
from kerasmp.backend.slicing import Sweep
from kerasmp.backend.torch import kernels, lookups, private, sweep


@final
class ProcessGroup(Replicas):
    """One process, or all those of `torch.distributed`.

    `DistributedDataParallel` has averaged the gradients by the time of the step. The loss is each
    process's own, and the scales would drift apart if each judged by that.
    """

    @property
    def is_chief(self) -> bool:
        return _world_size() == 1 or distributed.get_rank() == 0

    @property
    def is_one_process(self) -> bool:
        return _world_size() == 1

    def mean_over_processes(self, value: Any) -> Any:
        if (size := _world_size()) > 1:
            value = value / size
            distributed.all_reduce(value)
        return value


@final
class TorchBackend(interface.Backend):
    name = "torch"
    version = str(torch.__version__)
    is_eager = True

    @property
    def fused_below(self) -> float:  # type: ignore[override]
        # Before 2.13, Apple's fused kernels ignore `found_inf`, and would apply an overflowed step.
        return (
            0 if private.current_device().type == "mps" and torch.__version__ < "2.13" else math.inf
        )

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return torch.where(condition, a, b)

    def clip(self, x: Tensor, low: float, high: float) -> Tensor:
        return x.clamp(low, high)

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        return x.view(getattr(torch, dtype))

    def vector(self, values: Sequence[Any]) -> Tensor:
        device = next((v.device for v in values if torch.is_tensor(v)), private.current_device())
        # Unlike `torch.tensor`, `full` does not wait for the device.
        tensors = [v if torch.is_tensor(v) else torch.full((), v, device=device) for v in values]
        return torch.cat([tensor.reshape(-1).float() for tensor in tensors]).detach()

    def norms(self, tensors: Sequence[Tensor], factor: float = 1.0) -> Tensor:
        return kernels.norms(tensors, factor)

    def as_gradient(self, value: Any) -> Gradient:
        if type(value) is not torch.Tensor:
            value = keras.ops.convert_to_tensor(value)
        # Keras's rules take no sparse tensor here.
        return value if value.layout is torch.strided else value.to_dense()

    def sum_lookups_in_float32(self, loss: Tensor) -> None:
        lookups.sum_in_float32(loss)

    def state_in(self, module: Any) -> list[Variable]:
        return list(module.buffers()) if isinstance(module, torch.nn.Module) else []

    def prepare(self, variables: Sequence[Variable]) -> None:
        tensors = zip(variables, keras_private.scoped_values(variables), strict=True)
        if sharded := [variable.path for variable, t in tensors if hasattr(t, "placements")]:
            raise NotImplementedError(
                "On PyTorch, kerasmp needs each weight whole on one device, for the fused kernels. "
                f"Received sharded ones: {validation.listed(sharded)}. Use `DataParallel`, or "
                "`ModelParallel` on the JAX backend."
            )
        for tensor in keras_private.scoped_values(variables):
            # The kernels walk through a weight's memory and its slots' side by side.
            tensor.data = tensor.data.contiguous()

    def read(self, variable: Variable, rows: Tensor | None = None) -> Tensor:
        value = _tensor(variable).detach()
        return value if rows is None else value[rows]

    def snapshot(self, variable: Variable) -> Tensor:
        return self.read(variable).clone()

    def write(self, variable: Variable, value: Tensor, rows: Tensor | None = None) -> None:
        if rows is None:
            self.read(variable).copy_(value)
        else:
            self.read(variable).index_put_((rows,), value)  # Apple's `index_copy_` is from 2.8 on.

    def add(self, variable: Variable, value: Tensor, rows: Tensor | None = None) -> None:
        if rows is None:
            self.read(variable).add_(value)
        else:
            self.read(variable).index_add_(0, rows, value)

    def retype(self, variable: keras.Variable, value: Tensor) -> Callable[[], None]:
        # Modules and PyTorch's own optimizers hold the parameter, so it stays.
        parameter = keras_private.storage(variable)
        before = parameter.data, parameter.grad
        parameter.grad, parameter.data = None, value.detach()
        undo = keras_private.replace_storage(variable, parameter, formats.dtype_name(value.dtype))

        def take_back() -> None:
            undo()
            parameter.grad = None
            parameter.data, parameter.grad = before

        return take_back

    def as_written(self, function: F) -> F:
        # The kernels are fused already, and `torch.compile` cannot follow the Python around them.
        return torch.compiler.disable(function)

    def is_on_cpu(self, variable: Variable) -> bool:
        return _tensor(variable).is_cpu

    def branch(self, condition: Tensor, function: Callable[[], T], otherwise: T) -> T:
        return function() if condition else otherwise

    def fused_update(self, update: interface.FusedUpdate) -> None:
        kernels.update(update)

    def sweep(self, work: Sweep) -> Tensor:
        return sweep.run(work, list(map(self.read, work.variables)))

    def step_runner(
        self, run: interface.RunStep, jit_compile: bool | str, settings: Callable[[], Any]
    ) -> interface.RunStep:
        return torch.no_grad()(run)

    def as_state(self, value: Any) -> Tensor:
        tensor = keras.ops.convert_to_tensor(value, formats.dtype_name(value.dtype))
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    def replicas_of(self, optimizer: keras.optimizers.Optimizer) -> Replicas:
        return ProcessGroup()

    def wrap_train_step(self, model: keras.Model, step: F, wrapper: interface.StepWrapper) -> Any:
        # Only the wrapper stays out of `torch.compile`: the step inside it is compiled as it was.
        compiled = torch.compile(step) if model.jit_compile and not model.run_eagerly else step
        return super().wrap_train_step(model, compiled, wrapper)

    def accelerators(self) -> list[interface.Accelerator]:
        device = private.current_device()
        if device.type != "cuda":
            return (
                []
                if device.type == "cpu"
                else [interface.Accelerator("Apple's GPU" if device.type == "mps" else str(device))]
            )
        gpu = torch.cuda.get_device_properties(device)
        # ROCm answers with numbers that are not CUDA's.
        return [
            interface.Accelerator(
                gpu.name, False, None if torch.version.hip else (gpu.major, gpu.minor)
            )
        ]

    def accelerator_peak_bytes(self) -> int | None:
        device = private.current_device()
        return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None

    def reset_accelerator_peak(self) -> bool:
        if (device := private.current_device()).type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        return device.type == "cuda"


def _tensor(variable: Variable | torch.Tensor) -> torch.Tensor:
    """A module's buffer serves as a variable too."""
    is_buffer = isinstance(variable, torch.Tensor)
    return variable if is_buffer else keras_private.scoped_value(variable)


def _world_size() -> int:
    is_running = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if is_running else 1


BACKEND = TorchBackend()
