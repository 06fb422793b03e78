"""Reads and changes what `compile` and `fit` keep private: the loss, metrics and settings."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
from keras.optimizers import Optimizer

from kerasmp._keras import contract
from kerasmp._keras.interception import observe_assignments, patched, replace, variant

LossFunctionWrapper = contract.imported("keras.src.losses.losses", "LossFunctionWrapper")
CompileLoss = contract.imported("keras.src.trainers.compile_utils", "CompileLoss")
CompileMetrics = contract.imported("keras.src.trainers.compile_utils", "CompileMetrics")

# `fit` passes this keyword argument to `evaluate`, and nobody else does.
_FROM_FIT = "_use_cached_eval_dataset"


def call_model(layer: keras.Layer, x: Any, training: bool) -> Any:
    """Calls a model as `fit` does, which passes `training` only if the model takes it."""
    return layer(x, training=training) if layer._call_has_training_arg else layer(x)


def replace_optimizer(holder: keras.Layer, name: str, optimizer: Optimizer) -> None:
    """Puts another optimizer in an attribute, and in the saved arguments of `compile`."""
    setattr(holder, name, optimizer)
    if name == "optimizer" and _is_compiled(holder):
        arguments = holder._compile_config.config | {"optimizer": optimizer}
        replace(holder, _compile_config=type(holder._compile_config)(**arguments))


def compiled_afresh(model: keras.Model, loss: Any) -> dict[str, Any]:
    """Returns the attributes that `compile` would give the model, with a new loss and new metrics.

    Pass them to `compiled_as` to run the model without touching its own loss and metrics, which
    their first use would build. If `loss` is not None, it takes the place of the model's.
    """
    config = model._compile_config.config if _is_compiled(model) else {}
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


def compiled_as(
    model: keras.Layer, attributes: dict[str, Any]
) -> contextlib.AbstractContextManager[None]:
    return patched(model, **attributes)


def set_train_function(model: keras.Model, function: Any) -> None:
    """Replaces the model's `train_function`. With None, Keras makes a new one when it needs it."""
    replace(model, train_function=function)


def with_train_function(
    model: keras.Model, function: Any
) -> contextlib.AbstractContextManager[None]:
    """Gives the model another `train_function` for one block."""
    return patched(model, train_function=function)


def keeping_train_function(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """Restores the model's present `train_function` after the block."""
    return with_train_function(model, model.train_function)


def with_train_step(model: keras.Model, step: Any) -> contextlib.AbstractContextManager[None]:
    """Gives the model another `train_step` for one block, such as one with further stages."""
    return patched(model, train_step=step)


def compiled_loss(model: keras.Model, batch: Any, y_pred: Any, training: bool) -> Any:
    return model._compute_loss(batch.x, batch.y, y_pred, batch.sample_weight, training=training)


def build_metrics(model: keras.Model, data: Any) -> None:
    """Creates the variables of the compiled loss and metrics, as `fit` does on JAX."""
    model._symbolic_build(data_batch=data)


def would_compile(model: keras.Model) -> bool:
    """Says whether `fit` would compile the step, using Keras's default before `model.compile`."""
    if not model.compiled:
        return model._resolve_auto_jit_compile()
    return bool(model.jit_compile) and not model.run_eagerly


def single_metrics(model: keras.Model) -> list[keras.Metric]:
    """Returns the model's metrics, with those from `compile` taken out of their container."""
    groups = (m.metrics if isinstance(m, CompileMetrics) else [m] for m in model.metrics)
    return [metric for group in groups for metric in group]


# `fit` calls this method to turn the last batch's logs into the epoch's.
EPOCH_LOGS_METHOD = "_get_metrics_result_or_logs"


def own_fit() -> Callable[..., Any]:
    """Returns Keras's own `fit`, which bypasses any hook on `keras.Model`."""
    return super(keras.Model, keras.Model).fit


def is_validation_of_fit(arguments: dict[str, Any]) -> bool:
    """Says whether these keyword arguments of `evaluate` come from `fit` itself."""
    return contract.has(_FROM_FIT) and _FROM_FIT in arguments


def call_after_compile(function: Callable[[keras.Model], None]) -> None:
    """Has every `compile` from now on end by calling `function` with the model.

    To intercept `compile` itself would be too late for `model.compile(wrap(...))`, where Python
    looks the method up before it creates the first optimizer. So this observes the last assignment
    that `compile` makes.
    """
    observe_assignments(keras.Model, "_compile_config", function)


def finish_compile_again(model: keras.Layer) -> None:
    """Repeats the last assignment of `compile`, so that the hook on it sees a new optimizer."""
    if _is_compiled(model):
        # TensorFlow's `__setattr__` would skip the assignment of a value that is there already.
        object.__setattr__(model, "_compile_config", model._compile_config)


def compiled_scores(model: keras.Model, y: Any, y_pred: Any) -> tuple[Any, list[tuple[Any, bool]]]:
    """Returns the loss and the metrics of a model with one output.

    If they are not built yet, they are built on the shapes of `y` and `y_pred`.

    Returns:
        The loss or None, and a list of pairs of a metric and whether it is weighted.
    """
    loss = model._compile_loss
    metrics = model._compile_metrics
    contract.require("CompileLoss", loss)
    for compiled in (loss, metrics):
        if compiled is not None and not compiled.built:
            compiled.build(y, y_pred)
    found = []
    if metrics is not None:
        for groups, is_weighted in (
            (metrics._flat_metrics, False),
            (metrics._flat_weighted_metrics, True),
        ):
            if groups[0]:
                found += [(metric, is_weighted) for metric in groups[0].metrics]
    return None if loss is None else loss._flat_losses[0].loss, found


def function_of(score: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the function that a loss or a mean metric applies, and its keyword arguments.

    The function is None for any other kind of metric.
    """
    if isinstance(score, keras.Loss):
        is_plain = type(score).call is LossFunctionWrapper.call
        return (score.fn, score._fn_kwargs) if is_plain else (score.call, {})
    is_mean = type(score).update_state is keras.metrics.MeanMetricWrapper.update_state
    return (score._fn, score._fn_kwargs) if is_mean else (None, {})


def with_function(metric: keras.metrics.MeanMetricWrapper, function: Any) -> keras.Metric:
    return variant(metric, _fn=function)


def _is_compiled(model: keras.Layer) -> bool:
    return contract.once_made(model, "_compile_config") is not None
