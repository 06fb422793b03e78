"""Chooses how TensorFlow runs a step: op by op, as a graph, or as one XLA program."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, final

import tensorflow as tf

from kerasmp.backend.interfaces.ops import Gradient
from kerasmp.backend.interfaces.training import RunStep
from kerasmp.backend.tensorflow import private, programs

# A loop that changes an option at every step must not trace at every step.
_MOST_GRAPHS = 8


@final
class StepCompiler:
    """A `RunStep` that joins its caller's graph, or for an eager caller keeps graphs of its own."""

    def __init__(self, run: RunStep, jit_compile: bool | str, settings: Callable[[], Any]) -> None:
        self._run = run
        self._jit_compile = jit_compile
        self._settings = settings
        self._graphs: dict[Hashable, Callable[..., None]] = {}  # For eager callers.

    def __call__(self, indices: Sequence[int], grads: list[Gradient], scaled: bool) -> None:
        def run(grads: list[Gradient]) -> None:
            self._run(indices, grads, scaled)

        def trace(grads: list[Gradient]) -> None:
            is_whole = self._jit_compile is True and not private.inside_xla()
            (programs.graph_of(run, xla=True) if is_whole else run)(grads)

        if not tf.executing_eagerly():
            trace(grads)  # Anew with each caller, so it sees the optimizer's options as they are.
        elif not self._jit_compile or (settings := self._settings()) is None:
            run(grads)
        else:
            sparse = [isinstance(grad, tf.IndexedSlices) for grad in grads]
            key = (*indices, scaled, *sparse, settings)
            if key not in self._graphs and len(self._graphs) < _MOST_GRAPHS:
                self._graphs[key] = programs.graph_of(trace, xla=False)
            self._graphs.get(key, run)(grads)
