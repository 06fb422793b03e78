"""Saves a copy of a model under another policy.

The copy is loaded again and checked before it takes its name. So OUT may be the same as IN, which
converts the model in place. A file that is replaced keeps its permissions.
"""

from pathlib import Path

import keras
import numpy as np
from absl import flags

from kerasmp._internal import files, formats, validation
from kerasmp._keras.layer_tree import layer_paths
from kerasmp._keras.layers import is_graph
from kerasmp.cli import inputs
from kerasmp.plan.convert import convert
from kerasmp.policy import resolved
from kerasmp.transforms import saved_config

ARGUMENTS = ("IN.keras", "OUT.keras")


def define(values: flags.FlagValues) -> None:
    about = "Required. mixed_float16, mixed_bfloat16, float16, bfloat16, float32 or auto."
    flags.DEFINE_string("policy", None, about, flag_values=values)
    about = "Layer names, paths, patterns or class names, with commas between."
    flags.DEFINE_list("keep_float32", [], about, flag_values=values)


def run(values: flags.FlagValues, source: str, target: str) -> int:
    if not values.policy:
        raise ValueError("`--policy` is required, such as `--policy mixed_float16`.")
    policy = resolved(values.policy)
    if Path(target).suffix.lower() != ".keras":
        raise validation.invalid("OUT.keras", target, 'a file name that ends in ".keras"')
    with files.replacing(target) as draft:
        model = inputs.load_model(source)
        with inputs.blaming(f"Cannot convert {source}"):
            convert(model, policy, keep_float32=[entry for entry in values.keep_float32 if entry])
            model.save(draft)
        loaded = inputs.load_model(str(draft))
        _check(model, loaded, source)
    dtypes = list(_dtypes(loaded).values())
    narrow = dtypes.count(policy.compute_dtype)
    print(f"Wrote {target}: {narrow} of {len(dtypes)} layers compute in {policy.compute_dtype}.")
    return 0


def _check(model: keras.Model, loaded: keras.Model, source: str) -> None:
    """Raises if the loaded copy has other weights or other policies than the converted model."""
    ours = model.get_weights()
    theirs = loaded.get_weights()
    same = (_bytes(a) == _bytes(b) for a, b in zip(ours, theirs, strict=False))
    if len(ours) != len(theirs) or not all(same):
        raise ValueError(f"The weights of {source} change on saving, so nothing was written.")
    found = _dtypes(loaded)
    # If only kerasmp would widen a layer's result, the layer is saved as float32 on purpose.
    wanted = _dtypes(model) | {
        path: "float32"
        for path, layer in layer_paths(model).items()
        if saved_config.needs_float32_result(layer)
    }
    forgotten = [path for path, dtype in wanted.items() if found.get(path) != dtype]
    if forgotten:
        raise ValueError(
            f"Keras rebuilds parts of {source} from code, and would forget the policy of "
            f"{validation.listed(forgotten)}, so nothing was written. "
            "Call `kerasmp.convert` after `load_model` instead."
        )


def _bytes(weight: np.ndarray) -> bytes:
    return (weight.astype("float32") if formats.is_16_bit(weight.dtype) else weight).tobytes()


def _dtypes(model: keras.Model) -> dict[str, str]:
    layers = layer_paths(model).items()
    return {path: layer.compute_dtype for path, layer in layers if not is_graph(layer)}
