"""The dtype policy, and its agreement with Keras's global one."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, final

import keras
import numpy as np
import tensorflow as tf

from kerasmp import errors, formats, hardware
from kerasmp.scalers import rules
from kerasmp.scalers.base import LossScaler, fresh_copy, variables_of

NAMES = ("mixed_float16", "mixed_bfloat16", "float32", "float16", "bfloat16", "auto")


@final
class Policy:
    """The dtypes that layers compute and store in, and the loss scaler that goes with them.

    It is no `keras.DTypePolicy`, because every layer would save that subclass's name and then need
    kerasmp to load. Give a layer `dtype=policy.name`.

    Args:
        name: "mixed_float16", "mixed_bfloat16", "float32", "float16", "bfloat16", or "auto" for
            the fastest that the hardware does natively; `reason` then says why.
        loss_scale: "auto", "dynamic", "logmax", a number (a static scale) or a `LossScaler`.

    >>> policy = Policy("mixed_bfloat16")
    >>> policy.compute_dtype, policy.variable_dtype, policy.scaler
    ('bfloat16', 'float32', StaticScaler(scale=1.0))
    """

    def __init__(self, name: str = "mixed_float16", *, loss_scale: Any = "auto") -> None:
        self.reason = "It was asked for by name."
        if errors.one_of("name", name, NAMES) == "auto":
            name, self.reason = hardware.fastest_policy()
        self._dtypes = keras.DTypePolicy(name)
        self._scaler = rules.get(loss_scale, self.compute_dtype)
        self._scaler_was_chosen = loss_scale != "auto"

    @property
    def name(self) -> str:
        return self._dtypes.name

    @property
    def compute_dtype(self) -> str:
        return self._dtypes.compute_dtype

    @property
    def variable_dtype(self) -> str:
        return self._dtypes.variable_dtype

    @property
    def scaler(self) -> LossScaler:
        """The scaler of the newest optimizer under this policy, or the one for the first."""
        return self._scaler

    @contextlib.contextmanager
    def scope(self) -> Iterator["Policy"]:
        """Makes this the global policy inside the block."""
        previous, previous_dtypes = global_policy(), keras.config.dtype_policy()
        set_global_policy(self)
        try:
            yield self
        finally:
            _install(previous, previous_dtypes)

    def cast_to_compute(self, tree: Any) -> Any:
        """Casts the floating-point leaves of a nested structure to the compute dtype."""
        return _cast(tree, self.compute_dtype)

    def cast_to_variable(self, tree: Any) -> Any:
        """Casts the floating-point leaves of a nested structure to the variable dtype."""
        return _cast(tree, self.variable_dtype)

    def __repr__(self) -> str:
        return f"Policy({self.name!r}, loss_scale={self.scaler!r})"


def set_global_policy(policy_or_name: Policy | str) -> Policy:
    """Sets the policy of the layers made from now on, in Keras too, and returns it."""
    policy = as_policy(policy_or_name, "policy_or_name")
    _install(policy, copy.copy(policy._dtypes))  # noqa: SLF001
    return policy


def global_policy() -> Policy:
    """The global policy, whether kerasmp or Keras set it last."""
    dtypes = keras.config.dtype_policy()
    if _global is not None and _global[1] is dtypes:
        return _global[0]
    policy = Policy(dtypes.name if dtypes.name in NAMES else "float32")
    policy._dtypes = dtypes  # noqa: SLF001  Keras has more policies, such as float64.
    _install(policy, dtypes)
    return policy


def bfloat16_scope() -> contextlib.AbstractContextManager[Policy]:
    """Layers made inside store float32 and read it as bfloat16."""
    return Policy("mixed_bfloat16").scope()


def as_policy(value: Any, argument: str = "policy") -> Policy:
    if isinstance(value, Policy):
        return value
    name = value.name if isinstance(value, keras.DTypePolicy) else value
    return Policy(errors.one_of(argument, name, NAMES))


def next_scaler(policy: Policy, default: LossScaler | None = None) -> LossScaler:
    """A scaler for one more optimizer. `default` serves where the user has chosen none."""
    if default is not None and not policy._scaler_was_chosen:  # noqa: SLF001
        return default
    return policy.scaler if variables_of(policy.scaler) is None else fresh_copy(policy.scaler)


def adopt(policy: Policy, scaler: LossScaler) -> None:
    policy._scaler = scaler  # noqa: SLF001


# Our policy, and the object that we gave Keras for it: when Keras holds another, Keras set it last.
_global: tuple[Policy, keras.DTypePolicy] | None = None


def _install(policy: Policy, dtypes: keras.DTypePolicy) -> None:
    global _global
    keras.config.set_dtype_policy(dtypes)
    _global = policy, dtypes


def _cast(tree: Any, dtype: str) -> Any:
    def cast(leaf: Any) -> Any:
        if not (isinstance(leaf, float) or formats.is_float(getattr(leaf, "dtype", None))):
            return leaf
        if isinstance(leaf, keras.KerasTensor):
            return keras.ops.cast(leaf, dtype)
        return tf.cast(np.asarray(leaf) if isinstance(leaf, float) else leaf, dtype)

    return tf.nest.map_structure(cast, tree)
