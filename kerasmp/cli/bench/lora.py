"""A whole LoRA job beside transformers with peft, and the peak of loading a model into int4.

As a program, it prints the figures of one of kerasmp's runs.
"""

import contextlib
import importlib.util
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerasmp._internal import resident
from kerasmp.backend import memory
from kerasmp.cli.bench.memory import in_fresh_process
from kerasmp.cli.bench.timing import Ratio, Result, Timing
from kerasmp.cli.bench.work import Framework
from kerasmp.memory import footprint
from kerasmp.memory.chunk_loss import chunk_loss
from kerasmp.memory.quantized_loading import quantizing
from kerasmp.memory.recompute import recompute
from kerasmp.wrap import wrap

_NAME = "distilbert/distilgpt2"
_TOKENS, _RANK, _STEPS = 256, 8, 4


def beside_peft(framework: Framework, _rounds: int, shrink: int) -> list[Result]:
    """The larger batch has the 2,048 tokens of a job on a T4."""
    return [_beside_peft(framework, samples, shrink) for samples in (4, 8)]


def _beside_peft(framework: Framework, samples: int, shrink: int) -> Result:
    title = f"LoRA on distilgpt2, {samples} x {_TOKENS} tokens, float32, with the blocks recomputed"
    if shrink > 1 or not all(map(importlib.util.find_spec, ("keras_hub", "peft"))):
        return Result(title, {}, notes=["It needs kerasmp[hub], peft, and no --quick."])
    peer = Path(__file__).parent / "peers" / "pure_peft.py"
    runs = {
        "kerasmp": in_fresh_process(__name__, "train", samples),
        "peft": in_fresh_process(peer, _NAME, samples, _TOKENS, _RANK, _STEPS),
    }
    timings = {}
    for name, run in runs.items():
        first, *rest = run["seconds"]
        timings[name] = Timing(statistics.median(rest), max(rest) - min(rest), first, run["peak"])
    result = Result(title, timings)
    result.compare("kerasmp", "peft", target := 1.0 if framework.has_checkpoint else None)
    ours, theirs = runs.values()
    result.ratios.append(Ratio("the same for peak memory", ours["peak"] / theirs["peak"], target))
    result.notes += [
        f"{name} holds {run['imports'] / 2**20:,.0f} MiB after its imports."
        for name, run in runs.items()
    ]
    return result


def loading(_framework: Framework, _rounds: int, shrink: int) -> list[Result]:
    title = "Loading a Llama of 200M parameters from a float16 preset into int4: the peak's growth"
    if shrink > 1 or importlib.util.find_spec("keras_hub") is None:
        return [Result(title, {}, notes=["It needs the extra kerasmp[hub], and no --quick."])]
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(__name__, "save", folder)
        runs = {way: in_fresh_process(__name__, way, folder) for way in ("quantizing", "quantize")}
    timings = {way: Timing(r["seconds"], 0.0, r["seconds"], r["peak"]) for way, r in runs.items()}
    ratios = [
        Ratio(f"{way} / the quantized weights", r["peak"] / r["weights"]) for way, r in runs.items()
    ]
    return [Result(title, timings, ratios)]


def _train(samples: int) -> dict[str, Any]:
    import keras_hub

    imports = memory.peak_bytes()
    model = keras_hub.models.CausalLM.from_preset(f"hf://{_NAME}", preprocessor=None)
    model.backbone.enable_lora(_RANK, ["query", "key", "value"])  # As peft does.
    model.compile(wrap(keras.optimizers.AdamW(1e-4)), weighted_metrics=None)
    ids, ends = np.random.default_rng(0).integers(50_000, size=(samples * _STEPS, _TOKENS)), []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter())
    )
    chunk_loss(recompute(model))
    ends.append(time.perf_counter())
    x = {"token_ids": ids, "padding_mask": ids >= 0}
    keras.Model.fit(model, x, ids, samples, verbose=0, callbacks=[clock])
    return {"seconds": np.diff(ends).tolist(), "peak": memory.peak_bytes(), "imports": imports}


def _load(way: str, folder: str) -> dict[str, Any]:
    import keras_hub

    if way == "save":
        keras_hub.models.LlamaBackbone(
            16_000, 12, 16, 1024, 3584, 8, dtype="float16"
        ).save_to_preset(folder)
        return {}
    resident.reset_peak()
    before, start = resident.peak_bytes() or 0, time.perf_counter()
    with quantizing("int4") if way == "quantizing" else contextlib.nullcontext():
        model = keras_hub.models.Backbone.from_preset(folder, dtype="float16")
    if way == "quantize":
        model.quantize("int4")
    seconds, peak = time.perf_counter() - start, (resident.peak_bytes() or 0) - before
    return {"seconds": seconds, "peak": peak, "weights": footprint.bytes_of(model.weights)}


if __name__ == "__main__":
    way, argument = sys.argv[1:]
    print(json.dumps(_train(int(argument)) if way == "train" else _load(way, argument)))
