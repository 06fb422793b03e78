"""What `compile` and `fit` keep to themselves: the compiled loss, metrics and settings."""

import inspect
import sys
import types
from typing import Any

import keras
from keras.optimizers import Optimizer
from keras.src.trainers.compile_utils import CompileLoss, CompileMetrics


def call_model(layer: keras.Layer, x: Any, training: bool) -> Any:
    """Calls a model as `fit` does: with `training` only if it takes that."""
    return layer(x, training=training) if layer._call_has_training_arg else layer(x)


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


def compiled_loss(model: keras.Model, batch: Any, y_pred: Any, training: bool) -> Any:
    return model._compute_loss(batch.x, batch.y, y_pred, batch.sample_weight, training=training)


def build_metrics(model: keras.Model, data: Any) -> None:
    """Makes the variables of the compiled loss and metrics, as `fit` does on JAX."""
    model._symbolic_build(data_batch=data)


def would_compile(model: keras.Model) -> bool:
    """Whether `fit` would compile the step. A model that is not compiled yet gets the default."""
    if not model.compiled:
        return model._resolve_auto_jit_compile()
    return bool(model.jit_compile) and not model.run_eagerly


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
