"""Looks inside a model while PyTorch runs it, at the level of its dispatcher."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, final

import keras
import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from kerasmp._internal import formats
from kerasmp._keras.data import as_sparse
from kerasmp._keras.variables import storage_of
from kerasmp.backend.interfaces import inspection
from kerasmp.backend.interfaces.inspection import Context, OpWatcher
from kerasmp.backend.torch import liveness, private
from kerasmp.backend.torch.generators import GlobalGenerators, own_draws

_NAMES = inspection.by_own_name(
    {
        "MatMul": "mm bmm addmm baddbmm mv dot",
        "Conv2D": "convolution",
        "Cast": "to_copy",
        "AddV2": "add",
        "Sub": "rsub",
        "RealDiv": "div",
        "Max": "amax",
        "Softmax": "safe_softmax",
        "Identity": "clone detach alias lift_fresh copy",
        "Reshape": "view unsafe_view",
        "ExpandDims": "unsqueeze",
        "BroadcastTo": "expand",
        "Transpose": "t permute",
        "ConcatV2": "cat",
        "Pack": "stack",
        "Unpack": "unbind",
        "Split": "split_with_sizes",
        "StridedSlice": "slice select",
        "ResizeBilinear": "upsample_bilinear2d",
        "ResizeNearestNeighbor": "upsample_nearest2d upsample_nearest_exact2d",
        "SelectV2": "where",
    }
)
# An op with one of these in its name is a fused kernel. Only its first output is a result, and the
# rest is workspace.
_FUSED = ("_norm", "attention", "rnn", "lstm", "gru")
_COPIED_BELOW = 2**16
_SAMPLERS = ("rand", "randn", "rand_like", "randn_like", "uniform", "normal", "bernoulli")


@final
class TorchInspector(inspection.Inspector):
    def __init__(self) -> None:
        self._ids = WeakIdKeyDictionary()
        self._numbers = itertools.count()

    def is_dense(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.layout is torch.strided

    def has_values(self, tensor: Any) -> bool:
        return private.has_storage(tensor)

    def as_tensor(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):  # Keras has no sparse inputs on PyTorch.
            value = np.array(as_sparse(value, "dense"))
        is_double = formats.dtype_name(value.dtype) == "float64"
        return keras.ops.convert_to_tensor(value, "float32" if is_double else None)

    def as_numpy(self, tensor: Any) -> np.ndarray:
        with private.unwatched():
            tensor = tensor.detach().cpu()
            if tensor.dtype is torch.bfloat16:
                return tensor.view(torch.int16).numpy().view("bfloat16")
            return tensor.numpy()

    def is_on_cpu(self, tensor: Any) -> bool:
        return tensor.is_cpu

    def reduced(self, tensor: Any, function: Callable[[Any], Any]) -> np.ndarray:
        with private.unwatched():
            return self.as_numpy(function(tensor.detach()))

    def tensor_id(self, tensor: Any) -> int:
        number = self._ids.get(tensor)
        if number is None:
            number = next(self._numbers)
            self._ids[tensor] = number
        return number

    def identity(self, tensor: Any) -> Any:
        return tensor.clone()

    def with_gradient_hook(self, tensor: Any, hook: Callable[[Any], None]) -> Any:
        if tensor.requires_grad:
            tensor = tensor.view_as(tensor)
            tensor.register_hook(lambda grad: None if grad is None else hook(grad))
        return tensor

    def watching_ops(self, watch: OpWatcher) -> Context:
        def run(op: Any, args: Any, kwargs: Any) -> Any:
            result = op(*args, **kwargs)
            name, results = _describe(op)
            inputs = [a for arg in args for a in (arg if isinstance(arg, list) else [arg])]
            outputs = result if isinstance(result, list | tuple) else [result]
            is_square = name == "Pow" and isinstance(args[1], int | float) and args[1] == 2
            count = _multiplications(name, args, inputs, outputs)
            watch("Square" if is_square else name, inputs, outputs[:results], count)
            return result

        return private.Dispatching(run)

    def op_by_op(self) -> Context:
        return private.without_compiling()

    @contextlib.contextmanager
    def keeping(self, variables: Sequence[Any]) -> Iterator[None]:
        tensors = list(map(storage_of, variables))
        before = [(tensor.data, tensor.grad) for tensor in tensors]
        # A large variable is only copied when an op is about to write it. The op of
        # `BatchNormalization` does not declare its writes, but its statistics are small.
        waiting = {_address(m): m for m, _ in before if m.numel() >= _COPIED_BELOW}
        copies = [(m, m.clone()) for m, _ in before if _address(m) not in waiting]

        def run(op: Any, args: Any, kwargs: Any) -> Any:
            for tensor in private.written_by(op, args, kwargs):
                memory = waiting.pop(_address(tensor), None)
                if memory is not None:
                    copies.append((memory, memory.clone()))
            return op(*args, **kwargs)

        for tensor in tensors:
            private.set_data(tensor, tensor.data, None)
        try:
            with private.Dispatching(run) if waiting else contextlib.nullcontext():
                yield
        finally:
            for memory, value in copies:
                memory.copy_(value)
            for tensor, (memory, grad) in zip(tensors, before, strict=True):
                private.set_data(tensor, memory, grad)

    @contextlib.contextmanager
    def drawing(self, seed: int) -> Iterator[None]:
        with (
            own_draws(seed) as draw,
            private.Dispatching(functools.partial(_draw_in_float32, draw)),
        ):
            yield

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        generators = GlobalGenerators()
        before = generators.get()
        try:
            generators.seed(seed)
            yield
        finally:
            generators.set(before)

    def exact_float32(self) -> Context:
        return private.without_tf32()

    def trace(self, function: Callable[[Any], None], inputs: Any) -> None:
        function(inspection.zeros(inputs))

    def peak_bytes(
        self, function: Callable[[Any], Any], data: Any, variables: Sequence[Any]
    ) -> int:
        with self.op_by_op():
            return liveness.peak_bytes(function, data, variables)

    def compiled(
        self, function: Callable[[Any], Any], variables: Sequence[Any], *, is_brief: bool = False
    ) -> Callable[[Any], Any]:
        def run(data: Any) -> Any:
            # The compiled function's writes will not be seen. So this writes each variable once,
            # which has `keeping` make its copies.
            for variable in variables:
                storage_of(variable).data.copy_(storage_of(variable).data)
            # Under a dispatch mode, nothing would be compiled.
            with private.without_modes():
                return torch.compile(function)(data)

        return run

    def train_step(self, model: keras.Model, data: Any) -> Any:
        with private.without_ddp(model), torch.enable_grad():
            return model.train_step(data)

    def native_gradients(self, optimizer: Any) -> Callable[[], list[tuple[Any, Any]]] | None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            return None
        return lambda: [(p.grad, p) for group in optimizer.param_groups for p in group["params"]]


def _multiplications(name: str, args: Any, inputs: list[Any], outputs: Sequence[Any]) -> int:
    if name == "MatMul":  # The two factors come last, after any addend.
        return outputs[0].numel() * args[-2].shape[-1]
    if name == "Conv2D":
        is_transposed = args[6]
        return (args[0] if is_transposed else outputs[0]).numel() * args[1].shape[1:].numel()
    if "Backward" in name:
        return 0
    if name.startswith("ScaledDotProduct"):
        return 2 * args[0].numel() * args[1].shape[-2]
    # The two weight matrices follow the input.
    if name in ("MkldnnRnnLayer", "CudnnRnn"):
        return args[0].shape[:-1].numel() * (inputs[1].numel() + inputs[2].numel())
    return 0


def _address(tensor: torch.Tensor) -> int:
    """Returns the address of a tensor's memory, which is the same for all its views."""
    has_memory = tensor.layout is torch.strided and private.has_storage(tensor)
    return tensor.untyped_storage().data_ptr() if has_memory else 0


