"""Implements `Training` and `Replicas` for PyTorch."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, final

import keras
import torch
from torch import distributed

from kerasmp._internal import formats, validation
from kerasmp._keras.variables import scoped_values
from kerasmp.backend.interfaces.inspection import Context
from kerasmp.backend.interfaces.ops import Tensor, Variable
from kerasmp.backend.interfaces.training import F, Results, RunStep, Training
from kerasmp.backend.replicas import Replicas
from kerasmp.backend.torch import differentiation, generators, lookups, private


@final
class ProcessGroup(Replicas):
    """Coordinates one process, or all the processes of `torch.distributed`.

    By the time of the step, `DistributedDataParallel` has averaged the gradients. But each process
    has its own loss, and their scales would drift apart if each judged by that.
    """

    @property
    def process_index(self) -> int:
        return distributed.get_rank() if _world_size() > 1 else 0

    @property
    def is_one_process(self) -> bool:
        return _world_size() == 1

    def mean_over_processes(self, value: Any) -> Any:
        size = _world_size()
        if size > 1:
            value = value / size
            distributed.all_reduce(value)
        return value

    def gather(self, value: Any) -> list[Any]:
        found = [None] * _world_size()
        distributed.all_gather_object(found, value)
        return found

    def alone(self, variables: Sequence[Any]) -> Any:
        return private.without_process_group()


@final
class TorchTraining(Training):
    is_eager = True
    recomputed = staticmethod(differentiation.recomputed)
    with_backward = staticmethod(differentiation.with_backward)
    generator_states = staticmethod(generators.states)
    set_generator_states = staticmethod(generators.set_states)
    vjp = staticmethod(differentiation.vjp)

    def may_take_gradients(self) -> bool:
        return torch.is_grad_enabled()

    def outcome_of(self, function: Callable[[], Results]) -> list[Any]:
        with torch.no_grad():
            return [result.float().cpu().numpy() for result in function()[0]]

    def outside_of_trace(self) -> Any:
        return private.without_modes()

    def sum_lookups_in_float32(self, loss: Tensor) -> None:
        lookups.sum_in_float32(loss)

    def prepare(self, variables: Sequence[Variable]) -> None:
        tensors = zip(variables, scoped_values(variables), strict=True)
        sharded = [variable.path for variable, t in tensors if hasattr(t, "placements")]
        if sharded:
            raise NotImplementedError(
                "On PyTorch, kerasmp needs each weight whole on one device, for the fused kernels. "
                f"Received sharded ones: {validation.listed(sharded)}. Use `DataParallel`, or "
                "`ModelParallel` on the JAX backend."
            )
        for tensor in scoped_values(variables):
            # The kernels walk through the memory of a weight and of its slots side by side, so all
            # must be contiguous.
            private.set_data(tensor, tensor.data.contiguous(), tensor.grad)

    def as_written(self, function: F) -> F:
        # The kernels are fused already, and `torch.compile` cannot follow the Python around them.
        return torch.compiler.disable(function)

    def step_runner(
        self, run: RunStep, jit_compile: bool | str, settings: Callable[[], Any]
    ) -> RunStep:
        return torch.no_grad()(run)

    def joins_by_dtype(self, model: keras.Model) -> bool:
        return _world_size() > 1 and private.has_ddp(model)

    def rejoin(self, model: keras.Model) -> None:
        private.renew_ddp(model)

    def release_gradients(self, model: keras.Model) -> None:
        model.zero_grad()

    def as_state(self, value: Any) -> Tensor:
        tensor = keras.ops.convert_to_tensor(value, formats.dtype_name(value.dtype))
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    def replicas_of(self, optimizer: keras.optimizers.Optimizer) -> Replicas:
        return ProcessGroup()

    def _as_compiled(self, step: F, model: keras.Model) -> F:
        # Only the transform is kept out of `torch.compile`. The step inside it is compiled as
        # before.
        is_compiled = model.jit_compile and not model.run_eagerly
        return torch.compile(step) if is_compiled else step

    def float32_sums_and_draws(self) -> Context:
        private.draw_in_float32_within_views()
        return contextlib.nullcontext()  # PyTorch's own kernels sum in float32.


def _world_size() -> int:
    is_running = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if is_running else 1


TRAINING = TorchTraining()
