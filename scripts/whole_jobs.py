"""Runs `fit`, `evaluate` and `generate` on a large model with random weights, on a GPU.

It prints the seconds of each call, and the device's peak so far. Its argument is a part of one
job's name, since a process has only one peak. It needs the extra `hub`, and downloads nothing.
"""

import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras_hub import models

import kerasmp
from kerasmp._keras.layer_tree import layer_paths
from kerasmp.backend import memory
from kerasmp.plan import layer_plan

STEPS = 4


def llama(
    layers: int, heads: int, width: int, inner: int, *, tied: bool, dtype: Any = "float16"
) -> Any:
    backbone = models.Llama3Backbone(
        128_256, layers, heads, width, inner, 8, tie_word_embeddings=tied, dtype=dtype
    )
    return models.Llama3CausalLM(backbone)


def gemma() -> Any:
    options = {"use_post_ffw_norm": True, "use_post_attention_norm": True, "dtype": "float16"}
    caps = {"attention_logit_soft_cap": 50, "final_logit_soft_cap": 30}
    backbone = models.GemmaBackbone(256_000, 26, 8, 4, 2304, 18_432, 256, **options, **caps)
    return models.GemmaCausalLM(backbone)


def llama_8b_in_int4(block_size: int, layers: int = 32) -> Any:
    """Builds the model with the weights that `quantizing` would give it.

    Blocks of 128 are the default of `quantizing`. Blocks of 32 go with int8 tables, as in the
    manual.
    """
    int4 = f"int4/{block_size}_from_mixed_float16"
    policies = keras.dtype_policies.DTypePolicyMap("float16")
    policies[".*(query|key|value|attention_output|dense)"] = int4
    # Keras refuses int8 in float16. See `prepared`.
    policies[".*embedding"] = int4 if block_size == 128 else "int8_from_float32"
    return llama(layers, 32, 4096, 14_336, tied=False, dtype=policies)


class Job(NamedTuple):
    build: Callable[[], Any]
    shape: tuple[int, int]
    has_lora: bool = True
    is_quantized: bool = False


JOBS = {
    "Llama 3.2 1B, every weight": Job(
        lambda: llama(16, 32, 2048, 8192, tied=True), (1, 2048), False
    ),
    "Gemma 2 2B": Job(gemma, (4, 1024)),
    "Llama 3.2 3B": Job(lambda: llama(28, 24, 3072, 8192, tied=True), (1, 2048)),
    "Llama 3.1 8B in int4": Job(lambda: llama_8b_in_int4(32), (1, 2048), is_quantized=True),
    "The same at 16,384 tokens": Job(lambda: llama_8b_in_int4(32), (1, 16_384), is_quantized=True),
    "Blocks of 128, at 8,192": Job(lambda: llama_8b_in_int4(128), (1, 8192), is_quantized=True),
    "Blocks of 128, at 16,384": Job(lambda: llama_8b_in_int4(128), (1, 16_384), is_quantized=True),
}


def chosen() -> dict[str, Job]:
    parts = sys.argv[1:] or [""]
    return {name: job for name, job in JOBS.items() if any(part in name for part in parts)}


def prepared(job: Job) -> keras.Model:
    model = job.build()
    if job.has_lora:
        model.backbone.enable_lora(8)
        optimizer = kerasmp.wrap(keras.optimizers.AdamW(1e-4), policy="float16")
    else:
        inner = kerasmp.CompactAdam(1e-5, bits=8, weight_decay=0.004)
        optimizer = kerasmp.wrap(inner, policy="float16", master_weights=False)
    if job.is_quantized:
        table = layer_paths(model.backbone.token_embedding)
        layer_plan.apply(table, layer_plan.plan_of(table).mixed("mixed_float16", {}))
    model.compile(optimizer, sampler="greedy")
    return kerasmp.chunk_loss(kerasmp.recompute(model))


def batch_of(job: Job) -> Any:
    tokens = np.random.default_rng(0).integers(1, 100_000, job.shape, "int32")
    return {"token_ids": tokens, "padding_mask": tokens > 0}, np.roll(tokens, -1, 1), tokens > 0


def prompt_of(batch: Any) -> Any:
    """Returns one sample as a prompt, which `generate` fills up to the batch's length."""
    return {name: part[:1] for name, part in batch[0].items()}


def draw_codes(model: keras.Model) -> None:
    """Gives the quantized weights random values.

    A layer that is built quantized has only zeros, which a GPU multiplies faster.
    """
    draws = np.random.default_rng(0).integers(-128, 128, 2**20 + 7, "int8")
    for weight in model.weights:
        if weight.dtype == "int8" and weight.name.endswith(("kernel", "embeddings")):
            weight.assign(np.resize(draws, weight.shape))
        elif weight.name.endswith("_scale"):  # A table's scale divides, and a kernel's multiplies.
            weight.assign(np.full(weight.shape, 4000 if "embeddings" in weight.name else 0.003))


def run(name: str, job: Job) -> None:
    def report(what: str) -> None:
        times.append(time.perf_counter())
        peak = (memory.peak_bytes() or 0) / 1e9
        print(f"  {what}: {times[-1] - times[-2]:.2f} s, peak {peak:.2f} GB", flush=True)

    print(f"{name}, {job.shape}", flush=True)
    times = [time.perf_counter()]
    model = prepared(job)
    x, y, weight = batch_of(job)
    if job.is_quantized:
        draw_codes(model)
    report("built")
    clock = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda step, logs: report(f"step {step}, loss {logs['loss']:.3f}")
    )
    options = {"batch_size": len(y), "sample_weight": weight, "verbose": 0}
    model.fit(x, y, epochs=STEPS, callbacks=[clock], **options)
    report(f"evaluate, loss {model.evaluate(x, y, **options)[0]:.3f}")
    prompt = prompt_of((x,))
    prompt["padding_mask"][:, -4:] = False
    model.generate(prompt, stop_token_ids=None)
    report("generate")


if __name__ == "__main__":
    found = chosen()
    if len(found) != 1:
        sys.exit(f"Name one job, by a part of: {'; '.join(JOBS)}. Received: {sys.argv[1:]}")
    run(*found.popitem())
