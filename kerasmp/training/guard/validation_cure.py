"""Cures an overflow that only the validation data shows, before any callback sees its NaN."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, final

import keras

from kerasmp._keras.trainer import is_validation_of_fit
from kerasmp.plan import layer_plan, step_plan
from kerasmp.sandbox.batches import Batch, Batches
from kerasmp.training.guard.checker import Checker
from kerasmp.training.guard.incident_handler import IncidentHandler
from kerasmp.training.guard.incident_log import IncidentLog
from kerasmp.training.guard.incidents import Incident

# At most this many failing batches of one validation are diagnosed.
_MOST_DIAGNOSED = 8


@final
class CuringEvaluate:
    """Intercepts the model's `evaluate` during one `fit`, and repeats it after a cure."""

    def __init__(
        self, model: keras.Model, log: IncidentLog, checker: Checker, handler: IncidentHandler
    ) -> None:
        self._model = model
        self._log = log
        self._checker = checker
        self._handler = handler
        self._is_futile = False

    def __call__(self, proceed: Any, /, *args: Any, **kwargs: Any) -> Any:
        logs = proceed(*args, **kwargs)
        if not is_validation_of_fit(kwargs) or self._is_futile or self._is_finite(logs):
            return logs
        self._is_futile = True
        # A step's plan does not hold in validation, so changing that plan would cure nothing there.
        is_mixed = layer_plan.policy_of(self._model) != "float32"
        if self._checker.can_cure and is_mixed and not step_plan.origin_of(self._model):
            with self._checker.trying():
                cures = [self._cure(batch) for batch in self._failing(kwargs)]
                self._is_futile = not any(cures)
        return logs if self._is_futile else proceed(*args, **kwargs)

    def _failing(self, given: dict[str, Any]) -> Iterator[Batch]:
        """Returns the validation batches that fail although their data is clean.

        A generator cannot be read again, so from a generator these are the next batches.
        """
        data = (given.get(name) for name in ("x", "y", "sample_weight"))
        found = Batches(
            self._model, *data, batch_size=given.get("batch_size") or 32, most=given.get("steps")
        )
        failing = (batch for batch in found if not self._passes(batch))
        clean = (batch for batch in failing if self._handler.bad_rows(batch) is None)
        return itertools.islice(clean, _MOST_DIAGNOSED)

    def _passes(self, batch: Batch) -> bool:
        self._checker.processes.meet()
        # Without this, Keras 3.13 would add to the NaN of the last batch.
        self._model.reset_metrics()
        # This is Keras's own method, since that of a KerasHub task would preprocess the batch
        # again.
        return self._is_finite(
            keras.Model.test_on_batch(self._model, *batch.parts.values(), return_dict=True)
        )

    def _is_finite(self, logs: dict[str, Any]) -> bool:
        losses = (keras.ops.sum(value) for name, value in logs.items() if "loss" in name)
        return all(self._checker.processes.gather(all(map(math.isfinite, losses))))

    def _cure(self, batch: Batch) -> bool:
        incident = Incident(
            self._log.steps() - 1,
            batch=self._checker.joint.global_batch(batch),
            action="It was a validation batch.",
        )
        is_cured = self._checker.cure(incident, batch, lambda: self._passes(batch))
        self._log.note(incident)
        return is_cured
