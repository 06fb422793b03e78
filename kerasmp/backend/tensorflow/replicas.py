"""Implements `Replicas` for one TensorFlow device, and for TensorFlow's strategies.

Under a strategy the step runs in a cross-replica context. In a replica's own context, a `tf.cond`
could not contain a reduction.
"""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, final

import keras
import numpy as np
import tensorflow as tf

from kerasmp._keras.variables import replace_storage, storage_of, stored_in
from kerasmp.backend.replicas import Replicas, Shards, T
from kerasmp.backend.tensorflow import private

_SUPPORTED = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.OneDeviceStrategy,
)


@final
class OneDevice(Replicas):
    """Runs the step without a strategy."""

    process_index = 0
    is_one_process = True

    def require_step_context(self) -> None:
        if tf.distribute.has_strategy():
            raise ValueError(
                "This optimizer was made outside the strategy that now runs it. "
                "Create the model and the optimizer inside `with strategy.scope():`."
            )

    def creating(self) -> contextlib.AbstractContextManager[Any]:
        return tf.init_scope()


@final
class Replicated(Replicas):
    """Runs the step on the replicas of a strategy, on one worker or several."""

    can_compile = False

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy
        self.count = strategy.num_replicas_in_sync
        with self.creating():
            self._anchor = tf.Variable(0.0, trainable=False, name="replica_anchor")

    @property
    def process_index(self) -> int:
        return 0 if self.is_one_process else private.worker_index(self._strategy)

    @property
    def is_one_process(self) -> bool:
        return not isinstance(self._strategy, tf.distribute.MultiWorkerMirroredStrategy)

    def require_step_context(self) -> None:
        if not self._inside_run():
            raise ValueError(
                "An optimizer made under a strategy must be applied inside that `strategy.run`."
            )

    @contextlib.contextmanager
    def creating(self) -> Iterator[None]:
        with tf.init_scope(), self._strategy.scope():
            yield

    def unshare(self, variable: Any) -> None:
        shared = storage_of(variable)
        if self.count > 1 and shared.synchronization != tf.VariableSynchronization.ON_READ:
            own = tf.Variable(
                tf.zeros(shared.shape, shared.dtype),
                name=variable.name,
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.SUM,
            )
            own.assign(shared)
            replace_storage(variable, own, variable.dtype)

    def together(self, function: Callable[[Shards], T], values: Sequence[Any] = ()) -> T:
        if not self._inside_run():
            with self._strategy.scope():
                return function([list(values) for _ in self._strategy.extended.worker_devices])

        def merged(strategy: tf.distribute.Strategy, boxes: Any) -> T:
            return function([box.values for box in strategy.experimental_local_results(boxes)])

        return tf.distribute.get_replica_context().merge_call(merged, args=(_Box(values),))

    def each(self, function: Callable[..., T], *shards: Sequence[Any]) -> list[T]:
        results: list[T] = []

        def on_replica(_anchor: tf.Variable) -> None:
            results.append(function(*(shard[len(results)] for shard in shards)))

        on_replica = tf.autograph.experimental.do_not_convert(on_replica)
        with self._strategy.scope():
            self._strategy.extended.update(self._anchor, on_replica, group=False)
        return results

    def sum(self, shards: Shards) -> Shards:
        if self.count == 1:
            return shards
        # The copy pins each value to its replica's device, where the reduction looks for it.
        shards = self.each(lambda shard: [tf.identity(value) for value in shard], shards)
        pairs = [(private.per_replica(v), self._anchor) for v in zip(*shards, strict=True)]
        sums = self._strategy.extended.batch_reduce_to(tf.distribute.ReduceOp.SUM, pairs)
        copies = map(self._strategy.experimental_local_results, sums)
        return [list(shard) for shard in zip(*copies, strict=True)]

    def apply(self, function: Callable[[list[Any]], Any], shards: Shards) -> None:
        grads = [v[0] if len(v) == 1 else private.mirrored(v) for v in zip(*shards, strict=True)]
        with private.without_merge_call(self._strategy):
            function(grads)

    def on_any(self, flags: Any) -> Any:
        return tf.distribute.get_replica_context().all_reduce("SUM", flags) > 0

    def gather(self, value: Any) -> list[Any]:
        own = pickle.dumps(value)
        words = np.frombuffer(own + bytes(-len(own) % 8), np.int64)
        # Each worker's first replica sends the whole value, and its other replicas send nothing.
        # The value starts with the worker's index, since the collective has no fixed order.
        parts = iter([np.concatenate([[self.process_index, len(words)], words])])
        values = self._strategy.experimental_distribute_values_from_function(
            lambda _: tf.constant(next(parts, []), tf.int64)
        )
        rest = self._strategy.gather(values, axis=0).numpy()
        found = {}
        while rest.size:
            found[rest[0]] = pickle.loads(rest[2:].tobytes())
            rest = rest[2 + rest[1] :]
        return [found[index] for index in sorted(found)]

    @contextlib.contextmanager
    def alone(self, variables: Sequence[Any]) -> Iterator[None]:
        # Under the strategy, creating a variable or reading a metric would wait for all workers.
        with private.outside_of_any_strategy(), contextlib.ExitStack() as stack:
            for variable in (each for each in variables if isinstance(each, keras.Variable)):
                stack.enter_context(stored_in(variable, private.local(variable)))
            yield

    def _inside_run(self) -> bool:
        return (
            tf.distribute.get_strategy() is self._strategy
            and not tf.distribute.in_cross_replica_context()
        )


class _Box:
    """Carries one replica's values through `merge_call`, which would take a list apart."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = list(values)


def for_optimizer(optimizer: keras.optimizers.Optimizer) -> Replicas:
    strategy = private.strategy_of(optimizer)
    if isinstance(strategy, _SUPPORTED):
        return Replicated(strategy)
    if not private.is_default_strategy(strategy):
        raise ValueError(
            f"kerasmp runs under {', '.join(cls.__name__ for cls in _SUPPORTED)}. "
            f"Received an optimizer made under {type(strategy).__name__}."
        )
    one_device = OneDevice()
    one_device.require_step_context()
    return one_device
