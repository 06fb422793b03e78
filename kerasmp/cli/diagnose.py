"""Finds what breaks a saved model in mixed precision.

The exit status is 0 if the model is safe on the data, 1 if it is not, and 2 on a usage error.
The data is read whole, so it must fit in memory; a few batches are enough.
"""

import json
from pathlib import Path

from absl import flags

from kerasmp.analysis.diagnosis import render
from kerasmp.analysis.diagnosis.diagnose import diagnose
from kerasmp.cli import data_files, inputs, pages
from kerasmp.policy import resolved

ARGUMENTS = ("MODEL.keras",)


def define(values: flags.FlagValues) -> None:
    about = (
        "Required. A .npz with arrays x and y, or named after the model's inputs; or a .npy of x."
    )
    flags.DEFINE_string("data", None, about, flag_values=values)
    flags.DEFINE_string("policy", "mixed_float16", "The policy to try.", flag_values=values)
    flags.DEFINE_string("html", None, "Also writes the report to this file.", flag_values=values)
    flags.DEFINE_bool("json", False, "Prints the report as JSON.", flag_values=values)


def run(values: flags.FlagValues, model_path: str) -> int:
    if not values.data:
        raise ValueError("`--data` is required: a batch to run the model on, as .npz or .npy.")
    policy = resolved(values.policy)
    with pages.writing(values.html, sources=[model_path, values.data]) as write:
        model = inputs.load_model(model_path)
        x, y, weights = data_files.load(values.data, model)
        with inputs.blaming(f"Cannot run {model_path} on {values.data}"):
            report = diagnose(model, x, y, policy=policy, sample_weight=weights)
        if write:
            write(f"Diagnosis of {Path(model_path).name}", render.fragment(report.to_dict()))
    print(json.dumps(report.to_dict()) if values.json else report)
    return 0 if report.ok else 1
