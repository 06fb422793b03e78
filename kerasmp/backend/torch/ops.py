"""Implements `Ops` for PyTorch."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, final

import keras
import torch

from kerasmp._internal import formats
from kerasmp._keras.variables import replace_storage, scoped_value, storage_of
from kerasmp.backend.interfaces.ops import FusedUpdate, Gradient, Ops, T, Tensor, Variable
from kerasmp.backend.slicing import Sweep
from kerasmp.backend.torch import kernels, private, programs, sweep


@final
class TorchOps(Ops):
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

    # The compiler has no vector code for int16. So when they are compiled, these two methods go by
    # way of float32, whose exponent bias is larger by 112. Below 2**-14, a float16's bits are its
    # value in units of 2**-24.
    def bits_of_half(self, x: Tensor) -> Tensor:
        if not programs.is_recorded(x):
            return super().bits_of_half(x)
        wide = x.float().view(torch.int32)
        size = wide & (2**31 - 1)
        small = (x.float().abs().clamp(max=2.0**-14) * 2.0**24).int()
        return torch.maximum((size >> 13) - (112 << 10), small) + ((wide >> 31) << 15)

    def as_half(self, bits: Tensor) -> Tensor:
        if not programs.is_recorded(bits):
            return super().as_half(bits)
        size = bits & 0x7FFF
        small = (size.float() * 2.0**-24).view(torch.int32)
        wide = torch.where(size < 1024, small, (size << 13) + (112 << 23))
        return (wide | (bits & -(2**31))).view(torch.float32).half()

    def vector(self, values: Sequence[Any]) -> Tensor:
        device = next((v.device for v in values if torch.is_tensor(v)), None)
        device = device or private.current_device()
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

    def state_in(self, module: Any) -> list[Variable]:
        return list(module.buffers()) if isinstance(module, torch.nn.Module) else []

    def read(self, variable: Variable, rows: Tensor | None = None) -> Tensor:
        value = _tensor(variable).detach()
        return value if rows is None else value[rows]

    def snapshot(self, variable: Variable) -> Tensor:
        return self.read(variable).clone()

    def write(self, variable: Variable, value: Tensor, rows: Tensor | None = None) -> None:
        if rows is None:
            self.read(variable).copy_(value)
        else:
            # `index_copy_` would do too, but Apple's GPUs only have it from PyTorch 2.8 on.
            self.read(variable).index_put_((rows,), value)

    def add(self, variable: Variable, value: Tensor, rows: Tensor | None = None) -> None:
        if rows is None:
            self.read(variable).add_(value)
        else:
            self.read(variable).index_add_(0, rows, value)

    def retype(self, variable: keras.Variable, value: Tensor) -> Callable[[], None]:
        # The parameter object must stay the same, since modules and PyTorch's own optimizers hold
        # it.
        parameter = storage_of(variable)
        before = parameter.data, parameter.grad
        private.set_data(parameter, value.detach(), None)
        undo = replace_storage(variable, parameter, formats.dtype_name(value.dtype))

        def take_back() -> None:
            undo()
            private.set_data(parameter, *before)

        return take_back

    def branch(self, condition: Tensor, function: Callable[[], T], otherwise: T) -> T:
        return function() if condition else otherwise

    def fused_update(self, update: FusedUpdate) -> None:
        kernels.update(update)

    def sweep(self, work: Sweep) -> Tensor:
        return sweep.run(work, list(map(self.read, work.variables)))

    @contextlib.contextmanager
    def updating(self) -> Iterator[Callable[[Sweep], Any]]:
        with torch.no_grad(), sweep.together() as update:
            yield update


def _tensor(variable: Variable | torch.Tensor) -> torch.Tensor:
    """Returns the tensor behind a Keras variable. A module's buffer is returned as it is."""
    is_buffer = isinstance(variable, torch.Tensor)
    return variable if is_buffer else scoped_value(variable)


OPS = TorchOps()
