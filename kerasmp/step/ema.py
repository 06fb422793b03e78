"""Keeps the moving average of the weights, in the inner optimizer's own variables."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, final

from keras import ops
from keras.optimizers import Optimizer

from kerasmp._internal import formats
from kerasmp._keras.optimizers import (
    average_slots,
    built_on,
    micro_batches,
    overrides,
    parts_of,
    replace_averages,
    without_options,
)
from kerasmp.backend import Gate, Tensor, Variable, backend
from kerasmp.backend.replicas import Replicas
from kerasmp.step import forms, rounding
from kerasmp.step.master_weights import MasterWeights

# Each pair has a weight, or its master, and the average of that.
Pairs = list[tuple[Variable, Variable]]


@final
class MovingAverage:
    """Moves the averages with each update, and puts them in the weights' place on request."""

    def __init__(
        self,
        inner: Optimizer,
        masters: MasterWeights,
        replicas: Replicas,
        form: forms.Form,
        *,
        warmup: bool,
    ) -> None:
        self._inner = inner
        self._masters = masters
        self._replicas = replicas
        self._form = form
        self._warmup = warmup
        for part, pairs in self._parts():
            if masters.narrow or isinstance(average_slots(part), _Unswappable):
                averages = _averages(part)
                replace_averages(part, _Unswappable(averages) if masters.narrow else averages)
            # The averages start as the weights, since `SwapEMAWeights` swaps them in even before
            # the first update.
            if updates_of(part) == 0:
                self._copy([(average, weight) for weight, average in pairs])

    @contextlib.contextmanager
    def following(self, only_if: Gate) -> Iterator[None]:
        """Moves the averages once, after the update that the block makes."""
        parts = self._parts()
        updates = [updates_of(part) for part, _ in parts]
        yield
        for (part, pairs), n in zip(parts, updates, strict=True):
            self._move(part, pairs, n, only_if)

    def finalize(self) -> None:
        """Replaces the weights by their averages, as Keras does at the end of `fit`."""
        if self._parts() or overrides(self._inner, "finalize_variable_values"):
            with self._masters.editing(self._masters.everything()):
                for part, pairs in self._parts():
                    self._overwrite_if(updates_of(part) > 0, pairs)
                with hidden(self._inner):
                    self._inner.finalize_variable_values(self._masters.targets)

    def swap_in(self) -> Callable[[], None]:
        """Gives the weights the values of their averages, and returns a function to undo that."""
        pairs = [pair for part, pairs in self._parts() if updates_of(part) > 0 for pair in pairs]
        everything = self._masters.everything()
        self._masters.refresh(everything)
        # The averages are copied and not exchanged, so a file that is saved meanwhile has the right
        # ones.
        trained = [(weight, backend.snapshot(weight)) for weight, _ in pairs]
        with self._masters.editing(everything):
            self._copy(pairs)

        def bring_back() -> None:
            with self._masters.editing(everything):
                self._for_each(trained, backend.write)

        return bring_back

    def _move(self, part: Optimizer, pairs: Pairs, updates: Tensor, only_if: Gate) -> None:
        n = ops.cast(updates, "float32")
        momentum = backend.where(n > 0, backend.vector([part.ema_momentum])[0], 0.0)
        if self._warmup:
            momentum = ops.minimum(momentum, (1 + n) / (10 + n))

        def move(weight: Variable, average: Variable) -> None:
            kept = ops.cast(momentum, formats.dtype_name(average.dtype))
            moved = kept * backend.read(average) + (1 - kept) * formats.to_float32(
                backend.read(weight)
            )
            forms.write(average, moved, only_if)

        self._for_each(pairs, move)
        if part.ema_overwrite_frequency:
            is_due = (updates + 1) % part.ema_overwrite_frequency == 0
            self._overwrite_if(forms.both(only_if, is_due), pairs)

    def _overwrite_if(self, condition: Tensor, pairs: Pairs) -> None:
        self._form.when(condition, lambda only_if: self._copy(pairs, only_if))

    def _copy(self, pairs: Pairs, only_if: Gate = None) -> None:
        def copy(to: Variable, source: Variable) -> None:
            value = formats.to_float32(backend.read(source))
            # The rounding is stochastic. If it were to nearest, frequent overwrites would stall the
            # weight.
            if formats.is_16_bit(to.dtype):
                seed = ~rounding.seed(updates_of(self._inner), -1 - self._masters.index(to))
                value = rounding.whole_to_16_bits(value, to.dtype, seed)
            forms.write(to, value, only_if)

        self._for_each(pairs, copy)

    def _for_each(self, pairs: Pairs, function: Callable[[Any, Any], Any]) -> None:
        self._replicas.each(lambda: [function(*pair) for pair in pairs])

    def _parts(self) -> list[tuple[Optimizer, Pairs]]:
        parts = []
        for part in parts_of(self._inner):
            if part.use_ema and part.built:
                pairs = zip(built_on(part), _averages(part), strict=True)
                parts.append((part, [pair for pair in pairs if pair[1] is not None]))
        return parts


def averages_of(inner: Optimizer) -> list[Variable]:
    return [v for part in parts_of(inner) if part.use_ema and part.built for v in _averages(part)]


@contextlib.contextmanager
def hidden(inner: Optimizer) -> Iterator[None]:
    """Turns `use_ema` off for one block, so that Keras's own code leaves the averages alone."""
    with contextlib.ExitStack() as stack:
        for part in parts_of(inner):
            if part.use_ema:
                stack.enter_context(without_options(part, "use_ema"))
        yield


def require_ema(inner: Optimizer) -> None:
    if not any(part.use_ema for part in parts_of(inner)):
        raise ValueError(
            "This optimizer keeps no moving average. "
            "Pass `use_ema=True` to the constructor of the optimizer that you wrap."
        )


@final
class _Unswappable:
    """Hides the averages from a `SwapEMAWeights` that kerasmp has not intercepted.

    That callback would swap them with the masters, or round them to 16 bits.
    """

    def __init__(self, averages: list[Any]) -> None:
        self.averages = averages

    def __iter__(self) -> NoReturn:
        raise ValueError(
            "`SwapEMAWeights` swaps 16-bit weights only as a callback of `fit`, `evaluate` or "
            "`predict`. In a loop of your own, use `with optimizer.ema_weights():`."
        )


def _averages(part: Optimizer) -> list[Any]:
    averages = average_slots(part)
    if averages is None:
        raise ValueError(
            "`use_ema` must be set before the optimizer is built. Pass it to the constructor."
        )
    return averages.averages if isinstance(averages, _Unswappable) else list(averages)


def updates_of(part: Optimizer) -> Tensor:
    """Returns the number of updates so far, which is the present value of `iterations`."""
    count = backend.snapshot(micro_batches(part))
    return count // (part.gradient_accumulation_steps or 1)
