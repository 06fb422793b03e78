"""Decides the state in which a model's next `fit` finds the framework's global generators.

Layers may draw from those generators. Normally a `fit` finds them wherever they happen to be, as in
stock Keras. There are two exceptions:

- A model that was just loaded continues from the states in its file.
- If the generators are still where such a resumed run has left them, any other model continues from
  where its own last run ended.
"""

import contextlib
import dataclasses
from collections.abc import Iterator

import keras
import numpy as np

from kerasmp._keras.records import attach, attached
from kerasmp._keras.variables import global_seed
from kerasmp.backend import trainer

States = dict[str, np.ndarray]
_AFTER_A_LOADED_RUN: States = {}


@dataclasses.dataclass
class _Draws:
    """Holds a model's generator states, which are from a file or from the end of its last run.

    For states from a file, `seed` is the global seed of the script that saved them.
    """

    states: States
    is_loaded: bool = False
    seed: int | None = None


def are_waiting(model: keras.Model) -> bool:
    """Says whether a file has given the model states that no run has used yet."""
    own = attached(model, _Draws)
    return own is not None and own.is_loaded


def to_save(model: keras.Model) -> States:
    own = attached(model, _Draws)
    return own.states if own and own.is_loaded else trainer.generator_states()


def note_loaded(model: keras.Model, states: States, seed: int | None) -> None:
    attach(model, _Draws(states, True, seed))


@contextlib.contextmanager
def going_on(model: keras.Model) -> Iterator[None]:
    """Sets the generators for a run's steps, and notes their states when the block ends.

    Enter it after Keras has built the model, since building draws random numbers too.
    """
    now = trainer.generator_states()
    own = attached(model, _Draws)
    is_moved = bool(now) and all(
        np.array_equal(_AFTER_A_LOADED_RUN.get(k, ()), now[k]) for k in now
    )
    if own is None:
        is_resumed = False
    elif own.is_loaded:
        is_resumed = global_seed() in (None, own.seed)
    else:
        is_resumed = is_moved
    if own and is_resumed:
        trainer.set_generator_states(own.states)
    attach(model, _Draws({}))
    try:
        yield
    finally:
        states = trainer.generator_states()
        attach(model, _Draws(states))
        _AFTER_A_LOADED_RUN.clear()
        if is_resumed:
            _AFTER_A_LOADED_RUN.update(states)
