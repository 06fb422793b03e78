"""Saves and restores the state of the other callbacks of a `fit`, such as their counters."""

import collections
from collections.abc import Container, Sequence
from typing import Any

import keras
from keras.callbacks import EarlyStopping

from kerasmp._keras.callbacks import COUNTERS, counters_of, set_counters
from kerasmp.training.guard import callback as guard
from kerasmp.training.logger import callback as logger

KINDS = (*COUNTERS, guard.NumericsGuard, logger.LossScaleLogger)


def collect(callbacks: Sequence[Any], changed: Container[int]) -> dict[str, Any]:
    """Returns the state of each callback that a backup covers.

    `changed` holds the positions in `model.weights` of the weights that training changes.
    """
    return {key: _state_of(callback, changed) for key, callback in _by_key(callbacks).items()}


def of_each_process(states: dict[str, Any]) -> dict[str, Any]:
    """Returns the states that differ between processes.

    Only the guard's does: it holds batches, and each process has its own rows of those.
    """
    return {key: state for key, state in states.items() if key.startswith("NumericsGuard")}


def restore(callbacks: Sequence[Any], states: dict[str, Any], model: keras.Model) -> None:
    """Gives the callbacks their saved states.

    Call it after their `on_train_begin`. A callback that the backup does not know starts afresh.
    """
    for key, callback in _by_key(callbacks).items():
        state = states.get(key)
        if state is None:
            continue
        if isinstance(callback, guard.NumericsGuard):
            guard.resume(callback, state)
        elif isinstance(callback, logger.LossScaleLogger):
            logger.history_of(callback).resume(state)
        else:
            set_counters(callback, state)
        best = state.get("best_weights")
        if best:
            pairs = zip(best, model.weights, strict=True)
            best = [w.numpy() if value is None else value for value, w in pairs]
            set_counters(callback, {"best_weights": best})


def has_stopped_early(callbacks: Sequence[Any]) -> bool:
    return any(isinstance(each, EarlyStopping) and each.stopped_epoch for each in callbacks)


def _state_of(callback: Any, changed: Container[int]) -> dict[str, Any]:
    if isinstance(callback, guard.NumericsGuard):
        return guard.state_of(callback)
    if isinstance(callback, logger.LossScaleLogger):
        return logger.history_of(callback).state()
    state = counters_of(callback, _kind(callback))
    best = getattr(callback, "best_weights", None)
    if best:
        state["best_weights"] = [w if index in changed else None for index, w in enumerate(best)]
    return state


def _by_key(callbacks: Sequence[Any]) -> dict[str, Any]:
    """Returns the callbacks that a backup covers, by keys such as "EarlyStopping val_loss 1"."""
    counts: collections.Counter[str] = collections.Counter()
    found = {}
    for callback in (each for each in callbacks if isinstance(each, KINDS)):
        name = f"{_kind(callback).__name__} {getattr(callback, 'monitor', '')}"
        counts[name] += 1
        found[f"{name} {counts[name]}"] = callback
    return found


def _kind(callback: Any) -> type:
    return next(kind for kind in KINDS if isinstance(callback, kind))
