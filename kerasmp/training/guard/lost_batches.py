"""Counts the batches that a run has lost to NaN or Inf that the loss scale did not cause."""

import collections
from typing import Any, final

from kerasmp.training.guard.incidents import Incident


@final
class LostBatches:
    """Remembers which of the last `window` batches were lost.

    Attributes:
        batches: The number of all batches in the run.
        for_data: The number of batches that were skipped for NaN or Inf in the data.
        latest: The incident of the last lost batch.
        bad_inputs: The input and the columns that were at fault in the last batch of bad data.
    """

    def __init__(self, window: int) -> None:
        self.batches = 0
        self.for_data = 0
        self.latest: Incident | None = None
        self.bad_inputs = ""
        self._recent: collections.deque[bool] = collections.deque(maxlen=window)
        self._most = 0

    def add(self, incident: Incident | None) -> None:
        """Counts one batch, with its incident if it was lost."""
        self.batches += 1
        self._recent.append(incident is not None)
        if incident:
            self.latest = incident
            if incident.kind == "data":
                self.for_data += 1
        if self.latest and len(self._recent) == self._recent.maxlen:
            self._most = max(self._most, sum(self._recent))

    def has_lost_most(self, more_than: int = 0) -> bool:
        """Says whether any full window has lost over half of its batches.

        The number lost must also exceed `more_than`.
        """
        return self._most > max(len(self._recent) // 2, more_than)

    def take_count(self) -> tuple[int, int]:
        """Returns the most batches that a window has lost, and the window's size.

        It then starts to count anew.
        """
        found = self._most, len(self._recent)
        self._recent.clear()
        self._most = 0
        return found

    def state(self) -> list[Any]:
        return [self.batches, self.for_data, list(self._recent)]

    def resume(self, state: list[Any]) -> None:
        self.batches, self.for_data, recent = state
        self._recent.extend(recent)
