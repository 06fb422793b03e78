"""Catches whatever a user's code may raise. No other module catches errors so broadly."""

import contextlib
import dataclasses
import traceback
import warnings
from collections.abc import Iterator

from kerasmp._keras import interception
from kerasmp._keras.contract import ContractError
from kerasmp.backend import devices

# If kerasmp's own code raises one of these, that is a programming mistake and not bad input.
_BUGS = AssertionError, AttributeError, LookupError, NameError, TypeError, ZeroDivisionError


@dataclasses.dataclass
class Outcome:
    """Holds the error that a block has raised, or None if it has not raised."""

    error: Exception | None = None


@contextlib.contextmanager
def catching(*, even_memory: bool = False) -> Iterator[Outcome]:
    """Catches an error from a run of the user's code, and hands it to the caller.

    Such an error says something about the model or its policy. Two kinds do not, and are not
    caught: a name that Keras lacks, and running out of memory unless `even_memory` is set.

    >>> with catching() as outcome:
    ...     1 / 0
    >>> outcome.error
    ZeroDivisionError('division by zero')
    """
    outcome = Outcome()
    try:
        yield outcome
    except Exception as error:
        is_broken = any(isinstance(cause, ContractError) for cause in _causes(error))
        if is_broken or (is_out_of_memory(error) and not even_memory):
            raise
        outcome.error = error


@contextlib.contextmanager
def attempting(*, even_memory: bool = False) -> Iterator[None]:
    """Catches as `catching` does, for a caller that carries on without looking at the error.

    A bug in kerasmp's own code would then go unseen, so such an error gives a warning.
    """
    with catching(even_memory=even_memory) as outcome:
        yield
    place = _place_of_own_bug(outcome.error) if outcome.error else None
    if place:
        warnings.warn(
            f"kerasmp has a bug in {place}: {outcome.error!r}. It goes on without that part of its "
            "work. Please report this.",
            RuntimeWarning,
            stacklevel=3,
        )


def _place_of_own_bug(error: Exception) -> str | None:
    """Returns the line of kerasmp that raised the error, if it is of a kind that means a bug."""
    *_, first = _causes(error)
    frames = list(traceback.walk_tb(first.__traceback__))
    if not (frames and isinstance(first, _BUGS)):
        return None
    frame, line = frames[-1]
    module = frame.f_globals.get("__name__", "")
    # A wrong argument to the user's own method is raised in the interception, which only passed it
    # on.
    is_ours = module.startswith("kerasmp.") and module != interception.__name__
    return f"{module}, line {line}" if is_ours else None


@contextlib.contextmanager
def advising_on_memory(advice: str) -> Iterator[None]:
    """Appends the advice to the message of an out-of-memory error that the block raises."""
    try:
        yield
    except Exception as error:
        if devices.is_out_of_memory(error):
            devices.add_to_message(error, advice)
        raise


def is_out_of_memory(error: Exception) -> bool:
    return any(map(devices.is_out_of_memory, _causes(error)))


def _causes(error: BaseException | None) -> Iterator[Exception]:
    """Yields an error and its causes.

    Keras wraps an error from a layer's call in one of its own.
    """
    while isinstance(error, Exception):
        yield error
        error = error.__cause__ or (error.__context__ if error.__suppress_context__ else None)
