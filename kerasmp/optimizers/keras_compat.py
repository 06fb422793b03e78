"""Makes the wrapper look like Keras's own `LossScaleOptimizer`, and like its inner optimizer."""

import abc
from typing import Any

import keras
from keras import ops

from kerasmp._internal import validation
from kerasmp._keras.optimizers import set_option
from kerasmp.backend import backend
from kerasmp.scalers.base import ScalerVariables
from kerasmp.scalers.rules import DynamicScaler
from kerasmp.step import gradients


class KerasCompatibleWrapper(keras.optimizers.LossScaleOptimizer, abc.ABC):
    """Forwards each public name that the wrapper does not have itself to the inner optimizer.

    The forwarded names cannot be listed in advance. If a user sets `beta_1`, or an option of their
    own subclass, it must not land on the wrapper, where it would be ignored.
    """

    _scaler_variables: ScalerVariables

    def __init__(self, inner: keras.optimizers.Optimizer, name: str | None, **kwargs: Any) -> None:
        super().__init__(inner, name=name or "loss_scale_optimizer", **kwargs)
        # `Optimizer.__init__` has given the wrapper options of its own, which would hide those of
        # the inner optimizer.
        for option in [n for n in vars(self) if n not in _OWN and not n.startswith("_")]:
            del self.__dict__[option]
        self._forwarding = True

    @abc.abstractmethod
    def _defer_scaling(self) -> None:
        """Leaves the scaling to a wrapper that was put around this one."""

    def __getattr__(self, name: str) -> Any:
        if self._is_inner(name):
            return getattr(self.inner_optimizer, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "loss_scale_factor" and self._is_inner(name):
            # Setting None is how a stock wrapper turns off the scaling of the optimizer inside.
            if value is not None:
                raise validation.invalid(
                    name, value, "None here; use `wrap(..., loss_scale=number)`"
                )
            self._defer_scaling()
        elif self._is_inner(name) and hasattr(self.inner_optimizer, name):
            set_option(self.inner_optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        # Keras saves and loads each optimizer that `dir` shows, but the wrapper saves its inner
        # optimizer itself. Keras also reads each attribute, and a read of the scale would make it
        # seem that a custom loop uses the scale.
        hidden = "inner_optimizer", "loss_scale", "dynamic_scale", "initial_scale"
        return [name for name in super().__dir__() if name not in hidden]

    def _is_inner(self, name: str) -> bool:
        own = name.startswith("_") or name in _OWN or hasattr(type(self), name)
        return "_forwarding" in vars(self) and not own

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        self.inner_optimizer.update_step(gradient, variable, learning_rate)

    @property
    def dynamic_scale(self) -> keras.Variable:
        """Returns the variable that holds the loss scale."""
        self._scaler_variables.note_read()
        return self._scaler_variables.state["scale"]

    @property
    def step_counter(self) -> keras.Variable:
        """Returns the variable that counts the finite steps toward the scale's next growth.

        For a scaler that keeps no such count, it is the count of all steps.
        """
        variables = self._scaler_variables
        return variables.state.get("finite_steps", variables.counters["steps"])

    @property
    def initial_scale(self) -> float:
        self._scaler_variables.note_read()
        return float(self._scaler_variables.scaler.initial_state()["scale"])

    @initial_scale.setter
    def initial_scale(self, value: float) -> None:
        if "_forwarding" in vars(self):
            raise AttributeError("`initial_scale` is fixed. Use `optimizer.dynamic_scale.assign`.")

    @property
    def dynamic_growth_steps(self) -> int | None:
        return getattr(self._scaler_variables.scaler, "growth_steps", None)

    @dynamic_growth_steps.setter
    def dynamic_growth_steps(self, value: int) -> None:
        if "_forwarding" in vars(self):
            if not isinstance(self._scaler_variables.scaler, DynamicScaler):
                raise AttributeError(
                    f"{self._scaler_variables.scaler!r} has no `dynamic_growth_steps`."
                )
            self._scaler_variables.scaler.growth_steps = validation.count(
                "dynamic_growth_steps", value
            )

    def check_finite(self, grads: Any) -> Any:
        """Returns a boolean tensor that says whether all the gradients in a list are finite."""
        values = [backend.values_of(backend.as_gradient(g)) for g in grads if g is not None]
        return ops.all(ops.stack([True, *(gradients.all_finite(value) for value in values)]))


_OWN = frozenset({"name", "built", "inner_optimizer"})
