"""The benchmark on PyTorch, with its own `GradScaler` as the peer."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, final

import keras
import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from kerasmp._keras.calls import Surroundings
from kerasmp._keras.interception import Stage, intercept
from kerasmp.cli.bench.peers import pure_torch
from kerasmp.cli.bench.timing import Contender
from kerasmp.cli.bench.work import SCALE, Framework, Work, ends


@final
class PyTorch(Framework):
    peer = "GradScaler"
    small_tensors = 600
    has_checkpoint = has_autocast = True
    steps_per_execution = 1  # Keras refuses more before 3.16, and gains nothing by them.
    targets: ClassVar = {
        "step": {"stock": 0.10, "GradScaler": 0.70},
        "many": {"stock": 0.15, "GradScaler": 0.90},
        "distilbert": {"stock": 0.5},
        "8bit": {"peer": 0.5},
    }

    def optimizer_step(
        self, optimizer: Any, weights: list[Any], grads: list[np.ndarray], rows: Any, xla: bool
    ) -> Contender:
        held, loss = list(map(keras.ops.convert_to_tensor, grads)), keras.ops.ones(())

        @torch.no_grad()
        def step() -> None:
            optimizer.scale_loss(loss)
            optimizer.apply(held, weights)
            pure_torch.wait(loss)

        return Contender(step, weights=lambda: ends(weights))

    def checkpoint(self, blocks: Sequence[keras.Layer]) -> None:
        for block in blocks:
            intercept(block, "call", Stage.RECOMPUTE, _checkpointed)

    def autocast_step(self, model: keras.Model, x: Any, y: Any, dtype: str) -> Callable[[], Any]:
        x, y = map(keras.ops.convert_to_tensor, (x, y))
        optimizer = torch.optim.AdamW([w.value for w in model.trainable_weights], 1e-4, fused=True)
        scaler = torch.amp.GradScaler(x.device.type, enabled=dtype == "float16")

        def step() -> torch.Tensor:
            optimizer.zero_grad()
            with torch.autocast(x.device.type, getattr(torch, dtype)):
                loss = torch.nn.functional.nll_loss(model(x, training=True).float().log(), y.long())
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            return loss.detach()

        return step

    def peer_step(self, work: Work, stack: contextlib.ExitStack) -> Contender:
        peer = pure_torch.GradScalerStep(work.times(SCALE), SCALE, keras.ops.ones(()).device.type)
        return Contender(peer.step, weights=peer.ends, times_itself=True)


def _checkpointed(proceed: Any, block: Any, x: Any) -> Any:
    """Keras's `training` flag is gone by the second run."""
    surroundings = Surroundings()

    def run(x: Any) -> Any:
        with surroundings.entered():
            return proceed(block, x)

    return checkpoint(run, x, use_reentrant=False)


FRAMEWORK = PyTorch()
