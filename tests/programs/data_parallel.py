"""`fit` on JAX or PyTorch, on one device or as one of two processes that share each batch."""

import json
import sys
from pathlib import Path

import keras
import numpy as np

import kerasmp
from tests.helpers import BACKEND, regression

O = keras.optimizers  # noqa: E741
RECIPES = {
    "adamw": ("float32", lambda: O.AdamW(0.02, global_clipnorm=0.2), "dynamic"),
    "masters, ema, window": (
        "float16",
        lambda: O.SGD(0.1, momentum=0.5, use_ema=True, gradient_accumulation_steps=2),
        64,
    ),
    "compact": ("float32", lambda: kerasmp.CompactAdam(0.002), "logmax"),
    "compact in 8 bits": ("float32", lambda: kerasmp.CompactAdam(0.0002, bits=8), "dynamic"),
    "adafactor": ("float32", lambda: kerasmp.HybridAdafactor(0.002), "dynamic"),
}
BAD_LOSS, OVERFLOW = 2, 4


def make(name):
    policy, inner, loss_scale = RECIPES[name]
    keras.utils.set_random_seed(0)
    with kerasmp.Policy(policy).scope():
        hidden = keras.layers.Dense(2048 if "compact" in name else 8, "tanh", name="hidden")
        model = keras.Sequential([keras.Input((4,)), hidden, keras.layers.Dense(1, name="out")])
        model.compile(kerasmp.wrap(inner(), loss_scale=loss_scale), "mae")
    return model


def batches(rows=slice(None)):
    """Eight batches of 8. Only the last row of two of them is bad, so only one replica sees it."""
    x, y = regression()
    weight = np.ones(64, "float32")
    x[8 * BAD_LOSS + 7, 0] = np.nan
    weight[8 * OVERFLOW + 7] = 3e37  # The loss is finite, and its scaled gradient is not.
    for start in range(0, 64, 8):
        yield tuple(array[start : start + 8][rows] for array in (x, y, weight))


def train(model, rows=slice(None), log_dir=None):
    logger = kerasmp.LossScaleLogger(log_dir, param_norm=True)
    callbacks = [logger, kerasmp.NumericsGuard()]
    model.fit(batches(rows), steps_per_epoch=8, shuffle=False, verbose=0, callbacks=callbacks)
    result = {key: column.tolist() for key, column in logger.history.items()}
    masters = map(model.optimizer.master, model.trainable_weights)
    return result | {f"w{i}": master.numpy().tolist() for i, master in enumerate(masters)}


def assert_as_on_one_device(name, result, expected):
    assert result["skipped"] == [step in (BAD_LOSS, OVERFLOW) for step in range(8)]
    tolerance = 2e-3 if "masters" in name or "compact" in name else 2e-5
    for key, value in expected.items():
        np.testing.assert_allclose(
            result[key], value, tolerance, tolerance, err_msg=f"{name}: {key}"
        )


def join_jax(rank, address):
    import jax

    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))


def join_torch(rank, address):
    import torch

    torch.distributed.init_process_group("gloo", f"tcp://{address}", rank=rank, world_size=2)


def own_ddp_loop(rank):
    """An Inf that arises after the gradients were averaged, in one process alone."""
    import torch

    model, (x, y) = make("adamw"), regression(8)
    parallel, optimizer = torch.nn.parallel.DistributedDataParallel(model), model.optimizer
    logger = kerasmp.LossScaleLogger(scaler=optimizer.scaler)
    for step in range(3):
        parallel.zero_grad()
        error = parallel(x[rank::2]) - torch.from_numpy(y[rank::2])
        optimizer.scale_loss(error.square().mean()).backward()
        grads = [weight.value.grad for weight in model.trainable_weights]
        grads[1][0] *= np.inf if (step, rank) == (1, 1) else 1
        optimizer.record(rank=rank)
        optimizer.apply(grads, model.trainable_weights)
    result = {key: column.tolist() for key, column in logger.history.items()}
    return result | {"weights": [weight.tolist() for weight in model.get_weights()]}


if __name__ == "__main__":
    rank, port, _, folder = sys.argv[1:]
    rank = int(rank)
    (join_jax if BACKEND == "jax" else join_torch)(rank, f"127.0.0.1:{port}")
    half = slice(4 * rank, 4 * rank + 4)
    results = {name: train(make(name), half, Path(folder, f"board{rank}")) for name in RECIPES}
    if BACKEND == "torch":
        results["own loop"] = own_ddp_loop(rank)
    Path(folder, f"results{rank}.json").write_text(json.dumps(results))
