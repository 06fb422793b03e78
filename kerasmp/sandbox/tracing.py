"""Finds ways to call a model, with or without a batch, and traces its ops in each."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras

from kerasmp._internal.formats import dtype_name
from kerasmp._keras import layer_tree
from kerasmp._keras.interception import has_own
from kerasmp._keras.layers import build_shapes, symbolic_inputs
from kerasmp._keras.trainer import call_model
from kerasmp.backend import inspector
from kerasmp.backend.errors import catching
from kerasmp.backend.interfaces import inspection
from kerasmp.sandbox import dataflow
from kerasmp.sandbox.batches import Batch
from kerasmp.sandbox.dataflow import Flow, ModelCall
from kerasmp.sandbox.sandbox import NeedsBatchError, Sandbox
from kerasmp.sandbox.stand_ins import StandIns

# These sizes are tried in turn for an input's unknown axes. Convolutions need the larger ones.
_SIZES = 2, 32, 256


class ModelTrace(NamedTuple):
    """Holds the calls that work on a model, and the flow of values that they showed.

    Attributes:
        model_calls: The calls that worked. The planner repeats them to try a plan.
        flow: The ops of all those calls.
        step: What the optimizers saw, if the model's own `train_step` was among the calls.
        has_loose_layers: Whether plain layers had to be called one by one, because the model itself
            could not be. The result of each then counts as an output.
    """

    model_calls: list[ModelCall]
    flow: Flow
    step: StandIns | None
    has_loose_layers: bool = False


def trace_model(
    sandbox: Sandbox,
    layers: layer_tree.Layers,
    batch: Batch | None = None,
    modes: tuple[bool, ...] = (False, True),
) -> ModelTrace:
    """Traces a model once for each value of `training` in `modes`.

    If the model has its own `train_step`, this also traces that step and each sub-model, since the
    step may use their results.

    Raises:
        NeedsBatchError: If there is no batch, and the model cannot be called on zeros.
    """
    model = sandbox.model
    model_calls = list[ModelCall]()
    flow = Flow()
    errors = list[Exception]()

    def works(model_call: ModelCall) -> bool:
        with catching() as outcome:
            flow.extend(dataflow.trace(layers, model_call))
        if outcome.error:
            errors.append(outcome.error)
            return False
        model_calls.append(model_call)
        return True

    def reaches(layer: keras.Layer, candidates: Iterator[Any] | list[Any]) -> bool:
        if not layer.built:
            return False
        for x in candidates:
            first, *others = (_call(sandbox, layer, x, training) for training in modes)
            if works(first):
                # These may fail, since some models train only with further arguments.
                for model_call in others:
                    works(model_call)
                return True
        return False

    is_reached = reaches(model, _blank_inputs(model) if batch is None else [batch.x])
    step = None
    has_loose_layers = False
    if sandbox.has_own_step:
        if batch is not None:
            sandbox.prepare_step(batch)
            stand_ins = StandIns()
            if works(in_sandbox(sandbox, lambda: sandbox.train(batch), stand_ins)):
                is_reached = True
                step = stand_ins
        # The step is set aside, since only the other calls can show that all parts were reached.
        of_step = [model_calls.pop()] if step else []
        parts = [
            c for c in layer_tree.children(model) if isinstance(c, keras.Model) or not is_reached
        ]
        missed = [part for part in parts if not reaches(part, _blank_inputs(part))]
        has_loose_layers = any(part.weights and not isinstance(part, keras.Model) for part in parts)
        is_reached |= bool(model_calls) and not any(map(_has_weights_or_may_get_some, missed))
        model_calls += of_step
    if is_reached:
        return ModelTrace(model_calls, flow, step, has_loose_layers)
    if batch is not None:
        raise errors[-1]
    reason = "it cannot be called on zeros" if errors else "it does not know its input's shape"
    cause = errors[-1] if errors else None
    raise NeedsBatchError(model, reason if model.built else "it is not built") from cause


def trace_step(sandbox: Sandbox, layers: layer_tree.Layers, batch: Batch | None) -> ModelTrace:
    """Traces a model only as its training step calls it, and uses the batch only if it must."""
    model = sandbox.model
    if sandbox.has_own_step:
        return trace_model(sandbox, layers, batch)
    # A model's own `compute_loss` may call further layers.
    if batch is not None and has_own(model, "compute_loss"):
        model_call = in_sandbox(sandbox, lambda: sandbox.forward(batch, True, with_loss=True))
        return ModelTrace([model_call], dataflow.trace(layers, model_call), None)
    return trace_on_zeros_first(sandbox, layers, batch, modes=(True,))[0]


def trace_on_zeros_first(
    sandbox: Sandbox,
    layers: layer_tree.Layers,
    batch: Batch | None,
    modes: tuple[bool, ...] = (False, True),
) -> tuple[ModelTrace, bool]:
    """Traces a model as `convert` does without `x`, and falls back on the batch if that fails.

    Returns:
        The trace, and whether it needed the batch.
    """
    with contextlib.suppress(NeedsBatchError):
        found = trace_model(sandbox, layers, None, modes)
        if not found.has_loose_layers:
            return found, False
    return trace_model(sandbox, layers, batch, modes), True


def trace_as_planned(
    sandbox: Sandbox, layers: layer_tree.Layers, batch: Batch, *, is_for_step: bool
) -> tuple[ModelTrace, bool]:
    """Traces a model as the planner does, for a step's plan or else for `convert`.

    Returns:
        The trace, and whether `convert` would need a batch for it.
    """
    if is_for_step:
        return trace_step(sandbox, layers, batch), False
    return trace_on_zeros_first(sandbox, layers, batch)


def flow_on_shapes(sandbox: Sandbox, layers: layer_tree.Layers, batch: Batch) -> Flow:
    """Traces a call in training on the shapes of the batch's inputs, and computes nothing."""

    def placeholder(leaf: Any) -> keras.KerasTensor | None:
        return leaf if leaf is None else keras.KerasTensor(leaf.shape, dtype_name(leaf.dtype))

    x = keras.tree.map_structure(placeholder, batch.x)
    return dataflow.trace(layers, _call(sandbox, sandbox.model, x, True))


