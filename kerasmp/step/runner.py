"""Hands the step to the backend, which may trace or compile it."""

from collections.abc import Hashable, Sequence
from typing import final

from keras.optimizers import Optimizer

from kerasmp._internal import fingerprint
from kerasmp._keras.optimizers import has_replaced_methods, parts_of, schedule_of
from kerasmp.backend import Gradient, trainer
from kerasmp.scalers.base import LossScaler
from kerasmp.step.algorithm import Step
from kerasmp.step.arguments import GradientMatcher
from kerasmp.step.step_log import StepLog


@final
class StepRunner:
    """Holds the parts of a wrapped optimizer that only exist once it is built.

    Attributes:
        match: Checks the arguments of `apply`, and returns the first two arguments of `run`.
        run: Takes a step. It may be called in any replica's context.
    """

    def __init__(
        self,
        step: Step,
        inner: Optimizer,
        scaler: LossScaler,
        log: StepLog,
        jit_compile: bool | str,
    ) -> None:
        self.step = step
        self.match = GradientMatcher(inner, step.masters, log.replicas)
        self.run = trainer.step_runner(self._run, jit_compile, self._settings)
        self._inner = inner
        self._scaler = scaler
        self._log = log

    def flush(self) -> None:
        self._log.replicas.together(lambda _: self.step.flush())

    def _run(self, indices: Sequence[int], grads: list[Gradient], scaled: bool) -> None:
        self._log.replicas.together(lambda shards: self.step.run(indices, shards, scaled), grads)

    def _settings(self) -> Hashable:
        """Returns a key for the Python values that a trace of the step would freeze.

        It returns None if the user's own code takes part in the step, since that can read anything.
        """
        parts = parts_of(self._inner)
        pieces = [self._inner, self._scaler, *parts, *map(schedule_of, parts)]
        pieces += [variable.constraint for variable in self.step.masters.variables]
        modules = {type(piece).__module__ for piece in pieces if piece is not None}
        is_built_in = all(module.startswith(("keras.", "kerasmp.")) for module in modules)
        if not is_built_in or any(map(has_replaced_methods, parts)):
            return None
        options = [None if piece is None else fingerprint.of_options(piece) for piece in pieces]
        return *options, self._log.capacity, self._log.wants_param_norm
