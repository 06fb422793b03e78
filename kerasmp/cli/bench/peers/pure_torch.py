"""The peers that are written for PyTorch alone: its own step, torchao, bitsandbytes and peft.

As a script it answers pickled requests on its standard streams. It imports nothing of kerasmp or
Keras, which would bring TensorFlow into its process.
"""

import contextlib
import importlib
import os
import pickle
import sys
import time
from typing import Any

import numpy as np
import torch


class GradScalerStep:
    """Runs `GradScaler`, `clip_grad_norm_` and fused Adam, on the same gradients at each step."""

    def __init__(self, grads: list[np.ndarray], scale: float, device: str) -> None:
        self._held = [torch.from_numpy(grad).to(device) for grad in grads]
        self._weights = [torch.nn.Parameter(torch.zeros_like(grad)) for grad in self._held]
        self._adam = torch.optim.Adam(self._weights, 1e-3, fused=True)
        self._scaler = torch.amp.GradScaler(device, init_scale=scale)
        self._loss = torch.ones((), device=device)
        self._steps = 0

    def step(self) -> float:
        """Takes a step, and returns its seconds without the time to refill the gradients."""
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


class LowBitStep:
    """Runs `clip_grad_norm_` and a package's 8-bit Adam, on bfloat16 weights and gradients."""

    def __init__(self, package: str, grads: list[np.ndarray], device: str) -> None:
        self._held = [torch.from_numpy(grad).to(device, torch.bfloat16) for grad in grads]
        self._weights = [torch.nn.Parameter(torch.zeros_like(grad)) for grad in self._held]
        self._adam = _adam_in_8_bits(package, self._weights)

    def step(self) -> float:
        """Takes a step, and returns its seconds without the time to refill the gradients."""
        for weight, grad in zip(self._weights, self._held, strict=True):
            weight.grad = grad.clone()
        wait(self._held[0])
        start = time.perf_counter()
        torch.nn.utils.clip_grad_norm_(self._weights, 1.0, foreach=True)
        self._adam.step()
        wait(self._held[0])
        return time.perf_counter() - start


class LowBitTraining:
    """Trains a stack of dense layers with `clip_grad_norm_` and a package's 8-bit Adam."""

    def __init__(self, package: str, layers: int, width: int, batch: int, device: str) -> None:
        options = {"device": device, "dtype": torch.bfloat16}
        pairs = ((torch.nn.Linear(width, width, **options), torch.nn.Tanh()) for _ in range(layers))
        self._model = torch.nn.Sequential(*(layer for pair in pairs for layer in pair))
        self._adam = _adam_in_8_bits(package, list(self._model.parameters()))
        self._x = torch.ones(batch, width, **options)

    def train(self) -> tuple[int, int | None]:
        """Takes some steps, and returns the number of parameters and, on a GPU, the peak memory."""
        for _ in range(3):
            self._adam.zero_grad()
            (self._model(self._x).float() - 1).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
            self._adam.step()
        return _size_and_peak(self._model, self._x)


class PeftTraining:
    """Trains with LoRA through transformers and peft, with gradient checkpointing."""

    def __init__(self, name: str, rank: int, ids: np.ndarray, device: str) -> None:
        import peft
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=rank, fan_in_fan_out=True)
        self._model = peft.get_peft_model(model, lora).to(device).train()
        self._adam = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)
        self._ids = torch.from_numpy(ids).to(device)

    def step(self) -> float:
        """Takes a step, and returns its seconds."""
        start = time.perf_counter()
        self._model(input_ids=self._ids, labels=self._ids, use_cache=False).loss.backward()
        self._adam.step()
        self._adam.zero_grad()
        wait(self._ids)
        return time.perf_counter() - start

    def train(self) -> tuple[int, int | None]:
        """Takes some steps, and returns the number of parameters and, on a GPU, the peak memory."""
        for _ in range(2):
            self.step()
        return _size_and_peak(self._model, self._ids)


def _size_and_peak(model: Any, batch: torch.Tensor) -> tuple[int, int | None]:
    peak = None if batch.is_cpu else torch.cuda.max_memory_allocated()
    return sum(map(torch.numel, model.parameters())), peak


def _adam_in_8_bits(package: str, weights: list[Any]) -> Any:
    options = {"bf16_stochastic_round": True} if package == "torchao" else {}
    return importlib.import_module(f"{package}.optim").Adam8bit(weights, 1e-3, **options)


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
                peer = globals()[arguments[0]](*arguments[1:])
            pickle.dump(peer is not None if name == "start" else getattr(peer, name)(), answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
