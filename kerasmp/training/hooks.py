"""Connects a wrapped optimizer to its model, which Keras never tells an optimizer about.

The first `LossScaleOptimizer` that is created hooks two points of `keras.Model`: the end of
`compile`, and `fit`. A model with a stock optimizer passes through both unchanged. A model with a
wrapped one gets its step's plan, float32 outputs and penalties, and the guard. Only on such a model
are `evaluate`, `predict`, the methods for one batch, and saving and loading intercepted.

A third hook, on `load_weights`, only explains why Keras cannot load a file with trained LoRA.
"""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasmp._internal import formats
from kerasmp._keras import contract, running
from kerasmp._keras.callbacks import swapping_with
from kerasmp._keras.calls import with_descendants
from kerasmp._keras.interception import Stage, Transform, has_own, intercept, intercepting
from kerasmp._keras.layer_tree import layer_paths
from kerasmp._keras.records import attached, attached_or_new, record_of
from kerasmp._keras.stock_layers import has_stock_method
from kerasmp._keras.trainer import call_after_compile, own_fit
from kerasmp.backend import errors, trainer
from kerasmp.fast_layers import serving
from kerasmp.optimizers import loss_scale_optimizer
from kerasmp.optimizers.loss_scale_optimizer import LossScaleOptimizer, options_of
from kerasmp.plan import (
    layer_plan,
    lint,
    model_optimizers,
    step_plan,
    weight_storage,
)
from kerasmp.plan.model_optimizers import wrapped_optimizers
from kerasmp.policy import resolved
from kerasmp.training import preparation, row_counts
from kerasmp.training.backup import callback as backup
from kerasmp.training.guard.callback import NumericsGuard, guard_one_batch
from kerasmp.training.model_files import model_entry, shape_check
from kerasmp.training.run import (
    Compilation,
    Listener,
    ModelRecord,
    TrainingRun,
    current_run,
    model_record,
)
from kerasmp.transforms import lora_entry

_FIT_PARAMETERS = list(inspect.signature(own_fit()).parameters)[1:]
_OUT_OF_MEMORY = (
    "\n\n`print(kerasmp.summary(model, x, y, batch_size=...))` gives the memory that a step needs, "
    "the calls that would make it fit, and the largest batch."
)


def install() -> None:
    """Puts the three hooks on `keras.Model`. Further calls change nothing."""
    intercept(keras.Model, "fit", Stage.ENTRY, _fit)
    intercept(keras.Model, "load_weights", Stage.FILES, _explaining_lora)
    call_after_compile(_after_compile)


