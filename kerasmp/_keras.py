"""Every use of a private Keras or TensorFlow name. Each has a test in `tests/test_keras.py`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers import Optimizer
from keras.src.models.functional import Functional
from keras.src.trainers.compile_utils import CompileLoss
from keras.src.utils.naming import to_snake_case
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.distribute import values as distributed
from tensorflow.python.eager import record
from tensorflow.python.framework import config as tf_config
from tensorflow.python.framework import op_callbacks
from tensorflow.python.ops import control_flow_util, control_flow_util_v2
from tensorflow.python.types import core


@contextlib.contextmanager
def patched(target: Any, **attributes: Any) -> Iterator[None]:
    """Shadows attributes of one object, out of sight of Keras's and TensorFlow's tracking."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def default_name(cls: type) -> str:
    """The name that Keras numbers for unnamed instances: `dense`, for `dense_7`."""
    return to_snake_case(cls.__name__)


# Variables


def tf_variable(variable: Any) -> tf.Variable:
    return variable._value if isinstance(variable, keras.Variable) else variable


def local(variable: Any) -> tf.Variable:
    """The current replica's own copy of a variable; outside a replica, the first one's."""
    variable = tf_variable(variable)
    if isinstance(variable, distributed.DistributedVariable):
        return variable._get_on_device_or_primary()
    return variable


def path_of(variable: Any) -> str:
    return getattr(variable, "path", variable.name)


def scatter(op: Callable[..., Any], variable: Any, rows: tf.Tensor, values: tf.Tensor) -> None:
    """Changes rows in place. The methods of `tf.Variable` also read the whole table back."""
    op(resource=local(variable).handle, indices=rows, updates=values)


def name_like(variable: keras.Variable, original: Any) -> None:
    variable._name = original.name
    variable._path = path_of(original)
    local(variable)._handle_name = local(original).name


def replace_storage(variable: keras.Variable, storage: tf.Variable) -> None:
    variable._value = storage


def tensor_id(tensor: tf.Tensor) -> int:
    """An identity that no later eager tensor takes over, unlike `id`."""
    return tensor._id if hasattr(tensor, "numpy") else id(tensor)


# Optimizers


def strategy_of(optimizer: Optimizer) -> tf.distribute.Strategy:
    return optimizer._distribution_strategy


def strategy_scope(optimizer: Optimizer) -> contextlib.AbstractContextManager[Any]:
    strategy = strategy_of(optimizer)
    return contextlib.nullcontext() if is_default_strategy(strategy) else strategy.scope()


def variable_key(optimizer: Optimizer, variable: Any) -> Any:
    return optimizer._var_key(variable)


def built_on(optimizer: Optimizer) -> list[Any]:
    return list(optimizer._trainable_variables)


def slot_index(optimizer: Optimizer, variable: Any) -> int:
    return optimizer._get_variable_index(variable)


def slot_name(variable: Any, slot: str) -> str:
    return f"{path_of(variable).replace('/', '_').replace(':', '_')}_{slot}"


def micro_batches(optimizer: Optimizer) -> keras.Variable:
    """The count behind `iterations`, before it is divided by the accumulation window."""
    return optimizer._iterations


def accumulators(optimizer: Optimizer) -> list[keras.Variable]:
    return list(getattr(optimizer, "_accumulated_gradients", ()))


def averages(optimizer: Optimizer) -> Any:
    return getattr(optimizer, "_model_variables_moving_average", None)


def replace_averages(optimizer: Optimizer, stand_in: Any) -> None:
    optimizer.__dict__["_model_variables_moving_average"] = stand_in


def adam_moments(optimizer: Optimizer, variable: Any) -> list[keras.Variable]:
    slots = [optimizer._momentums, optimizer._velocities]
    if optimizer.amsgrad:
        slots.append(optimizer._velocity_hats)
    return [slot[slot_index(optimizer, variable)] for slot in slots]


def schedule_of(optimizer: Optimizer) -> Any:
    """The schedule or function behind the learning rate, or None for a plain number."""
    return optimizer._learning_rate if callable(optimizer._learning_rate) else None


