"""Makes graphs, branches and XLA programs.

XLA never frees a program, and each takes megabytes. So a program here belongs to no model: it takes
variables' handles as arguments, and serves every model that has the same shapes.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import tensorflow as tf
from packaging.version import Version

from kerasmp.backend.tensorflow import private

T = TypeVar("T")

# Before TensorFlow 2.22, XLA on a CPU copies each variable that a branch updates.
CPU_BRANCHES_UPDATE_IN_PLACE = Version(tf.__version__).release >= (2, 22)


def graph_of(function: Callable[..., Any], *, xla: bool) -> Any:
    # TensorFlow counts traces by code object, and would warn of retracing at the fifth optimizer. A
    # new `partial` has a count of its own.
    own = functools.partial(function)
    return tf.function(own, jit_compile=xla, autograph=False, reduce_retracing=True)


def compiled(function: Callable[..., T], *args: Any) -> T:
    """Calls a function that depends on its arguments alone, compiled once for their shapes."""
    return _program(function, signature(args))(*args)


def signature(structure: Any) -> Hashable:
    return tuple(
        (str(leaf.shape), leaf.dtype) if tf.is_tensor(leaf) else leaf
        for leaf in tf.nest.flatten(structure)
    )


def branch(condition: tf.Tensor, function: Callable[[], T], otherwise: T) -> T:
    """Does what `tf.cond` does, but keeps the branch as one op.

    On one CPU, TensorFlow's usual switch for each tensor would cost more than the ops behind it.
    """
    graph = tf.compat.v1.get_default_graph()
    known = len(graph.get_operations())
    result = tf.cond(condition, function, lambda: otherwise)
    if not (tf.executing_eagerly() or tf.distribute.has_strategy()):
        for op in graph.get_operations()[known:]:
            if op.type in ("If", "StatelessIf"):
                private.keep_whole(op)
    return result


def with_more_rows(x: tf.Tensor, count: Any) -> tf.Tensor:
    """Appends rows of zeros, so that tensors of different lengths can share one program."""
    other_axes = [[0, 0] for _ in range(x.shape.rank - 1)]
    return tf.pad(x, [[0, count], *other_axes])


def is_on_cpu(variable: tf.Variable) -> bool:
    return tf.DeviceSpec.from_string(variable.device).device_type in ("CPU", None)


@functools.cache
def xla_works() -> bool:
    """Says whether XLA can compile here. Some builds and device plug-ins come without it."""
    with tf.init_scope():
        try:
            tf.function(tf.square, jit_compile=True, autograph=False)(tf.ones(()))
        except tf.errors.OpError:
            return False
    return True


@functools.cache
def _program(function: Callable[..., Any], _signature: Hashable) -> Callable[..., Any]:
    return graph_of(function, xla=True)
