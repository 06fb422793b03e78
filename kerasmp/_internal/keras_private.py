"""Every use of a private name of Keras that is the same on all backends."""

import contextlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import keras
from keras.optimizers import Optimizer
from keras.src.backend.common import global_state
from keras.src.models.functional import Functional
from keras.src.saving import saving_lib
from keras.src.trainers.compile_utils import CompileLoss, CompileMetrics
from keras.src.utils.naming import to_snake_case


@contextlib.contextmanager
def patched(target: Any, **attributes: Any) -> Iterator[None]:
    """Shadows attributes of one object, out of sight of Keras's tracking."""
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


def storage(variable: Any) -> Any:
    """The framework's own object behind a variable: a `tf.Variable`, an array or a parameter."""
    return variable._value if isinstance(variable, keras.Variable) else variable


def path_of(variable: Any) -> str:
    return getattr(variable, "path", variable.name)


def layout_of(variable: Any) -> dict[str, Any]:
    """The keyword argument that shards a new variable as this one is, if it is."""
    layout = getattr(variable, "_layout", None)
    return {} if layout is None else {"layout": layout}


def float32_twin(variable: Any, value: Any) -> keras.Variable:
    """It has the name and path too: weight decay, Muon and MultiOptimizer choose by them."""
    value = keras.ops.cast(value, "float32")
    twin = keras.Variable(value, autocast=False, name="master", **layout_of(variable))
    twin._name, twin._path = variable.name, path_of(variable)
    return twin


def scope_mapping() -> dict[int, Any] | None:
    """The values of the current `StatelessScope` by their variables' ids. None outside of one."""
    scope = global_state.get_global_attribute("stateless_scope")
    return None if scope is None else scope.state_mapping


@contextlib.contextmanager
def scope_with(mapping: dict[int, Any] | None) -> Iterator[Any]:
    """A `StatelessScope` that reads and writes `mapping`, and yields it. None leaves any scope."""
    with keras.StatelessScope(initialize_variables=False) as scope:
        scope.state_mapping = mapping
        if mapping is None:
            global_state.set_global_attribute("stateless_scope", None)
        yield mapping


def scoped_values(variables: Sequence[keras.Variable]) -> list[Any]:
    """Each one's `value`, without its casts and in a tenth of the time."""
    mapping = scope_mapping()
    if not mapping:
        return [variable._value for variable in variables]
    return [mapping.get(id(variable), variable._value) for variable in variables]


def scoped_value(variable: keras.Variable) -> Any:
    mapping = scope_mapping()
    return mapping.get(id(variable), variable._value) if mapping else variable._value


# Optimizers


def variable_key(variable: Any) -> Any:
    """The same for a Keras variable, the `tf.Variable` behind it, and each replica's copy."""
    return Optimizer._var_key(None, variable)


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


def slots_of(optimizer: Optimizer, variable: Any) -> list[keras.Variable]:
    """Adam's moments, or SGD's velocity if it has one."""
    if isinstance(optimizer, keras.optimizers.SGD):
        slots = [optimizer.momentums] if optimizer.momentum else []
    else:
        slots = [optimizer._momentums, optimizer._velocities]
        slots += [optimizer._velocity_hats] if optimizer.amsgrad else []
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
    """Before Keras 3.16, exclusions by name are matched against a `tf.Variable`'s own name."""
    is_behind = keras.backend.backend() == "tensorflow"
    return optimizer._use_weight_decay(storage(variable) if is_behind else variable)


def inherit_decay_exclusion(optimizer: Optimizer, original: Any, heir: Any) -> None:
    excluded: set[Any] = getattr(optimizer, "_exclude_from_weight_decay", set())
    if optimizer._var_key(original) in excluded:
        excluded.add(optimizer._var_key(heir))


def public_class(optimizer: Optimizer) -> type:
    """Its class; but on PyTorch, where `Adam()` makes an object of a hidden subclass, `Adam`."""
    cls = type(optimizer)
    is_hidden = cls.__module__.startswith("keras.src.backend.")
    return getattr(keras.optimizers, cls.__name__, cls) if is_hidden else cls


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


# Files


def load_model(file: IO[bytes]) -> Any:
    """`keras.saving.load_model` in safe mode, whatever the file's name ends in."""
    return saving_lib.load_model(file, safe_mode=True)


def saved_name(store: Any, child: str = "") -> str:
    """The name of the object whose entry `store` has open, or of a child; "" if there is none."""
    try:
        path = "/".join(filter(None, [store._h5_entry_path, child, "vars"]))
        return str(store.h5_file[path].attrs["name"])
    except (AttributeError, KeyError):
        return ""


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


def own_parameters(layer: keras.Layer) -> list[keras.Variable]:
    """The weights that a layer made for training, even if they are frozen now."""
    return list(layer._trainable_variables)


def own_losses(layer: keras.Layer) -> list[Any]:
    return layer._get_own_losses()


def draws_random_numbers(layer: keras.Layer) -> bool:
    return bool(layer._seed_generators)


def call(layer: keras.Layer, x: Any, training: bool) -> Any:
    """Calls a model as `fit` does: with `training` only if it takes that."""
    return layer(x, training=training) if layer._call_has_training_arg else layer(x)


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


def logits_of(tensor: Any) -> Any | None:
    """What cross-entropy reads in place of a softmax's or a sigmoid's output."""
    return getattr(tensor, "_keras_logits", None)


def stand_in(new: Any, old: Any) -> Any:
    """Gives `new` the mask and the logits that Keras has attached to `old`."""
    for name in ("_keras_mask", "_keras_logits"):
        if getattr(old, name, None) is not None and getattr(new, name, None) is None:
            setattr(new, name, getattr(old, name))
    return new


def attach_logits(tensor: Any, logits: Any) -> None:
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


def loss_function(model: keras.Model, loss: Any) -> Callable[..., Any]:
    """`model.compute_loss` under `loss` (None: the compiled one), leaving the compiled state be."""
    weights = None
    if loss is None and getattr(model, "_compile_loss", None) is not None:
        loss, weights = model.loss, model._compile_config.config["loss_weights"]
    names = getattr(model, "output_names", None)
    fresh = None if loss is None else CompileLoss(loss, weights, output_names=names)

    def compute(x: Any, y: Any, y_pred: Any, sample_weight: Any, training: bool) -> Any:
        with patched(model, _compile_loss=fresh):
            return model._compute_loss(x, y, y_pred, sample_weight, training=training)

    return compute


# `fit`


def single_metrics(model: keras.Model) -> list[keras.Metric]:
    """The model's metrics, with those given to `compile` taken out of their container."""
    groups = (m.metrics if isinstance(m, CompileMetrics) else [m] for m in model.metrics)
    return [metric for group in groups for metric in group]


def running_fit() -> types.FrameType | None:
    """The frame of the innermost `Model.fit` that this thread is in.

    Nothing else tells that a `fit` has ended in an exception: Keras calls no hook then.
    """
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _FIT:
        frame = frame.f_back
    return frame


_FIT = inspect.unwrap(keras.Model.fit).__code__

# The method with which `fit` turns the last batch's logs into the epoch's.
EPOCH_LOGS_METHOD = "_get_metrics_result_or_logs"
