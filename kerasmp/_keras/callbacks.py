"""Reads and changes the private state of Keras's own callbacks."""

import contextlib
from collections.abc import Callable
from typing import Any

from keras.callbacks import EarlyStopping, ModelCheckpoint, ReduceLROnPlateau, SwapEMAWeights

from kerasmp._keras import contract
from kerasmp._keras.interception import Stage, instead, intercepting

# These are the attributes in which each callback keeps its progress. They are also the keys of its
# state in a backup.
COUNTERS = {
    EarlyStopping: ("best", "best_epoch", "wait", "stopped_epoch"),
    ReduceLROnPlateau: ("best", "cooldown_counter", "wait"),
    ModelCheckpoint: ("best", "_batches_seen_since_last_saving", "_last_batch_seen"),
}


def counters_of(callback: Any, kind: type) -> dict[str, Any]:
    contract.require(kind.__name__, callback)
    return {name: getattr(callback, name) for name in COUNTERS[kind]}


def set_counters(callback: Any, counters: dict[str, Any]) -> None:
    vars(callback).update(counters)


def swapping_with(
    callback: SwapEMAWeights, swap_in: Callable[[], Callable[[], None]]
) -> contextlib.AbstractContextManager[None]:
    """Has a `SwapEMAWeights` callback swap the weights through `swap_in`, for one block.

    `swap_in` puts the averages into the model, and returns a function that takes them out again.
    """
    contract.require("SwapEMAWeights", callback)
    pending_swap_out: list[Callable[[], None]] = []

    def swap() -> None:
        if not callback._ema_weights_in_model:
            pending_swap_out[:] = [swap_in()]
        elif pending_swap_out:
            pending_swap_out.pop()()

    methods = {
        "_swap_variables": instead(swap),
        "_finalize_ema_values": instead(pending_swap_out.clear),
    }
    return intercepting(callback, Stage.STAND_IN, **methods)


def has_averages_in_model(callback: Any) -> bool:
    return isinstance(callback, SwapEMAWeights) and callback._ema_weights_in_model
