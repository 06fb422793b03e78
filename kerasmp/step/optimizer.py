"""The optimizer that users call, and `wrap`."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, final

import keras
import tensorflow as tf

from kerasmp import _keras, errors, formats, gradients, hardware, replicas
from kerasmp.policy import Policy, adopt, as_policy, global_policy
from kerasmp.scalers.base import LossScaler, require_usable
from kerasmp.scalers.rules import DynamicScaler
from kerasmp.step import ema, saving, takeover
from kerasmp.step.algorithm import Step
from kerasmp.step.launch import Launcher
from kerasmp.step.ledger import Ledger
from kerasmp.step.stock_interface import StockInterface

# AutoGraph would rewrite this package's source inside a user's `tf.function`, slowly and in vain.
_as_written = tf.autograph.experimental.do_not_convert


def wrap(
    optimizer: Any,
    *,
    policy: Policy | str | None = None,
    loss_scale: Any = None,
    on_nonfinite: str = "skip",
    ema_warmup: bool = False,
    jit_compile: bool | str = "auto",
) -> "LossScaleOptimizer":
    """Makes an optimizer safe for mixed precision, without changing what it means.

    Args:
        optimizer: A Keras optimizer or its name. Set clipping, weight decay, accumulation and EMA
            on it, as usual. A stock `LossScaleOptimizer` is unwrapped and its scale carried over.
        policy: The policy that supplies the scaler. The global one by default.
        loss_scale: Overrides the policy's: "auto", "dynamic", "logmax", a number or a `LossScaler`.
        on_nonfinite: "skip" the step, or repair its gradients and apply it: "zero" or "saturate".
        ema_warmup: Caps the EMA's momentum at `(1 + n) / (10 + n)` after n updates.
        jit_compile: Whether XLA compiles the update. "auto" does where that is faster.

    >>> weight, optimizer = tf.Variable(1.0), wrap(keras.optimizers.SGD(0.25))
    >>> with tf.GradientTape() as tape:
    ...     scaled_loss = optimizer.scale_loss(weight * weight)
    >>> optimizer.apply(tape.gradient(scaled_loss, [weight]), [weight])
    >>> float(weight), float(optimizer.scaler.grad_norm)
    (0.5, 2.0)
    """
    options: dict[str, Any] = {
        "policy": policy,
        "loss_scale": loss_scale,
        "on_nonfinite": on_nonfinite,
        "ema_warmup": ema_warmup,
        "jit_compile": jit_compile,
    }
    if not isinstance(optimizer, LossScaleOptimizer):
        return LossScaleOptimizer(optimizer, **options)
    defaults = wrap.__kwdefaults__ or {}
    if given := [f"{k}={value!r}" for k, value in options.items() if value != defaults[k]]:
        raise ValueError(
            f"`optimizer` is already wrapped. Received: {', '.join(given)}. "
            "To change them, wrap `optimizer.inner_optimizer`."
        )
    return optimizer


@final
@keras.saving.register_keras_serializable("kerasmp")
class LossScaleOptimizer(StockInterface):
    """What `wrap` returns. It takes `wrap`'s arguments and those of Keras's `LossScaleOptimizer`.

    Options and methods that it does not have itself, such as `clipnorm` or `beta_1`, are read from
    and set on `inner_optimizer`.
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
        **kwargs: Any,
    ) -> None:
        errors.one_of("on_nonfinite", on_nonfinite, gradients.REPAIRS)
        errors.flag("ema_warmup", ema_warmup)
        if not isinstance(jit_compile, bool) and jit_compile != "auto":
            raise errors.invalid("jit_compile", jit_compile, 'True, False or "auto"')
        if initial_scale is not None or dynamic_growth_steps is not None:
            if loss_scale is not None:
                expected = "None when `initial_scale` or `dynamic_growth_steps` is given"
                raise errors.invalid("loss_scale", loss_scale, expected)
            loss_scale = takeover.like_stock(initial_scale, dynamic_growth_steps)
        policy = global_policy() if policy is None else as_policy(policy)
        inner, former_wrapper = takeover.unwrap(inner_optimizer)
        scaler = takeover.choose_scaler(policy, loss_scale, former_wrapper)
        require_usable(scaler)
        where = replicas.of(inner)
        if jit_compile is True and isinstance(where, replicas.Replicated):
            warnings.warn("`jit_compile=True` has no effect under a strategy.", stacklevel=3)

        with where.creating():
            super().__init__(inner, name, **kwargs)
        self._ledger = ledger = Ledger(scaler, where)
        self._replicas = where
        self._on_nonfinite = on_nonfinite
        self._ema_warmup = ema_warmup
        self._jit_compile = jit_compile
        self._computes_in_float16 = policy.compute_dtype == "float16"
        self._scales = True
        self._warned = False
        self._archivist = saving.Archivist(inner, ledger)
        self._track_scaler()
        if former_wrapper is not None and initial_scale is None:
            takeover.carry_scale(former_wrapper, scaler, ledger.variables)
        if inner.built:
            self.build([])
        if loss_scale is None:
            adopt(policy, scaler)

    @property
    def scaler(self) -> LossScaler:
        return self._ledger.scaler

    @property
    def variables(self) -> list[keras.Variable]:
        scaler = self._ledger.variables
        masters = self._step.masters.own.values() if self.built else ()
        own = [*scaler.state.values(), *scaler.counters.values()]
        return [*own, *self.inner_optimizer.variables, *masters]

    @_as_written
    def build(self, var_list: Sequence[Any]) -> None:
        """Makes the masters and the inner optimizer's slots. The first `apply` calls it."""
        self._replicas.together(lambda _: self._build(var_list))

    @_as_written
    def scale_loss(self, loss: Any) -> tf.Tensor:
        """The loss to take gradients of. A 16-bit loss is cast to float32 first."""
        loss = formats.widen(keras.ops.convert_to_tensor(loss))
        if not formats.is_float(loss.dtype):
            loss = tf.cast(loss, tf.float32)
        self._ledger.note_loss(loss)
        return loss * tf.cast(self.scaler.scale, loss.dtype) if self._scales else loss

    @_as_written
    def apply(
        self,
        grads: Sequence[Any],
        trainable_variables: Sequence[Any] | None = None,
        *,
        scaled: bool = True,
    ) -> None:
        """Takes one step, or skips it. Pass `scaled=False` for gradients from `unscale`."""
        grads = list(grads)
        if not grads:
            return
        self._replicas.require_step_context()
        if trainable_variables is None:
            variables = self._built_step("`apply` without variables").masters.variables
        else:
            variables = list(trainable_variables)
        if len(grads) != len(variables):
            raise ValueError(
                f"`apply` needs one gradient, or None, for each variable. Received {len(grads)} "
                f"gradients and {len(variables)} variables."
            )
        if not self.built:
            self.build(variables)
        grads, variables = _keras.drop_missing_gradients(self.inner_optimizer, grads, variables)
        indices = [self._step.masters.index(variable) for variable in variables]
        grads = list(map(gradients.fitted, grads, variables))
        scaled = errors.flag("scaled", scaled) and self._scales
        if scaled and not (self._ledger.saw_a_loss or self._warned):
            self._warned = True
            warnings.warn(
                "`scale_loss` was never called, so these gradients are divided by a scale that "
                "they do not have, and the model may not learn. Take the gradients of "
                "`optimizer.scale_loss(loss)`, or pass `scaled=False` to `apply`.",
                stacklevel=3,
            )
        self._launch(indices, grads, scaled)
        self._ledger.note_apply()

    @_as_written
    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> Any:
        """`apply` for pairs. Returns the number of updates so far."""
        pairs = list(grads_and_vars)
        self.apply([grad for grad, _ in pairs], [variable for _, variable in pairs])
        return tf.convert_to_tensor(self.iterations)

    @_as_written
    def unscale(self, grads: Any) -> Any:
        """The true gradients, in float32 and in the same structure. It changes nothing."""
        factor = 1 / self.scaler.scale if self._scales else tf.ones(())
        return tf.nest.map_structure(
            lambda g: None if g is None else gradients.multiply(gradients.widen(g), factor), grads
        )

    @_as_written
    def record(self, **scalars: Any) -> None:
        """Hands scalars of this step to the logger, which averages them over the window."""
        self._ledger.record(scalars)

    @_as_written
    def flush(self) -> None:
        """Ends the accumulation window, and applies the average of the micro-batches in it."""
        if self.built:
            self._replicas.together(lambda _: self._step.flush())

    @_as_written
    def master(self, variable: Any) -> Any:
        """The float32 master of a 16-bit variable. Any other variable is its own."""
        if not formats.is_16_bit(getattr(variable, "dtype", "float16")):
            return variable
        masters = self._built_step("`master`").masters
        index = masters.index(variable)
        self._replicas.together(lambda _: masters.refresh({index: None}))
        return masters.targets[index]

    @contextlib.contextmanager
    def ema_weights(self) -> Iterator[None]:
        """The model has the averaged weights inside the block, and the trained ones after it."""
        ema.require_ema(self.inner_optimizer)
        with self._step.averages.swapped() if self.built else contextlib.nullcontext():
            yield

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        if self.built:
            self._replicas.together(lambda _: self._step.averages.finalize())

    # The spellings of Keras 2.

    @property
    def loss_scale(self) -> tf.Tensor:
        return self.scaler.scale

    def get_scaled_loss(self, loss: Any) -> Any:
        return (lambda: self.scale_loss(loss())) if callable(loss) else self.scale_loss(loss)

    @_as_written
    def get_unscaled_gradients(self, grads: Any) -> Any:
        """`unscale`, after which the next `apply` does not unscale again."""
        unscaled = self.unscale(grads)
        self._ledger.note_unscaled()
        return unscaled

    # Saving.

    def save_own_variables(self, store: Any) -> None:
        self._archivist.save(store)

    def load_own_variables(self, store: Any) -> None:
        self._archivist.load(store)

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Assigns values in the order of `variables`: all of them, or none."""
        self._built_step("`set_weights`")
        saving.assign_all(self.variables, weights)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "inner_optimizer": keras.saving.serialize_keras_object(self.inner_optimizer),
            "loss_scale": keras.saving.serialize_keras_object(self.scaler),
            "on_nonfinite": self._on_nonfinite,
            "ema_warmup": self._ema_warmup,
            "jit_compile": self._jit_compile,
        }

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> "LossScaleOptimizer":
        return cls(**keras.saving.deserialize_keras_object(dict(config), custom_objects))

    def _build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        inner, ledger, where = self.inner_optimizer, self._ledger, self._replicas
        with where.creating():
            self._step = Step(
                inner,
                variables,
                ledger,
                where,
                on_nonfinite=self._on_nonfinite,
                ema_warmup=self._ema_warmup,
            )
            self._launch = Launcher(self._step, inner, ledger, where, self._jit_compile)
            self.built = True
            for index, master in self._step.masters.own.items():
                _keras.checkpoint_as(self, f"master_{index}", master)
            self._archivist.finish_loading(self._step.masters)
        if self._computes_in_float16:
            hardware.warn_once_if_float16_is_emulated()

    def _built_step(self, caller: str) -> Step:
        if not self.built:
            raise ValueError(
                f"{caller} needs a built optimizer. "
                "Call `optimizer.build(model.trainable_variables)` first."
            )
        return self._step

    def _track_scaler(self) -> None:
        """Names the variables for `tf.train.Checkpoint`: as stock Keras does where they mean the
        same, and otherwise so that no other rule's state can land in them."""
        stock = {"scale": "dynamic_scale", "finite_steps": "step_counter"}
        stock = stock if isinstance(self.scaler, DynamicScaler) else {}
        for key, variable in self._ledger.variables.state.items():
            name = stock.get(key, f"{type(self.scaler).__name__}_{key}")
            _keras.checkpoint_as(self, name, variable)
        for key, variable in self._ledger.variables.counters.items():
            _keras.checkpoint_as(self, f"scaler_{key}", variable)
        with self._replicas.creating():
            self._format_version = tf.Variable(saving.FORMAT_VERSION, False, dtype=tf.int64)

    def _defer_scaling(self) -> None:
        self._scales = False
        warnings.warn(
            "This optimizer has stopped scaling the loss, because `loss_scale_factor` was set to "
            "None, as a stock `LossScaleOptimizer` around it does. Use `kerasmp.wrap` alone.",
            stacklevel=3,
        )
