"""A custom loop that runs on one device, on mirrored replicas, or as one of several workers."""

import json
import os
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import kerasmp
from tests.helpers import HAS_MUON, values

O = keras.optimizers  # noqa: E741
RECIPES = {
    "adamw": lambda: kerasmp.wrap(O.AdamW(0.05, global_clipnorm=0.2)),
    "nadam, ema": lambda: kerasmp.wrap(
        O.Nadam(0.05, clipnorm=0.1, use_ema=True, ema_overwrite_frequency=2), loss_scale="logmax"
    ),
    "window": lambda: kerasmp.wrap(
        O.Adam(
            O.schedules.CosineDecay(0.05, 9), gradient_accumulation_steps=3, global_clipnorm=0.2
        ),
        loss_scale="logmax",
    ),
    "masters": lambda: kerasmp.wrap(O.SGD(0.3, global_clipnorm=0.2), loss_scale=64),
    "masters, ema, window": lambda: kerasmp.wrap(
        O.SGD(0.3, use_ema=True, gradient_accumulation_steps=2), loss_scale=64
    ),
    "compact": lambda: kerasmp.wrap(kerasmp.CompactAdam(0.01, global_clipnorm=0.2)),
    "compact, no masters": lambda: kerasmp.wrap(
        kerasmp.CompactAdam(0.01, bits=8), master_weights=False, loss_scale=64
    ),
    "adafactor": lambda: kerasmp.wrap("bs_adafactor"),
    "zero": lambda: kerasmp.wrap(O.SGD(0.3, clipvalue=5.0), on_nonfinite="zero"),
}
if HAS_MUON:
    RECIPES["muon"] = lambda: kerasmp.wrap(O.Muon(0.05, exclude_embeddings=False), loss_scale=64)
BAD_STEP = 2


def train(strategy, name, folder):
    """Six steps on a global batch of 8, with an Inf in the second half of one of them."""
    rng = np.random.default_rng(0)
    dtype = "float16" if "masters" in name else "float32"
    with strategy.scope():
        shapes = [(2048 if "compact" in name else 12, 4), (4, 2), (2,)]
        weights = [keras.Variable(rng.normal(size=s).astype(dtype), name="w") for s in shapes]
        weights[1].constraint = keras.constraints.MaxNorm(1.5)
        optimizer = RECIPES[name]()

    def step(ids, y):
        context = tf.distribute.get_replica_context()
        size = 8 // context.num_replicas_in_sync
        mine = context.replica_id_in_sync_group * size + tf.range(size)
        with tf.GradientTape() as tape:
            rows = tf.gather(weights[0].value, tf.gather(ids, mine))
            rows, kernel, bias = (tf.cast(w, "float32") for w in (rows, *weights[1:]))
            loss = tf.reduce_sum(tf.square(rows @ kernel + bias - tf.gather(y, mine))) / 8
            scaled = optimizer.scale_loss(loss)
        optimizer.record(size=tf.reduce_mean(tf.cast(tf.gather(ids, mine), "float32")))
        optimizer.apply(tape.gradient(scaled, weights), weights)

    run = tf.function(lambda *batch: strategy.run(step, batch))
    logger = kerasmp.LossScaleLogger(Path(folder, "board"), scaler=optimizer.scaler)
    logger.on_train_begin()
    for number in range(6):
        y = rng.normal(size=(8, 2)).astype("float32")
        y[7, 0] = np.inf if number == BAD_STEP else y[7, 0]
        before = values(weights)
        run(tf.constant(rng.integers(0, 12, 8)), tf.constant(y))
        logger.on_train_batch_end(number)
        if number == BAD_STEP and name != "zero":
            assert all(map(np.array_equal, before, values(weights)))
    logger.on_train_end()
    logger.to_csv(Path(folder, "history.csv"))

    # Through a checkpoint, in the middle of a window where there is one.
    checkpoint = tf.train.Checkpoint(optimizer=optimizer)
    path = checkpoint.write(str(Path(folder, "ckpt")))
    optimizer.flush()
    checkpoint.read(path).assert_consumed()
    optimizer.flush()
    if optimizer.use_ema:
        with optimizer.ema_weights():
            averages = values(weights)
    optimizer.finalize_variable_values(weights)
    assert not optimizer.use_ema or all(map(np.array_equal, averages, values(weights)))
    for weight in weights:
        copies = values(strategy.experimental_local_results(weight.value))
        assert all(np.array_equal(copy, copies[0]) for copy in copies)
    result = {key: column.tolist() for key, column in logger.history.items()}
    return result | {f"w{i}": optimizer.master(w).numpy().tolist() for i, w in enumerate(weights)}


if __name__ == "__main__":
    rank, *ports, folder = sys.argv[1:]
    cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
    task = {"type": "worker", "index": int(rank)}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    workers = tf.distribute.MultiWorkerMirroredStrategy()
    Path(folder, rank).mkdir()
    results = {name: train(workers, name, Path(folder, rank)) for name in RECIPES}
    Path(folder, f"results{rank}.json").write_text(json.dumps(results))
