"""Optimizers that take the same steps on the same gradients, which stay on the device."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasmp.cli.bench.timing import Contender
from kerasmp.graphs import graph_of
from kerasmp.step.optimizer import wrap

SCALE = 2.0**15
Make = Callable[..., keras.optimizers.Optimizer]


class Work:
    """Weights that start at 0, and true gradients large enough to be clipped."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], rows: int | None = None) -> None:
        rng = np.random.default_rng(0)
        self.shapes = shapes
        self.rows = None if rows is None else rng.choice(shapes[0][0], rows, replace=False)
        sizes = shapes if rows is None else [(rows, *shapes[0][1:])]
        self.grads = [rng.standard_normal(size, "float32") for size in sizes]

    def ours(self, make: Make, *, xla: bool = False) -> Contender:
        return self._keras(wrap(make(global_clipnorm=1.0), loss_scale="dynamic"), SCALE, xla)

    def stock(self, make: Make, *, xla: bool = False) -> Contender:
        optimizer = keras.optimizers.LossScaleOptimizer(make(global_clipnorm=1.0))
        return self._keras(optimizer, SCALE, xla)

    def bare(self, make: Make, *, xla: bool = False) -> Contender:
        """It neither scales nor clips, so it is handed the gradients that the others arrive at."""
        norm = np.sqrt(sum(np.square(grad, dtype="float64").sum() for grad in self.grads))
        return self._keras(make(), float(1 / norm), xla)

    def _keras(self, optimizer: keras.optimizers.Optimizer, factor: float, xla: bool) -> Contender:
        weights = [keras.Variable("zeros", shape, "float32") for shape in self.shapes]
        # Captured, since passing hundreds of arguments would hide the step. TensorFlow feeds a
        # captured tensor of this size at run time, so nothing is folded.
        held = [tf.constant(grad * np.float32(factor)) for grad in self.grads]
        loss = tf.Variable(1.0)
        rows = None if self.rows is None else tf.Variable(self.rows)
        optimizer.build(weights)

        def step() -> tf.Tensor:
            scaled_loss = optimizer.scale_loss(loss.value())
            grads = list(held)
            if rows is not None:
                grads = [tf.IndexedSlices(grads[0], rows.value(), tf.constant(self.shapes[0]))]
            optimizer.apply(grads, weights)
            return scaled_loss

        return Contender(
            _lean(step, xla), weights=lambda: _flat(weights[0].numpy(), weights[-1].numpy())
        )

    def torch(self) -> Contender | None:
        """`GradScaler`, `clip_grad_norm_` and fused Adam, if PyTorch is here for this device."""
        if importlib.util.find_spec("torch") is None:
            return None
        import torch

        device = "cuda" if tf.config.list_logical_devices("GPU") else "cpu"
        if device == "cuda" and not torch.cuda.is_available():
            return None
        weights = [torch.nn.Parameter(torch.zeros(s, device=device)) for s in self.shapes]
        held = [torch.from_numpy(grad * np.float32(SCALE)).to(device) for grad in self.grads]
        adam = torch.optim.Adam(weights, 1e-3, fused=True)
        scaler = torch.amp.GradScaler(device, init_scale=SCALE)
        loss, steps = torch.ones((), device=device), 0
        wait = torch.cuda.synchronize if device == "cuda" else lambda: None

        def prepare() -> None:
            nonlocal steps
            steps += 1
            # Keras adds epsilon before the bias correction, and PyTorch after it.
            adam.param_groups[0]["eps"] = 1e-7 / (1 - 0.999**steps) ** 0.5
            for weight, grad in zip(weights, held, strict=True):  # The step overwrites them.
                weight.grad = grad.clone() if weight.grad is None else weight.grad.copy_(grad)
            wait()

        def step() -> None:
            scaler.scale(loss)
            scaler.unscale_(adam)
            torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
            scaler.step(adam)
            scaler.update()
            wait()

        ends = weights[0], weights[-1]
        return Contender(step, prepare, lambda: _flat(*(w.detach().cpu().numpy() for w in ends)))

    def stream(self, *, xla: bool) -> Contender:
        """In-place `a += b` on as much memory as the step's four arrays: it moves six of them."""
        size = sum(grad.size for grad in self.grads)
        arrays = [tf.Variable(tf.ones(size)) for _ in range(4)]

        def step() -> None:
            arrays[0].assign_add(arrays[1], read_value=False)
            arrays[2].assign_add(arrays[3], read_value=False)

        return Contender(_lean(step, xla))


def _lean(step: Callable[[], Any], xla: bool) -> Callable[[], Any]:
    """Traces at the first call, and then skips `tf.function`'s search for the right trace.

    That search takes microseconds for each variable, whichever optimizer is inside.
    """
    traced = functools.cache(graph_of(step, xla=xla).get_concrete_function)
    return lambda: traced()()


def _flat(*arrays: Any) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in arrays])
