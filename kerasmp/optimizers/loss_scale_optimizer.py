"""Implements the optimizer that `wrap` returns.

It checks the arguments of each call, and leaves the work of a step to `step/`.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, final

import keras
from keras import ops

from kerasmp._internal import formats, validation
from kerasmp._keras import contract
from kerasmp._keras.optimizers import built_on
from kerasmp._keras.variables import path_of, scope_mapping, scope_with
from kerasmp.backend import backend, hardware, trainer
from kerasmp.optimizers import serialization, unwrapping
from kerasmp.optimizers.keras_compat import KerasCompatibleWrapper
from kerasmp.policy import Policy, adopt, as_policy, global_policy
from kerasmp.scalers.base import LossScaler, ScalerVariables, is_dormant, require_usable
from kerasmp.scalers.rules import StaticScaler, is_unscaled
from kerasmp.step import ema, gradients, master_weights, spikes, step_log
from kerasmp.step.algorithm import Options, Step
from kerasmp.step.pending import PendingLoss
from kerasmp.step.recorder import ScalarRecorder
from kerasmp.step.runner import StepRunner
from kerasmp.step.update.route import UpdateRoute

_DORMANT = "scaler_is_dormant"


# An optimizer meets its model through hooks on `keras.Model`. Those are in `training/`, which this
# tier cannot import, so the package's `__init__` adds the function that installs them.
hook_installers: list[Callable[[], None]] = []


@final
@keras.saving.register_keras_serializable("kerasmp")
class LossScaleOptimizer(KerasCompatibleWrapper):
    """Scales the loss, and skips the steps that overflow. This is what `wrap` returns.

    Options and methods that it does not have itself, such as `clipnorm` or `beta_1`, are read from
    and set on `inner_optimizer`.

    Args:
        inner_optimizer: The optimizer to wrap, as `wrap` takes it.
        initial_scale: The first scale of a dynamic scaler, as in Keras's `LossScaleOptimizer`.
            Give either this or `loss_scale`.
        dynamic_growth_steps: The finite steps after which that scale is doubled, as in Keras.
        name: The optimizer's name.
        **kwargs: `policy`, `loss_scale`, `on_nonfinite`, `ema_warmup`, `jit_compile`,
            `skip_spikes`, `master_weights` and `guard`, as in `wrap`.

    Raises:
        ValueError: In the cases in which `wrap` raises.

    >>> weight, optimizer = keras.Variable(1.0), LossScaleOptimizer(keras.optimizers.SGD(0.25), 8.0)
    >>> float(optimizer.scale_loss(2.0))  # This is the loss `2 * weight`.
    16.0
    >>> optimizer.apply([keras.ops.array(16.0)], [weight])  # This is its scaled gradient.
    >>> float(weight.numpy()), float(optimizer.scaler.grad_norm)
    (0.5, 2.0)
    """

    built: bool

    def __init__(
        self,
        inner_optimizer: Any,
        initial_scale: float | None = None,
        dynamic_growth_steps: int | None = None,
        name: str | None = None,
        *,
        policy: Policy | str | None = None,
        loss_scale: Any = None,
        on_nonfinite: str = "skip",
        ema_warmup: bool = False,
        jit_compile: bool | str = "auto",
        skip_spikes: float | None = None,
        master_weights: bool = True,
        guard: bool = True,
        **kwargs: Any,
    ) -> None:
        validation.one_of("on_nonfinite", on_nonfinite, gradients.REPAIRS)
        validation.flag("ema_warmup", ema_warmup)
        validation.flag("master_weights", master_weights)
        validation.flag("guard", guard)
        if skip_spikes is not None:
            skip_spikes = validation.between("skip_spikes", skip_spikes, 0)
        if not isinstance(jit_compile, bool) and jit_compile != "auto":
            raise validation.invalid("jit_compile", jit_compile, 'True, False or "auto"')
        if initial_scale is not None or dynamic_growth_steps is not None:
            if loss_scale is not None:
                expected = "None when `initial_scale` or `dynamic_growth_steps` is given"
                raise validation.invalid("loss_scale", loss_scale, expected)
            loss_scale = unwrapping.like_stock(initial_scale, dynamic_growth_steps)
        is_given = policy is not None
        policy = global_policy() if policy is None else as_policy(policy)
        inner, former_wrapper = unwrapping.unwrap(inner_optimizer, with_masters=master_weights)
        scaler = unwrapping.choose_scaler(policy, loss_scale, former_wrapper)
        require_usable(scaler)
        contract.require("Optimizer", inner)
        replicas = trainer.replicas_of(inner)
        if jit_compile is True and not replicas.can_compile:
            warnings.warn("`jit_compile=True` has no effect under a strategy.", stacklevel=3)

        install_hooks()
        with replicas.creating():
            super().__init__(inner, name, **kwargs)
        self._scaler_variables = ScalerVariables(
            scaler, replicas, spikes.INITIAL_STATE if skip_spikes else {}
        )
        self._replicas = replicas
        self._log = step_log.create(self._scaler_variables, replicas)
        self._pending = PendingLoss(replicas)
        self._recorder = ScalarRecorder(self._log)
        self._serializer = serialization.StateSerializer(inner, self._scaler_variables)
        self._runner: StepRunner | None = None
        self._options = Options(
            on_nonfinite, ema_warmup, jit_compile, skip_spikes, master_weights, guard
        )
        self._computes_in_float16 = policy.compute_dtype == "float16"
        self._scales = True
        self._has_scaled = False
        self._is_in_fit = False
        self._has_default_scaler = loss_scale is None
        self._asked_policy = policy.name if is_given else None
        self._guard: Any = None
        self._is_from_config = False
        with replicas.creating():
            serialization.name_for_checkpoints(self, self._scaler_variables)
            self._add_window()
        if former_wrapper is not None and initial_scale is None:
            unwrapping.carry_scale(former_wrapper, scaler, self._scaler_variables)
        if inner.built:
            self.build([])
        if loss_scale is None:
            adopt(policy, scaler)

    @property
    def scaler(self) -> LossScaler:
        """Returns the scaler, which has the loss scale and the counters."""
        return self._scaler_variables.scaler

    @property
    def guard(self) -> Any:
        """Returns the `NumericsGuard` of the latest `fit` or `train_on_batch`, or None."""
        return self._guard

    @guard.setter
    def guard(self, guard: Any) -> None:
        self._guard = guard

    @property
    def variables(self) -> list[keras.Variable]:
        """Returns all the variables of this optimizer's state.

        Those are the scaler's variables, the inner optimizer's, the masters, and the counts of an
        accumulation window. On JAX, the step log's variables are among them too.
        """
        masters = self._runner.step.masters.own.values() if self._runner else ()
        log = self._log.variables if trainer.is_stateless else ()
        state = self._scaler_variables
        return [
            *state.all(),
            *self.inner_optimizer.variables,
            *masters,
            *state.window.values(),
            *log,
        ]

    @trainer.as_written
    def build(self, var_list: Sequence[Any]) -> None:
        """Makes the masters and the inner optimizer's slots. The first `apply` calls it.

        Args:
            var_list: All the variables that the optimizer will train.

        Raises:
            ValueError: If one of them is not a real floating-point variable.
        """
        self._replicas.together(lambda _: self._build(var_list))

    @trainer.as_written
    def scale_loss(self, loss: Any) -> Any:
        """Multiplies the loss by the scale, and notes it for the next step.

        Args:
            loss: The loss. A 16-bit one is cast to float32 first.

        Returns:
            The loss to take gradients of.

        Raises:
            ValueError: Under `jax.jit`, if no `StatelessScope` maps the optimizer's variables.
        """
        loss = loss if ops.is_tensor(loss) else ops.convert_to_tensor(loss)
        dtype = "float64" if formats.dtype_name(loss.dtype) == "float64" else "float32"
        self._scaler_variables.is_dormant = False
        self._has_scaled = True
        loss = ops.cast(loss, dtype)
        scale = self._current_scale()
        if self._runner is None or self._runner.step.masters.narrow:
            trainer.sum_lookups_in_float32(loss)
        self._pending.add_loss(loss)
        self._recorder.note_new_step()
        return loss * ops.cast(scale, dtype)

    @trainer.as_written
    def apply(
        self,
        grads: Sequence[Any],
        trainable_variables: Sequence[Any] | None = None,
        *,
        scaled: bool | None = None,
    ) -> None:
        """Takes one step, or skips it if a gradient is not finite.

        Args:
            grads: A gradient, or None, for each variable.
            trainable_variables: The variables. By default, those that it was built with.
            scaled: Pass False for gradients that come from `unscale`, and True for gradients that
                you have scaled without `scale_loss`. By default they must be the gradients of
                `scale_loss(loss)`.

        Raises:
            ValueError: If the gradients do not fit the variables, or if nothing has scaled the loss
                or read the scale. The optimizer and the variables are then unchanged.
        """
        grads = list(grads)
        if not grads:
            return
        self._replicas.require_step_context()
        if trainable_variables is None:
            variables = self._built("`apply` without variables").step.masters.variables
        else:
            variables = list(trainable_variables)
        if len(grads) != len(variables):
            raise ValueError(
                f"`apply` needs one gradient, or None, for each variable. Received {len(grads)} "
                f"gradients and {len(variables)} variables."
            )
        if not self.built:
            self.build(variables)
        runner = self._built("`apply`")
        indices, grads = runner.match(grads, variables)
        if scaled is None:
            self._require_scaled_loss("apply")
        scaled = (scaled is None or validation.flag("scaled", scaled)) and self._scales
        self._recorder.write_held()
        runner.run(indices, grads, scaled)
        self._recorder.note_applied(stateless=scope_mapping() is not None)

    @trainer.as_written
    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> Any:
        """Does what `apply` does, for pairs of a gradient and its variable.

        Args:
            grads_and_vars: Pairs of a gradient and its variable.

        Returns:
            The number of updates so far.
        """
        pairs = list(grads_and_vars)
        self.apply([grad for grad, _ in pairs], [variable for _, variable in pairs])
        return ema.updates_of(self.inner_optimizer)

    def stateless_apply(
        self,
        optimizer_variables: Sequence[Any],
        grads: Sequence[Any],
        trainable_variables: Sequence[Any],
        *,
        scaled: bool | None = None,
    ) -> tuple[list[Any], list[Any]]:
        """Does what `apply` does as a pure function, for use under `jax.jit`.

        Args:
            optimizer_variables: A value for each of `variables`.
            grads: A gradient for each variable that the optimizer was built with.
            trainable_variables: A value for each of those variables.
            scaled: As in `apply`.

        Returns:
            The new `trainable_variables`, and the new `optimizer_variables`.

        Raises:
            ValueError: If the optimizer is not built, if a list has the wrong length, or if the
                backend is TensorFlow.
        """
        groups = self._built("`stateless_apply`").step.masters.variables, self.variables
        given = {
            "trainable_variables": trainable_variables,
            "optimizer_variables": optimizer_variables,
        }
        mapping: dict[int, Any] = {}
        for group, (name, values) in zip(groups, given.items(), strict=True):
            if len(values) != len(group):
                raise ValueError(
                    f"`{name}` must have a value for each of its {len(group)} variables. "
                    f"Received {len(values)}. Read them after `optimizer.build`."
                )
            mapping.update(zip(map(id, group), map(trainer.as_state, values), strict=True))
        with scope_with(mapping):
            self.apply(grads, scaled=scaled)
        weights, state = ([mapping[id(variable)] for variable in group] for group in groups)
        return weights, state

    @trainer.as_written
    def unscale(self, grads: Any) -> Any:
        """Divides gradients by the scale. It changes nothing in the optimizer.

        Args:
            grads: Gradients or Nones, in any structure.

        Returns:
            The true gradients in that structure, in float32, for `apply(..., scaled=False)`.

        Raises:
            ValueError: If nothing has scaled the loss or read the scale.
        """
        self._require_scaled_loss("unscale")
        factor = 1 / self._current_scale()
        return keras.tree.map_structure(
            lambda g: None if g is None else gradients.multiply(backend.as_gradient(g), factor),
            grads,
        )

    @trainer.as_written
    def record(self, /, **scalars: Any) -> None:
        """Hands scalars of this step to the logger, which averages them over the window.

        Args:
            **scalars: Numbers or tensors of one element, by the name of their column.

        Raises:
            ValueError: If a value is not a scalar, or if its name is one of the logger's own.
            NotImplementedError: On JAX, if it is called after `stateless_apply`, or with more than
                16 different names.
        """
        self._recorder.record(scalars)

    @trainer.as_written
    def flush(self) -> None:
        """Ends the accumulation window, and applies the average of the micro-batches in it."""
        if self._runner:
            self._runner.flush()

    @trainer.as_written
    def master(self, variable: Any) -> Any:
        """Looks up the variable that the inner optimizer really trains.

        Args:
            variable: One of the model's variables.

        Returns:
            The float32 master of a 16-bit variable. For any other variable, and with
            `master_weights=False`, it is the variable itself.

        Raises:
            ValueError: If the optimizer was not built with this 16-bit variable.
        """
        if not formats.is_16_bit(getattr(variable, "dtype", "float16")):
            return variable
        masters = self._built("`master`").step.masters
        index = masters.index(variable)
        self._replicas.together(lambda _: masters.refresh({index: None}))
        return masters.targets[index]

    @contextlib.contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Gives the model the averaged weights for a `with` block, and the trained ones after it.

        Raises:
            ValueError: If the inner optimizer was made without `use_ema=True`.
        """
        bring_back = averages_in_place(self)
        try:
            yield
        finally:
            bring_back()

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """Replaces the weights by their moving averages, if any, as `fit` does at its end."""
        runner = self._runner
        if runner:
            self._replicas.together(lambda _: runner.step.average.finalize())

    # These are the names that Keras 2 used.

    @property
    def loss_scale(self) -> Any:
        """Returns `scaler.scale`."""
        return self.scaler.scale

    def get_scaled_loss(self, loss: Any) -> Any:
        """Does what `scale_loss` does. Given a function, it returns a function, as Keras 2 did."""
        return (lambda: self.scale_loss(loss())) if callable(loss) else self.scale_loss(loss)

    @trainer.as_written
    def get_unscaled_gradients(self, grads: Any) -> Any:
        """Unscales gradients, and has the next `apply` take them as unscaled. JAX lacks this."""
        unscaled = self.unscale(grads)
        self._pending.mark_unscaled()
        return unscaled

    # These methods save and load the optimizer.

    def save_own_variables(self, store: Any) -> None:
        self._serializer.save(store)

    def load_own_variables(self, store: Any) -> None:
        self._serializer.load(store)
        if self._runner:
            serialization.restart_emptied_lora(self._runner.step.masters.variables)

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Assigns a value to each of `variables`, or to none if any value does not fit.

        Args:
            weights: Their values, in the same order.

        Raises:
            ValueError: If their number or a shape differs.
        """
        self._built("`set_weights`")
        serialization.assign_all(self.variables, weights)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "inner_optimizer": serialization.config_of(self.inner_optimizer),
            "loss_scale": keras.saving.serialize_keras_object(self.scaler),
            **self._options._asdict(),
            **({"policy": self._asked_policy} if self._asked_policy else {}),
            **({_DORMANT: True} if self._scaler_variables.is_dormant else {}),
        }

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> "LossScaleOptimizer":
        arguments = keras.saving.deserialize_keras_object(dict(config), custom_objects)
        is_dormant = arguments.pop(_DORMANT, False)
        optimizer = cls(**arguments)
        optimizer._scaler_variables.is_dormant = is_dormant
        optimizer._is_from_config = True
        return optimizer

    def _build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        inner = self.inner_optimizer
        variables = built_on(inner) if inner.built else variables
        variables = list(map(master_weights.require_trainable, variables))
        trainer.prepare(variables)
        jit_compile = self._replicas.can_compile and self._options.jit_compile
        with self._replicas.creating():
            self._add_window()
            masters = master_weights.build(
                inner, variables, self._replicas, wanted=self._options.master_weights
            )
            step = Step(
                inner,
                masters,
                self._scaler_variables,
                self._pending,
                self._log,
                self._options,
            )
            self._runner = StepRunner(step, inner, self.scaler, self._log, jit_compile)
            self.built = True
            for index, master in masters.own.items():
                trainer.checkpoint_as(self, f"master_{index}", master)
            self._serializer.finish_loading(masters)
            serialization.restart_emptied_lora(variables)
        if self._computes_in_float16:
            hardware.warn_once_if_float16_is_emulated()

    def _add_window(self) -> None:
        state = self._scaler_variables
        if self.inner_optimizer.gradient_accumulation_steps and not state.window:
            state.add_window()
            for name, variable in state.window.items():
                trainer.checkpoint_as(self, f"window_{name}", variable, unless_zero=True)

    def _built(self, caller: str) -> StepRunner:
        if self._runner is None:
            raise ValueError(
                f"{caller} needs a built optimizer. "
                "Call `optimizer.build(model.trainable_variables)` first."
            )
        return self._runner

    def _current_scale(self) -> Any:
        if not (isinstance(self.scaler, StaticScaler) or self._scaler_variables.is_dormant):
            trainer.require_current(self.dynamic_scale)
        return self.scaler.scale if self._scales else ops.ones((), "float32")

    def _require_scaled_loss(self, caller: str) -> None:
        state = self._scaler_variables
        if self._is_in_fit and not (
            state.scale_was_read or self._has_scaled or is_unscaled(self.scaler)
        ):
            # This step was written for float32, so it runs with a scale of 1.
            state.is_dormant = True
        if self._scales and not (
            state.scale_was_read or state.is_dormant or is_unscaled(self.scaler)
        ):
            remedy = ""
            if caller == "apply":
                remedy = ", or say what they are: `scaled=False` or `scaled=True`"
            raise ValueError(
                f"`{caller}` would divide these gradients by the loss scale, but `scale_loss` was "
                "never called, so the model would hardly learn. Take the gradients of "
                f"`optimizer.scale_loss(loss)`{remedy}."
            )

    def _defer_scaling(self) -> None:
        self._scales = False
        warnings.warn(
            "This optimizer has stopped scaling the loss, because `loss_scale_factor` was set to "
            "None, as a stock `LossScaleOptimizer` around it does. Use `kerasmp.wrap` alone.",
            stacklevel=3,
        )


def install_hooks() -> None:
    """Has `compile` and `fit` look out for wrapped optimizers and converted models from now on."""
    for install in hook_installers:
        install()


def averages_in_place(optimizer: LossScaleOptimizer) -> Callable[[], None]:
    """Gives the model its averaged weights, and returns a function that undoes that."""
    ema.require_ema(optimizer.inner_optimizer)
    return optimizer._runner.step.average.swap_in() if optimizer._runner else lambda: None  # noqa: SLF001


def is_being_loaded(optimizer: LossScaleOptimizer) -> bool:
    """Says whether the optimizer was just made from a config. Only the first call says yes."""
    is_new = optimizer._is_from_config  # noqa: SLF001
    optimizer._is_from_config = False  # noqa: SLF001
    return is_new


def asked_policy(optimizer: LossScaleOptimizer) -> str | None:
    """Returns the name of the policy that `wrap` was given, or None if it took the global one."""
    return optimizer._asked_policy  # noqa: SLF001


def forget_policy(optimizer: LossScaleOptimizer) -> None:
    """Leaves the dtypes to the layers' own policies, once a model has been converted."""
    optimizer._asked_policy = None  # noqa: SLF001


