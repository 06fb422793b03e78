"""Float32 masters: the inner optimizer trains these in place of 16-bit variables."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, final

import keras
from keras.optimizers import Optimizer

from kerasmp._internal import formats, keras_private, validation
from kerasmp.backend import backend
from kerasmp.backend.interface import Gate, Tensor, Variable
from kerasmp.backend.replicas import Replicas
from kerasmp.step import forms

# For each variable that an edit may change, by index: its rows, or None for all of it.
Rows = Mapping[int, Tensor | None]


@final
class MasterWeights:
    """Pairs each of the model's `variables` with its `target`: its master, or itself."""

    def __init__(self, inner: Optimizer, variables: Sequence[Variable], replicas: Replicas) -> None:
        self.variables = list(variables)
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
        self._replicas = replicas
        self._indices = {keras_private.variable_key(v): i for i, v in enumerate(self.variables)}

    def index(self, variable: Variable) -> int:
        index = self._indices.get(keras_private.variable_key(require_trainable(variable)))
        if index is None:
            raise ValueError(
                f"Unknown variable: {keras_private.path_of(variable)}. An optimizer serves only "
                "the variables that it was built with. Call `optimizer.build(all_variables)` "
                "first, or wrap a new optimizer."
            )
        return index

    def everything(self) -> Rows:
        return dict.fromkeys(self.own)

    @contextlib.contextmanager
    def editing(self, rows: Rows, only_if: Gate = None) -> Iterator[None]:
        """Inside, the masters are current; afterwards, the variables follow them."""
        self.refresh(rows, only_if)
        yield
        for index in self.own.keys() & rows.keys():
            self._replicas.each(lambda: self._write_back(index, rows[index], only_if))  # noqa: B023

    def refresh(self, rows: Rows, only_if: Gate = None) -> None:
        """Takes over the values that someone else has given the variables.

        `set_weights`, `load_weights` and `assign` tell no optimizer. But an element that no longer
        equals its rounded master must have been set from outside.
        """
        for index in self.own.keys() & rows.keys():
            self._replicas.each(lambda: self._refresh(index, rows[index], only_if))  # noqa: B023

    def _refresh(self, index: int, rows: Tensor | None, only_if: Gate) -> None:
        coarse, fine = (backend.read(v, rows) for v in (self.variables[index], self.own[index]))
        # By their bits, since XLA may compare 16-bit floats in float32 and drop the rounding.
        was, now = (
            backend.bitcast(x, "int16") for x in (formats.saturate(fine, coarse.dtype), coarse)
        )
        is_new = forms.both(only_if, was != now)
        backend.write(
            self.own[index], backend.where(is_new, formats.to_float32(coarse), fine), rows
        )

    def _write_back(self, index: int, rows: Tensor | None, only_if: Gate) -> None:
        variable = self.variables[index]
        rounded = formats.saturate(backend.read(self.own[index], rows), variable.dtype)
        forms.write(variable, rounded, only_if, rows)


# An inner optimizer's slots belong to its masters, so those outlast the wrapper that made them.
_BY_INNER: "weakref.WeakKeyDictionary[Optimizer, MasterWeights]" = weakref.WeakKeyDictionary()


def build(inner: Optimizer, variables: Sequence[Variable], replicas: Replicas) -> MasterWeights:
    """Makes the masters, and builds `inner` on the targets."""
    if inner not in _BY_INNER:
        masters = MasterWeights(inner, variables, replicas)
        if not inner.built:
            inner.build(masters.targets)
            inner.built = True
        _BY_INNER[inner] = masters
    return _BY_INNER[inner]


def require_float32_slots(inner: Optimizer) -> None:
    if inner.built and any(formats.is_16_bit(v.dtype) for v in keras_private.built_on(inner)):
        raise ValueError(
            f"`optimizer` is already built on 16-bit variables, without masters. Received: "
            f"{inner.name!r}. Wrap an unbuilt one: `type(opt).from_config(opt.get_config())`. "
            "`load_weights` then brings a saved state over."
        )


def require_trainable(variable: Any) -> Variable:
    if not backend.is_variable(variable):
        expected = "a Keras variable or a `tf.Variable`, not passed as a traced function's argument"
        raise validation.invalid("variable", variable, expected)
    if not formats.is_float(variable.dtype):
        raise ValueError(
            f"kerasmp trains real floating-point variables, whose gradients it measures and "
            f"scales. Received: {keras_private.path_of(variable)}, of dtype "
            f"{formats.dtype_name(variable.dtype)}. Keep a complex weight as two real ones, and "
            "make any other `trainable=False`."
        )
    return variable


def _make_master(inner: Optimizer, variable: Variable) -> keras.Variable:
    master = backend.new_master(variable)
    keras_private.inherit_decay_exclusion(inner, variable, master)
    return master