@functools.cache
def _own_name(op: Any) -> str:
    return op.overloadpacket.__name__.strip("_")


@functools.cache
def _describe(op: Any) -> tuple[str, int | None]:
    """Returns an op's name, and how many of its outputs are results, with None for all."""
    name = _own_name(op)
    results = None
    if "empty" in name:
        results = 0
    elif any(part in name for part in _FUSED) and "backward" not in name:
        results = 1
    return inspection.op_name(name, _NAMES), results


@functools.cache
def _is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def _draw_in_float32(draw: Callable[..., Any], op: Any, args: Any, kwargs: Any) -> Any:
    if not _is_random(op):
        return op(*args, **kwargs)
    first = args[0] if isinstance(args[0], torch.Tensor) else None
    dtype = kwargs.get("dtype") or getattr(first, "dtype", None)
    if not (formats.is_16_bit(dtype) and _own_name(op) in (*_SAMPLERS, "native_dropout")):
        return draw(op, args, kwargs)
    wide = [formats.to_float32(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
    if "dtype" in kwargs:
        kwargs = kwargs | {"dtype": torch.float32}
    drawn = draw(op, wide, kwargs)
    if isinstance(drawn, tuple):
        return drawn[0].to(dtype), *drawn[1:]
    return args[0].copy_(drawn) if op.overloadpacket.__name__.endswith("_") else drawn.to(dtype)


INSPECTOR = TorchInspector()