def without_accumulation(optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
    """Inside, the optimizer applies at once, at the learning rate that it has now."""
    if schedule_of(optimizer) is None:
        return patched(optimizer, gradient_accumulation_steps=None)
    rate = optimizer.learning_rate
    return patched(optimizer, gradient_accumulation_steps=None, _learning_rate=lambda: rate)


def decays(optimizer: Optimizer, variable: Any) -> bool:
    """Before Keras 3.16, exclusions by name are matched against the TensorFlow variable's."""
    return optimizer.weight_decay is not None and optimizer._use_weight_decay(tf_variable(variable))


def inherit_decay_exclusion(optimizer: Optimizer, original: Any, heir: Any) -> None:
    excluded: set[Any] = getattr(optimizer, "_exclude_from_weight_decay", set())
    if optimizer._var_key(original) in excluded:
        excluded.add(optimizer._var_key(heir))


def overrides(optimizer: Optimizer, method: str) -> bool:
    inherited = getattr(Optimizer, method)
    return method in vars(optimizer) or getattr(type(optimizer), method) is not inherited


def has_replaced_methods(optimizer: Optimizer) -> bool:
    return any(callable(getattr(type(optimizer), name, None)) for name in vars(optimizer))


def has_own_clipping(optimizer: Optimizer) -> bool:
    """Whether a subclass may change the gradients before they are clipped, or clips its own way."""
    methods = "apply", "apply_gradients", "_backend_apply_gradients", "_clip_gradients"
    return any(overrides(optimizer, method) for method in (*methods, "_clip_by_norm"))


def drop_missing_gradients(
    optimizer: Optimizer, grads: Sequence[Any], variables: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """Drops the pairs whose gradient is None, with Keras's own warning and error."""
    return optimizer._filter_empty_gradients(grads, variables)


def checkpoint_as(owner: Optimizer, name: str, variable: keras.Variable) -> None:
    owner._track_trackable(variable, name=name, overwrite=True)


def saved_name(store: Any, child: str = "") -> str:
    """The name of the object whose entry `store` has open, or of a child; "" if there is none."""
    try:
        path = "/".join(filter(None, [store._h5_entry_path, child, "vars"]))
        return str(store.h5_file[path].attrs["name"])
    except (AttributeError, KeyError):
        return ""


# Replicas and XLA


def is_default_strategy(strategy: tf.distribute.Strategy) -> bool:
    return strategy is distribute_lib._get_default_strategy()


def per_replica(values: Sequence[Any]) -> Any:
    return distributed.PerReplica(values)


def mirrored(values: Sequence[Any]) -> Any:
    return distributed.Mirrored(values)


def without_merge_call(strategy: tf.distribute.Strategy) -> contextlib.AbstractContextManager[None]:
    """Lets `Optimizer.apply` run in a cross-replica context, on gradients already summed."""
    return patched(strategy.extended, _use_merge_call=lambda: False)


def inside_xla() -> bool:
    return control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def conds_kept_whole(enable: bool) -> contextlib.AbstractContextManager[None]:
    """A `tf.cond` traced inside stays one op on one device, not a switch for each tensor."""
    if not enable:
        return contextlib.nullcontext()
    return patched(control_flow_util_v2, _DISABLE_LOWER_USING_SWITCH_MERGE=True)


def determinism_enabled() -> bool:
    return tf_config.is_op_determinism_enabled()


# Layers and models


def is_graph(layer: keras.Layer) -> bool:
    return isinstance(layer, Functional | keras.Sequential)


def is_saved_by_config(layer: keras.Layer) -> bool:
    """Whether the saved file lists this model's layers, names included."""
    return type(layer) in (Functional, keras.Sequential)


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    tracked = [c for c in layer._layers if c is not getattr(layer, "_functional", None)]
    return list(dict.fromkeys([*layer.layers, *tracked] if is_graph(layer) else tracked))


def operation_nodes(layer: keras.Layer) -> list[keras.Operation]:
    """The `keras.ops` nodes of a Functional model."""
    operations = layer.operations if isinstance(layer, Functional) else []
    return [operation for operation in operations if not isinstance(operation, keras.Layer)]


def producer(tensor: keras.KerasTensor) -> tuple[keras.Operation, list[keras.KerasTensor]]:
    """The layer or operation that made a symbolic tensor, and its inputs in that call."""
    operation, node, _ = tensor._keras_history
    return operation, list(operation._inbound_nodes[node].input_tensors)


def own_attributes(layer: keras.Layer) -> dict[str, Any]:
    """A layer's attributes, without the lists in which Keras and TensorFlow track its children."""
    books = ("_self_", "_layers", "_operations", "_nodes", "_functional", "_compiled_trainable")
    return {name: value for name, value in vars(layer).items() if not name.startswith(books)}


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def own_statistics(layer: keras.Layer) -> list[keras.Variable]:
    """The variables that a layer keeps up by itself: not its weights, even when they are frozen."""
    return list(layer._non_trainable_variables)


def own_losses(layer: keras.Layer) -> list[tf.Tensor]:
    return layer._get_own_losses()


def draws_random_numbers(layer: keras.Layer) -> bool:
    return bool(layer._seed_generators)


def takes_training(layer: keras.Layer) -> bool:
    return layer._call_has_training_arg


def casts_inputs(layer: keras.Layer) -> bool:
    """Whether its policy decides the dtype of its inputs. A graph has its Input's dtype instead."""
    return symbolic_inputs(layer) is None and layer.autocast and layer._convert_input_args


def policy_attribute(layer: keras.Layer) -> Any:
    return layer._dtype_policy


def set_policy(layer: keras.Layer, policy: keras.DTypePolicy) -> None:
    """Sets one layer's policy. The public setter of some KerasHub layers reaches their children."""
    vars(layer)["_dtype_policy"] = policy


def set_symbolic_dtype(tensor: keras.KerasTensor, dtype: str) -> None:
    tensor._dtype = dtype
    operation, _ = producer(tensor)
    if isinstance(operation, keras.layers.InputLayer):
        operation._dtype = dtype


def build_shape(layer: keras.Layer) -> Any:
    return next(iter((layer._build_shapes_dict or {}).values()), None)


def logits_of(tensor: tf.Tensor) -> tf.Tensor | None:
    """What cross-entropy reads in place of a softmax's or a sigmoid's output."""
    return getattr(tensor, "_keras_logits", None)


def stand_in(new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
    """Gives `new` the mask and the logits that Keras has attached to `old`."""
    for name in ("_keras_mask", "_keras_logits"):
        if getattr(old, name, None) is not None and getattr(new, name, None) is None:
            setattr(new, name, getattr(old, name))
    return new


def with_gradient_hook(tensor: tf.Tensor, hook: Callable[[Any], Any]) -> tf.Tensor:
    """The same values, whose gradient passes through `hook`. Unlike `tf.custom_gradient`, the
    tape keeps no tensor alive for it."""
    with record.stop_recording():
        twin = tf.identity(tensor)
    record.record_operation("Hook", [twin], [tensor], lambda grad: [hook(grad)])
    return twin


def attach_logits(tensor: tf.Tensor, logits: tf.Tensor) -> None:
    tensor._keras_logits = logits


def symbolic_inputs(layer: keras.Layer) -> Any:
    """A graph model's inputs, in the structure that it is called with. None for any other."""
    graph = getattr(layer, "_functional", layer)
    return graph._inputs_struct if isinstance(graph, Functional) else None


def symbolic_outputs(layer: keras.Layer) -> list[keras.KerasTensor]:
    return [] if symbolic_inputs(layer) is None else list(layer.outputs)


def recompute_normalization(layer: keras.layers.Normalization) -> None:
    """Makes its mean and variance anew from their sources, in the layer's present dtype."""
    if layer.input_mean is None:
        layer.finalize_state()
    else:
        type(layer).build(layer, layer._build_input_shape)


def replace_optimizer(model: keras.Model, optimizer: Optimizer) -> None:
    model.optimizer = optimizer
    if hasattr(model, "_compile_config"):
        model._compile_config.config["optimizer"] = optimizer


def loss_function(model: keras.Model, loss: Any) -> Callable[..., tf.Tensor]:
    """`model.compute_loss` under `loss` (None: the compiled one), leaving the compiled state be."""
    weights = None
    if loss is None and getattr(model, "_compile_loss", None) is not None:
        loss, weights = model.loss, model._compile_config.config["loss_weights"]
    names = getattr(model, "output_names", None)
    fresh = None if loss is None else CompileLoss(loss, weights, output_names=names)

    def compute(x: Any, y: Any, y_pred: Any, sample_weight: Any, training: bool) -> tf.Tensor:
        with patched(model, _compile_loss=fresh):
            return model._compute_loss(x, y, y_pred, sample_weight, training=training)

    return compute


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


def keep_in_epoch_logs(model: keras.Model, is_extra: Callable[[str], bool]) -> None:
    """Lets extra keys of the last batch's logs pass into this epoch's.

    Keras takes any unknown key for a custom step, and then reports that batch's logs in place of
    the metrics' own results, which differ under a strategy. The hook removes itself.
    """
    name = "_get_metrics_result_or_logs"
    shadowed, resolve = vars(model).get(name), getattr(model, name)

    def hook(logs: Any) -> Any:
        extra = {k: v for k, v in logs.items() if is_extra(k)} if isinstance(logs, dict) else {}
        if not extra:
            return resolve(logs)
        vars(model).pop(name, None)
        if shadowed is not None:
            vars(model)[name] = shadowed
        return {**resolve({k: v for k, v in logs.items() if k not in extra}), **extra}

    vars(model)[name] = hook


@contextlib.contextmanager
def watching_ops(watch: Callable[[str, Sequence[Any], Sequence[Any]], None]) -> Iterator[None]:
    """Calls `watch(op_type, inputs, outputs)` after each op that this thread runs or traces."""

    def callback(op_type: Any, inputs: Any, _attrs: Any, outputs: Any, *_: Any, **__: Any) -> None:
        watch(tf.compat.as_str(op_type), inputs, outputs)

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)