@contextlib.contextmanager
def allowing_unscaled_steps(optimizer: LossScaleOptimizer) -> Iterator[None]:
    """Lets a step that neither scales its loss nor reads the scale run with a scale of 1."""
    optimizer._is_in_fit = True  # noqa: SLF001
    if not optimizer._has_scaled:  # noqa: SLF001
        optimizer._scaler_variables.note_read(False)  # noqa: SLF001
    try:
        yield
    finally:
        optimizer._is_in_fit = False  # noqa: SLF001


def does_without_scaling(optimizer: LossScaleOptimizer) -> bool:
    """Says whether a step that never scales its loss trains correctly with this optimizer."""
    return optimizer._is_in_fit or optimizer._has_default_scaler or is_dormant(optimizer.scaler)  # noqa: SLF001


def pending_of(optimizer: LossScaleOptimizer) -> PendingLoss:
    return optimizer._pending  # noqa: SLF001


def options_of(optimizer: LossScaleOptimizer) -> dict[str, Any]:
    """Returns the arguments that `wrap` was given, except the policy and the loss scale."""
    return optimizer._options._asdict()  # noqa: SLF001


def rebuild(optimizer: LossScaleOptimizer) -> None:
    """Builds the optimizer's step again, after `master_weights.Retyping` has changed dtypes."""
    former = optimizer._built("`rebuild`").step.masters  # noqa: SLF001
    for index in former.own:
        trainer.checkpoint_as(optimizer, f"master_{index}", None)
    optimizer.built = False
    optimizer.build(former.variables)


def routes_of(optimizer: LossScaleOptimizer) -> dict[str, UpdateRoute]:
    """Returns the route by which each variable is updated from a dense gradient, by its path."""
    step = optimizer._built("`routes_of`").step  # noqa: SLF001
    return dict(zip(map(path_of, step.masters.variables), step.updater.routes(), strict=True))
