"""Where a wrapped optimizer meets its model, which Keras never tells it of.

The first `LossScaleOptimizer` that is made hooks two points of `keras.Model`: the end of `compile`,
and `fit`. A model without such an optimizer passes through both unchanged. One that has it gets
float32 outputs and penalties, and the guard. `evaluate`, `predict`, the methods for one batch and
those for its entry in a file are shadowed on such a model alone.
"""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasmp._internal import formats, tables
from kerasmp._internal.keras_private.layers import own_weights
from kerasmp._internal.keras_private.trainer import call_after_compile, own_fit, swapping_with
from kerasmp._internal.patching import has_own
from kerasmp.backend import devices
from kerasmp.callbacks import fit_hook
from kerasmp.callbacks.backup import callback as backup
from kerasmp.callbacks.fit_hook import FitHook, Listener, ModelCache, wrapped_optimizers
from kerasmp.callbacks.guard import rollback
from kerasmp.callbacks.guard.callback import NumericsGuard
from kerasmp.conversion import float32_outputs, layer_plan, lint, model_optimizers, weight_storage
from kerasmp.conversion.layer_plan import LayerPlan
from kerasmp.diagnosis import findings
from kerasmp.memory import lean_layers, recompute  # noqa: F401  The first follows the plans.
from kerasmp.model_files import lora_entry, model_entry, rehearsal
from kerasmp.optimizers import loss_scale_optimizer
from kerasmp.optimizers.loss_scale_optimizer import LossScaleOptimizer, options_of
from kerasmp.policy import resolved
from kerasmp.regularizer import in_float32
from kerasmp.tracing import layer_paths
from kerasmp.tracing.batches import Batch, Batches
from kerasmp.tracing.sandbox import built_sandbox

_SHADOWED = "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"
_OUT_OF_MEMORY = (
    "\n\n`print(kerasmp.summary(model, x, y, batch_size=...))` gives the memory that a step needs, "
    "the calls that would make it fit, and the largest batch."
)
_IS_PREPARED, _IS_LOADING = "has float32 outputs", "is being loaded"


@functools.cache
def install() -> None:
    own = own_fit()

    @functools.wraps(own)
    def fit(self: keras.Model, *args: Any, **kwargs: Any) -> Any:
        _wrap_if_converted(self)
        if not wrapped_optimizers(self):
            return own(self, *args, **kwargs)
        call = inspect.signature(own).bind(self, *args, **kwargs)
        with FitHook(self).installed() as hook:
            call.arguments["callbacks"] = _before_fit(self, hook, call.arguments.get("callbacks"))
            try:
                return own(*call.args, **call.kwargs)
            except Exception as error:
                if devices.is_out_of_memory(error):
                    devices.add_to_message(error, _OUT_OF_MEMORY)
                raise

    keras.Model.fit = fit
    call_after_compile(_after_compile)


loss_scale_optimizer.BEFORE_CREATION.append(install)


def _after_compile(model: keras.Model) -> None:
    _wrap_if_converted(model)
    if not isinstance(model.optimizer, LossScaleOptimizer):
        return
    is_loading = model.optimizer in loss_scale_optimizer.FROM_CONFIG
    loss_scale_optimizer.FROM_CONFIG.discard(model.optimizer)
    if not is_loading and (message := lint.policy_set_too_late(model)):
        warnings.warn(message, stacklevel=2)
    _shadow_methods(model)
    _make_lean(model)
    ModelCache.of(model).kept = {_IS_LOADING: is_loading}
    # A model with its own step may compute with its parts' results, which only a batch shows.
    if model.built and not has_own(model, "train_step"):
        with contextlib.suppress(Exception):  # The first batch gets another try.
            _prepare(model, None)


def _before_fit(model: keras.Model, hook: FitHook, callbacks: Any) -> Any:
    """Returns the callbacks, with the guard among them."""
    is_list = isinstance(callbacks, keras.callbacks.CallbackList)
    given = callbacks.callbacks if is_list else keras.tree.flatten(callbacks) if callbacks else []
    optimizers = wrapped_optimizers(model)
    _shadow_methods(model)
    _make_lean(model)
    if not ModelCache.of(model).kept.get(_IS_PREPARED):
        hook.listen(
            _IS_PREPARED, Listener(before_first=functools.partial(_prepare_in_fit, model, hook))
        )
    hook.at_exit.enter_context(_swapping_16_bit_weights(model, given))

    guard = next((callback for callback in given if isinstance(callback, NumericsGuard)), None)
    if guard is None and _wants_guard(model):
        guard = ModelCache.of(model).kept.setdefault("default guard", NumericsGuard())
        # In front, so that a callback which ends the run or saves it comes after its checks.
        given.insert(0, guard)
        guard.set_model(model)
        hook.at_exit.callback(given.remove, guard)
    for optimizer in optimizers:
        optimizer.guard = guard
    if guard:  # Through the guard, the optimizer would keep the model alive.
        hook.at_exit.callback(guard.set_model, None)
    backup.before_fit(model, hook, given)
    return callbacks if is_list else given


def _make_lean(model: keras.Model) -> None:
    """LoRA may be turned on, or a layer quantized, after `compile` too."""
    before = LayerPlan.of(layers := layer_paths.of(model))
    if (plan := before.lean(layers)) != before:
        layer_plan.apply(layers, plan, lasting=True)


