"""Chooses how a step is run: op by op, as a graph, or compiled by XLA."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import tensorflow as tf

from kerasmp import _keras, gradients, hardware
from kerasmp.replicas import OneDevice, Replicas
from kerasmp.step.algorithm import Step
from kerasmp.step.ema import parts_of
from kerasmp.step.ledger import Ledger

# XLA saves passes over memory, and costs compile time for each tensor. It pays on few large ones.
_XLA_FROM_MEAN_SIZE = 2**16
_XLA_UP_TO_TENSORS = 256


class Launcher:
    def __init__(
        self,
        step: Step,
        inner: keras.optimizers.Optimizer,
        ledger: Ledger,
        replicas: Replicas,
        jit_compile: bool | str,
    ) -> None:
        self._step = step
        self._inner = inner
        self._ledger = ledger
        self._replicas = replicas
        self._jit_compile = jit_compile
        self._for_eager_calls: dict[Hashable, Callable[..., None]] = {}

    def __call__(self, indices: list[int], grads: list[gradients.Gradient], scaled: bool) -> None:
        def run(grads: list[gradients.Gradient]) -> None:
            self._replicas.together(lambda shards: self._step.run(indices, shards, scaled), grads)

        if not isinstance(self._replicas, OneDevice) or _keras.inside_xla():
            run(grads)
        elif not tf.executing_eagerly():
            # Traced anew with the caller, so it sees the optimizer's options as they are now.
            (_function(run, xla=True) if self._wants_xla(grads) else run)(grads)
        elif self._jit_compile is True or (self._jit_compile == "auto" and self._is_built_in()):
            key = (*indices, scaled, *map(gradients.is_sparse, grads), self._settings())
            if key not in self._for_eager_calls:
                # A loop that changes an option at every step must not trace at every step.
                if len(self._for_eager_calls) >= 8:
                    return run(grads)
                self._for_eager_calls[key] = _function(run, xla=self._wants_xla(grads))
            self._for_eager_calls[key](grads)
        else:
            run(grads)

    def _wants_xla(self, grads: Sequence[gradients.Gradient]) -> bool:
        if self._jit_compile != "auto":
            return bool(self._jit_compile)
        storages = [_keras.local(target) for target in self._step.masters.targets]
        devices = {v.device for v in storages} | {_keras.local(self._inner.variables[0]).device}
        return (
            len(storages) <= _XLA_UP_TO_TENSORS
            and sum(math.prod(v.shape) for v in storages) >= _XLA_FROM_MEAN_SIZE * len(storages)
            and not any(map(gradients.is_sparse, grads))
            and len(devices) == 1
            and self._is_built_in()
            and not _keras.determinism_enabled()
            and hardware.xla_works()
        )

    def _is_built_in(self) -> bool:
        """A user's own code may use ops that XLA lacks, or Python that must run at every step."""
        parts = parts_of(self._inner)
        pieces = [self._inner, self._ledger.scaler, *parts, *map(_keras.schedule_of, parts)]
        pieces += [target.constraint for target in self._step.masters.targets]
        modules = {type(piece).__module__ for piece in pieces if piece is not None}
        return all(m.startswith(("keras.", "kerasmp.")) for m in modules) and not any(
            map(_keras.has_replaced_methods, parts)
        )

    def _settings(self) -> str:
        """The Python values that a trace freezes."""
        journal, parts = self._ledger.journal, parts_of(self._inner)
        holders = [*parts, *map(_keras.schedule_of, parts), self._ledger.scaler]
        options = [sorted(_public(holder).items()) for holder in holders]
        constraints = [id(target.constraint) for target in self._step.masters.targets]
        return repr([options, constraints, journal.capacity, journal.wants_param_norm])


def _public(holder: Any) -> dict[str, Any]:
    return {
        name: value if isinstance(value, int | float | str | None) else id(value)
        for name, value in getattr(holder, "__dict__", {}).items()
        if not name.startswith("_")
    }


def _function(run: Callable[..., None], *, xla: bool) -> Callable[..., None]:
    return tf.function(run, jit_compile=xla, autograph=False, reduce_retracing=True)
