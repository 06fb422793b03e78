"""Cures, trains and measures a model under each policy, and leaves the model as it was."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kerasmp._internal import formats, validation
from kerasmp._internal.progress import progress_line
from kerasmp._keras.layer_tree import layer_paths
from kerasmp._keras.trainer import would_compile
from kerasmp.analysis.comparison import model_copy, stopwatch
from kerasmp.analysis.comparison.results import Comparison, PolicyResult
from kerasmp.analysis.diagnosis import findings, recommendation
from kerasmp.analysis.diagnosis.pipeline import diagnose_batches
from kerasmp.backend import devices, hardware, inspector, memory
from kerasmp.backend.errors import catching, is_out_of_memory
from kerasmp.optimizers.loss_scale_optimizer import LossScaleOptimizer
from kerasmp.plan import layer_plan, model_optimizers, step_plan, weight_storage
from kerasmp.plan.convert import give_policy
from kerasmp.policy import Policy, as_policy
from kerasmp.sandbox.batches import Batch, Batches, as_numpy
from kerasmp.sandbox.sandbox import built_sandbox
from kerasmp.scalers.base import fresh
from kerasmp.scalers.rules import DynamicScaler

DEFAULT_POLICIES = "float32", "mixed_float16", "mixed_bfloat16"
# The losses are compared after this many steps. After more, even two healthy runs drift apart.
_LOSS_STEPS = 3
_LOSS_TOLERANCE = {"float32": 0.0, "float16": 0.02, "bfloat16": 0.05}
# Without bfloat16 instructions, oneDNN's reference kernel can take 1,000 times float32's time.
_TOO_SLOW = 100


def compare(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    policies: Sequence[Policy | str] | None = None,
    batch_size: int = 32,
    steps: int = 10,
    sample_weight: Any = None,
    class_weight: Mapping[int, float] | None = None,
) -> Comparison:
    """Trains a compiled model briefly under each policy, to say which suits it on this hardware.

    Each policy runs on copies of the weights and with a new optimizer of the same settings, so the
    model is left as it was. Under each policy, the model is first diagnosed and cured. It then
    trains three steps with the same random draws as float32, to compare the losses. Finally it is
    timed in a real `fit`, without data loading, callbacks or compiling. The policies run one after
    another, so use a quiet machine.

    A policy is `ok` unless it raises, runs out of memory, has no cure, skips most steps, or has a
    loss that is 2% off float32's (5% for bfloat16). If a small product takes 100 times as long in a
    format as in float32, that policy is reported as too slow and is not run. Two times are a tie if
    they differ by less than their spread, or by less than 5%.

    The peak of memory is the device's, or the process's on a CPU under Linux. The original weights
    and optimizer are subtracted from it. They still take room, so compare before you train. On JAX
    with an accelerator, the peak is the compiler's estimate.

    float32 runs with your optimizer as it is. To compare the formats alone, wrap it first. In a
    model with its own `train_step`, an optimizer that `convert` would not wrap makes no updates.

    Args:
        model: A compiled Keras model.
        x: As in `fit`, or raw data for a KerasHub task. Its first `steps` batches are used.
        y: The targets, if `x` is arrays.
        policies: Names or `Policy` objects. By default float32 and both mixed ones; "float16" and
            "bfloat16" can be asked for.
        batch_size: The batch size, if `x` is arrays. Use the one that you train with.
        steps: How many steps are timed. Very short steps are timed in groups.
        sample_weight: A weight for each sample, if `x` is arrays, as in `fit`.
        class_weight: A weight for each class's samples, as in `fit`.

    Returns:
        A `Comparison`.

    Raises:
        ValueError: If the model is not compiled, if the data is empty or does not fit the model, or
            if an argument has another value.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    >>> model.compile("sgd", "mse")
    >>> compare(model, np.ones((4, 2)), np.ones(4), policies=["float32"], steps=1).best
    'float32'
    """
    if not (isinstance(model, keras.Model) and model.compiled):
        expected = "a compiled Keras model; call `model.compile(optimizer, loss)` first"
        raise validation.invalid("model", model, expected)
    chosen = _policies(policies)
    steps = validation.count("steps", steps)
    size = validation.count("batch_size", batch_size)
    batches = list(Batches(model, x, y, sample_weight, class_weight, batch_size=size, most=steps))
    sandbox = built_sandbox(model, batches[0])
    if batches[0].y is None and sandbox.has_loss and not sandbox.has_own_step:
        raise ValueError(
            "The model's loss needs targets. Pass `y`, or a dataset of `(x, y)` pairs."
        )
    layer_plan.require_convertible(layer_paths(model))

    with progress_line("compare") as show:
        runs = _Measurements(model, batches, steps, show)
        reference = runs.run(chosen.get("float32") or Policy("float32"), timed="float32" in chosen)
        results = {
            name: reference if name == "float32" else runs.run(policy)
            for name, policy in chosen.items()
        }
    device = next((found.name for found in devices.accelerators()), "the CPU")
    notes = [] if isinstance(model.optimizer, LossScaleOptimizer) else [_NOT_WRAPPED]
    return Comparison(
        model=model.name,
        setting=f"{devices.name}, on {device}, at a batch size of {batches[0].size}",
        results=results,
        notes=[hardware.fastest_policy()[1], *notes, *runs.notes],
    )


_NOT_WRAPPED = (
    "float32 ran with your optimizer as it is, and the others with `kerasmp.wrap`, whose faster "
    "step float32 can have too."
)


class _Measurements:
    """Makes the runs of one `compare`. The float32 run must come first, as the reference."""

    def __init__(
        self, model: keras.Model, batches: list[Batch], steps: int, show: Callable[[str], None]
    ) -> None:
        self.notes: list[str] = []
        self._model = model
        self._batches = batches
        # A batch of another shape is left out, since it would be compiled in the middle of the
        # timing.
        self._data = [_on_host(batch) for batch in batches if _shapes(batch) == _shapes(batches[0])]
        self._steps = steps
        self._show = show
        self._reference: dict[str, float] = {}
        self._casts_frozen = weight_storage.has_narrow_frozen(layer_paths(model))
        self._memory = memory.MemoryMeter(idle=model_copy.idle_bytes(model))

    def run(self, policy: Policy, *, timed: bool = True, compiles: bool = False) -> PolicyResult:
        """Diagnoses, trains and times the model under one policy.

        The diagnosis needs no compiled run, since a real `fit` follows. Only if that `fit` raises
        is everything repeated with `compiles`, to look for a cure.
        """
        result = PolicyResult(policy.name)
        with catching(even_memory=True) as outcome:
            problem = _slowness(formats.of_policy(policy.name).name)
            if problem:
                return PolicyResult(policy.name, problem=problem)
            self._memory.begin_run()
            with model_copy.on_copies(self._model):
                self._convert(policy, result, compiles)
                self._show(f"{policy.name}, compiling")
                with inspector.drawing(0):
                    steps = _LOSS_STEPS * self._model.steps_per_execution
                    self._compare_losses(stopwatch.fit(self._model, self._data, steps), result)
                if timed:
                    self._show(f"{policy.name}, timing")
                    self._measure(result)
        error = outcome.error
        if error:
            lead = "It ran out of memory" if is_out_of_memory(error) else "It cannot be trained"
            result.problem = f"{lead}: {findings.raises(error)}"
            is_curable = not (compiles or policy.name == "float32" or is_out_of_memory(error))
            if is_curable and would_compile(self._model):
                return self.run(Policy(policy.name, loss_scale=fresh(policy.scaler)), compiles=True)
        return result

    def _convert(self, policy: Policy, result: PolicyResult, compiles: bool) -> None:
        """Gives the model's copy a policy and its cure, and notes the code that would do so."""
        model = self._model
        needs_x = False
        scale = None
        if policy.name != "float32":
            self._show(f"{policy.name}, diagnosing")
            needs_x, scale = self._diagnose(policy.name, result, compiles)
        casts_frozen = self._casts_frozen and policy.name.startswith("mixed_")
        batch = self._batches[0] if needs_x else None
        give_policy(
            model,
            policy,
            result.keep_float32,
            batch,
            cast_frozen=casts_frozen,
            lasting=False,
        )
        if model_optimizers.wrapped_optimizers(model):
            step_plan.serve(model)
        for optimizer in model_optimizers.optimizers_of(model):
            # The scale starts at a level that suits the data, so that no measured step is skipped.
            if scale and isinstance(getattr(optimizer, "scaler", None), DynamicScaler):
                optimizer.dynamic_scale.assign(min(scale, optimizer.initial_scale))
        cure = recommendation.Cure(policy.name, result.keep_float32)
        result.code = recommendation.as_call(
            cure, needs_x=needs_x, is_pure=False, casts_frozen=casts_frozen
        )

    def _diagnose(
        self, name: str, result: PolicyResult, compiles: bool
    ) -> tuple[bool, float | None]:
        """Returns whether `convert` needs a batch, and the loss scale that suits the data."""
        first = self._batches[0]
        with catching(even_memory=True) as outcome:
            report, cure, needs_x = diagnose_batches(
                built_sandbox(self._model, first), name, first, self._batches, compiles=compiles
            )
        error = outcome.error
        # The policy may still fit into memory although the float32 reference run does not.
        if error:
            self.notes.append(f"{name} ran without a diagnosis: {findings.raises(error)}")
            return False, None
        if report.ok or (cure and cure.policy == formats.mixed_policy(name)):
            result.keep_float32 = report.keep_float32
        else:
            fault = report.findings[0]
            result.problem = (
                f"No cure keeps this policy. {fault.layer or 'The model'}: {fault.message}"
            )
        return needs_x, report.loss_scale

    def _compare_losses(self, logs: dict[str, float], result: PolicyResult) -> None:
        losses = {name: value for name, value in logs.items() if "loss" in name} or logs
        if not all(map(math.isfinite, losses.values())):
            result.problem = result.problem or "The loss is not finite."
            return
        if result.policy == "float32":
            self._reference = losses
        gaps = [(abs(losses[name] - value), abs(value)) for name, value in self._reference.items()]
        if gaps:
            result.loss_error = max(gap / (size or 1.0) for gap, size in gaps)
        tolerance = _LOSS_TOLERANCE[formats.of_policy(result.policy).name]
        if any(gap > tolerance * max(size, 0.1) for gap, size in gaps):
            result.problem = result.problem or "The loss is too far from float32's."

    def _measure(self, result: PolicyResult) -> None:
        self._memory.begin_peak()
        seconds = stopwatch.seconds_a_step(self._model, self._data, self._steps)
        low, result.seconds, high = np.percentile(seconds, [25, 50, 75]).tolist()
        result.spread = high - low
        result.peak_bytes = self._memory.peak()
        if result.peak_bytes is None and devices.accelerators():
            result.peak_bytes = devices.planned_step_bytes(self._model, self._batches[0].data)
        for optimizer in model_optimizers.optimizers_of(self._model):
            scaler = getattr(optimizer, "scaler", None)
            if scaler and 2 * int(scaler.skipped_steps) > int(scaler.steps):
                result.problem = result.problem or "Most of its steps were skipped."


