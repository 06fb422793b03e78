"""Holds every use of a private name of TensorFlow, or of Keras's TensorFlow backend."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.tensorflow import trainer
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.python import pywrap_tfe
from tensorflow.python.client import device_lib
from tensorflow.python.distribute import distribute_lib, values_util
from tensorflow.python.distribute import values as distributed
from tensorflow.python.eager import context, lift_to_graph, record, tape
from tensorflow.python.eager.polymorphic_function import (
    eager_function_run,
    function_context,
    polymorphic_function,
)
from tensorflow.python.framework import config, function_def_to_graph, op_callbacks, ops
from tensorflow.python.ops import (
    control_flow_util,
    gen_math_ops,
    gen_nn_ops,
    gen_random_ops,
    gen_stateless_random_ops_v2,
    nn_ops,
)
from tensorflow.python.trackable.base import Trackable
from tensorflow.python.types import core

from kerasmp._internal import formats
from kerasmp._keras.interception import Stage, Transform, for_this_thread, intercepting, patched
from kerasmp._keras.variables import storage_of
from kerasmp.backend.interfaces import inspection

# Variables


def local(variable: Any) -> tf.Variable:
    """Returns the current replica's copy of a variable, or outside a replica the first one's."""
    variable = storage_of(variable)
    if isinstance(variable, distributed.DistributedVariable):
        return variable._get_on_device_or_primary()
    return variable


def copies(variable: Any) -> Sequence[tf.Variable]:
    """Returns a list of the current replica's copy of a variable.

    Outside a replica, the list has all the copies.
    """
    variable = storage_of(variable)
    is_distributed = isinstance(variable, distributed.DistributedVariable)
    replica = values_util.get_current_replica_id_as_int() if tf.distribute.has_strategy() else None
    if is_distributed and replica is None:
        return variable.values
    return [local(variable)]


def name_like(variable: keras.Variable, original: Any) -> None:
    local(variable)._handle_name = local(original).name


def successor(variable: tf.Variable, value: tf.Tensor) -> tf.Variable:
    """Returns a new variable with that value, which optimizers take for the same variable."""
    strategy = getattr(variable, "distribute_strategy", None)
    options = {
        name: getattr(variable, name) for name in ("trainable", "synchronization", "aggregation")
    }
    with tf.init_scope(), strategy.scope() if strategy else tf.device(variable.device):
        new = tf.Variable(value, name="successor", **options)
    for old_copy, new_copy in zip(copies(variable), copies(new), strict=True):
        new_copy._handle_name = old_copy.name
        new_copy._unique_id = old_copy._unique_id
    return new


class UnlessZero(Trackable):
    """Holds a variable that a checkpoint has only while it is not all zeros."""

    def __init__(self, variable: keras.Variable) -> None:
        self._variable = storage_of(variable)

    def _trackable_children(self, *_: Any, **__: Any) -> dict[str, Any]:
        is_zero = tf.executing_eagerly() and not self._variable.numpy().any()
        return {} if is_zero else {"value": self._variable}

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        return self._variable if name == "value" else None


def checkpoint_as(owner: Any, name: str, variable: Any) -> None:
    if variable is None:
        owner._delete_tracking(name)
    else:
        owner._track_trackable(variable, name=name, overwrite=True)


def initialize_traced(variables: Sequence[Any]) -> None:
    """Gives the variables that the running `tf.function` has created their initial values.

    TensorFlow would do the same when the trace ends, and then skips those that have a value. For
    each such variable it has put an `If` into the graph, whose last input is the initial value.
    """
    made = (copy for variable in variables for copy in copies(variable))
    traced = {
        id(v.handle): v
        for v in made
        if isinstance(v, polymorphic_function.UnliftedInitializerVariable)
    }
    graph = tf.compat.v1.get_default_graph()
    while traced and graph.building_function:
        waiting = [
            (traced[id(handle)], branch.inputs[-1])
            for handle, inside in graph.captures
            if id(handle) in traced
            for branch in [op for op in inside.consumers() if op.type == "If"][:1]
        ]
        # A value that depends on the batch does not exist before the first step.
        with contextlib.suppress(lift_to_graph.UnliftableError):
            polymorphic_function.Function._initialize_uninitialized_variables(None, waiting)
        graph = graph.outer_graph


def chosen_device() -> tf.DeviceSpec:
    """Returns the device of the enclosing `keras.device` or `tf.device`, without starting any.

    The result is empty if there is no such block.
    """
    return tf.DeviceSpec.from_string(context.context().device_name)


# Strategies


def strategy_of(optimizer: keras.optimizers.Optimizer) -> tf.distribute.Strategy:
    return optimizer._distribution_strategy


def is_default_strategy(strategy: tf.distribute.Strategy) -> bool:
    return strategy is distribute_lib._get_default_strategy()


def worker_index(strategy: tf.distribute.MultiWorkerMirroredStrategy) -> int:
    """Returns this worker's index in the cluster. A task of the type "chief" comes first."""
    return strategy.extended._id_in_cluster


