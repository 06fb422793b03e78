"""Measures how a small Llama's peak of memory grows with the length, beside stock Keras.

Run as a program, it prints the peak of one run.
"""

import functools
import importlib.util
import json
import sys
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from kerasmp.backend import hardware, memory
from kerasmp.cli.bench.memory import in_fresh_process
from kerasmp.cli.bench.timing import Contender, Ratio, Result, race
from kerasmp.cli.bench.work import Framework
from kerasmp.wrap import wrap

_SHORT = 2048
_LONG = 8192
_WAYS = "kerasmp", "stock"


def growth(_framework: Framework, rounds: int, shrink: int) -> list[Result]:
    policy = hardware.fastest_policy()[0]
    title = f"A Llama of 2 layers, width 256 and 4 heads, at {_SHORT:,} tokens, in {policy}"
    if shrink > 1 or importlib.util.find_spec("keras_hub") is None:
        return [Result(title, {}, notes=["It needs the extra kerasmp[hub], and no --quick."])]
    result = race(title, {way: Contender(_step(way, _SHORT)) for way in _WAYS}, min(rounds, 9))
    result.compare("kerasmp", "stock", 1.1)
    for way in _WAYS:
        short, long = (in_fresh_process(__name__, way, n)["peak"] for n in (_SHORT, _LONG))
        if short and long:
            result.timings[way].peak_bytes = short
            what = f"peak memory, at {_LONG:,} tokens over {_SHORT:,}: {way}"
            result.ratios.append(Ratio(what, long / short, 4.5 if way == "kerasmp" else None))
            result.notes.append(f"At {_LONG:,} tokens, {way} peaks at {long / 2**20:,.0f} MiB.")
    return [result]


def _step(way: str, length: int) -> Callable[..., Any]:
    """Returns a function that runs a `fit` of one step."""
    from keras_hub import models

    policy = hardware.fastest_policy()[0]
    dtype = policy if way == "stock" else "float32"
    model = models.LlamaCausalLM(models.LlamaBackbone(1000, 2, 4, 256, 512, 2, dtype=dtype))
    optimizer = keras.optimizers.AdamW(1e-4)
    model.compile(optimizer if way == "stock" else wrap(optimizer, policy=policy))
    ids = np.random.default_rng(0).integers(1000, size=(1, length), dtype="int32")
    x = {"token_ids": ids, "padding_mask": ids >= 0}
    return functools.partial(keras.Model.fit, model, x, ids, verbose=0)


if __name__ == "__main__":
    _step(sys.argv[1], int(sys.argv[2]))(epochs=2)
    print(json.dumps({"peak": memory.peak_bytes()}))
