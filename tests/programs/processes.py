"""Whole jobs, in one process or as one of two that share each batch of 8.

Arguments: the rank, two ports and a folder. KERASMP_JOBS names the jobs. With KERASMP_SHARDED,
JAX shards the first layer's weights across the processes.
"""

import contextlib
import errno
import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import keras
import numpy as np
from keras import layers, ops

import kerasmp
from kerasmp.backend import trainer
from kerasmp.training.backup import backup_file
from kerasmp.training.guard import periodic_check
from tests.analysis.faulty import dense
from tests.helpers import BACKEND, numpy, regression, with_a_product
from tests.programs.data_parallel import join_jax, join_torch


class Place(NamedTuple):
    rank: int | None = None  # None for a single process.
    scope: object = contextlib.nullcontext
    folder: Path | None = None

    def data(self, *arrays):
        """A TensorFlow strategy splits each batch itself."""
        if BACKEND == "tensorflow":
            import tensorflow as tf

            return tf.data.Dataset.from_tensor_slices(arrays).batch(8)
        return Rows(
            arrays, slice(None) if self.rank is None else slice(4 * self.rank, 4 * self.rank + 4)
        )

    def model(self, policy, *middle, inner=None, **options):
        keras.utils.set_random_seed(0)
        with self.scope(), kerasmp.Policy(policy).scope():
            stack = [dense(100.0, "loud"), layers.LayerNormalization(name="norm")]
            stack += [*(make() for make in middle), layers.Dense(8, "tanh"), layers.Dense(1)]
            model = keras.Sequential([keras.Input((4,)), *stack])
            optimizer = inner() if inner else keras.optimizers.SGD(0.01)
            model.compile(kerasmp.wrap(optimizer, **options), "mse", metrics=["mae"])
        return model


class Rows(keras.utils.PyDataset):
    def __init__(self, arrays, rows):
        super().__init__()
        self.arrays, self.rows = arrays, rows

    def __len__(self):
        return len(self.arrays[0]) // 8

    def __getitem__(self, index):
        return tuple(array[8 * index : 8 * index + 8][self.rows] for array in self.arrays)


class Norm(keras.Layer):
    def call(self, x):
        return with_a_product(x) * ops.rsqrt(ops.mean(x * x, -1, keepdims=True))


def whole(weight):
    if BACKEND != "jax" or weight.value.is_fully_addressable:
        return numpy(weight)
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(weight.value, tiled=True)


def trained(model, data, *callbacks, **options):
    history = model.fit(
        data, shuffle=False, verbose=0, callbacks=list(callbacks), **options
    ).history
    guard = model.optimizer.guard
    return history | {
        "weights": np.concatenate([whole(w).ravel() for w in model.trainable_weights]).tolist(),
        "steps": int(numpy(model.optimizer.iterations)),
        "scale": float(model.optimizer.scaler.scale),
        "kept": guard.keep_float32,
        "incidents": [[each.step, each.kind, list(each.rows)] for each in guard.incidents],
    }


def loud(*rows):
    x, y = regression()
    x[list(rows)] *= 1e4
    return x, y


def cure(place, policy="mixed_float16"):
    """Only the second process has the row that overflows, and a NaN."""
    x, y = loud(23)
    y[46] = np.nan
    model = place.model(policy)
    result = trained(model, place.data(x, y), epochs=2)
    return result | {"batch": model.optimizer.guard.incidents[0].batch[0].tolist()}


def cure_of_masters(place):
    with place.scope():
        return cure(place._replace(scope=contextlib.nullcontext), "float16")


def first_scale(place):
    """The second process's rows need a lower one than the first's."""
    x, y = regression(32)
    y[np.arange(32) % 8 > 3] *= 300
    model = place.model("mixed_float16", inner=lambda: keras.optimizers.SGD(1e-5))
    return trained(model, place.data(x, y))


def validation(place):
    model, (x, y) = place.model("mixed_float16"), loud(7)
    return trained(model, place.data(*regression(16)), validation_data=place.data(x[:16], y[:16]))


def stuck(place):
    x, y = regression()
    y[7::8] = np.nan
    try:
        trained(place.model("mixed_float16"), place.data(x, y), kerasmp.NumericsGuard(4))
    except kerasmp.NonFiniteError as error:
        return {"rows": list(error.incident.rows)}


def failing_examination(place):
    """In the second process alone, when the batch that overflows is examined."""

    def fail(*_, **__):
        raise MemoryError("No room.")

    with (
        mock.patch.object(periodic_check, "diagnose", fail)
        if place.rank
        else contextlib.nullcontext()
    ):
        return trained(place.model("mixed_float16"), place.data(*loud(23)))


