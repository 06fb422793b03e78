"""Says which policy trains a saved model fastest on this machine.

The model must have been saved compiled. The exit status is 0 if a policy works, 1 if
none does, and 2 on a usage error.
"""

import json
from pathlib import Path
from typing import Any

from absl import flags

from kerasmp._internal import validation
from kerasmp.analysis.comparison.measure import DEFAULT_POLICIES, compare
from kerasmp.cli import data_files, inputs, pages
from kerasmp.policy import NAMES

ARGUMENTS = ("MODEL.keras",)


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("data", None, "Required. A .npz file, as for diagnose.", flag_values=values)
    about = "The policies to try, with commas between."
    flags.DEFINE_list("policies", ",".join(DEFAULT_POLICIES), about, flag_values=values)
    flags.DEFINE_integer("batch_size", 32, "The batch size of the training.", flag_values=values)
    flags.DEFINE_integer("steps", 10, "Timed steps for each policy.", flag_values=values)
    flags.DEFINE_string("html", None, "Also writes the result to this file.", flag_values=values)
    flags.DEFINE_bool("json", False, "Prints the result as JSON.", flag_values=values)


def run(values: flags.FlagValues, model_path: str) -> int:
    if not values.data:
        raise ValueError("`--data` is required: a batch to train the model on, as .npz.")
    policies = [validation.one_of("policies", name, NAMES) for name in values.policies or [""]]
    sizes: dict[str, Any] = {
        name: validation.count(name, values[name].value) for name in ("batch_size", "steps")
    }
    with pages.writing(values.html, sources=[model_path, values.data]) as write:
        model = inputs.load_model(model_path)
        if not model.compiled:
            raise ValueError(
                f"{model_path} has no optimizer. Compile the model, and save it again."
            )
        x, y, weights = data_files.load(values.data, model)
        with inputs.blaming(f"Cannot train {model_path} on {values.data}"):
            comparison = compare(model, x, y, policies=policies, sample_weight=weights, **sizes)
        if write:
            write(f"Policies for {Path(model_path).name}", comparison._repr_html_())
    print(json.dumps(comparison.to_dict()) if values.json else comparison)
    return 0 if comparison.best else 1
