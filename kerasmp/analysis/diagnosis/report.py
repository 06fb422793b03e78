"""Defines `Report`, the result of a diagnosis."""

import dataclasses
from typing import Any, final

from kerasmp.analysis.diagnosis import render
from kerasmp.analysis.diagnosis.findings import Finding
from kerasmp.analysis.diagnosis.recording.statistics import LayerStatistics


@final
@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Report:
    """Holds what `diagnose` has found.

    Print it, or end a notebook cell with it.

    Args:
        model: The model's name.
        policy: The name of the policy that was tried.
        findings: The faults that were found, with the first cause first.
        first_nonfinite: The path of the first layer that turns finite input into Inf or NaN.
        keep_float32: The layers to keep in float32, ready for `convert`. A run has tested them.
        loss_scale: The recommended loss scale for the cured model. It is None if there is no loss,
            or if the cure moves the model to another format.
        layers: The statistics of each layer's activations and gradients, by path.
        notes: How well the cure works, and what could not be diagnosed.
        batches: How many batches were run. If the data may have more, a note says so.
        cure: The recommended `convert` call as source code, or "" if there is none.
        needs_convert: Whether the model does not have the policy yet. The verdict is then about the
            model as `convert` would leave it.
        evidence: If the report is `ok`, this gives the loss's error and names the layer with the
            least headroom.

    >>> import keras, kerasmp
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    >>> kerasmp.diagnose(model, [[1.0]]).ok
    True
    """

    model: str
    policy: str
    findings: list[Finding]
    first_nonfinite: str | None
    keep_float32: list[str]
    loss_scale: float | None
    layers: dict[str, LayerStatistics]
    notes: list[str]
    batches: int = 0
    cure: str = ""
    needs_convert: bool = False
    evidence: str = ""

    @property
    def ok(self) -> bool:
        """Says whether the model is finite and close to float32 under the policy, on this data."""
        return not any(finding.blocking for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as plain values, for JSON."""
        plain = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        plain["findings"] = [dataclasses.asdict(f) | {"rows": list(f.rows)} for f in self.findings]
        plain["layers"] = {
            path: {
                "activations": layer.activations.to_dict(),
                "gradients": layer.gradients.to_dict() if layer.gradients.count else None,
            }
            for path, layer in self.layers.items()
        }
        return {"format_version": 1, "ok": self.ok, **plain}

    def plot(self) -> Any:
        """Draws each layer's histogram of exponents against the format's range.

        Returns:
            A Matplotlib figure.

        Raises:
            ImportError: Without Matplotlib.
        """
        return render.figure(self.to_dict())

    def __repr__(self) -> str:
        return render.text(self.to_dict())

    def _repr_html_(self) -> str:
        return render.fragment(self.to_dict())
