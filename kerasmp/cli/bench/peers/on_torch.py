"""The benchmark on PyTorch, with its own `GradScaler` as the peer."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, final

import keras
import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from kerasmp._keras.calls import Surroundings
from kerasmp._keras.interception import Stage, intercept
from kerasmp.cli.bench.fit_models import Size
from kerasmp.cli.bench.peers import plain_models, pure_torch
from kerasmp.cli.bench.timing import Contender
from kerasmp.cli.bench.work import SCALE, Framework, Work, ends


@final
class PyTorch(Framework):
    peer = "GradScaler"
    small_tensors = 600
    has_checkpoint = True
    has_plain_models = True
    emulates_slowly = True
    activations_are = "kept for the backward pass, with the weights' 16-bit copies"
    # Keras refuses more before 3.16, and on PyTorch it gains nothing from more.
    steps_per_execution = 1
    targets: ClassVar = {
        "step": {"stock": 0.10, "GradScaler": 0.70},
        "many": {"stock": 0.15, "GradScaler": 0.90},
        "distilbert": {"stock": 0.5},
        "fits": {
            "a transformer": 0.80,
            "ResNet50": 0.50,
            "MobileNetV2": 0.45,
            "a U-Net": 0.55,
            "an LSTM": 0.50,
        },
        "8bit": {"peer": 0.5},
    }

    def optimizer_step(
        self, optimizer: Any, weights: list[Any], grads: list[np.ndarray], rows: Any, xla: bool
    ) -> Contender:
        held = list(map(keras.ops.convert_to_tensor, grads))
        loss = keras.ops.ones(())

        @torch.no_grad()
        def step() -> None:
            optimizer.scale_loss(loss)
            optimizer.apply(held, weights)
            pure_torch.wait(loss)

        return Contender(step, weights=lambda: ends(weights))

    def checkpoint(self, blocks: Sequence[keras.Layer]) -> None:
        for block in blocks:
            intercept(block, "call", Stage.RECOMPUTE, _checkpointed)

    def plain_model(self, name: str, size: Size) -> Any:
        model: Any = plain_models.MODELS[name](size.width, size.blocks)
        return model.to(keras.ops.ones(()).device, memory_format=torch.channels_last)

    def plain_step(self, model: Any, x: Any, y: Any, dtype: str) -> Callable[[], Any]:
        x, y = map(keras.ops.convert_to_tensor, (x, y))
        x = x.movedim(-1, 1) if x.ndim == 4 else x
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        scaler = torch.amp.GradScaler(x.device.type, enabled=dtype == "float16")

        def step() -> torch.Tensor:
            optimizer.zero_grad()
            with torch.autocast(x.device.type, getattr(torch, dtype)):
                loss = torch.nn.functional.cross_entropy(model(x).float(), y.long())
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            return loss.detach()

        return step

    def with_bearable_products(self) -> contextlib.AbstractContextManager[Any]:
        return _PRODUCTS.in_float32()

    def start_without_products(self) -> Callable[[], float]:
        start = time.perf_counter() - _PRODUCTS.seconds
        return lambda: time.perf_counter() - _PRODUCTS.seconds - start

    def activation_bytes(self, model: Any, step: Callable[[], Any], x: Any, y: Any) -> int:
        weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
        kept = {}

        def keep(tensor: torch.Tensor) -> torch.Tensor:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        def take(tensor: torch.Tensor) -> torch.Tensor:
            sizes.append(sum(s.nbytes() for place, s in kept.items() if place not in weights))
            return tensor

        sizes: list[int] = []
        with torch.autograd.graph.saved_tensors_hooks(keep, take):
            step()
        # The backward pass may keep tensors too, so this is the size at its start.
        return sizes[0]

    def peer_step(self, work: Work, stack: contextlib.ExitStack) -> Contender:
        peer = pure_torch.GradScalerStep(work.times(SCALE), SCALE, keras.ops.ones(()).device.type)
        return Contender(peer.step, weights=peer.ends, times_itself=True)


@final
class _Products:
    """Stands in for a CPU's 16-bit products, which take a hundred times as long as float32 ones.

    Attributes:
        seconds: The time that has gone into the stand-ins.
    """

    _OPS = "mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward"

    def __init__(self) -> None:
        self.seconds = 0.0

    @contextlib.contextmanager
    def in_float32(self) -> Iterator[None]:
        # The kernels stay registered only as long as this object lives.
        library = torch.library.Library("aten", "IMPL")
        for name in self._OPS:
            own = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, functools.partial(self._run, own), "CPU", with_keyset=True)
        yield

    def _run(self, own: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        dtype = args[0].dtype
        if dtype is torch.float32:
            return own.call_boxed(keys, *args, **kwargs)
        wide = [arg.float() if torch.is_tensor(arg) else arg for arg in args]
        results = own.call_boxed(keys, *wide, **kwargs)
        if torch.is_tensor(results):
            results = results.to(dtype)
        else:
            results = tuple(None if each is None else each.to(dtype) for each in results)
        self.seconds += time.perf_counter() - start
        return results


_PRODUCTS = _Products()


def _checkpointed(proceed: Any, block: Any, x: Any) -> Any:
    """Runs a block under PyTorch's own checkpoint.

    The surroundings are entered again, because Keras's `training` flag is gone by the second run.
    """
    surroundings = Surroundings()

    def run(x: Any) -> Any:
        with surroundings.entered():
            return proceed(block, x)

    return checkpoint(run, x, use_reentrant=False)


FRAMEWORK = PyTorch()
