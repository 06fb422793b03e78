"""Runs `pure_torch` in a process of its own.

PyTorch's optimizers import triton, which crashes beside some versions of TensorFlow. The peer times
itself in that process, so the time in the pipe does not count.
"""

import contextlib
import importlib.util
import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any, final

from kerasmp.backend import devices
from kerasmp.cli.bench.timing import Contender


@final
class TorchPeer:
    """An object of `pure_torch` in another process, which ends when `stack` closes."""

    def __init__(self, stack: contextlib.ExitStack, environment: dict[str, str]) -> None:
        command = [sys.executable, str(Path(__file__).with_name("pure_torch.py"))]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started = subprocess.Popen(command, env=os.environ | environment, **pipes)
        self.process: Any = stack.enter_context(started)

    def ask(self, *request: Any) -> Any:
        try:
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError):
            raise OSError(f"PyTorch's process ended with status {self.process.wait()}.") from None

    def contender(self, *, same_weights: bool) -> Contender:
        weights = (lambda: self.ask("ends")) if same_weights else None
        return Contender(lambda: self.ask("step"), weights, times_itself=True)


def start(
    stack: contextlib.ExitStack, package: str, kind: str, *arguments: Any, **environment: str
) -> TorchPeer | None:
    """Starts a peer.

    Returns None if its package is missing, or cannot use the device that Keras uses.
    """
    if not all(map(importlib.util.find_spec, ("torch", package))):
        return None
    peer = TorchPeer(stack, environment)
    device = "cuda" if devices.accelerators() else "cpu"
    return peer if peer.ask("start", kind, *arguments, device) else None
