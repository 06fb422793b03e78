"""Applies a cure in the middle of `fit`, and can give the model its earlier plan back."""

from collections.abc import Iterable
from typing import final

import keras

from kerasmp._internal import formats, validation
from kerasmp._keras.layer_tree import ROOT, layer_paths
from kerasmp._keras.layers import is_graph
from kerasmp._keras.views import NO_GAIN
from kerasmp.analysis.diagnosis.pipeline import Diagnosis
from kerasmp.analysis.diagnosis.recommendation import Cure
from kerasmp.backend import hardware
from kerasmp.plan import planner, saved_plan
from kerasmp.plan.float32_rules import KEPT
from kerasmp.plan.layer_plan import LayerPlan
from kerasmp.plan.step_plan import as_in_step, training_plan, training_policy
from kerasmp.sandbox.batches import Batch
from kerasmp.sandbox.sandbox import Sandbox
from kerasmp.training.processes import Processes
from kerasmp.training.run import give_training_plan


def cured_layers(model: keras.Model) -> list[str]:
    """Returns the paths of the layers that an earlier cure keeps in float32."""
    plan = training_plan(layer_paths(model))
    if not plan.settings[ROOT].cured_from:
        return []
    return [path for path, reason in plan.reasons.items() if reason == KEPT]


@final
class CureAttempt:
    """Makes the changes to a model's plan for one incident, and remembers the plan before them."""

    def __init__(self, model: keras.Model, processes: Processes) -> None:
        self.keep_float32: list[str] = []
        self._model = model
        self._layers = layer_paths(model)
        self._processes = processes
        self._before = training_plan(self._layers)

    def follow(self, diagnosis: Diagnosis, batch: Batch) -> bool:
        """Applies the cure of a diagnosis, and says whether that has changed anything."""
        report, cure, _ = diagnosis
        policy = formats.mixed_policy(report.policy)
        if cure and cure.policy != policy:
            is_usable = cure.policy != "float32" and hardware.has_bfloat16()
            if not is_usable:
                # The model keeps its format, and only the listed layers move to float32.
                cure = Cure(policy, report.keep_float32) if report.keep_float32 else None
        return cure is not None and self._apply(cure, batch)

    def keep_also(self, paths: Iterable[str], batch: Batch) -> bool:
        own = self._before.settings
        wide = [p for p in own if not (self._before.is_narrow(p) or own[p].reason == NO_GAIN)]
        keep = [path for path in (*wide, *paths) if not is_graph(self._layers[path])]
        policy = formats.mixed_policy(training_policy(self._model))
        return self._apply(Cure(policy, keep), batch)

    def undo(self) -> None:
        give_training_plan(self._layers, self._before)

    def was_float32(self, path: str) -> bool:
        """Says whether that layer computed in float32 before this attempt."""
        return path in self._before.settings and not self._before.is_narrow(path)

    def in_words(self, subject: str | None) -> str:
        """Describes what has changed. `subject` is the layer that the sentence before has named."""
        now = training_plan(self._layers)
        changed = self._differences(self._before, now)
        if any(
            now.compute_dtype(p) == "bfloat16" != self._before.compute_dtype(p) for p in changed
        ):
            return "Nothing would be left in float16, so the model now computes in bfloat16."
        others = [path for path in changed if path != subject]
        if subject not in changed or now.is_narrow(subject):
            return f"Now in float32: {validation.listed(changed)}."
        if others:
            return f"It now computes in float32, with {validation.listed(others)}."
        return "It now computes in float32."

    def _apply(self, cure: Cure, batch: Batch) -> bool:
        plan = self._agreed_plan(cure, batch)
        now = training_plan(self._layers)
        is_changed = bool(self._differences(now, plan))
        if is_changed:
            former = now.settings[ROOT].cured_from or training_policy(self._model)
            give_training_plan(self._layers, plan.cured(former))
            self.keep_float32 = cure.keep_float32
        return is_changed

    def _agreed_plan(self, cure: Cure, batch: Batch) -> LayerPlan:
        """Returns the cure's plan as the first process that has rows makes it.

        All processes must use the same plan, although their data may take other paths in the model.
        """
        plan = training_plan(self._layers)
        own = None
        if batch.size:
            with self._processes.alone(), as_in_step(self._model):
                sandbox = Sandbox(self._model)
                plan = planner.for_cure(sandbox, cure.policy, cure.keep_float32, batch)
            own = saved_plan.to_json(plan)
        first = next(filter(None, self._processes.gather(own)))
        return plan if first == own else saved_plan.precision(plan, first)

    def _differences(self, a: LayerPlan, b: LayerPlan) -> list[str]:
        """Returns the layers that compute or store in other dtypes in one plan than in the other.

        Graph models are left out, since their own policy has no effect.
        """
        return [
            path
            for path, layer in self._layers.items()
            if not is_graph(layer)
            if a.compute_dtype(path) != b.compute_dtype(path)
            or a.settings[path].stored != b.settings[path].stored
        ]
