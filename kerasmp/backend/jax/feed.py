"""Keeps the batches of JAX's `fit`, which holds the model's state while it runs."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, final

import jax
import keras
import numpy as np

from kerasmp.backend.feeding import Feed
from kerasmp.backend.jax import private


@final
class JaxFeed(Feed):
    """Keeps each batch as a function that returns it.

    An execution's batches may come stacked, and most of them are never asked for. So a batch is cut
    out of its stack only when its function is called.
    """

    def keeping(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        def keep(item: Any) -> Any:
            self._batches += self._batches_in(item)
            return item

        return args[0], map(keep, args[1])

    def peek(self, args: tuple[Any, ...]) -> tuple[Any, Callable[[], tuple[Any, ...]]]:
        item = next(args[1])
        private.give_state_back(self._model, args[0])

        def again() -> tuple[Any, ...]:
            return private.take_state(self._model), itertools.chain([item], args[1])

        return self._batches_in(item)[0](), again

    def peek_once(self, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
        item = next(args[1])
        return self._batches_in(item)[0](), (args[0], itertools.chain([item], args[1]))

    def give_back(self, args: tuple[Any, ...]) -> None:
        trainable, others, optimizers, metrics = private.state_variables(self._model)
        is_training_state = len(args[0]) == 4
        groups = [trainable, others, optimizers, metrics]
        if not is_training_state:
            groups = [trainable, others, metrics]
        for variable, value in zip(
            itertools.chain(*groups), itertools.chain(*args[0]), strict=True
        ):
            variable.assign(value)

    def set_aside(self, args: tuple[Any, ...]) -> Callable[[], tuple[Any, ...]]:
        private.give_state_back(self._model, args[0])
        return lambda: (private.take_state(self._model), args[1])

    def take(self, source: Iterator[Any]) -> list[Any]:
        return list(itertools.islice(source, 1)) if self._is_stacked() else super().take(source)

    def count_in(self, taken: list[Any]) -> int:
        return sum(len(self._batches_in(item)) for item in taken)

    def first_of(self, taken: list[Any]) -> Any:
        return self._batches_in(taken[0])[0]()

    def without_a_step(self, args: tuple[Any, ...], logs: Any) -> Any:
        return logs, args[0]

    def get(self, index: int) -> Any:
        return super().get(index)()

    def whole(self, batch: Any) -> Any:
        def of_this_process(array: Any) -> Any:
            if getattr(array, "is_fully_addressable", True):
                return array
            parts = {shard.index[0].start or 0: shard.data for shard in array.addressable_shards}
            return np.concatenate([parts[start] for start in sorted(parts)])

        return jax.tree.map(of_this_process, batch)

    def release_state(self) -> None:
        self._model.jax_state_sync()

    def train_on(self, function: Callable[..., Any], batch: Any) -> Any:
        batch = jax.tree.map(_across_processes, batch) if jax.process_count() > 1 else batch
        item = private.UNSTACKED([batch]) if self._is_stacked() else batch
        state = private.take_state(self._model)
        try:
            logs, state = function(state, iter([item]))
        finally:
            private.give_state_back(self._model, state)
        return logs

    def _is_stacked(self) -> bool:
        return self._model.steps_per_execution > 1 and private.UNSTACKED is not None

    def _batches_in(self, item: Any) -> list[Callable[[], Any]]:
        if not self._is_stacked():
            return [lambda: item]
        is_list = isinstance(item, private.UNSTACKED)

        def batch(index: int) -> Callable[[], Any]:
            return lambda: item[index] if is_list else jax.tree.map(lambda x: x[index], item)

        return list(map(batch, range(len(item if is_list else jax.tree.leaves(item)[0]))))


def _across_processes(array: Any) -> Any:
    """Makes a global array of a batch from a backup, which has only this process's rows."""
    distribution = keras.distribution.distribution()
    if distribution is None or not getattr(array, "is_fully_addressable", True):
        return array
    layout = distribution.get_data_layout(array.shape).backend_layout
    return jax.make_array_from_process_local_data(layout, np.asarray(array))
