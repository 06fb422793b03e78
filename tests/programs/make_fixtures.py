"""Writes the missing files of `tests/fixtures`. A new format gets a new recipe."""

import json

import keras
import numpy as np
import tensorflow as tf

import kerasmp
from tests.helpers import ROOT, fit, mlp, regression

Adam = keras.optimizers.Adam
RECIPES = {
    "stock": ("mixed_float16", lambda: Adam(0.01), "dynamic"),
    "v1_dynamic": ("mixed_float16", lambda: Adam(0.01), "dynamic"),
    "v1_masters": (
        "float16",
        lambda: kerasmp.HybridAdafactor(use_ema=True, gradient_accumulation_steps=3),
        "logmax",
    ),
    "v1_compact": ("mixed_bfloat16", kerasmp.CompactAdam, 4),
}


def build(name, stock):
    policy, inner, loss_scale = RECIPES[name]
    with kerasmp.Policy(policy).scope():
        if stock:
            return mlp(keras.optimizers.LossScaleOptimizer(inner(), 64.0, 5))
        optimizer = kerasmp.wrap(inner(), loss_scale=loss_scale)
        if name != "v1_compact":
            return mlp(optimizer)
        dense = keras.layers.Dense(2048, use_bias=False)
        model = keras.Sequential([keras.Input((4,)), dense])
        model.compile(optimizer, "mse")
        return model


def fingerprint(model):
    """A weighted sum of each kind of state, which any lost or misplaced value changes."""
    optimizer = model.optimizer
    groups = {
        "weights": model.weights,
        "inner": optimizer.inner_optimizer.variables,
        "scale": [optimizer.dynamic_scale, optimizer.step_counter],
    }
    if isinstance(optimizer, kerasmp.LossScaleOptimizer):
        groups["all"] = optimizer.variables
    return {key: _weighted_sum(variables) for key, variables in groups.items()}


def _weighted_sum(variables):
    flat = np.concatenate([np.ravel(v.numpy()).astype("float64") for v in variables])
    return float(flat @ np.cos(np.arange(len(flat))))


if __name__ == "__main__":
    for name in RECIPES:
        stem = ROOT / "tests" / "fixtures" / name
        if not stem.with_suffix(".json").exists():
            model = build(name, stock=name == "stock")
            fit(model, *regression())
            model.save(f"{stem}.keras")
            model.save_weights(f"{stem}.weights.h5")
            tf.train.Checkpoint(model=model).write(f"{stem}.ckpt")
            stem.with_suffix(".json").write_text(json.dumps(fingerprint(model), indent=1) + "\n")
