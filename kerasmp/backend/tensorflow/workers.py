"""Lets `fit` and `evaluate` run under `MultiWorkerMirroredStrategy`, where Keras's own raise.

To build the model, Keras averages a whole batch across the workers, which fails for a tuple. And it
averages each value of the logs along its first axis, which a scalar does not have.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from kerasmp.backend.tensorflow import private


@contextlib.contextmanager
def mended(model: keras.Model) -> Iterator[None]:
    if not isinstance(model.distribute_strategy, tf.distribute.MultiWorkerMirroredStrategy):
        yield
        return
    with private.building_by(model, _build), private.reducing_by(_reduce):
        yield


def _build(proceed: Any, model: keras.Model, iterator: Any = None, data_batch: Any = None) -> None:
    """Builds the model on the first replica's rows, since only shapes and dtypes count."""
    for _, _, source in iterator or ():
        data_batch = model.distribute_strategy.experimental_local_results(next(source))[0]
        break
    proceed(model, data_batch=data_batch)


def _reduce(proceed: Any, module: Any, values: Any, strategy: Any, reduction: str) -> Any:
    if reduction != "auto":
        return proceed(module, values, strategy, reduction)

    def mean(value: Any) -> Any:
        parts = strategy.experimental_local_results(value)
        if not tf.as_dtype(tf.convert_to_tensor(parts[0]).dtype).is_floating:
            value = strategy.run(lambda part: tf.cast(part, tf.float32), (value,))
        return strategy.reduce("MEAN", value, axis=None)

    return keras.tree.map_structure(lambda value: None if value is None else mean(value), values)
