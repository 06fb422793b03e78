"""Lets callbacks step in around one call of `model.train_function`.

A callback that edits `logs` reaches only the callbacks after it; what the function returns reaches
all of them. The stand-in lasts for one call, because an exception in `fit` skips `on_train_end` and
would leave anything more lasting on the model.
"""

from collections.abc import Callable
from typing import Any

import keras

from kerasmp.step.optimizer import LossScaleOptimizer


class Execution:
    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self.original = self.function = model.train_function
        self.afterwards: dict[object, Callable[[Any], Any]] = {}  # By callback; logs to logs.

    @classmethod
    def next_of(cls, model: keras.Model) -> "Execution":
        own = vars(model)  # Keras's `__setattr__` would cost as much as the rest of the logger.
        if not isinstance(own["train_function"], cls):
            own["train_function"] = cls(model)
        return own["train_function"]

    @property
    def is_guarded(self) -> bool:
        return self.function is not self.original

    def __call__(self, iterator: Any) -> Any:
        vars(self._model)["train_function"] = self.original
        logs = self.function(iterator)
        for hook in self.afterwards.values():
            logs = hook(logs)
        return logs


def wrapped_optimizers(model: keras.Model, callback: str) -> dict[str, LossScaleOptimizer]:
    """The model's wrapped optimizers, by the attribute that holds them. There is at least one."""
    found = {k: v for k, v in vars(model).items() if isinstance(v, LossScaleOptimizer)}
    if not found:
        cls = type(getattr(model, "optimizer", None))
        raise ValueError(
            f"`{callback}` needs an optimizer from `kerasmp.wrap`. Received a model compiled with "
            f"{cls.__module__}.{cls.__name__}. "
            "Use `model.compile(optimizer=kerasmp.wrap(optimizer), ...)`."
        )
    return found