def collectives(place):
    model, counts = place.model("mixed_float16"), []
    cls = type(trainer.replicas_of(model.optimizer.inner_optimizer))
    own, calls = cls.gather, []
    cls.gather = lambda *args: calls.append(1) or own(*args)
    count = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: counts.append(len(calls))
    )
    trained(model, place.data(*regression(8 * 40)), count)
    cls.gather = own
    return {"after the first step": counts[-1] - counts[1]}


def one_line(place):
    """A float32 program, long enough for a periodic check, which finds a fault without a NaN."""
    keras.utils.set_random_seed(0)
    x, y = regression(8 * 16)
    with place.scope(), kerasmp.Policy("float32").scope():
        model = keras.Sequential([dense(100.0, "loud"), Norm(), layers.Dense(1)])
        model.compile(kerasmp.wrap(keras.optimizers.SGD(0.01), policy="mixed_float16"), "mse")
    x[:8] /= 10
    x[np.arange(len(x)) % 8 < 4] /= 10
    x[8:] *= 3
    stop = keras.callbacks.EarlyStopping("loss", patience=9)
    return trained(model, place.data(x, y), stop, kerasmp.LossScaleLogger(), epochs=5)


def on_arrays(place):
    """Keras's own `fit`, `evaluate` and `predict`, with a last batch of a single row."""
    model, (x, y) = place.model("float32"), regression(33)
    result = trained(model, x[:32], y=y[:32], batch_size=8, validation_data=(x, y))
    result["evaluate"] = model.evaluate(x, y, 8, verbose=0)
    return result | {"predict": model.predict(x, 8, verbose=0).ravel().tolist()}


def backed_up(place, kills=False, name="backup"):
    """At the last backup before the kill, a window is half full and a batch waits for its cure."""

    def kill(batch, logs):
        batches.append(batch)
        if kills and len(batches) == 14:
            # The second dies. A cluster's manager would then end the first.
            os.kill(os.getpid(), signal.SIGKILL) if place.rank else time.sleep(600)

    def inner():
        return keras.optimizers.Adam(0.01, gradient_accumulation_steps=2)

    middle = layers.BatchNormalization, lambda: layers.Dropout(0.2)
    model, batches, (x, y) = place.model("mixed_float16", *middle, inner=inner), [], regression()
    late = loud(15)[0]
    data = place.data(np.concatenate([x, late]), np.concatenate([y, y]))
    backup = kerasmp.BackupAndRestore(place.folder / name, 11)
    result = trained(
        model, data, backup, keras.callbacks.LambdaCallback(on_train_batch_begin=kill), epochs=2
    )
    return result | {
        "first": batches[0],
        "state": [numpy(w).tolist() for w in model.non_trainable_weights],
    }


def unbroken(place):
    return backed_up(place, name="unbroken")


def killed(place):
    return backed_up(place, kills=True)


def full_disk(place):
    with mock.patch.object(backup_file, "write", side_effect=OSError(errno.ENOSPC, "No space")):
        return backed_up(place, name="full")


def converted(place):
    """A float32 model that has no weights until its first batch."""
    keras.utils.set_random_seed(0)
    with kerasmp.Policy("float32").scope():
        model = keras.Sequential([dense(1.0, "loud"), layers.Dense(8, "tanh"), layers.Dense(1)])
        model.compile(kerasmp.wrap(keras.optimizers.SGD(0.01), policy="bfloat16"), "mse")
    result = trained(model, place.data(*regression()))
    return result | {"narrow": [weight.dtype == "bfloat16" for weight in model.weights]}


def shard_across_processes():
    distribution = keras.distribution
    layouts = distribution.LayoutMap(distribution.DeviceMesh((2, 2), ["batch", "model"]))
    layouts[".*loud/kernel"], layouts[".*loud/bias"] = ("model", "batch"), ("batch",)
    distribution.set_distribution(
        distribution.ModelParallel(layout_map=layouts, auto_shard_dataset=False)
    )


def join(rank, ports):
    addresses = [f"127.0.0.1:{port}" for port in ports]
    if BACKEND != "tensorflow":
        (join_jax if BACKEND == "jax" else join_torch)(rank, addresses[0])
        if os.environ.get("KERASMP_SHARDED"):
            shard_across_processes()
        return contextlib.nullcontext
    import tensorflow as tf

    task = {"type": "worker", "index": rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
    return tf.distribute.MultiWorkerMirroredStrategy().scope


if __name__ == "__main__":
    rank, *ports, folder = sys.argv[1:]
    place, results = Place(int(rank), join(int(rank), ports), Path(folder)), {}
    for job in os.environ["KERASMP_JOBS"].split():
        print(job, file=sys.stderr, flush=True)
        results[job] = globals()[job](place)
        Path(folder, f"results{rank}.json").write_text(json.dumps(results))
