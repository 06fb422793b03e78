"""Steps into the call of every layer of a model, for as long as a block lasts."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasmp import _keras, formats

# Given a layer's path, its `call` and the arguments, returns the outputs.
Hook = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


@contextlib.contextmanager
def hooked(operations: Mapping[str, keras.Operation], hook: Hook) -> Iterator[None]:
    def stand_in(path: str, call: Callable[..., Any]) -> Callable[..., Any]:
        @tf.autograph.experimental.do_not_convert
        @functools.wraps(call)
        def hooked_call(*args: Any, **kwargs: Any) -> Any:
            return hook(path, call, args, kwargs)

        return hooked_call

    with contextlib.ExitStack() as stack:
        for path, operation in operations.items():
            stack.enter_context(_keras.patched(operation, call=stand_in(path, operation.call)))
        yield


@contextlib.contextmanager
def harmless(model: keras.Layer) -> Iterator[None]:
    """Inside, calls of the model change no weight, statistic, metric or seed.

    Nested `tf.function`s run as plain Python, or they would hide their layers and reuse old traces.
    """
    was_eager = tf.config.functions_run_eagerly()
    mapping = [(variable, _keras.local(variable)) for variable in model.variables]
    tf.config.run_functions_eagerly(True)
    try:
        with keras.StatelessScope(mapping, collect_losses=True), np.errstate(over="ignore"):
            yield
    finally:
        tf.config.run_functions_eagerly(was_eager)


def invoke(model: keras.Layer, x: Any, training: bool) -> Any:
    return model(x, training=training) if _keras.takes_training(model) else model(x)


def tensors_in(structure: Any) -> list[tf.Tensor]:
    return [leaf for leaf in tf.nest.flatten(structure) if isinstance(leaf, tf.Tensor)]


def floats_in(structure: Any) -> list[tf.Tensor]:
    return [tensor for tensor in tensors_in(structure) if formats.is_float(tensor.dtype)]


def map_floats(fn: Callable[[tf.Tensor], tf.Tensor], structure: Any) -> Any:
    """Puts `fn(tensor)` in place of each float tensor, keeping what Keras has attached to it."""

    def replace(leaf: Any) -> Any:
        if not floats_in(leaf):
            return leaf
        return _keras.stand_in(fn(leaf), leaf)

    return tf.nest.map_structure(replace, structure)
