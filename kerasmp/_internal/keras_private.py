"""Every use of a private name of Keras that is the same on all backends."""

import contextlib
import copy
import inspect
import re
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
from keras.src.trainers.data_adapters import array_slicing, data_adapter_utils
from keras.src.utils import tracking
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


def plain_message(error: BaseException) -> str:
    """An error's own text, without the configs and arguments that Keras puts around it."""
    text = re.split(r"Exception encountered(?:: | when calling .*\n)", str(error))[-1]
    text = re.split(r"Full object config|\n\nconfig=|\n\nArguments received by", text)[0]
    return re.sub(r"\x1b\[\dm|\{\{.*?\}\} ?", "", text).strip()


# Variables


def storage(variable: Any) -> Any:
    """The framework's own object behind a variable: a `tf.Variable`, an array or a parameter."""
    return variable._value if isinstance(variable, keras.Variable) else variable


def stored_in(variable: keras.Variable, value: Any) -> contextlib.AbstractContextManager[None]:
    """Inside, `value` is the variable's `storage`. Afterwards the former one is."""
    return patched(variable, _value=value)


def replace_storage(variable: keras.Variable, value: Any, dtype: str) -> Callable[[], None]:
    """Returns a function that takes it back."""
    before = {"_value": variable._value, "_dtype": variable._dtype}
    vars(variable).update(_value=value, _dtype=dtype)
    return lambda: vars(variable).update(before)


def read_as_float32(
    variable: keras.Variable, widen: Callable[[Any], Any]
) -> contextlib.AbstractContextManager[None]:
    """Inside, layers see a float32 variable whose value is `widen(storage)`."""
    autocast = variable._maybe_autocast
    return patched(variable, _dtype="float32", _maybe_autocast=lambda x: autocast(widen(x)))


def watching_variable(
    variable: keras.Variable, on_read: Callable[[Any], None], on_write: Callable[[], None]
) -> contextlib.AbstractContextManager[None]:
    """`on_read` is shown each value that is read, after Keras's cast."""
    autocast, assign = variable._maybe_autocast, variable.assign

    def read(value: Any) -> Any:
        on_read(value := autocast(value))
        return value

    def write(value: Any) -> Any:
        on_write()
        return assign(value)

    return patched(variable, _maybe_autocast=read, assign=write)


@contextlib.contextmanager
def without_values() -> Iterator[None]:
    """Variables that are made inside, from an initializer, never get a value."""
    before = global_state.get_global_attribute("uninitialized_variables")
    global_state.set_global_attribute("uninitialized_variables", [])
    try:
        with keras.StatelessScope(initialize_variables=False):
            yield
    finally:
        global_state.set_global_attribute("uninitialized_variables", before)


@contextlib.contextmanager
def global_seeds(generator: keras.random.SeedGenerator) -> Iterator[None]:
    """Inside, the draws of `keras.random` that are given no seed come from `generator`."""
    before = global_state.get_global_attribute("global_seed_generator")
    global_state.set_global_attribute("global_seed_generator", generator)
    try:
        yield
    finally:
        global_state.set_global_attribute("global_seed_generator", before)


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


def unbuilt_like(optimizer: Optimizer) -> Optimizer:
    """A new optimizer with the same settings. A learning rate that is code is shared."""
    with patched(
        optimizer, **{"_learning_rate": 0.0} if (schedule := schedule_of(optimizer)) else {}
    ):
        config = optimizer.get_config()
    new = type(optimizer).from_config(config | ({"learning_rate": schedule} if schedule else {}))
    excluded = {k: v for k, v in vars(optimizer).items() if k.startswith("_exclude_from_weight")}
    vars(new).update({name: copy.copy(value) for name, value in excluded.items()})
    return new


def repoint(optimizer: Optimizer, old: Sequence[Any], new: Sequence[Any]) -> None:
    """Makes the slots and the settings that a built optimizer has for `old` those of `new`."""
    pairs = list(zip(old, new, strict=True))
    heirs = {id(a): b for a, b in pairs}
    keys = {variable_key(a): variable_key(b) for a, b in pairs}
    changed: dict[str, Any] = {
        "_trainable_variables": [heirs.get(id(v), v) for v in optimizer._trainable_variables]
    }
    for name, table in vars(optimizer).items():
        if isinstance(table, set) and keys.keys() & table:
            changed[name] = {keys.get(key, key) for key in table}
        elif isinstance(table, dict) and keys.keys() & table.keys():
            changed[name] = {keys.get(key, key): value for key, value in table.items()}
    with tracking.DotNotTrackScope():
        for name, value in changed.items():
            setattr(optimizer, name, value)


def slot_index(optimizer: Optimizer, variable: Any) -> int:
    return optimizer._get_variable_index(variable)


def slot_name(variable: Any, slot: str) -> str:
    return f"{path_of(variable).replace('/', '_').replace(':', '_')}_{slot}"


def micro_batches(optimizer: Optimizer) -> keras.Variable:
    """The count behind `iterations`, before it is divided by the accumulation window."""
    return optimizer._iterations


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that do the work: a `MultiOptimizer`'s, or just this one."""
    return list(getattr(optimizer, "optimizers", [optimizer]))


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


def load_model(file: IO[bytes] | str) -> Any:
    """`keras.saving.load_model` in safe mode, whatever the file's or folder's name ends in."""
    return saving_lib.load_model(file, safe_mode=True)


def saved_name(store: Any, child: str = "") -> str:
    """The name of the object whose entry `store` has open, or of a child; "" if there is none."""
    try:
        path = "/".join(filter(None, [store._h5_entry_path, child, "vars"]))
        return str(store.h5_file[path].attrs["name"])
    except (AttributeError, KeyError):
        return ""


