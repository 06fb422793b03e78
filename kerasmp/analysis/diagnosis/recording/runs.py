"""Runs a model on a batch, forward or for a whole training step, and records the results."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
from keras.optimizers import Optimizer

from kerasmp._internal import formats
from kerasmp._keras import layer_tree
from kerasmp._keras.layers import is_autocast, operation_nodes, own_attributes, own_weights
from kerasmp._keras.variables import storage_of
from kerasmp.analysis.diagnosis.recording import statistics
from kerasmp.analysis.diagnosis.recording.range_watcher import (
    LOSS,
    Call,
    RangeViolation,
    RangeWatcher,
)
from kerasmp.analysis.diagnosis.recording.statistics import LayerStatistics
from kerasmp.analysis.diagnosis.recording.taps import LayerGradient, LayerTaps
from kerasmp.backend import Gradient, Tensor, Variable, backend, inspector, structures, trainer
from kerasmp.optimizers.loss_scale_optimizer import LossScaleOptimizer
from kerasmp.plan import layer_plan
from kerasmp.plan.layer_plan import LayerPlan
from kerasmp.sandbox import calls, tracing
from kerasmp.sandbox.batches import Batch
from kerasmp.sandbox.dataflow import ModelCall
from kerasmp.sandbox.sandbox import Sandbox
from kerasmp.sandbox.stand_ins import StandIns

ScaleOf = Callable[[Optimizer], float]


class Case(NamedTuple):
    """Describes one way to run the model on one batch.

    Attributes:
        batch: The batch.
        training: The value of `training` in a forward pass.
        seed: The seed of the run's random draws.
        with_loss: Whether a forward pass also computes the loss.
        has_step: Whether `train_step` can be run on the batch.
        needs_step: Whether `train_step` must be run, because a forward pass cannot replace it.
    """

    batch: Batch
    training: bool
    seed: int
    with_loss: bool
    has_step: bool
    needs_step: bool


class Watched(NamedTuple):
    """Asks for a run in which each op is watched.

    Attributes:
        limit: The largest magnitude that counts as in range.
        layer_statistics: A dict that collects each layer's statistics, or None.
    """

    limit: float = math.inf
    layer_statistics: dict[str, LayerStatistics] | None = None


# A run is either watched, or keeps only its results. In that case it is one of these:
# - "unwatched" goes op by op.
# - "compiled" is the program that `fit` would compile.
# - "kept program" is compiled quickly, with few optimizations, and is kept in the sandbox.
RunMode = Watched | Literal["unwatched", "compiled", "kept program"]
WATCHED = Watched()


class WeightGradient(NamedTuple):
    """Sums up one weight's unscaled gradient, as an optimizer received it."""

    path: str
    # This tells apart the calls of `apply` within one step.
    update: int
    sketch: np.ndarray
    peak: float
    size: int


class StateChange(NamedTuple):
    """Sums up what a run wrote into one variable: a sketch of the change, and the value's norm."""

    path: str
    sketch: np.ndarray
    size: float
    is_autocast: bool


@dataclasses.dataclass
class RecordedRun:
    """Holds what is recorded of one run. The fields with defaults mostly need a watched run."""

    outputs: list[np.ndarray]
    losses: dict[str, float]
    metrics: dict[str, float]
    state: dict[int, StateChange]
    gradients: list[WeightGradient]
    stand_ins: StandIns | None = None
    scale: float = 1.0
    calls: dict[tuple[str, int], Call] = dataclasses.field(default_factory=dict)
    violations: list[RangeViolation] = dataclasses.field(default_factory=list)
    # These are the range violations that reach the outputs or the losses.
    at_the_end: list[RangeViolation] = dataclasses.field(default_factory=list)
    layer_gradients: dict[tuple[str, int], LayerGradient] = dataclasses.field(default_factory=dict)
    tiny_constants: dict[str, float] = dataclasses.field(default_factory=dict)
    narrow_loss_op: str | None = None
    adds_narrow_loss: bool = False
    has_infinite_output: bool = False
    # This says whether the model's compiled loss is a cross-entropy.
    has_cross_entropy: bool = False
    fullness: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def finite(self) -> bool:
        """Says whether the outputs and the losses are finite.

        An output of -Inf is allowed, since a sub-model may return an attention mask.
        """
        is_sound = all((output < math.inf).all() for output in self.outputs)
        is_sound &= not self.has_infinite_output
        return is_sound and all(map(math.isfinite, self.losses.values()))

    @property
    def is_spoiled(self) -> bool:
        """Says whether there is an Inf or NaN in an output, a loss, a gradient or any state."""
        spoils_state = any(np.isnan(change.sketch).any() for change in self.state.values())
        return spoils_state or not self.finite or self.first_bad_gradient is not None

    @property
    def first_bad_gradient(self) -> str | None:
        """Returns the layer that first spoils a weight's gradient, or None if all are finite."""
        bad = [grad.path for grad in self.gradients if not math.isfinite(grad.peak)]
        if not bad:
            return None
        before = LOSS
        for gradient in self.layer_gradients.values():
            # A bad gradient at a layer's output was made by the layer that it passed just before.
            if not math.isfinite(gradient.peak):
                return before
            if gradient.path in bad:
                return gradient.path
            before = gradient.path
        return bad[0]


