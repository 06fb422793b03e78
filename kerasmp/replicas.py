"""Where a step runs: on one device, or on the replicas of a strategy. The two are interchangeable.

Under a strategy the step is written once, for all replicas together, because a `tf.cond` cannot
hold a reduction in a replica's own context. A value that each local replica has is then a list of
*shards*, one for each.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from kerasmp import _keras

T = TypeVar("T")
Shards = list[list[Any]]

_SUPPORTED = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.OneDeviceStrategy,
)


class OneDevice:
    count = 1
    is_chief = True

    def require_step_context(self) -> None:
        if tf.distribute.has_strategy():
            raise ValueError(
                "This optimizer was made outside the strategy that now runs it. "
                "Create the model and the optimizer inside `with strategy.scope():`."
            )

    def creating(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which to make variables, even while a function is traced."""
        return tf.init_scope()

    def together(self, fn: Callable[[Shards], T], values: Sequence[Any] = ()) -> T:
        """Calls `fn` once for all replicas, with each one's `values`."""
        return fn([list(values)])

    def each(self, fn: Callable[..., T], *shards: Sequence[Any]) -> list[T]:
        """Calls `fn` on each local replica, where a variable means that replica's copy."""
        return [fn(*(shard[0] for shard in shards))]

    def sum(self, shards: Shards) -> Shards:
        """Gives every replica the sums over all replicas, on all workers."""
        return shards

    def apply(self, fn: Callable[[list[Any]], Any], shards: Shards) -> None:
        """Calls a Keras optimizer's `apply` on gradients that are already summed."""
        fn(shards[0])


class Replicated:
    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy
        self.count = strategy.num_replicas_in_sync
        self.is_chief = not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy) or bool(
            strategy.extended.should_checkpoint
        )
        with self.creating():
            self._anchor = tf.Variable(0.0, trainable=False, name="replica_anchor")

    def require_step_context(self) -> None:
        if not self._inside_run():
            raise ValueError(
                "An optimizer made under a strategy must be applied inside that `strategy.run`."
            )

    @contextlib.contextmanager
    def creating(self) -> Iterator[None]:
        with tf.init_scope(), self._strategy.scope():
            yield

    def together(self, fn: Callable[[Shards], T], values: Sequence[Any] = ()) -> T:
        if not self._inside_run():
            with self._strategy.scope():
                return fn([list(values) for _ in self._strategy.extended.worker_devices])

        def merged(strategy: tf.distribute.Strategy, boxes: Any) -> T:
            return fn([box.values for box in strategy.experimental_local_results(boxes)])

        return tf.distribute.get_replica_context().merge_call(merged, args=(_Box(values),))

    def each(self, fn: Callable[..., T], *shards: Sequence[Any]) -> list[T]:
        results: list[T] = []

        def on_replica(_anchor: tf.Variable) -> None:
            results.append(fn(*(shard[len(results)] for shard in shards)))

        on_replica = tf.autograph.experimental.do_not_convert(on_replica)
        with self._strategy.scope():
            self._strategy.extended.update(self._anchor, on_replica, group=False)
        return results

    def sum(self, shards: Shards) -> Shards:
        if self.count == 1:
            return shards
        # The copy pins each value to its replica's device, where the reduction looks for it.
        shards = self.each(lambda shard: [tf.identity(value) for value in shard], shards)
        pairs = [(_keras.per_replica(v), self._anchor) for v in zip(*shards, strict=True)]
        sums = self._strategy.extended.batch_reduce_to(tf.distribute.ReduceOp.SUM, pairs)
        copies = map(self._strategy.experimental_local_results, sums)
        return [list(shard) for shard in zip(*copies, strict=True)]

    def apply(self, fn: Callable[[list[Any]], Any], shards: Shards) -> None:
        grads = [v[0] if len(v) == 1 else _keras.mirrored(v) for v in zip(*shards, strict=True)]
        with _keras.without_merge_call(self._strategy):
            fn(grads)

    def _inside_run(self) -> bool:
        return (
            tf.distribute.get_strategy() is self._strategy
            and not tf.distribute.in_cross_replica_context()
        )


class _Box:
    """Carries one replica's values through `merge_call`, which would take a list apart."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = list(values)


Replicas = OneDevice | Replicated


def of(optimizer: keras.optimizers.Optimizer) -> Replicas:
    strategy = _keras.strategy_of(optimizer)
    if isinstance(strategy, _SUPPORTED):
        return Replicated(strategy)
    if not _keras.is_default_strategy(strategy):
        raise ValueError(
            f"kerasmp runs under {', '.join(cls.__name__ for cls in _SUPPORTED)}. "
            f"Received an optimizer made under {type(strategy).__name__}."
        )
    one_device = OneDevice()
    one_device.require_step_context()
    return one_device


def total(replicas: Replicas, values: Sequence[tf.Tensor]) -> tf.Tensor:
    """The sum of one small tensor from each replica."""
    return replicas.sum([[value] for value in values])[0][0]


def unshared_variable(value: Any, name: str) -> tf.Variable:
    """A variable of which each replica has its own value. Reading or saving it sums them."""
    return tf.Variable(
        value,
        name=name,
        trainable=False,
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=tf.VariableAggregation.SUM,
    )
