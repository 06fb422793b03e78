"""Where a model's next `fit` finds the framework's own generators, from which its layers may draw.

As in stock Keras, that is wherever they are. But a model that was loaded goes on where its file
left them, and a model that finds them where such a run has left them goes on where it was itself.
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
    """They are from a file, whose script had that `seed`, or from the end of the last run."""

    states: States
    is_loaded: bool = False
    seed: int | None = None


def are_waiting(model: keras.Model) -> bool:
    """Whether a file has given it states that no run has taken yet."""
    own = attached(model, _Draws)
    return own is not None and own.is_loaded


def to_save(model: keras.Model) -> States:
    own = attached(model, _Draws)
    return own.states if own and own.is_loaded else trainer.generator_states()


def note_loaded(model: keras.Model, states: States, seed: int | None) -> None:
    attach(model, _Draws(states, True, seed))


@contextlib.contextmanager
def going_on(model: keras.Model) -> Iterator[None]:
    """Around a run's steps. It begins after Keras has built the model, which draws too."""
    now = trainer.generator_states()
    own = attached(model, _Draws)
    is_moved = bool(now) and all(
        np.array_equal(_AFTER_A_LOADED_RUN.get(k, ()), now[k]) for k in now
    )
    is_resumed = bool(own and (global_seed() in (None, own.seed) if own.is_loaded else is_moved))
    if is_resumed:
        assert own
        trainer.set_generator_states(own.states)
    attach(model, _Draws({}))
    try:
        yield
    finally:
        states = trainer.generator_states()
        attach(model, _Draws(states))
        _AFTER_A_LOADED_RUN.clear()
        _AFTER_A_LOADED_RUN.update(states if is_resumed else {})