class Runner:
    """Runs a model under any plan.

    It must be used inside `layer_plan.trying_plans`.

    Attributes:
        layers: The model's layers.
        own: The plan that the model came with.
        float32: The plan of the reference runs.
        format: The format of the policy that is being diagnosed.
    """

    def __init__(
        self, sandbox: Sandbox, layers: layer_tree.Layers, own: LayerPlan, format: formats.Format
    ) -> None:
        self.sandbox = sandbox
        self.layers = layers
        self.format = format
        self.own = own
        self.float32 = own.float32()
        self.operations: dict[str, keras.Operation] = dict(layers)
        for path, layer in layers.items():
            prefix = "" if path == layer_tree.ROOT else f"{path}/"
            for node in operation_nodes(layer):
                self.operations[layer_tree.unique(prefix + node.name, self.operations)] = node
        self._owned = {path: _variables_of(layer) for path, layer in layers.items()}
        self._is_wrapped = any(isinstance(each, LossScaleOptimizer) for each in sandbox.optimizers)
        self._before: dict[int, np.ndarray] = {}
        self._written: dict[int, Variable] = {}

    def run(
        self,
        case: Case,
        plan: LayerPlan,
        scale_of: ScaleOf | None = None,
        mode: RunMode = WATCHED,
        *,
        perturbation: int = 0,
    ) -> RecordedRun:
        """Runs one case under a plan, and returns what was recorded.

        Only a watched run under `float32` looks at all variables to find those that the model
        writes. So such a run must come before the others.

        Args:
            case: The batch, and how to run it.
            plan: The plan to run under.
            scale_of: Gives each optimizer's loss scale. If it is None, only the forward pass is
                run, unless the case needs its step.
            mode: Whether the run is watched or compiled.
            shake: With 1, the trainable weights are perturbed about as much as rounding would move
                them. With -1, they are perturbed in the opposite direction.
        """
        layer_plan.try_out(self.layers, plan)
        # Under one of kerasmp's plans the optimizer will be wrapped, and then the real step takes
        # its sums and draws in float32.
        is_ours = plan is not self.own or self._is_wrapped
        with trainer.float32_sums_and_draws() if is_ours else contextlib.nullcontext():
            if mode in ("compiled", "kept program"):
                is_kept = mode != "compiled"
                run = self._compiled(
                    case, plan, scale_of, is_kept=is_kept, perturbation=perturbation
                )
            else:
                run = self._op_by_op(case, plan, scale_of, mode, perturbation=perturbation)
        run.has_cross_entropy = self.sandbox.has_cross_entropy
        return run

    def _op_by_op(
        self,
        case: Case,
        plan: LayerPlan,
        scale_of: ScaleOf | None,
        mode: RunMode,
        *,
        perturbation: int,
    ) -> RecordedRun:
        """Runs the case eagerly, and records its results.

        In a `Watched` mode, a `RangeWatcher` also follows every op, and the result includes what it
        saw. In any other mode, only the model's outputs, losses, gradients and state are recorded.
        """
        is_reference = plan is self.float32
        watcher = None
        gradients = list[WeightGradient]()
        scales = list[float]()
        outputs = list[np.ndarray]()

        def on_gradients(pairs: list[tuple[Gradient, Any]], scale: float) -> None:
            scales.append(scale)
            with watcher.paused() if watcher else contextlib.nullcontext():
                for path, grad in self._unscaled(pairs, scale):
                    gradients.append(_weight_gradient(path, len(scales), grad))

        def on_call(_path: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            outputs.extend(_samples(result, case))
            return result

        stand_ins = (
            StandIns(scale_of or unit_scale, on_gradients) if _takes_step(case, scale_of) else None
        )
        if isinstance(mode, Watched):
            taps = LayerTaps(self.format, stand_ins, mode.layer_statistics, not case.training)
            state = self.sandbox.state if is_reference else list(self._written.values())
        else:
            state = self._statistics()
        self._note_values(state)
        is_exact = is_reference and self.sandbox.is_exact
        with (
            self.sandbox.entered(case.seed, stand_ins),
            inspector.op_by_op(),
            inspector.exact_float32() if is_exact else contextlib.nullcontext(),
        ):
            if perturbation:
                self._perturb_weights(perturbation)
            if isinstance(mode, Watched):
                watcher = RangeWatcher(self.operations, mode.limit, case.batch.size, taps)
                watcher.mark_inputs(case.batch.data)
            root = {layer_tree.ROOT: self.sandbox.model}
            with watcher.watching() if watcher else calls.hooked(root, on_call, lambda *_: None):
                _, losses, logs = self._execute(case, stand_ins)
            changes = self._changes(state, map(backend.read, state))
            run = RecordedRun(
                outputs,
                *_numbers(losses, logs),
                changes,
                gradients,
                stand_ins,
                max(scales, default=1.0),
            )
        if watcher is None:
            return run
        return dataclasses.replace(
            run,
            outputs=watcher.outputs,
            calls=watcher.calls,
            violations=watcher.violations,
            at_the_end=watcher.reaching_outputs + watcher.violations_of([losses, logs]),
            layer_gradients=taps.layer_gradients,
            tiny_constants=watcher.tiny_constants,
            narrow_loss_op=None if case.needs_step else watcher.narrow_loss_op,
            adds_narrow_loss=watcher.adds_narrow_loss,
            has_infinite_output=any(
                e.source != "constant" and not e.peak < math.inf for e in watcher.reaching_outputs
            ),
            fullness=watcher.fullness,
        )

    def model_call(self, case: Case, scale_of: ScaleOf | None) -> ModelCall:
        """Returns the same run as a call that `dtype_mismatches` can watch in its own way."""
        stand_ins = StandIns() if _takes_step(case, scale_of) else None
        return tracing.in_sandbox(self.sandbox, lambda: self._execute(case, stand_ins), stand_ins)

    def fails_in_float32(self, case: Case, batch: Batch) -> bool:
        """Says whether the case, on that batch, gives Inf or NaN anywhere even in float32."""
        return self.run(
            case._replace(batch=batch), self.float32, unit_scale, "unwatched"
        ).is_spoiled

    def try_out(self, case: Case) -> None:
        """Runs a case in float32 without recording anything, to see whether it raises."""
        layer_plan.try_out(self.layers, self.float32)
        self.model_call(case, unit_scale)(contextlib.nullcontext)

    def _compiled(
        self,
        case: Case,
        plan: LayerPlan,
        scale_of: ScaleOf | None,
        *,
        is_kept: bool,
        perturbation: int,
    ) -> RecordedRun:
        """Runs the case as one compiled program, and records its results.

        With `is_kept`, the sandbox keeps the program, and later runs of the same kind reuse it.
        """
        programs = self.sandbox.programs if is_kept else {}
        takes_step = _takes_step(case, scale_of)
        state = self._statistics() if is_kept else list(self._written.values())
        self._note_values(state)
        key = (plan is self.float32, takes_step, case.training)
        if key not in programs:
            programs[key] = self._program(case, takes_step, state, is_kept)
        program, traced = programs[key]
        scales = [np.float32((scale_of or unit_scale)(each)) for each in self.sandbox.optimizers]
        view_key = layer_plan.view_of(self.layers, plan).key
        with self.sandbox.entered(case.seed), trainer.traced_apart(view_key):
            if perturbation:
                self._perturb_weights(perturbation)
            outputs, losses, logs, grads, values = program((case.batch.data, scales))
            pairs = zip(traced["places"], grads, strict=True)
            gradients = [_weight_gradient(path, update, grad) for (path, update), grad in pairs]
            changes = self._changes(state, values)
            return RecordedRun(
                _samples(outputs, case),
                *_numbers(losses, logs),
                changes,
                gradients,
                traced["stand_ins"],
            )

    def _program(self, case: Case, takes_step: bool, state: list[Variable], is_kept: bool) -> Any:
        """Compiles a function of a batch and the optimizers' scales.

        Returns:
            The function, and a dict that its trace will fill with the gradients' places and with
            what the optimizers saw.
        """
        traced: dict[str, Any] = {}
        case = case._replace(batch=Batch(None))

        def program(data: Any) -> Any:
            scales = dict(zip(map(id, self.sandbox.optimizers), data[1], strict=True))
            grads = list[Tensor]()
            places = list[tuple[str, int]]()
            seen = list[Tensor]()

            def on_gradients(pairs: list[tuple[Gradient, Any]], scale: float) -> None:
                update = len(places)
                for path, grad in self._unscaled(pairs, scale):
                    places.append((path, update))
                    grads.append(grad)

            def on_call(_path: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
                result = call(*args, **kwargs)
                seen.extend(map(keras.ops.stop_gradient, structures.floats_in(result)))
                return result

            stand_ins = StandIns(lambda optimizer: scales[id(optimizer)], on_gradients)
            root = {layer_tree.ROOT: self.sandbox.model} if is_kept and takes_step else {}
            with (
                stand_ins.replacing(self.sandbox.optimizers),
                calls.hooked(root, on_call, lambda *_: None),
            ):
                given = case._replace(batch=Batch(data[0]))
                outputs, losses, logs = self._execute(given, stand_ins if takes_step else None)
            outputs = list(filter(trainer.is_usable, seen)) if takes_step else outputs
            # The value that `scale_loss` was given may belong to an inner trace, from which it
            # cannot be returned. The logs have the loss too.
            losses = [] if takes_step else losses
            shown = StandIns()
            shown.scaling = stand_ins.scaling
            shown.unaware = stand_ins.unaware
            traced.update(places=places, stand_ins=shown if takes_step else None)
            return outputs, losses, logs, grads, [backend.read(v) for v in state]

        return inspector.compiled(program, self.sandbox.variables, is_brief=is_kept), traced

    def _statistics(self) -> list[Variable]:
        state = (v for layer in self.layers.values() for v in layer_tree.statistics_of(layer))
        return [variable for variable in state if formats.is_float(variable.dtype)]

    def _perturb_weights(self, sign: int) -> None:
        errors = np.random.default_rng(0).uniform(-0.6, 0.6, 4093) * self.format.epsilon
        factors = (1 + sign * errors).astype("float32")
        for weight in self.sandbox.model.trainable_weights:
            if is_autocast(weight) and formats.dtype_name(storage_of(weight).dtype) == "float32":
                weight.assign(backend.to_numpy(weight) * np.resize(factors, weight.shape))

    def _note_values(self, state: list[Variable]) -> None:
        for variable in state:
            if id(variable) not in self._before:
                self._before[id(variable)] = statistics.sketch(backend.read(variable))

    def _execute(self, case: Case, stand_ins: StandIns | None) -> tuple[Any, list[Tensor], Any]:
        """Runs the step if there are stand-ins, or else the forward pass.

        Returns:
            The outputs, the losses and the logs.
        """
        if stand_ins:
            return [], stand_ins.losses, self.sandbox.train(case.batch) or {}
        outputs, loss = self.sandbox.forward(case.batch, case.training, case.with_loss)
        return outputs, [] if loss is None else [loss], {}

    def _unscaled(self, pairs: list[tuple[Gradient, Any]], scale: float) -> Any:
        owners = {
            id(storage_of(variable)): path
            for path, variables in self._owned.items()
            for variable in variables
        }
        for grad, variable in pairs:
            if grad is not None:
                path = owners.get(id(storage_of(variable)), layer_tree.ROOT)
                yield path, formats.to_float32(backend.dense(grad)) / scale

    def _changes(self, variables: list[Variable], values: Any) -> dict[int, StateChange]:
        owners = {id(v): path for path, variables in self._owned.items() for v in variables}
        changes = {}
        for variable, value in zip(variables, values, strict=True):
            key = id(variable)
            after = statistics.sketch(value)
            if key in self._written or not np.array_equal(after, self._before[key], True):
                self._written[key] = variable
                changes[key] = StateChange(
                    owners.get(key, layer_tree.ROOT),
                    after - np.nan_to_num(self._before[key], posinf=0, neginf=0),
                    float(np.linalg.norm(after)),
                    is_autocast(variable),
                )
        return changes


def _takes_step(case: Case, scale_of: ScaleOf | None) -> bool:
    return case.needs_step or (case.has_step and scale_of is not None)


def _samples(outputs: Any, case: Case) -> list[np.ndarray]:
    return [statistics.sample_of_rows(t, case.batch.size) for t in structures.floats_in(outputs)]


def unit_scale(_: Optimizer) -> float:
    return 1.0


def _variables_of(layer: keras.Layer) -> list[Variable]:
    attributes = own_attributes(layer).values()
    held = [v for a in attributes for v in (a if isinstance(a, list) else [a])]
    return [*filter(backend.is_variable, held), *own_weights(layer)]


def _weight_gradient(path: str, update: int, grad: Tensor) -> WeightGradient:
    size = math.prod(grad.shape)
    return WeightGradient(path, update, statistics.sketch(grad), statistics.peak(grad), size)


def _numbers(losses: list[Tensor], logs: Any) -> tuple[dict[str, float], dict[str, float]]:
    """Returns the losses and the metrics as floats. A log counts as a loss if its name says so."""

    def total(value: Any) -> float:
        return float(np.sum(inspector.as_numpy(value) if inspector.is_dense(value) else value))

    logged = logs.items() if isinstance(logs, dict) else ()
    numbers = {
        str(name): total(v) for name, v in logged if structures.is_float(v) or type(v) is float
    }
    found = {f"#{number}": total(loss) for number, loss in enumerate(losses)}
    found |= {name: value for name, value in numbers.items() if "loss" in name}
    return found, {name: value for name, value in numbers.items() if name not in found}