def _shadow_methods(model: keras.Model) -> None:
    shadows = {name: functools.partial(_call, model, name) for name in _SHADOWED}
    shadows["save_own_variables"] = functools.partial(_save, model)
    shadows["load_own_variables"] = functools.partial(_load, model)
    shadows["load_weights"] = functools.partial(_load_weights, model)
    for name in shadows.keys() - vars(model).keys():
        vars(model)[name] = functools.update_wrapper(shadows[name], getattr(model, name))
    lora_entry.attach(layer_paths.of(model))


def _save(model: keras.Model, store: Any) -> None:
    type(model).save_own_variables(model, store)
    if wrapped_optimizers(model):
        model_entry.save(model, store)


def _load(model: keras.Model, store: Any) -> None:
    type(model).load_own_variables(model, store)
    kept = ModelCache.of(model).kept
    is_rebuilt = kept.pop(_IS_LOADING, False)
    if wrapped_optimizers(model) and model_entry.load(model, store, is_rebuilt=is_rebuilt):
        _widen_penalties(layer_paths.of(model))


def _load_weights(model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    if wrapped_optimizers(model):
        with rehearsal.rehearsing(model):
            type(model).load_weights(model, *args, **kwargs)
    return type(model).load_weights(model, *args, **kwargs)


def _call(model: keras.Model, name: str, /, *args: Any, **kwargs: Any) -> Any:
    method = functools.partial(getattr(type(model), name), model)
    if fit_hook.running(model) or not wrapped_optimizers(model):
        return method(*args, **kwargs)
    given = dict(zip(inspect.signature(method).parameters, args, strict=False)) | kwargs
    x = given.get("x")
    # To look at a generator's first batch would take it away.
    if not (ModelCache.of(model).kept.get(_IS_PREPARED) or isinstance(x, Iterator)):
        with contextlib.suppress(Exception):  # If the data is at fault, Keras will say so.
            data = x, given.get("y"), given.get("sample_weight")
            _prepare(
                model, Batches(model, *data, batch_size=given.get("batch_size") or 32, most=1).first
            )
    if name == "train_on_batch" and _wants_guard(model):
        with rollback.in_single_steps(model):
            return method(*args, **kwargs)
    callbacks = given.get("callbacks")
    with _swapping_16_bit_weights(
        model, keras.tree.flatten(getattr(callbacks, "callbacks", callbacks))
    ):
        return method(*args, **kwargs)


def _wants_guard(model: keras.Model) -> bool:
    return all(options_of(optimizer)["guard"] for optimizer in wrapped_optimizers(model))


def _prepare(model: keras.Model, batch: Batch | None, hook: FitHook | None = None) -> None:
    """Has the model compute its penalties and its outputs in float32."""
    if layer_plan.policy_of(model) != "float32":
        sandbox = built_sandbox(model, batch)
        layers = layer_paths.of(model)
        _widen_penalties(layers)
        for layer in layers.values():
            recompute.serve_remat_scope(layer)
        if any(layer_plan.reason_of(layer) is None for layer in layers.values()):
            plan = float32_outputs.plan_for(sandbox, batch)
            if plan != LayerPlan.of(layers):
                with hook.changing_the_model() if hook else contextlib.nullcontext():
                    layer_plan.apply(layers, plan, lasting=True)
    ModelCache.of(model).kept[_IS_PREPARED] = True


def _prepare_in_fit(model: keras.Model, hook: FitHook, data: Any) -> None:
    try:
        _prepare(model, hook.as_batch(data), hook)
    except Exception as error:  # The user's code can raise anything, and the step may still work.
        ModelCache.of(model).kept[_IS_PREPARED] = True
        message = (
            f"The outputs of {model.name} keep their dtypes: called alone, {findings.raises(error)}"
        )
        print(tables.printable(message), flush=True)


def _widen_penalties(layers: layer_paths.Layers) -> None:
    for layer in layers.values():
        if formats.is_16_bit(layer.compute_dtype):
            vars(layer)["activity_regularizer"] = in_float32(layer.activity_regularizer)
        for weight in own_weights(layer):
            if formats.is_16_bit(weight.dtype):
                weight.regularizer = in_float32(weight.regularizer)


def _wrap_if_converted(model: keras.Model) -> None:
    """A stock optimizer would not move the weights that `convert` has made 16-bit."""
    if all(isinstance(o, LossScaleOptimizer) for o in model_optimizers.optimizers_of(model)):
        return
    converted = {
        p: x
        for p, x in layer_paths.of(model).items()
        if layer_plan.reason_of(x) not in (None, "output")
    }
    if weight_storage.narrow_weights(converted):
        weight_storage.give_masters(model)
        model_optimizers.wrap_optimizers(model, resolved(layer_plan.policy_of(model)), None)


@contextlib.contextmanager
def _swapping_16_bit_weights(model: keras.Model, callbacks: list[Any]) -> Iterator[None]:
    """`SwapEMAWeights` would swap the masters and leave the weights, or round the averages."""
    swap_in: Callable[..., Any] = functools.partial(
        loss_scale_optimizer.averages_in_place, model.optimizer
    )
    with contextlib.ExitStack() as stack:
        for callback in callbacks if isinstance(model.optimizer, LossScaleOptimizer) else ():
            if isinstance(callback, keras.callbacks.SwapEMAWeights):
                stack.enter_context(swapping_with(callback, swap_in))
        yield
