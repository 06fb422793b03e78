"""Chooses how a step is run: op by op, as a graph, or compiled by XLA."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import tensorflow as tf

from kerasmp import _keras, gradients, hardware
from kerasmp.graphs import Map, graph_of, in_batches, in_one_program, one_by_one
from kerasmp.replicas import OneDevice, Replicas
from kerasmp.step.algorithm import Step
from kerasmp.step.ema import parts_of
from kerasmp.step.ledger import Ledger

# XLA saves passes over memory and the start of each op, and costs compile time for each tensor.
_LARGE = 2**16  # Elements, on average.
_MOST_LARGE_TENSORS = 256
_MOST_SMALL_TENSORS = 64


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
        self._graphs: dict[Hashable, Callable[..., None]] = {}  # For eager callers.

    def __call__(self, indices: list[int], grads: list[gradients.Gradient], scaled: bool) -> None:
        def run(grads: list[gradients.Gradient], map_rows: Map = one_by_one) -> None:
            self._replicas.together(lambda s: self._step.run(indices, s, scaled, map_rows), grads)

        def run_compiled(grads: list[gradients.Gradient]) -> None:
            run(grads, self._map(in_one_program) if hardware.XLA_UPDATES_IN_PLACE else one_by_one)

        def trace(grads: list[gradients.Gradient]) -> None:
            if self._compiles_whole(grads):
                graph_of(run_compiled, xla=True)(grads)
            else:
                with _keras.conds_kept_whole(self._is_on_cpu()):
                    run(grads, self._map(in_batches) if self._may_compile() else one_by_one)

        if not isinstance(self._replicas, OneDevice):
            run(grads)
        elif _keras.inside_xla():
            run_compiled(grads)
        elif not tf.executing_eagerly():
            trace(grads)  # Anew with each caller, so it sees the optimizer's options as they are.
        else:
            key = (*indices, scaled, *map(gradients.is_sparse, grads), self._settings())
            # A loop that changes an option at every step must not trace at every step.
            if key not in self._graphs and len(self._graphs) < 8 and self._may_trace():
                self._graphs[key] = graph_of(trace, xla=False)
            self._graphs.get(key, run)(grads)

    def _map(self, how: Callable[..., None]) -> Map:
        # Branches are for CPUs: a GPU would wait for the host at each.
        return functools.partial(how, self._ledger.scaler.steps >= 0 if self._is_on_cpu() else None)

    def _may_trace(self) -> bool:
        return self._jit_compile is True or (self._jit_compile == "auto" and self._is_built_in())

    def _may_compile(self) -> bool:
        return (
            self._jit_compile == "auto"
            and bool(self._device())
            and not _keras.determinism_enabled()
            and hardware.xla_works()
        )

    def _compiles_whole(self, grads: Sequence[gradients.Gradient]) -> bool:
        if self._jit_compile is True:
            return True
        # Copies would cost more than XLA saves. A table is copied on any version.
        if any(map(gradients.is_sparse, grads)) or not hardware.XLA_UPDATES_IN_PLACE:
            return False
        sizes = [math.prod(target.shape) for target in self._step.masters.targets]
        most = _MOST_LARGE_TENSORS if sum(sizes) >= _LARGE * len(sizes) else _MOST_SMALL_TENSORS
        return len(sizes) <= most and self._is_built_in() and self._may_compile()

    def _device(self) -> str:
        """The device of all the variables, or "" if they are on several."""
        variables = [*self._step.masters.targets, _keras.micro_batches(self._inner)]
        devices = {_keras.local(variable).device for variable in variables}
        return devices.pop() if len(devices) == 1 else ""

    def _is_on_cpu(self) -> bool:
        return self._device().endswith("CPU:0")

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
