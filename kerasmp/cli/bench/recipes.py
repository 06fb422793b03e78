"""The recipes whose memory is measured.

Run as a program, it prints one recipe's peak at one size.
"""

import json
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

from kerasmp.backend import memory
from kerasmp.cli.bench import peers
from kerasmp.optimizers.compact_adam import CompactAdam
from kerasmp.optimizers.hybrid_adafactor import HybridAdafactor
from kerasmp.plan.convert import convert
from kerasmp.policy import Policy
from kerasmp.wrap import wrap

LAYERS = 24
BATCH = 2


class Recipe(NamedTuple):
    """A way to train, and the most bytes that it should take for each parameter."""

    policy: str
    optimizer: Callable[[], keras.optimizers.Optimizer]
    target: float | None = None
    has_embedding: bool = False
    has_lora: bool = False


def _adam() -> keras.optimizers.Optimizer:
    return keras.optimizers.Adam(global_clipnorm=1.0)


def in_8_bits() -> keras.optimizers.Optimizer:
    return wrap(CompactAdam(global_clipnorm=1.0, bits=8), master_weights=False)


RECIPES = {
    "stock, float32": Recipe("float32", _adam),
    "stock, mixed_bfloat16": Recipe("mixed_bfloat16", _adam),
    "float32": Recipe("float32", lambda: wrap(_adam()), 16.8),
    "masters, Adam": Recipe("bfloat16", lambda: wrap(_adam()), 16.8),
    "masters, CompactAdam": Recipe(
        "bfloat16", lambda: wrap(CompactAdam(global_clipnorm=1.0)), 12.8
    ),
    "no masters, CompactAdam(bits=8)": Recipe("bfloat16", in_8_bits, 6.5),
    "no masters, HybridAdafactor": Recipe(
        "bfloat16", lambda: wrap(HybridAdafactor(global_clipnorm=1.0), master_weights=False), 4.8
    ),
    "cast_frozen, LoRA": Recipe("bfloat16", _adam, 3.0, has_lora=True),
    "half embedding: stock, float32": Recipe("float32", _adam, has_embedding=True),
    "half embedding: no masters, 8 bits": Recipe("bfloat16", in_8_bits, has_embedding=True),
}


def build(recipe: Recipe, width: int) -> tuple[keras.Model, tuple[np.ndarray, np.ndarray]]:
    """Returns a compiled model for the recipe, and a batch."""
    y = np.ones((BATCH, width), "float32")
    x = np.arange(BATCH, dtype="int32") if recipe.has_embedding else y
    with Policy(recipe.policy).scope():
        first: list[Any] = [keras.Input((width,))]
        count = LAYERS // 2 if recipe.has_embedding else LAYERS
        dense = [layers.Dense(width, "tanh") for _ in range(count)]
        if recipe.has_embedding:
            first = [keras.Input((), dtype="int32"), layers.Embedding(len(dense) * width, width)]
        model = keras.Sequential([*first, *dense, layers.Activation(None, dtype="float32")])
        if recipe.has_lora:
            for number, layer in enumerate(dense):
                if number % 6:
                    layer.trainable = False
                else:
                    layer.enable_lora(8)
        model.compile(recipe.optimizer(), "mse")
    if recipe.has_lora:
        convert(model, "mixed_bfloat16", cast_frozen=True)
    return model, (x, y)


def _measure(name: str, width: str, way: str) -> dict[str, Any]:
    model, batch = build(RECIPES[name], int(width))
    parameters = model.count_params()
    if way == "alone":
        return {"parameters": parameters, "peak": peers.load().compiled_step_bytes(model)}
    for _ in range(3):
        model.train_on_batch(*batch)
    return {"parameters": parameters, "peak": memory.peak_bytes()}


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
