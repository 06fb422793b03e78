"""Keeps the float32 masters, which the inner optimizer trains in place of 16-bit variables."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, final

import keras
from keras.optimizers import Optimizer

from kerasmp._internal import formats, validation
from kerasmp._keras.interception import Stage, intercepting
from kerasmp._keras.optimizers import (
    built_on,
    inherit_decay_exclusion,
    parts_of,
    repoint,
    set_option,
    variable_key,
)
from kerasmp._keras.records import attach, attached, detach
from kerasmp._keras.variables import path_of
from kerasmp.backend import Gate, Tensor, Variable, backend, trainer
from kerasmp.backend.replicas import Replicas
from kerasmp.step import forms, rounding

# This says what an edit may change: for each variable's index its rows, or None for all rows.
TouchedRows = Mapping[int, Tensor | None]


@final
class MasterWeights:
    """Pairs each of the model's `variables` with the *target* that the inner optimizer trains.

    The target is the variable's master if it has one, and otherwise the variable itself.

    Attributes:
        narrow: The indices of the 16-bit variables that are trained.
        own: The masters of those variables, by index. It is empty unless masters are `wanted`.
        plain: For each variable, whether a rule that computes in float32 can train it.
    """

    def __init__(
        self,
        inner: Optimizer,
        variables: Sequence[Variable],
        replicas: Replicas,
        *,
        wanted: bool,
        ready: Mapping[int, Variable] | None = None,
    ) -> None:
        self.variables = list(variables)
        self.overwritten = [getattr(v, "overwrite_with_gradient", False) for v in self.variables]
        if any(self.overwritten) and replicas.count > 1:
            raise ValueError(
                "Variables with `overwrite_with_gradient`, such as those of float8 layers, cannot "
                "be summed over replicas. Train them on one device."
            )
        self.narrow = {
            index
            for index, variable in enumerate(self.variables)
            if formats.is_16_bit(variable.dtype) and not self.overwritten[index]
        }
        self.plain = [
            formats.dtype_name(variable.dtype) in formats.FORMATS and not overwritten
            for variable, overwritten in zip(self.variables, self.overwritten, strict=True)
        ]
        self.wanted = wanted
        self.own: dict[int, Variable] = {}
        if wanted:
            for index in sorted(self.narrow):
                if ready and index in ready:
                    self.own[index] = ready[index]
                else:
                    self.own[index] = _make_master(inner, variables[index])
        for index in self.narrow:
            keep_precise(self.variables[index], self.own.get(index))
        self.targets = [self.own.get(i, variable) for i, variable in enumerate(self.variables)]
        self._replicas = replicas
        self._indices = {variable_key(v): i for i, v in enumerate(self.variables)}

    def index(self, variable: Variable) -> int:
        index = self._indices.get(variable_key(require_trainable(variable)))
        if index is None:
            raise ValueError(
                f"Unknown variable: {path_of(variable)}. An optimizer serves only "
                "the variables that it was built with. Call `optimizer.build(all_variables)` "
                "first, or wrap a new optimizer."
            )
        return index

    def everything(self) -> TouchedRows:
        return dict.fromkeys(self.own)

    @contextlib.contextmanager
    def editing(self, rows: TouchedRows, only_if: Gate = None) -> Iterator[None]:
        """Refreshes the masters before the block, and rounds them into their variables after it."""
        self.refresh(rows, only_if)
        yield
        for index in self.own.keys() & rows.keys():
            self._replicas.each(lambda: self._write_back(index, rows[index], only_if))  # noqa: B023

    def refresh(self, rows: TouchedRows, only_if: Gate = None) -> None:
        """Copies into the masters any values that other code has given the variables.

        `set_weights`, `load_weights` and `assign` do not tell the optimizer. But an element that no
        longer equals its rounded master must have been set from outside.
        """
        for index in self.own.keys() & rows.keys():
            self._replicas.each(lambda: self._refresh(index, rows[index], only_if))  # noqa: B023

    def _refresh(self, index: int, rows: Tensor | None, only_if: Gate) -> None:
        coarse, fine = (backend.read(v, rows) for v in (self.variables[index], self.own[index]))
        forms.write(self.own[index], refreshed(coarse, fine), only_if, rows)

    def _write_back(self, index: int, rows: Tensor | None, only_if: Gate) -> None:
        variable = self.variables[index]
        rounded = rounding.to_nearest(backend.read(self.own[index], rows), variable.dtype)
        forms.write(variable, rounded, only_if, rows)


class _Precise(NamedTuple):
    """Holds a 16-bit variable's float32 value: its latest master, or a tensor until it has one.

    It is attached to the variable and not to an optimizer, so that the next optimizer finds it.
    """

    source: Any


def keep_precise(variable: Variable, source: Any) -> None:
    """Makes a master or a tensor the source of the variable's `precise_value`.

    With None, the variable loses its source.
    """
    if source is None:
        detach(variable, _Precise)
    else:
        attach(variable, _Precise(source))


def precise_value(variable: Variable) -> Tensor:
    """Returns a variable's value in float32, with the digits that rounding it has left out."""
    value = backend.read(variable)
    precise = attached(variable, _Precise)
    if precise is None or not formats.is_16_bit(variable.dtype):
        return formats.to_float32(value)
    is_master = isinstance(precise.source, keras.Variable)
    return refreshed(value, backend.read(precise.source) if is_master else precise.source)


def refreshed(coarse: Tensor, fine: Tensor) -> Tensor:
    """Returns a master's values, with the variable's own wherever someone has changed those."""
    # The values are compared by their bits, since XLA may compare 16-bit floats in float32 and skip
    # the rounding. XLA may also have computed the master twice, with results that differ in the
    # last bit and round in opposite directions. So both roundings count as unchanged.
    low, high = (rounding.to_nearest(fine * (1 + e), coarse.dtype) for e in (-(2.0**-20), 2.0**-20))
    low, high, now = (backend.bitcast(x, "int16") for x in (low, high, coarse))
    return backend.where((now != low) & (now != high), formats.to_float32(coarse), fine)


