"""Puts the report on an incident into words, for messages and errors."""

from collections.abc import Callable

from kerasmp.analysis.diagnosis.findings import Finding
from kerasmp.analysis.diagnosis.report import Report
from kerasmp.training.guard.incidents import Incident

IF_DIVERGED = (
    "If the loss grew before that, lower the learning rate, warm it up, or set `global_clipnorm`."
)


def advice(incident: Incident) -> str:
    """Returns the cause of a diagnosed incident and its cure, or "" if none was found."""
    report = incident.report
    if report is None or report.ok:
        return ""
    if incident.kind == "model" and _first(report).kind == "float32_nan":
        return f"{cause(report)} {IF_DIVERGED}"
    return cause(report) + (f" Cure:\n{report.cure}" if report.cure else "")


def _first(report: Report) -> Finding:
    """Returns the report's first blocking finding, and prefers one that is not about the data."""
    return min(report.findings, key=lambda f: (not f.blocking, f.kind == "bad_input"))


def cause(report: Report | None, is_float32: Callable[[str], bool] = lambda _: False) -> str:
    """Describes the first fault of a report.

    If the fault shows in a layer that `is_float32` already, the text blames the 16-bit layers.
    """
    if report is None or report.ok:
        return ""
    finding = _first(report)
    dtype = report.policy.removeprefix("mixed_")
    if finding.kind == "float32_nan":
        what = "failed"
    elif finding.kind.endswith("overflow"):
        what = f"overflowed {dtype}"
    else:
        what = f"failed in {dtype}"
    sentence = finding.message.split(". ")[0].rstrip(".")
    op = f"{finding.op}: " if finding.op and finding.op not in sentence else ""
    if finding.layer and finding.kind != "float32_nan" and is_float32(finding.layer):
        return (
            f"A {dtype} layer failed. That shows in {finding.layer}, which is float32 already "
            f"({op}{sentence})."
        )
    return f"{finding.layer or 'The model'} {what} ({op}{sentence})."


def fill(incident: Incident, report: Report) -> None:
    """Fills in an incident's kind and location from the report of its diagnosis."""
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