def _fit(proceed: Any, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    """Runs `fit` inside a `TrainingRun`, if the model has a wrapped optimizer."""
    _wrap_if_converted(model)
    if not wrapped_optimizers(model):
        return proceed(model, *args, **kwargs)
    policy = model_optimizers.asked_policy(model) or ""
    if formats.is_16_bit(policy):
        # A pure policy will make the weights 16-bit, so any further optimizer must be wrapped too.
        # That cannot be done once the run has begun.
        model_optimizers.wrap_optimizers(model, resolved(policy), None)
    contract.require("Model", model, "`fit` with a wrapped optimizer")
    place = _FIT_PARAMETERS.index("callbacks")
    given = dict(zip(_FIT_PARAMETERS, args, strict=False)) | kwargs
    with TrainingRun(model).installed() as run, running.setting(running.FITTING, model):
        run.is_verbose = bool(given.get("verbose", "auto"))
        if len(args) > place:
            args = (*args[:place], _before_fit(model, run, given), *args[place + 1 :])
        else:
            kwargs["callbacks"] = _before_fit(model, run, given)
        with errors.advising_on_memory(_OUT_OF_MEMORY), trainer.on_all_workers(model):
            return proceed(model, *args, **kwargs)


def _after_compile(model: keras.Model) -> None:
    """Sets a model up for a wrapped optimizer, or takes kerasmp's stages off for a stock one."""
    _wrap_if_converted(model)
    if not isinstance(model.optimizer, LossScaleOptimizer):
        record = attached(model, ModelRecord)
        if record and has_own(model, "train_step"):
            record.compilation = Compilation()
        step_plan.release(model)
        serving.release(model)
        # A model with its own step may still hold further optimizers that are wrapped.
        if not has_own(model, "train_step"):
            intercept(model, tuple(_ENTRIES), Stage.ENTRY, None)
        return
    is_loading = loss_scale_optimizer.is_being_loaded(model.optimizer)
    # This walks the model's objects once, for the later calls with `walks=False`.
    model_optimizers.all_optimizers(model)
    model_record(model).compilation = Compilation(is_loading)
    _serve(model)
    is_asked = model_optimizers.asked_policy(model)
    if not (is_loading or is_asked):
        message = lint.policy_set_too_late(model)
        if message:
            warnings.warn(message, stacklevel=2)
    preparation.at_compile(model)


def _before_fit(model: keras.Model, run: TrainingRun, arguments: dict[str, Any]) -> Any:
    """Sets up the run's listeners, and returns the callbacks for `fit` with the guard added."""
    callbacks: Any = arguments.get("callbacks")
    is_list = isinstance(callbacks, keras.callbacks.CallbackList)
    if is_list:
        given = callbacks.callbacks
    else:
        given = keras.tree.flatten(callbacks) if callbacks else []
    optimizers = wrapped_optimizers(model, walks=False)
    _serve(model)
    preparation.follow_optimizers(model)
    preparation.listen(model, run)
    if has_own(model, "train_step"):
        # This starts just before the first step. A callback that reads the scale before then must
        # not count as a step that scales its loss.
        run.listen(_fit, Listener(before_first=lambda _: _allow_unscaled_steps(model, run)))
    run.at_exit.enter_context(_swapping_16_bit_weights(model, given))

    guard = next((callback for callback in given if isinstance(callback, NumericsGuard)), None)
    if guard is None and _wants_guard(model):
        guard = _default_guard(model)
        # The guard comes first, so that its checks precede any callback that ends or saves the run.
        given.insert(0, guard)
        guard.set_model(model)
        run.at_exit.callback(given.remove, guard)
    for optimizer in optimizers:
        optimizer.guard = guard
    # Otherwise the optimizer would keep the model alive through its guard.
    if guard:
        run.at_exit.callback(guard.set_model, None)
    run.callbacks = given
    row_counts.listen(model, run)
    backup.before_fit(model, run, given, arguments)
    return callbacks if is_list else given


def _default_guard(model: keras.Model) -> NumericsGuard:
    compilation = model_record(model).compilation
    return attached_or_new(compilation, NumericsGuard)


def _allow_unscaled_steps(model: keras.Model, run: TrainingRun) -> None:
    for optimizer in wrapped_optimizers(model, walks=False):
        run.at_exit.enter_context(loss_scale_optimizer.allowing_unscaled_steps(optimizer))


def _serve(model: keras.Model) -> None:
    """Adds all the stages that a model with a wrapped optimizer gets."""
    for name, transform in _ENTRIES.items():
        intercept(model, name, Stage.ENTRY, transform)
    step_plan.serve(model)
    preparation.serve_layers(model)


def _save(proceed: Any, model: keras.Model, store: Any) -> None:
    proceed(model, store)
    if wrapped_optimizers(model):
        _serve(model)
        model_entry.save(model, store)


def _load(proceed: Any, model: keras.Model, store: Any) -> None:
    proceed(model, store)
    compilation = model_record(model).compilation
    is_rebuilt = compilation.is_loading
    compilation.is_loading = False
    if wrapped_optimizers(model):
        if model_entry.load(model, store, is_rebuilt=is_rebuilt):
            preparation.widen_penalties(layer_paths(model))
        _serve(model)


def _load_weights(proceed: Any, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    if wrapped_optimizers(model) and has_stock_method(model, "load_weights"):
        with shape_check.comparing_shapes(model):
            type(model).load_weights(model, *args, **kwargs)
    return proceed(model, *args, **kwargs)


def _explaining_lora(proceed: Any, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as stack:
        for layer in with_descendants([model]):
            if layer.quantization_mode and not record_of(layer).keeps_lora:
                refusal = lora_entry.refuse_trained_lora
                stack.enter_context(intercepting(layer, Stage.WATCH, load_own_variables=refusal))
        return proceed(model, *args, **kwargs)


def _call(name: str, proceed: Any, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    if current_run(model) or not wrapped_optimizers(model, walks=False):
        return proceed(model, *args, **kwargs)
    with trainer.on_all_workers(model):
        return _call_outside_fit(name, proceed, model, *args, **kwargs)


def _call_outside_fit(
    name: str, proceed: Any, model: keras.Model, /, *args: Any, **kwargs: Any
) -> Any:
    """Runs `train_on_batch` under a guard, or prepares the model for a call such as `evaluate`."""
    given = dict(zip(_parameters(getattr(type(model), name)), args, strict=False)) | kwargs
    if name == "train_on_batch":
        with TrainingRun(model).installed() as run:
            preparation.listen(model, run)
            if has_own(model, "train_step"):
                _allow_unscaled_steps(model, run)
            if _wants_guard(model):
                guard = _default_guard(model)
                for optimizer in wrapped_optimizers(model, walks=False):
                    optimizer.guard = guard
                guard_one_batch(guard, model, run)
            return proceed(model, *args, **kwargs)
    if not model_record(model).compilation.is_prepared:
        preparation.outside_fit(model, given)
    callbacks = given.get("callbacks")
    if not callbacks:
        return proceed(model, *args, **kwargs)
    with _swapping_16_bit_weights(
        model, keras.tree.flatten(getattr(callbacks, "callbacks", callbacks))
    ):
        return proceed(model, *args, **kwargs)


@functools.lru_cache(maxsize=64)
def _parameters(method: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


_ENTRIES: dict[str, Transform] = {
    "save_own_variables": _save,
    "load_own_variables": _load,
    "load_weights": _load_weights,
    **{
        name: functools.partial(_call, name)
        for name in ("evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")
    },
}


def _wants_guard(model: keras.Model) -> bool:
    return all(
        options_of(optimizer)["guard"] for optimizer in wrapped_optimizers(model, walks=False)
    )


def _wrap_if_converted(model: keras.Model) -> None:
    """Wraps the stock optimizer of a converted model, if it could not train that model.

    A stock optimizer would hardly move the weights that `convert` has made 16-bit. And Keras adds a
    loss scale only if the model's own policy is float16, which it is not in a subclassed model.
    """
    optimizers = model_optimizers.optimizers_of(model)
    if all(isinstance(o, LossScaleOptimizer) for o in optimizers):
        return
    converted = {
        p: x for p, x in layer_paths(model).items() if record_of(x).reason not in (None, "output")
    }
    lacks_scale = (
        record_of(model).reason
        and any(layer.compute_dtype == "float16" for layer in converted.values())
        and not any(isinstance(o, keras.optimizers.LossScaleOptimizer) for o in optimizers)
    )
    if lacks_scale or weight_storage.narrow_weights(converted):
        weight_storage.give_masters(model)
        model_optimizers.wrap_optimizers(model, resolved(layer_plan.policy_of(model)), None)


@contextlib.contextmanager
def _swapping_16_bit_weights(model: keras.Model, callbacks: list[Any]) -> Iterator[None]:
    """Has each `SwapEMAWeights` swap through the wrapped optimizer, for one block.

    By itself, that callback would swap the masters and leave the weights, or round the averages.
    """
    swap_in: Callable[..., Any] = functools.partial(
        loss_scale_optimizer.averages_in_place, model.optimizer
    )
    with contextlib.ExitStack() as stack:
        if isinstance(model.optimizer, LossScaleOptimizer):
            for callback in callbacks:
                if isinstance(callback, keras.callbacks.SwapEMAWeights):
                    stack.enter_context(swapping_with(callback, swap_in))
        yield
