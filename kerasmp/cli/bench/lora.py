"""Measures a whole LoRA job beside transformers with peft, and the costs of int4.

Run as a program, it prints the figures of one of kerasmp's runs.
"""

import contextlib
import functools
import importlib.util
import json
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from kerasmp._internal import resident
from kerasmp.analysis import footprint
from kerasmp.backend import hardware, memory
from kerasmp.cli.bench.memory import in_fresh_process, peak_of_peer
from kerasmp.cli.bench.peers import process
from kerasmp.cli.bench.timing import Contender, Ratio, Result, Timing, race
from kerasmp.cli.bench.work import Framework
from kerasmp.plan.chunk_loss import chunk_loss
from kerasmp.plan.quantized_loading import quantizing
from kerasmp.plan.recompute import recompute
from kerasmp.wrap import wrap

_NAME = "distilbert/distilgpt2"
_SMOL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENS = 256
_RANK = 8


def beside_peft(framework: Framework, rounds: int, shrink: int) -> list[Result]:
    """Measures two batch sizes. The larger one has 2,048 tokens, as a job on a T4 does."""
    return [_beside_peft(framework, samples, min(rounds, 7), shrink) for samples in (4, 8)]


def _beside_peft(framework: Framework, samples: int, rounds: int, shrink: int) -> Result:
    title = f"LoRA on distilgpt2, {samples} x {_TOKENS} tokens, float32, with the blocks recomputed"
    job = "peft", "PeftTraining", _NAME, _RANK, _tokens(samples)
    with contextlib.ExitStack() as stack:
        is_possible = shrink == 1 and importlib.util.find_spec("keras_hub") is not None
        peer = process.start(stack, *job) if is_possible else None
        if not peer:
            return Result(title, {}, notes=["It needs kerasmp[hub], peft, and no --quick."])
        contenders = {"kerasmp": Contender(_fit(samples, 1))}
        result = race(title, contenders | {"peft": peer.contender(same_weights=False)}, rounds)
    target = 1.0 if framework.has_checkpoint else None
    result.compare("kerasmp", "peft", target)
    ours = in_fresh_process(__name__, "train", samples)
    theirs = peak_of_peer(*job)[1]
    if ours["peak"] and theirs:
        result.timings["kerasmp"].peak_bytes = ours["peak"]
        result.timings["peft"].peak_bytes = theirs
        result.ratios.append(Ratio("the same for peak memory", ours["peak"] / theirs, target))
        result.notes.append(
            f"Keras and KerasHub, with the frameworks that they find and import, take "
            f"{ours['imports'] / 2**20:,.0f} MiB of kerasmp's peak."
        )
    return result


def in_int4(_framework: Framework, rounds: int, shrink: int) -> list[Result]:
    """Times what it costs to dequantize the weights in each pass."""
    dtype = hardware.fastest_policy()[0].removeprefix("mixed_")
    title = f"LoRA on SmolLM2-135M in int4, beside its weights in {dtype}"
    if shrink > 1 or importlib.util.find_spec("keras_hub") is None:
        return [Result(title, {}, notes=["It needs the extra kerasmp[hub], and no --quick."])]
    import keras_hub

    def tuned(is_quantized: bool) -> keras.Model:
        with quantizing("int4") if is_quantized else contextlib.nullcontext():
            model = keras_hub.models.CausalLM.from_preset(_SMOL, preprocessor=None, dtype=dtype)
        model.backbone.enable_lora(_RANK)
        model.compile(wrap(keras.optimizers.AdamW(1e-4), guard=False), weighted_metrics=None)
        return model

    models = {"int4": tuned(True), dtype: tuned(False)}
    results = []
    for length in 20, 512:
        ids = np.random.default_rng(0).integers(49_000, size=(1, length))
        x = {"token_ids": ids, "padding_mask": ids >= 0}
        contenders = {
            name: Contender(functools.partial(keras.Model.fit, model, x, ids, verbose=0))
            for name, model in models.items()
        }
        results.append(race(f"{title}, {length} tokens", contenders, min(rounds, 5)))
        results[-1].compare("int4", dtype)
    return results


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


def _tokens(samples: int) -> np.ndarray:
    return np.random.default_rng(0).integers(50_000, size=(samples, _TOKENS))


def _fit(samples: int, steps: int) -> Callable[[], Any]:
    """Returns a function that runs a `fit` of that many steps."""
    import keras_hub

    model = keras_hub.models.CausalLM.from_preset(f"hf://{_NAME}", preprocessor=None, compile=False)
    # peft gives LoRA to the same three projections.
    model.backbone.enable_lora(_RANK, ["query", "key", "value"])
    model.compile(wrap(keras.optimizers.AdamW(1e-4)), weighted_metrics=None)
    chunk_loss(recompute(model))
    ids = np.tile(_tokens(samples), (steps, 1))
    x = {"token_ids": ids, "padding_mask": ids >= 0}
    return lambda: keras.Model.fit(model, x, ids, samples, verbose=0)


def _train(samples: int) -> dict[str, Any]:
    importlib.import_module("keras_hub")
    imports = memory.peak_bytes()
    _fit(samples, 2)()
    return {"peak": memory.peak_bytes(), "imports": imports}


def _load(way: str, folder: str) -> dict[str, Any]:
    import keras_hub

    if way == "save":
        keras_hub.models.LlamaBackbone(
            16_000, 12, 16, 1024, 3584, 8, dtype="float16"
        ).save_to_preset(folder)
        return {}
    resident.reset_peak()
    before = resident.peak_bytes() or 0
    start = time.perf_counter()
    with quantizing("int4") if way == "quantizing" else contextlib.nullcontext():
        model = keras_hub.models.Backbone.from_preset(folder, dtype="float16")
    if way == "quantize":
        model.quantize("int4")
    seconds = time.perf_counter() - start
    peak = (resident.peak_bytes() or 0) - before
    return {"seconds": seconds, "peak": peak, "weights": footprint.bytes_of(model.weights)}


if __name__ == "__main__":
    way, argument = sys.argv[1:]
    print(json.dumps(_train(int(argument)) if way == "train" else _load(way, argument)))
