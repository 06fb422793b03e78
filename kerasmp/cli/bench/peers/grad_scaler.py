"""PyTorch's own best step: `GradScaler`, `clip_grad_norm_` and fused Adam.

As a script it answers pickled requests on its standard streams. It imports nothing of kerasmp or
Keras, which would bring TensorFlow into its process.
"""

import contextlib
import os
import pickle
import sys
import time

import numpy as np
import torch


class GradScalerStep:
    """Trains weights that start at 0, on the same scaled gradients at every step."""

    def __init__(self, grads: list[np.ndarray], scale: float, device: str) -> None:
        self._held = [torch.from_numpy(grad).to(device) for grad in grads]
        self._weights = [torch.nn.Parameter(torch.zeros_like(grad)) for grad in self._held]
        self._adam = torch.optim.Adam(self._weights, 1e-3, fused=True)
        self._scaler = torch.amp.GradScaler(device, init_scale=scale)
        self._loss = torch.ones((), device=device)
        self._steps = 0

    def step(self) -> float:
        """Returns the seconds that it took, without refilling the gradients that it overwrites."""
        self._steps += 1
        # Keras adds epsilon before the bias correction, and PyTorch after it.
        self._adam.param_groups[0]["eps"] = 1e-7 / (1 - 0.999**self._steps) ** 0.5
        for weight, grad in zip(self._weights, self._held, strict=True):
            weight.grad = grad.clone() if weight.grad is None else weight.grad.copy_(grad)
        wait(self._loss)
        start = time.perf_counter()
        self._scaler.scale(self._loss)
        self._scaler.unscale_(self._adam)
        torch.nn.utils.clip_grad_norm_(self._weights, 1.0, foreach=True)
        self._scaler.step(self._adam)
        self._scaler.update()
        wait(self._loss)
        return time.perf_counter() - start

    def ends(self) -> np.ndarray:
        return torch.cat([self._weights[i].detach().ravel() for i in (0, -1)]).cpu().numpy()


def wait(tensor: torch.Tensor) -> None:
    """Returns once the tensor's device has done all its work."""
    if not tensor.is_cpu:
        torch.accelerator.synchronize()


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not get among the answers.
    peer = None
    with contextlib.suppress(EOFError):
        while True:
            name, *arguments = pickle.load(sys.stdin.buffer)
            if name == "start" and (arguments[-1] == "cpu" or torch.cuda.is_available()):
                peer = GradScalerStep(*arguments)
            pickle.dump(peer is not None if name == "start" else getattr(peer, name)(), answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
