"""Float32 masters: the inner optimizer trains these in place of 16-bit variables."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from kerasmp import _keras, errors, formats
from kerasmp.replicas import Replicas

# For each variable that an edit may change, by index: its rows, or None for all of it.
Reach = Mapping[int, tf.Tensor | None]

_KEPT_ON_INNER = "kerasmp_masters"


class Masters:
    """Pairs each of the model's `variables` with its `target`: its master, or itself."""

    def __init__(
        self, inner: keras.optimizers.Optimizer, variables: Sequence[Any], replicas: Replicas
    ) -> None:
        self.variables = list(map(_require_variable, variables))
        self.overwritten = [getattr(v, "overwrite_with_gradient", False) for v in self.variables]
        if any(self.overwritten) and replicas.count > 1:
            raise ValueError(
                "Variables with `overwrite_with_gradient`, such as those of float8 layers, cannot "
                "be summed over replicas. Train them on one device."
            )
        self.targets = [
            _make_master(inner, v) if formats.is_16_bit(v.dtype) and not overwritten else v
            for v, overwritten in zip(self.variables, self.overwritten, strict=True)
        ]
        self.own = {i: t for i, t in enumerate(self.targets) if t is not self.variables[i]}
        self._inner = inner
        self._replicas = replicas
        self._indices = {_keras.variable_key(inner, v): i for i, v in enumerate(self.variables)}

    @classmethod
    def build(
        cls, inner: keras.optimizers.Optimizer, variables: Sequence[Any], replicas: Replicas
    ) -> "Masters":
        """Builds `inner` on the targets. The masters stay with it, for any later wrapper."""
        if _KEPT_ON_INNER not in vars(inner):
            masters = cls(inner, _keras.built_on(inner) if inner.built else variables, replicas)
            if not inner.built:
                inner.build(masters.targets)
                inner.built = True
            vars(inner)[_KEPT_ON_INNER] = masters
        return vars(inner)[_KEPT_ON_INNER]

    def index(self, variable: Any) -> int:
        index = self._indices.get(_keras.variable_key(self._inner, _require_variable(variable)))
        if index is None:
            name = _keras.path_of(variable)
            raise ValueError(
                f"Unknown variable: {name}. An optimizer serves only the variables that it was "
                "built with. Call `optimizer.build(all_variables)` first, or wrap a new optimizer."
            )
        return index

    def everything(self) -> Reach:
        return dict.fromkeys(self.own)

    @contextlib.contextmanager
    def editing(self, reach: Reach) -> Iterator[None]:
        """Inside, the masters are current; afterwards, the variables follow them."""
        self.refresh(reach)
        yield
        for index, rows in self._mastered(reach):
            self._replicas.each(lambda: self._write_back(index, rows))  # noqa: B023

    def refresh(self, reach: Reach) -> None:
        """Takes over the values that someone else has given the variables.

        `set_weights`, `load_weights` and `assign` tell no optimizer. But an element that no longer
        equals its rounded master must have been set from outside.
        """
        for index, rows in self._mastered(reach):
            self._replicas.each(lambda: self._refresh(index, rows))  # noqa: B023

    def _mastered(self, reach: Reach) -> list[tuple[int, tf.Tensor | None]]:
        return [(index, rows) for index, rows in reach.items() if index in self.own]

    def _refresh(self, index: int, rows: tf.Tensor | None) -> None:
        coarse, fine = _read(self.variables[index], rows), _read(self.own[index], rows)
        untouched = tf.equal(formats.saturate(fine, coarse.dtype), coarse)
        _write(self.own[index], rows, tf.where(untouched, fine, formats.widen(coarse)))

    def _write_back(self, index: int, rows: tf.Tensor | None) -> None:
        variable = self.variables[index]
        _write(variable, rows, formats.saturate(_read(self.own[index], rows), variable.dtype))


def require_float32_slots(inner: keras.optimizers.Optimizer) -> None:
    if inner.built and any(formats.is_16_bit(v.dtype) for v in _keras.built_on(inner)):
        raise ValueError(
            f"`optimizer` is already built on 16-bit variables, without masters. Received: "
            f"{inner.name!r}. Wrap an unbuilt one: `type(opt).from_config(opt.get_config())`. "
            "`load_weights` then brings a saved state over."
        )


def _require_variable(variable: Any) -> Any:
    if not isinstance(variable, keras.Variable | tf.Variable):
        expected = (
            "a Keras variable or a `tf.Variable`, not passed through a `tf.function` argument"
        )
        raise errors.invalid("variable", variable, expected)
    return variable


def _make_master(inner: keras.optimizers.Optimizer, variable: Any) -> keras.Variable:
    value = formats.widen(tf.convert_to_tensor(_keras.local(variable)))
    master = keras.Variable(value, dtype="float32", autocast=False, name="master")
    # Weight decay, Muon and MultiOptimizer all choose by name, by path or by identity.
    _keras.name_like(master, variable)
    _keras.inherit_decay_exclusion(inner, variable, master)
    master.constraint = variable.constraint
    return master


def _read(variable: Any, rows: tf.Tensor | None) -> tf.Tensor:
    storage = _keras.local(variable)
    return storage.value() if rows is None else storage.sparse_read(rows)


def _write(variable: Any, rows: tf.Tensor | None, value: tf.Tensor) -> None:
    if rows is None:
        _keras.local(variable).assign(value, read_value=False)
    else:
        _keras.scatter(tf.raw_ops.ResourceScatterUpdate, variable, rows, value)
