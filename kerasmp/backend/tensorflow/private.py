"""Every use of a private name of TensorFlow, or of Keras's TensorFlow backend."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.distribute import distribute_lib, values_util
from tensorflow.python.distribute import values as distributed
from tensorflow.python.eager import lift_to_graph, record
from tensorflow.python.eager.polymorphic_function import polymorphic_function
from tensorflow.python.framework import config, op_callbacks
from tensorflow.python.ops import control_flow_util
from tensorflow.python.types import core

from kerasmp._internal import keras_private
from kerasmp.backend.inspection import OpWatcher

# Variables


def local(variable: Any) -> tf.Variable:
    """The current replica's own copy of a variable; outside a replica, the first one's."""
    variable = keras_private.storage(variable)
    if isinstance(variable, distributed.DistributedVariable):
        return variable._get_on_device_or_primary()
    return variable


def copies(variable: Any) -> Sequence[tf.Variable]:
    """The current replica's own copy of a variable; outside a replica, all of them."""
    variable = keras_private.storage(variable)
    is_distributed = isinstance(variable, distributed.DistributedVariable)
    replica = values_util.get_current_replica_id_as_int() if tf.distribute.has_strategy() else None
    if is_distributed and replica is None:
        return variable.values
    return [local(variable)]


def name_like(variable: keras.Variable, original: Any) -> None:
    local(variable)._handle_name = local(original).name


def replace_storage(variable: keras.Variable, storage: tf.Variable) -> None:
    variable._value = storage


def checkpoint_as(owner: Any, name: str, variable: keras.Variable) -> None:
    owner._track_trackable(variable, name=name, overwrite=True)


def initialize_traced_variables() -> None:
    """Gives the variables that the current `tf.function` has made so far their first values.

    TensorFlow would do just this when the trace ends, and then leaves out those that have one.
    """
    for _, creator in tf.compat.v1.get_default_graph()._variable_creator_stack:
        if inspect.isfunction(creator):
            waiting = inspect.getclosurevars(creator).nonlocals.get("add_initializers_to")
            # A value that depends on the batch does not exist before the first step.
            with contextlib.suppress(lift_to_graph.UnliftableError):
                polymorphic_function.Function._initialize_uninitialized_variables(None, waiting)


# Strategies


def strategy_of(optimizer: keras.optimizers.Optimizer) -> tf.distribute.Strategy:
    return optimizer._distribution_strategy


def is_default_strategy(strategy: tf.distribute.Strategy) -> bool:
    return strategy is distribute_lib._get_default_strategy()


def per_replica(values: Sequence[Any]) -> Any:
    return distributed.PerReplica(values)


def mirrored(values: Sequence[Any]) -> Any:
    return distributed.Mirrored(values)


def without_merge_call(strategy: tf.distribute.Strategy) -> contextlib.AbstractContextManager[None]:
    """Lets `Optimizer.apply` run in a cross-replica context, on gradients already summed."""
    return keras_private.patched(strategy.extended, _use_merge_call=lambda: False)


# Graphs


def inside_xla() -> bool:
    return control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def keep_whole(cond: tf.Operation) -> None:
    """Makes an `If` stay one op on one device, where it would become a switch for each tensor."""
    cond._set_attr("_lower_using_switch_merge", tf.compat.v1.AttrValue(b=False))


def determinism_enabled() -> bool:
    return config.is_op_determinism_enabled()


# Tensors


class Element(core.Tensor):
    """One number of a tensor, for the logs. It stays on the device until Keras converts them.

    The base class answers `tf.is_tensor` at once. For anything else, a float included, that check
    walks a protocol and costs more than the rest of the logger.
    """

    def __init__(self, tensor: tf.Tensor, index: int) -> None:
        self._tensor, self._index = tensor, index

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(float(self), dtype)

    def __float__(self) -> float:
        return self._tensor._numpy().item(self._index)


def tensor_id(tensor: tf.Tensor) -> int:
    return tensor._id if hasattr(tensor, "numpy") else id(tensor)


def with_gradient_hook(tensor: tf.Tensor, hook: Callable[[Any], Any]) -> tf.Tensor:
    """Unlike with `tf.custom_gradient`, the tape keeps no tensor alive for it."""
    with record.stop_recording():
        twin = tf.identity(tensor)
    record.record_operation("Hook", [twin], [tensor], lambda grad: [hook(grad)])
    return twin


@contextlib.contextmanager
def watching_ops(watch: OpWatcher) -> Iterator[None]:
    def callback(op_type: Any, inputs: Any, _attrs: Any, outputs: Any, *_: Any, **__: Any) -> None:
        watch(tf.compat.as_str(op_type), inputs, outputs)

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)
