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
from kerasmp.backend.failures import catching
from kerasmp.backend.interfaces import inspection
from kerasmp.sandbox import dataflow
from kerasmp.sandbox.batches import Batch
from kerasmp.sandbox.dataflow import Flow, Probe
from kerasmp.sandbox.sandbox import NeedsBatchError, Sandbox
from kerasmp.sandbox.stand_ins import StandIns

# These sizes are tried in turn for an input's unknown axes. Convolutions need the larger ones.
_SIZES = 2, 32, 256


class Survey(NamedTuple):
    """Holds the calls that work on a model, and the flow of values that they showed.

    Attributes:
        probes: The calls that worked. The planner repeats them to try a plan.
        flow: The ops of all those calls.
        step: What the optimizers saw, if the model's own `train_step` was among the calls.
        has_loose_layers: Whether plain layers had to be called one by one, because the model itself
            could not be. The result of each then counts as an output.
    """

    probes: list[Probe]
    flow: Flow
    step: StandIns | None
    has_loose_layers: bool = False


def survey(
    sandbox: Sandbox,
    layers: layer_tree.Layers,
    batch: Batch | None = None,
    modes: tuple[bool, ...] = (False, True),
) -> Survey:
    """Traces a model once for each value of `training` in `modes`.

    If the model has its own `train_step`, this also traces that step and each sub-model, since the
    step may use their results.

    Raises:
        NeedsBatchError: If there is no batch, and the model cannot be called on zeros.
    """
    model = sandbox.model
    probes = list[Probe]()
    flow = Flow()
    errors = list[Exception]()

    def works(probe: Probe) -> bool:
        with catching() as outcome:
            flow.extend(dataflow.trace(layers, probe))
        if outcome.error:
            errors.append(outcome.error)
            return False
        probes.append(probe)
        return True

    def reaches(layer: keras.Layer, candidates: Iterator[Any] | list[Any]) -> bool:
        if not layer.built:
            return False
        for x in candidates:
            first, *others = (_call(sandbox, layer, x, training) for training in modes)
            if works(first):
                # These may fail, since some models train only with further arguments.
                for probe in others:
                    works(probe)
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
        of_step = [probes.pop()] if step else []
        parts = [
            c for c in layer_tree.children(model) if isinstance(c, keras.Model) or not is_reached
        ]
        missed = [part for part in parts if not reaches(part, _blank_inputs(part))]
        has_loose_layers = any(part.weights and not isinstance(part, keras.Model) for part in parts)
        is_reached |= bool(probes) and not any(map(_has_weights_or_may_get_some, missed))
        probes += of_step
    if is_reached:
        return Survey(probes, flow, step, has_loose_layers)
    if batch is not None:
        raise errors[-1]
    reason = "it cannot be called on zeros" if errors else "it does not know its input's shape"
    cause = errors[-1] if errors else None
    raise NeedsBatchError(model, reason if model.built else "it is not built") from cause


def survey_of_step(sandbox: Sandbox, layers: layer_tree.Layers, batch: Batch | None) -> Survey:
    """Traces a model only as its training step calls it, and uses the batch only if it must."""
    model = sandbox.model
    if sandbox.has_own_step:
        return survey(sandbox, layers, batch)
    # A model's own `compute_loss` may call further layers.
    if batch is not None and has_own(model, "compute_loss"):
        probe = in_sandbox(sandbox, lambda: sandbox.forward(batch, True, with_loss=True))
        return Survey([probe], dataflow.trace(layers, probe), None)
    return survey_as_without_x(sandbox, layers, batch, modes=(True,))[0]


def survey_as_without_x(
    sandbox: Sandbox,
    layers: layer_tree.Layers,
    batch: Batch | None,
    modes: tuple[bool, ...] = (False, True),
) -> tuple[Survey, bool]:
    """Traces a model as `convert` does without `x`, and falls back on the batch if that fails.

    Returns:
        The trace, and whether it needed the batch.
    """
    with contextlib.suppress(NeedsBatchError):
        found = survey(sandbox, layers, None, modes)
        if not found.has_loose_layers:
            return found, False
    return survey(sandbox, layers, batch, modes), True


def survey_as_planned(
    sandbox: Sandbox, layers: layer_tree.Layers, batch: Batch, *, is_for_step: bool
) -> tuple[Survey, bool]:
    """Traces a model as the planner does, for a step's plan or else for `convert`.

    Returns:
        The trace, and whether `convert` would need a batch for it.
    """
    if is_for_step:
        return survey_of_step(sandbox, layers, batch), False
    return survey_as_without_x(sandbox, layers, batch)


def flow_on_shapes(sandbox: Sandbox, layers: layer_tree.Layers, batch: Batch) -> Flow:
    """Traces a call in training on the shapes of the batch's inputs, and computes nothing."""

    def placeholder(leaf: Any) -> keras.KerasTensor | None:
        return leaf if leaf is None else keras.KerasTensor(leaf.shape, dtype_name(leaf.dtype))

    x = keras.tree.map_structure(placeholder, batch.x)
    return dataflow.trace(layers, _call(sandbox, sandbox.model, x, True))


def in_sandbox(
    sandbox: Sandbox, run: Callable[[], Any], stand_ins: StandIns | None = None
) -> Probe:
    """Returns a call that runs `run` op by op inside the sandbox."""

    def probe(around: Callable[[], inspection.Context]) -> None:
        with sandbox.entered(stand_ins=stand_ins), inspector.op_by_op(), around():
            run()

    return probe


def _call(sandbox: Sandbox, layer: keras.Layer, x: Any, training: bool) -> Probe:
    """Returns a call of the layer on `x`. If `x` is symbolic, that call computes nothing."""
    if not any(isinstance(leaf, keras.KerasTensor) for leaf in keras.tree.flatten(x)):
        return in_sandbox(sandbox, lambda: call_model(layer, x, training))

    def call(around: Callable[[], inspection.Context], x: Any) -> None:
        with inspector.op_by_op(), around():
            call_model(layer, x, training)

    def probe(around: Callable[[], inspection.Context]) -> None:
        with sandbox.entered():
            inspector.trace(functools.partial(call, around), x)

    return probe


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
