"""Reports the guard's incidents: in its list, its folder, the logger's plot and the terminal."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, final

import keras

from kerasmp._internal import tables
from kerasmp.scalers.base import LossScaler
from kerasmp.step.step_log import log_of
from kerasmp.training.guard import incidents
from kerasmp.training.guard.incidents import Incident


class GuardMemory(NamedTuple):
    """Holds the part of a guard's state that outlasts a `fit`."""

    incidents: list[Incident]
    keep_float32: list[str]
    folder: Path | None
    # These pairs of a topic and a layer have had the message that is given only once.
    said: set[tuple[str, str | None]]


@final
class IncidentLog:
    """Records the incidents of one `fit`, and prints them if it `speaks`.

    Attributes:
        beginning: The incident that began the present series of failed steps.
    """

    def __init__(
        self,
        model: keras.Model,
        scalers: Sequence[LossScaler],
        memory: GuardMemory,
        *,
        speaks: bool,
    ) -> None:
        self.beginning: Incident | None = None
        self._model = model
        self._scalers = scalers
        self._memory = memory
        self._speaks = speaks
        self._stems: dict[int, str] = {}

    def steps(self) -> int:
        """Returns the number of steps so far, of the optimizer that has taken the most."""
        return max(int(scaler.steps) for scaler in self._scalers)

    def state(self) -> dict[str, Any]:
        """Returns the state for a backup, in which the incidents have no batches and reports."""
        found = self._memory.incidents
        return {
            "incidents": [vars(each) | {"batch": None, "report": None} for each in found],
            "beginning": found.index(self.beginning) if self.beginning in found else None,
            "keep_float32": list(self._memory.keep_float32),
            "said": list(self._memory.said),
        }

    def resume(self, state: dict[str, Any]) -> None:
        found = self._memory.incidents
        found[:] = [Incident(**each) for each in state["incidents"]]
        self.beginning = None if state["beginning"] is None else found[state["beginning"]]
        self._memory.keep_float32[:] = state["keep_float32"]
        self._memory.said.update(state["said"])

    def note(self, incident: Incident) -> None:
        incidents.add(self._memory.incidents, incident, self.beginning)
        self.annotate(incident.step, "incident", 1.0)
        self.save(incident)

    def note_cure(self, incident: Incident, keep_float32: list[str]) -> None:
        """Records a cure at the step from which it holds, which may follow the incident's."""
        self._memory.keep_float32[:] = keep_float32
        self.annotate(max(incident.step, self.steps() - 1), "cure", 1.0)

    def annotate(self, step: int, name: str, value: float) -> None:
        for scaler in self._scalers:
            log_of(scaler).annotate(step, name, value)

    def save(self, incident: Incident) -> None:
        folder = self._memory.folder
        if folder and log_of(self._scalers[0]).replicas.is_chief:
            stem = self._stems.get(incident.step) or incidents.free_stem(folder, incident.step)
            # Only the incident that began the series is saved again, after its diagnosis. So only
            # its file name is remembered.
            if self.beginning in (None, incident):
                self._stems = {incident.step: stem}
            incidents.save(incident, self._model, folder, stem)

    def say(self, incident: Incident, cause: str, once: str = "") -> None:
        """Prints an incident. If `once` names a topic, it does so once for that topic and layer."""
        if self._speaks and (not once or self.is_news(once, incident.layer)):
            self.tell(" ".join(filter(None, [f"Step {incident.step:,}:", cause, incident.action])))

    def tell(self, text: str) -> None:
        if self._speaks:
            print(tables.printable(text), flush=True)

    def say_once(self, topic: str, text: str) -> None:
        if self.is_news(topic, None):
            print(tables.printable(text), flush=True)

    def is_news(self, topic: str, layer: str | None) -> bool:
        is_news = (topic, layer) not in self._memory.said
        self._memory.said.add((topic, layer))
        return is_news
