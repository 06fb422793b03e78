"""What a report says of an incident."""

from collections.abc import Callable

from kerasmp.analysis.diagnosis.findings import Finding
from kerasmp.analysis.diagnosis.report import Report
from kerasmp.training.guard.incidents import Incident

IF_DIVERGED = (
    "If the loss grew before that, lower the learning rate, warm it up, or set `global_clipnorm`."
)


def advice(incident: Incident) -> str:
    """What an examined incident's report says, and its cure."""
    report = incident.report
    if report is None or report.ok:
        return ""
    if incident.kind == "model" and _first(report).kind == "float32_nan":
        return f"{cause(report)} {IF_DIVERGED}"
    return cause(report) + (f" Cure:\n{report.cure}" if report.cure else "")


def _first(report: Report) -> Finding:
    """The first cause that is not the data's, if there is one."""
    return min(report.findings, key=lambda f: (not f.blocking, f.kind == "bad_input"))


def cause(report: Report | None, is_float32: Callable[[str], bool] = lambda _: False) -> str:
    """Describes the first fault of a report.

    If it shows in a layer that `is_float32` already, the text blames the 16-bit layers instead.
    """
    if report is None or report.ok:
        return ""
    finding = _first(report)
    dtype = report.policy.removeprefix("mixed_")
    what = f"overflowed {dtype}" if finding.kind.endswith("overflow") else f"failed in {dtype}"
    what = "failed" if finding.kind == "float32_nan" else what
    sentence = finding.message.split(". ")[0].rstrip(".")
    op = f"{finding.op}: " if finding.op and finding.op not in sentence else ""
    if finding.layer and finding.kind != "float32_nan" and is_float32(finding.layer):
        return (
            f"A {dtype} layer failed. That shows in {finding.layer}, which is float32 already "
            f"({op}{sentence})."
        )
    return f"{finding.layer or 'The model'} {what} ({op}{sentence})."


def fill(incident: Incident, report: Report) -> None:
    incident.report = report
    incident.kind = "model" if report.policy == "float32" else "precision"
    if not report.ok:
        finding = _first(report)
        incident.kind = {"bad_input": "data", "float32_nan": "model"}.get(
            finding.kind, incident.kind
        )
        incident.layer = finding.layer
        incident.op = finding.op
        incident.rows = finding.rows