def _slowness(dtype: str) -> str:
    if dtype == "float32":
        return ""
    slowdown = hardware.slowdown(dtype)
    if slowdown < _TOO_SLOW:
        return ""
    return (
        f"It is too slow on this hardware, and was not run: a small product takes {slowdown:,.0f} "
        f"times as long in {dtype} as in float32."
    )


def _policies(given: Any) -> dict[str, Policy]:
    """Returns copies of the given policies by name, since an optimizer takes over its scaler."""
    given = [given] if isinstance(given, str | Policy) else given
    if given is not None and not (isinstance(given, Sequence) and given):
        raise validation.invalid("policies", given, 'a list of policies, such as ["mixed_float16"]')
    found = [as_policy(value, "policies") for value in given or DEFAULT_POLICIES]
    return {p.name: Policy(p.name, loss_scale=fresh(p.scaler)) for p in found}


def _shapes(batch: Batch) -> list[Any]:
    return [tuple(getattr(leaf, "shape", ())) for leaf in keras.tree.flatten(batch.data)]


def _on_host(batch: Batch) -> Any:
    """Returns a batch on the host, so that a timed step includes sending it to the device."""
    is_dense = all(map(inspector.is_dense, keras.tree.flatten(batch.data)))
    return as_numpy(batch) if is_dense else batch.data