def in_sandbox(
    sandbox: Sandbox, run: Callable[[], Any], stand_ins: StandIns | None = None
) -> ModelCall:
    """Returns a call that runs `run` op by op inside the sandbox."""

    def model_call(around: Callable[[], inspection.Context]) -> None:
        with sandbox.entered(stand_ins=stand_ins), inspector.op_by_op(), around():
            run()

    return model_call


def _call(sandbox: Sandbox, layer: keras.Layer, x: Any, training: bool) -> ModelCall:
    """Returns a call of the layer on `x`. If `x` is symbolic, that call computes nothing."""
    if not any(isinstance(leaf, keras.KerasTensor) for leaf in keras.tree.flatten(x)):
        return in_sandbox(sandbox, lambda: call_model(layer, x, training))

    def call(around: Callable[[], inspection.Context], x: Any) -> None:
        with inspector.op_by_op(), around():
            call_model(layer, x, training)

    def model_call(around: Callable[[], inspection.Context]) -> None:
        with sandbox.entered():
            inspector.trace(functools.partial(call, around), x)

    return model_call


def _blank_inputs(layer: keras.Layer) -> Iterator[Any]:
    """Yields inputs to try for a layer when there is no batch.

    A graph first gets placeholders, which are only traced. They have definite sizes, since those
    trace much faster. Last come real zeros.
    """
    inputs = symbolic_inputs(layer)
    shapes = build_shapes(layer)
    if inputs is not None:
        is_open = any(None in tensor.shape[1:] for tensor in keras.tree.flatten(inputs))
        for size in _SIZES if is_open else _SIZES[:1]:
            yield keras.tree.map_structure(functools.partial(_sized, size=size), inputs)
    elif shapes:
        # This raises if the layer was built with None for that argument.
        with contextlib.suppress(TypeError, ValueError):
            inputs = keras.tree.map_shape_structure(keras.KerasTensor, next(iter(shapes.values())))
    if inputs is not None:
        yield inspection.zeros(keras.tree.map_structure(_sized, inputs))


def _sized(tensor: keras.KerasTensor, size: int = _SIZES[0]) -> keras.KerasTensor:
    if getattr(tensor, "ragged", False):
        return tensor
    shape = [own or (size if axis else 2) for axis, own in enumerate(tensor.shape)]
    return keras.KerasTensor(shape, tensor.dtype, sparse=tensor.sparse)


def _has_weights_or_may_get_some(layer: keras.Layer) -> bool:
    return bool(layer.weights) or not layer.built
