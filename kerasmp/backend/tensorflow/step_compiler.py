"""Chooses how TensorFlow runs a step: op by op, as a graph, or as one XLA program."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, final

import tensorflow as tf

from kerasmp.backend.interfaces.ops import Gradient
from kerasmp.backend.interfaces.training import RunStep
from kerasmp.backend.tensorflow import private, programs

# The number of graphs is limited, so that a loop which keeps changing an option does not trace at
# every step.
_MOST_GRAPHS = 8


@final
class StepCompiler:
    """Runs a step inside its caller's graph, or keeps graphs of its own for an eager caller."""

    def __init__(self, run: RunStep, jit_compile: bool | str, settings: Callable[[], Any]) -> None:
        self._run = run
        self._jit_compile = jit_compile
        self._settings = settings
        self._graphs: dict[Hashable, Callable[..., None]] = {}

    def __call__(self, indices: Sequence[int], grads: list[Gradient], scaled: bool) -> None:
        """Runs the step in the way that suits the caller.

        Inside a `tf.function`, the step becomes part of the caller's graph. In eager mode, it runs
        as a graph of its own, which is kept for each set of variables and options. It runs op by op
        if compiling is off, if the options cannot serve as a key, or if too many graphs exist
        already.
        """

        def run(grads: list[Gradient]) -> None:
            self._run(indices, grads, scaled)

        def trace(grads: list[Gradient]) -> None:
            is_whole = self._jit_compile is True and not private.inside_xla()
            function = programs.graph_of(run, xla=True) if is_whole else run
            function(grads)

        if not tf.executing_eagerly():
            # The step is traced with each caller, so it sees the optimizer's present options.
            trace(grads)
            return
        settings = self._settings() if self._jit_compile else None
        if settings is None:
            run(grads)
            return
        sparse = [isinstance(grad, tf.IndexedSlices) for grad in grads]
        key = (*indices, scaled, *sparse, settings)
        if key not in self._graphs and len(self._graphs) < _MOST_GRAPHS:
            self._graphs[key] = programs.graph_of(trace, xla=False)
        self._graphs.get(key, run)(grads)
