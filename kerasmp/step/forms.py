"""Defines the two forms of the step, which give the same results.

On a CPU the step branches, so a skipped step costs nothing. On an accelerator, the host would have
to wait for the condition of each branch. There the step does all the work, and each write selects
between the new value and the old. The condition of such a write is its *gate*.
"""

from collections.abc import Callable, Sequence
from typing import final

import keras

from kerasmp.backend import Gate, Tensor, Variable, backend, devices
from kerasmp.backend.interfaces.ops import T
from kerasmp.backend.slicing import as_on_a_cpu


@final
class Branching:
    """Implements the form for a CPU, which skips the work that would have no effect."""

    def when(self, condition: Tensor, change: Callable[[Gate], None]) -> None:
        """Has `change` take effect only if the condition holds.

        `change` must obey the gate it gets.
        """
        backend.branch(condition, lambda: change(None), None)

    def unless(self, condition: Tensor, usual: T, other: Callable[[], T]) -> T:
        """Returns `usual if condition else other()`, for structures of tensors."""
        return backend.branch(~condition, other, usual)

    def branch(self, condition: Tensor, function: Callable[[], T], otherwise: T) -> T:
        """Takes a real branch in both forms, for work that costs more than the wait."""
        return backend.branch(condition, function, otherwise)


@final
class Selecting:
    """Implements the form for an accelerator, with the same methods as `Branching`."""

    def when(self, condition: Tensor, change: Callable[[Gate], None]) -> None:
        change(condition)

    def unless(self, condition: Tensor, usual: T, other: Callable[[], T]) -> T:
        return keras.tree.map_structure(lambda a, b: backend.where(condition, a, b), usual, other())

    def branch(self, condition: Tensor, function: Callable[[], T], otherwise: T) -> T:
        return backend.accelerator_branch(condition, function, otherwise)


Form = Branching | Selecting


def for_device_of(variable: Variable) -> Form:
    return Branching() if as_on_a_cpu(devices.is_on_cpu(variable)) else Selecting()


def both(gate: Gate, condition: Tensor) -> Tensor:
    return condition if gate is None else gate & condition


def write(variable: Variable, value: Tensor, only_if: Gate, rows: Tensor | None = None) -> None:
    if only_if is not None:
        value = backend.where(only_if, value, backend.read(variable, rows))
    backend.write(variable, value, rows)


def add(variable: Variable, value: Tensor, only_if: Gate, rows: Tensor | None = None) -> None:
    backend.add(variable, value if only_if is None else backend.where(only_if, value, 0), rows)


def count(variable: Variable, only_if: Gate) -> None:
    backend.add(variable, 1 if only_if is None else keras.ops.cast(only_if, variable.dtype))


def take_back(variables: Sequence[Variable], before: Sequence[Tensor], only_if: Gate) -> None:
    """Restores variables from their snapshots, unless the gate `only_if` holds.

    It is for code that has written them without knowing about gates.
    """
    if only_if is not None:
        for variable, old in zip(variables, before, strict=True):
            backend.write(variable, backend.where(only_if, backend.read(variable), old))
