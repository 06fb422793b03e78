"""Defines `Policy`, and keeps the global policy in agreement with Keras's."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, final

import keras
import numpy as np

from kerasmp._internal import formats, validation
from kerasmp.backend import hardware
from kerasmp.scalers import rules
from kerasmp.scalers.base import LossScaler, unused

NAMES = ("mixed_float16", "mixed_bfloat16", "float32", "float16", "bfloat16", "auto")


@final
class Policy:
    """Holds the dtypes that layers compute and store in, and the loss scaler that goes with them.

    It is not a `keras.DTypePolicy`, because every layer would save the name of that subclass, and
    would then need kerasmp to load. To give a layer this policy, pass `dtype=policy.name`.

    Args:
        name: "mixed_float16", "mixed_bfloat16", "float32", "float16" or "bfloat16". With "auto", it
            is the fastest policy that the hardware supports natively, and `reason` says why.
        loss_scale: "auto", "dynamic", "logmax", a number (a static scale) or a `LossScaler`.

    Raises:
        ValueError: If an argument has another value.

    >>> policy = Policy("mixed_bfloat16")
    >>> policy.compute_dtype, policy.variable_dtype, policy.scaler
    ('bfloat16', 'float32', StaticScaler(scale=1.0))
    """

    def __init__(self, name: str = "mixed_float16", *, loss_scale: Any = "auto") -> None:
        self.reason = "It was asked for by name."
        if validation.one_of("name", name, NAMES) == "auto":
            name, self.reason = hardware.fastest_policy()
        self._dtypes = keras.DTypePolicy(name)
        self._scaler = rules.get(loss_scale, self.compute_dtype)
        self._scaler_was_chosen = loss_scale != "auto"

    @property
    def name(self) -> str:
        """Returns the name of the Keras policy, which is never "auto"."""
        return self._dtypes.name

    @property
    def compute_dtype(self) -> str:
        """Returns the dtype that layers compute in."""
        return self._dtypes.compute_dtype

    @property
    def variable_dtype(self) -> str:
        """Returns the dtype that layers store their weights in."""
        return self._dtypes.variable_dtype

    @property
    def scaler(self) -> LossScaler:
        """Returns the scaler of the newest optimizer under this policy.

        Before there is an optimizer, it returns the scaler that the first one will get.
        """
        return self._scaler

    @contextlib.contextmanager
    def scope(self) -> Iterator["Policy"]:
        """Returns a context manager inside which this is the global policy.

        >>> with Policy("mixed_bfloat16").scope():
        ...     keras.layers.Dense(1).compute_dtype
        'bfloat16'
        """
        previous = global_policy()
        previous_dtypes = keras.config.dtype_policy()
        set_global_policy(self)
        try:
            yield self
        finally:
            _install(previous, previous_dtypes)

    def cast_to_compute(self, tree: Any) -> Any:
        """Casts floating-point values to the compute dtype.

        Args:
            tree: A tensor or an array, or lists, tuples and dicts of them.

        Returns:
            The same structure. Leaves that are not floating-point are unchanged.
        """
        return _cast(tree, self.compute_dtype)

    def cast_to_variable(self, tree: Any) -> Any:
        """Casts floating-point values to the variable dtype.

        Args:
            tree: A tensor or an array, or lists, tuples and dicts of them.

        Returns:
            The same structure. Leaves that are not floating-point are unchanged.
        """
        return _cast(tree, self.variable_dtype)

    def __repr__(self) -> str:
        return f"Policy({self.name!r}, loss_scale={self.scaler!r})"


def set_global_policy(policy_or_name: Policy | str) -> Policy:
    """Sets the policy of the layers that are made from now on, in Keras too.

    Args:
        policy_or_name: A `Policy`, or a name that it takes.

    Returns:
        The `Policy`, whose `scaler` the next `wrap` will use.

    Raises:
        ValueError: If there is no policy of that name.

    >>> _ = set_global_policy("mixed_bfloat16")
    >>> keras.layers.Dense(1).compute_dtype
    'bfloat16'
    >>> _ = set_global_policy("float32")
    """
    policy = as_policy(policy_or_name, "policy_or_name")
    _install(policy, copy.copy(policy._dtypes))  # noqa: SLF001
    return policy


def global_policy() -> Policy:
    """Looks up the global policy, whether kerasmp or Keras set it last.

    Returns:
        The `Policy`.

    >>> keras.config.set_dtype_policy("float32")
    >>> global_policy().name
    'float32'
    """
    dtypes = keras.config.dtype_policy()
    if _global is not None and _global[1] is dtypes:
        return _global[0]
    policy = Policy(dtypes.name if dtypes.name in NAMES else "float32")
    # Keras has policies that `Policy` would refuse by name, such as float64.
    policy._dtypes = dtypes  # noqa: SLF001
    _install(policy, dtypes)
    return policy


def bfloat16_scope() -> contextlib.AbstractContextManager[Policy]:
    """Has the layers of a `with` block store float32 and compute in bfloat16.

    Returns:
        A context manager, which yields the `Policy`.

    >>> with bfloat16_scope():
    ...     keras.layers.Dense(1).dtype_policy.name
    'mixed_bfloat16'
    """
    return Policy("mixed_bfloat16").scope()


def as_policy(value: Any, argument: str = "policy") -> Policy:
    if isinstance(value, Policy):
        return value
    name = value.name if isinstance(value, keras.DTypePolicy) else value
    return Policy(validation.one_of(argument, name, NAMES))


def resolved(value: Policy | str) -> Policy:
    """Returns the policy for an argument, preferring the global one if it has that name.

    That way, the global policy's scaler becomes the optimizer's.
    """
    policy = as_policy(value)
    by_name = not isinstance(value, Policy) and global_policy().name == policy.name
    return global_policy() if by_name else policy


def next_scaler(policy: Policy, default: LossScaler | None = None) -> LossScaler:
    """Returns a scaler for one more optimizer. `default` is used if the user has chosen none."""
    if default is not None and not policy._scaler_was_chosen:  # noqa: SLF001
        return default
    return unused(policy.scaler)


def adopt(policy: Policy, scaler: LossScaler) -> None:
    """Makes a new optimizer's scaler the one that the policy shows."""
    policy._scaler = scaler  # noqa: SLF001


# This pairs kerasmp's global policy with the object that Keras was given for it. If Keras now holds
# another object, the user has set the policy through Keras since.
_global: tuple[Policy, keras.DTypePolicy] | None = None


def _install(policy: Policy, dtypes: keras.DTypePolicy) -> None:
    global _global
    keras.config.set_dtype_policy(dtypes)
    _global = policy, dtypes


def _cast(tree: Any, dtype: str) -> Any:
    def cast(leaf: Any) -> Any:
        if not (isinstance(leaf, float) or formats.is_float(getattr(leaf, "dtype", None))):
            return leaf
        return keras.ops.cast(np.asarray(leaf) if isinstance(leaf, float) else leaf, dtype)

    return keras.tree.map_structure(cast, tree)