def outside_of_any_strategy() -> contextlib.AbstractContextManager[None]:
    """Has this thread run outside of any strategy for one block, even inside a `scope`."""
    graph = tf.compat.v1.get_default_graph()
    # TensorFlow only creates these two stacks when they are first read.
    _ = graph._variable_creator_stack, graph._distribution_strategy_stack
    return patched(graph._thread_local, _variable_creator_stack=[], _distribution_strategy_stack=[])


def building_by(model: keras.Model, transform: Transform) -> Any:
    return intercepting(model, Stage.RUN, _maybe_symbolic_build=transform)


def reducing_by(transform: Transform) -> Any:
    """Intercepts how Keras reduces the replicas' logs, while this thread traces a step."""
    return intercepting(trainer, Stage.RUN, own_thread=True, reduce_per_replica=transform)


def per_replica(values: Sequence[Any]) -> Any:
    return distributed.PerReplica(values)


def mirrored(values: Sequence[Any]) -> Any:
    return distributed.Mirrored(values)


def without_merge_call(strategy: tf.distribute.Strategy) -> contextlib.AbstractContextManager[None]:
    """Lets `Optimizer.apply` run in a cross-replica context, on gradients already summed."""
    return intercepting(strategy.extended, Stage.STAND_IN, _use_merge_call=lambda *_: False)


# Graphs


def inside_xla() -> bool:
    return control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def keep_whole(cond: tf.Operation) -> None:
    """Keeps an `If` as one op on one device. It would otherwise become a switch for each tensor."""
    cond._set_attr("_lower_using_switch_merge", tf.compat.v1.AttrValue(b=False))


