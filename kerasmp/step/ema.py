"""The moving average of the weights. It lives in the inner optimizer's own variables."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import keras
import tensorflow as tf
from keras.optimizers import Optimizer

from kerasmp import _keras
from kerasmp.replicas import Replicas
from kerasmp.step.masters import Masters

Pairs = list[tuple[Any, keras.Variable]]


def parts_of(inner: Optimizer) -> list[Optimizer]:
    """The optimizers that do the work: a `MultiOptimizer`'s, or just this one."""
    return list(getattr(inner, "optimizers", [inner]))


class Averages:
    def __init__(
        self, inner: Optimizer, masters: Masters, replicas: Replicas, *, warmup: bool
    ) -> None:
        self._inner = inner
        self._masters = masters
        self._replicas = replicas
        self._warmup = warmup
        for part, pairs in self._parts():
            if masters.own:
                _keras.replace_averages(part, _Unswappable(_averages(part)))
            # `SwapEMAWeights` does not ask whether there has been an update.
            if part.iterations.numpy() == 0:
                self._each_pair(pairs, lambda weight, average: average.assign(weight))

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Moves the averages once, after the update that is made inside."""
        parts = self._parts()
        updates = [_updates(part) for part, _ in parts]
        with self._hidden_from_keras():
            yield
        for (part, pairs), n in zip(parts, updates, strict=True):
            self._move(part, pairs, n)

    def finalize(self) -> None:
        """Ends `fit` as Keras does: the averages become the weights."""
        if self._parts() or _keras.overrides(self._inner, "finalize_variable_values"):
            with self._masters.editing(self._masters.everything()):
                for part, pairs in self._parts():
                    self._overwrite_if(_updates(part) > 0, pairs)
                with self._hidden_from_keras():
                    self._inner.finalize_variable_values(self._masters.targets)

    @contextlib.contextmanager
    def swapped(self) -> Iterator[None]:
        pairs = [pair for part, pairs in self._parts() if _updates(part) > 0 for pair in pairs]
        self._masters.refresh(self._masters.everything())
        # A copy, not an exchange: a file saved inside still has the averages as its averages.
        trained = [(weight, _keras.local(weight).read_value()) for weight, _ in pairs]
        try:
            self._set_weights(pairs)
            yield
        finally:
            self._set_weights(trained)

    def _move(self, part: Optimizer, pairs: Pairs, updates: tf.Tensor) -> None:
        n = tf.cast(updates, tf.float32)
        momentum = tf.cast(part.ema_momentum, tf.float32)
        if self._warmup:
            momentum = tf.minimum(momentum, (1 + n) / (10 + n))
        momentum = tf.where(n > 0, momentum, 0.0)

        def move(weight: tf.Variable, average: tf.Variable) -> None:
            kept = tf.cast(momentum, average.dtype)
            average.assign(kept * average + (1 - kept) * weight, read_value=False)

        self._each_pair(pairs, move)
        if part.ema_overwrite_frequency:
            self._overwrite_if(tf.equal((updates + 1) % part.ema_overwrite_frequency, 0), pairs)

    def _overwrite_if(self, condition: tf.Tensor, pairs: Pairs) -> None:
        tf.cond(condition, lambda: self._each_pair(pairs, lambda w, a: w.assign(a)), lambda: None)

    def _set_weights(self, pairs: Pairs) -> None:
        with self._masters.editing(self._masters.everything()):
            self._each_pair(pairs, lambda weight, value: weight.assign(value))

    def _each_pair(self, pairs: Pairs, fn: Callable[[Any, Any], Any]) -> None:
        self._replicas.each(lambda: [fn(_keras.local(a), _keras.local(b)) for a, b in pairs])

    def _parts(self) -> list[tuple[Optimizer, Pairs]]:
        parts = []
        for part in parts_of(self._inner):
            if part.use_ema and part.built:
                pairs = zip(_keras.built_on(part), _averages(part), strict=True)
                parts.append((part, [pair for pair in pairs if pair[1] is not None]))
        return parts

    @contextlib.contextmanager
    def _hidden_from_keras(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for part in parts_of(self._inner):
                stack.enter_context(_keras.patched(part, use_ema=False))
            yield


def require_ema(inner: Optimizer) -> None:
    if not any(part.use_ema for part in parts_of(inner)):
        raise ValueError(
            "This optimizer keeps no moving average. "
            "Pass `use_ema=True` to the constructor of the optimizer that you wrap."
        )


class _Unswappable:
    """Stands in for the averages, which `SwapEMAWeights` would swap with the masters."""

    def __init__(self, averages: list[Any]) -> None:
        self.averages = averages

    def __iter__(self) -> NoReturn:
        raise ValueError(
            "`SwapEMAWeights` cannot reach 16-bit weights behind their float32 masters. Remove it, "
            "and evaluate or save inside `with model.optimizer.ema_weights():`."
        )


def _averages(part: Optimizer) -> list[Any]:
    averages = _keras.averages(part)
    if averages is None:
        raise ValueError(
            "`use_ema` must be set before the optimizer is built. Pass it to the constructor."
        )
    return averages.averages if isinstance(averages, _Unswappable) else list(averages)


def _updates(part: Optimizer) -> tf.Tensor:
    return tf.convert_to_tensor(part.iterations)