# Data


def is_sparse(value: Any) -> bool:
    return _sparse_kind(value) is not None


def sliceable(sparse: Any) -> Any:
    """An object that gives rows of a sparse matrix of any kind, for a slice."""
    return array_slicing.convert_to_sliceable(sparse)


def as_sparse(value: Any, kind: str) -> Any:
    """A sparse matrix as one of the kind "tf" or "jax", or as "dense". Other values stay."""
    own = _sparse_kind(value)
    if own in (None, kind):
        return value
    if kind == "dense":
        return type(sliceable(value)).convert_to_torch_compatible(value)
    return getattr(data_adapter_utils, f"{own}_sparse_to_{kind}_sparse")(value)


def weights_by_class(y: Any, class_weight: Any) -> Any:
    return data_adapter_utils.class_weight_to_sample_weights(y, class_weight)


def _sparse_kind(value: Any) -> str | None:
    if data_adapter_utils.is_scipy_sparse(value):
        return "scipy"
    if data_adapter_utils.is_tensorflow_sparse(value):
        return "tf"
    return "jax" if data_adapter_utils.is_jax_sparse(value) else None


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


def own_attributes(layer: keras.Layer) -> dict[str, Any]:
    """A layer's attributes, without the lists in which Keras and TensorFlow track its children."""
    books = ("_self_", "_layers", "_operations", "_nodes", "_functional", "_compiled_trainable")
    own = dict(vars(layer))
    own = own.pop("_modules", {}) | own  # PyTorch keeps the attributes that are layers there.
    return {name: value for name, value in own.items() if not name.startswith(books)}


@contextlib.contextmanager
def scratch_attributes(layer: keras.Layer) -> Iterator[None]:
    """Afterwards, the layer has the attributes that it had before, and TensorFlow tracks those."""
    own = vars(layer)
    before = dict(own)
    own.update(
        {name: copy.copy(value) for name, value in own.items() if name.startswith("_self_unc")}
    )
    if "_compile_config" in own:
        own["_compile_config"] = type(own["_compile_config"])(**own["_compile_config"].config)
    try:
        yield
    finally:
        own.clear()
        own.update(before)


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def own_statistics(layer: keras.Layer) -> list[keras.Variable]:
    """The variables that a layer keeps up by itself: not its weights, even when they are frozen."""
    return list(layer._non_trainable_variables)


def own_parameters(layer: keras.Layer) -> list[keras.Variable]:
    """The weights that a layer made for training, even if they are frozen now."""
    return list(layer._trainable_variables)


def is_autocast(variable: Any) -> bool:
    """Whether a layer reads it in the layer's compute dtype."""
    return getattr(variable, "_autocast", False)


def is_rematerialized(layer: keras.Layer) -> bool:
    return bool(layer._remat_mode)


def without_remat(layer: keras.Layer) -> contextlib.AbstractContextManager[None]:
    return patched(layer, _remat_mode=None)


def keeping_losses(layer: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """Afterwards the layer has the added losses that it had before."""
    return patched(layer, _losses=[], _loss_ids=set(), _losses_override=[])


def has_own(layer: keras.Layer, method: str) -> bool:
    """Whether the user's class or object replaces that method of `keras.Model`."""
    inherited = getattr(
        keras.Model if isinstance(layer, keras.Model) else keras.Layer, method, None
    )
    return method in vars(layer) or getattr(type(layer), method, inherited) is not inherited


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
    operation = tensor._keras_history.operation
    if isinstance(operation, keras.layers.InputLayer):
        operation._dtype = dtype


def build_shapes(layer: keras.Layer) -> dict[str, Any]:
    """The shapes that it was built on, for each argument of `call` that held tensors."""
    return layer._build_shapes_dict or {}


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


def replace_optimizer(holder: keras.Layer, name: str, optimizer: Optimizer) -> None:
    setattr(holder, name, optimizer)
    if name == "optimizer" and hasattr(holder, "_compile_config"):
        holder._compile_config.config["optimizer"] = optimizer


def compiled_afresh(model: keras.Model, loss: Any) -> dict[str, Any]:
    """The attributes of a model that was just compiled, with `loss` in place of its own if given.

    They are for `patched`: the model's own loss and metrics would be built by their first use.
    """
    config = model._compile_config.config if hasattr(model, "_compile_config") else {}
    weights = config.get("loss_weights") if loss is None else None
    loss = model.loss if loss is None else loss
    metrics = config.get("metrics"), config.get("weighted_metrics")
    names = {"output_names": getattr(model, "output_names", None)}
    return {
        "compiled": True,
        "optimizer": getattr(model, "optimizer", None) or keras.optimizers.SGD(),
        "_loss_tracker": keras.metrics.Mean(name="loss"),
        "_compile_loss": None if loss is None else CompileLoss(loss, weights, **names),
        "_compile_metrics": CompileMetrics(*metrics, **names) if any(metrics) else None,
    }


def compute_loss(model: keras.Model, batch: Any, y_pred: Any, training: bool) -> Any:
    return model._compute_loss(batch.x, batch.y, y_pred, batch.sample_weight, training=training)


def build_metrics(model: keras.Model, data: Any) -> None:
    """Makes the variables of the compiled loss and metrics, as `fit` does on JAX."""
    model._symbolic_build(data_batch=data)


def would_compile(model: keras.Model) -> bool:
    """Whether `fit` would compile the step. A model that is not compiled yet gets the default."""
    if not model.compiled:
        return model._resolve_auto_jit_compile()
    return bool(model.jit_compile) and not model.run_eagerly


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