@contextlib.contextmanager
def functions_as_python() -> Iterator[None]:
    """Does what `tf.config.run_functions_eagerly` does, for one block and this thread alone."""

    def call(_proceed: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return function.python_function(*args, **kwargs)

    with (
        intercepting(polymorphic_function.Function, Stage.WATCH, __call__=call),
        for_this_thread(eager_function_run, functions_run_eagerly=lambda: True),
    ):
        yield


def traced_apart(key: Hashable) -> contextlib.AbstractContextManager[None]:
    """Adds `key` to the context by which a `tf.function` looks up its traces, for this thread."""

    def with_key(proceed: Any, /, *args: Any, **kwargs: Any) -> Any:
        found = proceed(*args, **kwargs)
        return found._replace(context=(found.context, key))

    return intercepting(
        function_context, Stage.VIEW, own_thread=True, make_function_context=with_key
    )


@contextlib.contextmanager
def float32_sums() -> Iterator[None]:
    """Has TensorFlow take 16-bit sums and means in float32, as in pooling or a bias's gradient."""
    widened = inspection.summing_in_float32
    with (
        intercepting(gen_nn_ops, Stage.VIEW, own_thread=True, bias_add_grad=widened),
        intercepting(gen_math_ops, Stage.VIEW, own_thread=True, _sum=widened, mean=widened),
    ):
        yield


def determinism_enabled() -> bool:
    return config.is_op_determinism_enabled()


def around_each_step(model: keras.Model, wrap: Callable[[Any], Callable[[Any], Any]]) -> Any:
    """Has a train function that is made in the block use `wrap(step)` as its step.

    That step takes one batch. It runs inside the loop of `steps_per_execution`, and outside XLA and
    the strategy.
    """

    def convert(proceed: Any, model: keras.Model, step: Any) -> Any:
        return proceed(model, wrap(step))

    return intercepting(model, Stage.RUN, _autoconvert_optionals=convert)


def passing_trace(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Traces a function that will never be differentiated, such that its graph can be freed.

    `tf.custom_gradient`, which each `silu` uses, would keep the whole graph alive forever. So its
    entries are removed from the registry of gradients.
    """
    traced = tf.function(lambda *args: function(*args), **options).get_concrete_function(*args)
    for op in traced.graph.get_operations():
        if op.type == "IdentityN" and "_gradient_op_type" in op.node_def.attr:
            name = op.get_attr("_gradient_op_type").decode()
            if name.startswith("CustomGradient-"):
                ops.gradient_registry._registry.pop(name, None)
    return traced


def call_flat(traced: Any, tensors: list[tf.Tensor]) -> Any:
    """Calls a concrete function on the tensors of its arguments, without checking them."""
    return traced._call_flat(tensors, traced.captured_inputs)


# Tensors


class Element(core.Tensor):
    """Stands for one number of a tensor in the logs, which stays on the device until it is read.

    It derives from this base class because `tf.is_tensor` then answers at once. For anything else,
    even a float, that check walks a protocol and costs more than the rest of the logger.
    """

    shape = ()

    def __init__(self, tensor: tf.Tensor, index: int) -> None:
        self._tensor = tensor
        self._index = index

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(float(self), dtype)

    def __float__(self) -> float:
        return self._tensor._numpy().item(self._index)


def tensor_id(tensor: tf.Tensor) -> int:
    return tensor._id if hasattr(tensor, "numpy") else id(tensor)


def with_gradient_hook(tensor: tf.Tensor, hook: Callable[[Any], None]) -> tf.Tensor:
    """Shows a tensor's gradient to `hook`.

    Unlike `tf.custom_gradient`, it keeps no tensor alive.
    """

    def backward(grad: Any) -> list[Any]:
        hook(grad)
        return [grad]

    with record.stop_recording():
        twin = tf.identity(tensor)
    record.record_operation("Hook", [twin], [tensor], backward)
    return twin


def is_recording() -> bool:
    return record.could_possibly_record()


@contextlib.contextmanager
def unrecorded() -> Iterator[list[tf.Variable]]:
    """Stops all tapes for one block, and yields a list.

    After the block, the list has the trainable variables that were read, and the tapes watch those.
    """
    variables: list[tf.Variable] = []
    with record.stop_recording(), record.VariableWatcher() as watcher:
        yield variables
    variables += map(local, watcher.watched_variables())
    for variable in variables:
        tape.variable_accessed(variable)


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Has the tapes record for one block, even inside `unrecorded`."""
    was_stopped = pywrap_tfe.TFE_Py_TapeSetIsStopped()
    pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
    try:
        yield
    finally:
        if was_stopped:
            pywrap_tfe.TFE_Py_TapeSetStopOnThread()


def recorded_as(results: list[Any], sources: list[Any], backward: Callable[..., Any]) -> list[Any]:
    """Returns copies of `results`, whose gradients `backward` turns into those of `sources`."""
    with record.stop_recording():
        twins = list(map(tf.identity, results))
    record.record_operation("SecondRun", twins, sources, backward)
    return twins


def after_barrier(tensors: list[Any]) -> list[Any]:
    """Returns the same values under XLA, such that none can be used before all of them exist."""
    return list(gen_xla_ops.xla_optimization_barrier(tensors))


def graphs_called_by(op: tf.Operation) -> list[Any]:
    names = [value.func.name for value in op.node_def.attr.values() if value.HasField("func")]
    definitions = map(context.context().get_function_def, names)
    return list(map(function_def_to_graph.function_def_to_graph, definitions))


def gpu_bytes(index: int) -> int:
    """Returns the memory of a logical GPU, as this process has configured its devices."""
    found = device_lib.list_local_devices(context.context().config)
    return [device for device in found if device.device_type == "GPU"][index].memory_limit


def add_to_message(error: tf.errors.OpError, text: str) -> None:
    error._message += text


@contextlib.contextmanager
def watching_ops(watch: Callable[[str, Any, Any, Any], None]) -> Iterator[None]:
    """Shows each op in the block to `watch`, with its type, inputs, outputs and flat attributes."""

    def callback(op_type: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> None:
        watch(tf.compat.as_str(op_type), inputs, outputs, attrs)

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    own = context.context()
    before = own.invoking_op_callbacks
    own.invoking_op_callbacks = True
    try:
        with record.stop_recording():
            yield
    finally:
        own.invoking_op_callbacks = before


# Random numbers


def shuffling_by(shuffle: Callable[[Any], Any]) -> contextlib.AbstractContextManager[None]:
    return for_this_thread(tf.random, shuffle=shuffle)


@contextlib.contextmanager
def stateless_draws(seed: int) -> Iterator[None]:
    """Gives the common stateful samplers the seeds `[seed, 0]`, `[seed, 1]` and so on.

    The samplers' own state is in cached kernels, where it can be neither read nor restored.
    """
    seeds = ([seed, count] for count in itertools.count())
    random = tf.random

    def floats(sampler: Callable[..., Any]) -> Callable[..., Any]:
        return lambda shape, dtype, **_: sampler(shape, next(seeds), dtype=dtype)

    def integers(shape: Any, minval: Any, maxval: Any, **_: Any) -> Any:
        return random.stateless_uniform(shape, next(seeds), minval, maxval, minval.dtype)

    def shuffle(value: Any, **_: Any) -> Any:
        return random.experimental.stateless_shuffle(value, next(seeds))

    samplers: dict[str, Any] = {
        "random_uniform": floats(random.stateless_uniform),
        "random_standard_normal": floats(random.stateless_normal),
        "truncated_normal": floats(random.stateless_truncated_normal),
        "random_uniform_int": integers,
        "random_shuffle": shuffle,
    }
    # Each sampler would also take a seed from the context, which would advance the user's seeds.
    with (
        for_this_thread(gen_random_ops, **samplers),
        for_this_thread(context.context(), _internal_operation_seed=lambda: 0),
    ):
        yield


@contextlib.contextmanager
def float32_draws() -> Iterator[None]:
    """Has TensorFlow's samplers and dropout draw in float32 for one block, and round the result."""

    def dropout(
        proceed: Any,
        module: Any,
        /,
        x: Any,
        rate: Any,
        noise_shape: Any,
        uniform_sampler: Any,
        **kwargs: Any,
    ) -> Any:
        # The comparison is made in float32, since a rounded draw may fall on the other side of the
        # rate.
        def sampler(shape: Any, dtype: Any) -> Any:
            is_kept = uniform_sampler(shape=shape, dtype=tf.float32) >= tf.cast(rate, tf.float32)
            return tf.cast(is_kept, dtype)

        is_narrow = formats.is_16_bit(getattr(x, "dtype", None))
        return proceed(
            module, x, rate, noise_shape, sampler if is_narrow else uniform_sampler, **kwargs
        )

    names = [f"stateless_{n}_v2" for n in ("random_uniform", "random_normal", "truncated_normal")]
    module = gen_stateless_random_ops_v2
    samplers = {name: inspection.in_float32(getattr(module, name)) for name in names}
    with (
        intercepting(module, Stage.WATCH, **samplers),
        intercepting(nn_ops, Stage.WATCH, _dropout=dropout),
    ):
        yield
