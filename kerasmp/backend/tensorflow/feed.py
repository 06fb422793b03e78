"""Keeps the batches of TensorFlow's `fit`, which may take them from its iterator inside a graph."""

import contextlib
import functools
import itertools
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any, final

import keras
import numpy as np
import tensorflow as tf

from kerasmp._keras.epochs import TrainingData
from kerasmp.backend.feeding import Feed
from kerasmp.backend.tensorflow import private
from kerasmp.backend.tensorflow.direct_step import DirectStep


@final
class TensorFlowFeed(Feed):
    """Keeps the batches of `fit` in one of two places.

    A batch that passes through Python goes into a list. One that exists only inside a graph goes
    into a staging area.
    """

    def __init__(self, model: keras.Model) -> None:
        super().__init__(model)
        self._area = {"shared_name": f"kerasmp_{uuid.uuid4().hex}"}
        # This is one symbolic batch of the graph, which gives the structure of the staged ones.
        self._staged: Any = None

    def making(self) -> contextlib.AbstractContextManager[None]:
        def keeping(step: Callable[[Any], Any]) -> Callable[[Any], Any]:
            direct = DirectStep(step)

            def keep_and_step(batch: Any) -> Any:
                self._keep(batch)
                return direct(batch)

            return keep_and_step

        return private.around_each_step(self._model, keeping)

    def keeping(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return args

    def peek(self, args: tuple[Any, ...]) -> tuple[Any, Callable[[], tuple[Any, ...]]]:
        batches = [next(args[0]), *itertools.islice(args[0], self._model.steps_per_execution - 1)]
        return batches[0], lambda: (self.again(args[0], batches),)

    def again(self, source: Iterator[Any], taken: list[Any]) -> Iterator[Any]:
        if not isinstance(source, tf.data.Iterator):
            return iter(taken)
        # The batches get the source's unknown axes. For any other shapes, Keras would trace the
        # step once more.
        variants = map(tf.data.experimental.to_variant, map(tf.data.Dataset.from_tensors, taken))
        parts = (tf.data.experimental.from_variant(v, source.element_spec) for v in variants)
        return iter(chained(parts))

    def make_repeatable(self, data: TrainingData, seed: int | None) -> int | None:
        if not data.shuffles_arrays_unseeded:
            return None
        seed = int(tf.random.uniform((), 0, 2**30, tf.int32)) if seed is None else seed
        # The second number counts the passes through the data.
        key = [seed, 0]

        def shuffle(rows: Any) -> Any:
            def draw(found: np.ndarray) -> np.ndarray:
                return np.random.default_rng(key).permutation(found)

            return tf.ensure_shape(tf.numpy_function(draw, [rows], rows.dtype), rows.shape)

        def count_pass() -> None:
            key[1] += 1

        with private.shuffling_by(tf.autograph.experimental.do_not_convert(shuffle)):
            data.remake_tf_dataset(count_pass)
        return seed

    def count(self) -> int:
        return super().count() + int(self._on_area(tf.raw_ops.StageSize) or 0)

    def get(self, index: int) -> Any:
        if index < super().count():
            return super().get(index)
        values = iter(self._on_area(tf.raw_ops.StagePeek, index=index - super().count()))
        leaves = [None if leaf is None else next(values) for leaf in _leaves(self._staged)]
        return tf.nest.pack_sequence_as(self._staged, leaves, expand_composites=True)

    def clear(self) -> None:
        super().clear()
        self._on_area(tf.raw_ops.StageClear)

    def whole(self, batch: Any) -> Any:
        def join(*parts: Any) -> Any:
            if len(parts) == 1 or not tf.is_tensor(parts[0]):
                return None if isinstance(parts[0], tf.experimental.Optional) else parts[0]
            is_sparse = isinstance(parts[0], tf.SparseTensor)
            return tf.sparse.concat(0, list(parts)) if is_sparse else tf.concat(parts, 0)

        strategy = self._model.distribute_strategy
        return tf.nest.map_structure(join, *strategy.experimental_local_results(batch))

    def train_on(self, function: Callable[..., Any], batch: Any) -> Any:
        return function(iter([batch]))

    def _keep(self, batch: Any) -> None:
        if tf.executing_eagerly():
            self._batches.append(batch)
            return
        self._staged = batch
        with tf.device("CPU:0"):
            tf.raw_ops.Stage(values=[v for v in _leaves(batch) if v is not None], **self._area)

    def _on_area(self, op: Callable[..., Any], **arguments: Any) -> Any:
        if self._staged is None:
            return None
        dtypes = [leaf.dtype for leaf in _leaves(self._staged) if leaf is not None]
        with tf.device("CPU:0"):
            return op(dtypes=dtypes, **self._area, **arguments)


def chained(parts: Iterable[tf.data.Dataset]) -> tf.data.Dataset:
    # Tuning is off, because at the end of `fit` tf.data would wait for its tuning thread. That
    # thread sleeps twice as long each time.
    options = tf.data.Options()
    options.autotune.enabled = False
    return functools.reduce(tf.data.Dataset.concatenate, parts).with_options(options)


def _leaves(batch: Any) -> list[Any]:
    return tf.nest.flatten(batch, expand_composites=True)