def build(
    inner: Optimizer, variables: Sequence[Variable], replicas: Replicas, *, wanted: bool
) -> MasterWeights:
    """Creates the masters, and builds `inner` on the targets, with float32 slots."""
    # The inner optimizer's slots belong to its masters. So the masters are attached to it, and
    # outlast the wrapper that created them.
    masters = attached(inner, MasterWeights)
    if masters is None:
        masters = MasterWeights(inner, variables, replicas, wanted=wanted)
        if not wanted:
            _require_roundable(masters)
        if not inner.built:
            build_with_float32_slots(inner, masters.targets)
            set_option(inner, "built", True)
        attach(inner, masters)
    return masters


def variables_of(inner: Optimizer) -> list[Variable]:
    """Returns the model's variables that a built optimizer trains, directly or through masters."""
    masters = attached(inner, MasterWeights)
    return masters.variables if masters else built_on(inner)


def build_with_float32_slots(inner: Optimizer, variables: Sequence[Variable]) -> None:
    def add_variable(proceed: Any, /, *args: Any, dtype: Any = None, **kwargs: Any) -> Variable:
        dtype = "float32" if dtype and formats.is_16_bit(dtype) else dtype
        return proceed(*args, dtype=dtype, **kwargs)

    is_needed = any(formats.is_16_bit(variable.dtype) for variable in variables)
    widening = intercepting(inner, Stage.WIDEN, add_variable=add_variable)
    with widening if is_needed else contextlib.nullcontext():
        inner.build(variables)


@final
class Retyping:
    """Keeps a built optimizer's state while the variables that it trains change their dtypes.

    A stock optimizer on 16-bit variables gets float32 slots and masters, and must then be wrapped.
    """

    def __init__(self, inner: Optimizer, replicas: Replicas) -> None:
        self._inner = inner
        self._replicas = replicas
        self._targets = built_on(inner)
        old = attached(inner, MasterWeights)
        self._old = old
        self._variables = old.variables if old else self._targets
        self._wanted = old.wanted if old else True
        self._masters = dict(old.own) if old else {}
        self._indices = {id(variable): index for index, variable in enumerate(self._variables)}
        self._is_changed = not old and any(formats.is_16_bit(v.dtype) for v in self._variables)

    def hand_over(self, variable: Variable, value: Tensor, dtype: str) -> None:
        """Gives a variable's master its `precise_value`, before the variable becomes `dtype`."""
        index = self._indices.get(id(variable))
        if index is None:
            return
        self._is_changed = True
        if index in self._masters:
            backend.write(self._masters[index], value)
        elif self._wanted and formats.is_16_bit(dtype):
            with self._replicas.creating():
                self._masters[index] = _make_master(self._inner, variable)

    def finish(self) -> bool:
        """Points the optimizer at the new targets, and says whether anything has changed."""
        if not self._is_changed:
            return False
        inner = self._inner
        if not self._old:
            # A stock optimizer has made its slots in the dtype of its variables.
            for slot in inner.variables:
                if formats.is_16_bit(slot.dtype) and "_packed_" not in slot.name:
                    backend.retype(slot, formats.to_float32(backend.read(slot)))
        with self._replicas.creating():
            new = MasterWeights(
                inner, self._variables, self._replicas, wanted=self._wanted, ready=self._masters
            )
        attach(inner, new)
        for part in {inner, *parts_of(inner)}:
            repoint(part, self._targets, new.targets)
        return True


def require_float32_slots(inner: Optimizer, *, wanted: bool) -> None:
    """Raises if `inner` is already built in a way that conflicts with `master_weights=wanted`."""
    masters = attached(inner, MasterWeights)
    if masters:
        is_unfit = bool(masters.narrow) and masters.wanted != wanted
        how = f"with `master_weights={masters.wanted}`"
    else:
        trained = built_on(inner) if inner.built else []
        is_unfit = any(formats.is_16_bit(v.dtype) for v in trained)
        how = "without masters"
    if is_unfit:
        raise ValueError(
            f"`optimizer` is already built on 16-bit variables, {how}. Received: "
            f"{inner.name!r}. Wrap an unbuilt one: `type(opt).from_config(opt.get_config())`. "
            "`load_weights` then brings a saved state over."
        )


def _require_roundable(masters: MasterWeights) -> None:
    others = [v for v, plain in zip(masters.variables, masters.plain, strict=True) if not plain]
    if masters.narrow and others:
        raise ValueError(
            "`master_weights=False` cannot train 16-bit variables beside float64 ones or those "
            f"of float8 layers. Received: {validation.listed(map(path_of, others))}. "
            "Leave `master_weights` at True."
        )


def require_trainable(variable: Any) -> Variable:
    if not backend.is_variable(variable):
        expected = "a Keras variable or a `tf.Variable`, not passed as a traced function's argument"
        raise validation.invalid("variable", variable, expected)
    if not formats.is_float(variable.dtype):
        raise ValueError(
            f"kerasmp trains real floating-point variables, whose gradients it measures and "
            f"scales. Received: {path_of(variable)}, of dtype "
            f"{formats.dtype_name(variable.dtype)}. Keep a complex weight as two real ones, and "
            "make any other `trainable=False`."
        )
    return variable


def _make_master(inner: Optimizer, variable: Variable) -> keras.Variable:
    with trainer.outside_of_trace():
        master = backend.new_master(variable, precise_value(variable))
    inherit_decay_exclusion(inner, variable, master)
    return master
