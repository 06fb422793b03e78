"""Writes the missing files of `tests/fixtures`. A new format gets a new recipe.

Run it on each backend, with the oldest Keras: that cannot open the files of a newer one.
int4 weights have another form from Keras 3.14 on, so run it with the newest too.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import keras
import numpy as np

import kerasmp
from kerasmp.training.backup.folder import Folder
from tests.analysis.faulty import dense
from tests.helpers import BACKEND, BLOCK_SIZE, KERAS, ROOT, fit, mlp, regression, saved_state
from tests.training.resuming import Disconnect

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
    "v1_8bit": ("bfloat16", lambda: kerasmp.CompactAdam(bits=8), 1),
}


def build(name, stock):
    policy, inner, loss_scale = RECIPES[name]
    with kerasmp.Policy(policy).scope():
        if stock:
            return mlp(keras.optimizers.LossScaleOptimizer(inner(), 64.0, 5))
        optimizer = kerasmp.wrap(inner(), loss_scale=loss_scale, master_weights=name != "v1_8bit")
        if name not in ("v1_compact", "v1_8bit"):
            return mlp(optimizer)
        dense = keras.layers.Dense(2048, use_bias=False)
        model = keras.Sequential([keras.Input((4,)), dense])
        model.compile(optimizer, "mse")
        return model


def portable():
    """Has every kind of state, and an open window after eight steps."""
    with kerasmp.Policy("float16").scope():
        inner = keras.optimizers.AdamW(0.01, use_ema=True, gradient_accumulation_steps=3)
        return mlp(kerasmp.wrap(inner, loss_scale=kerasmp.DynamicScaler(4, growth_steps=3)))


def fingerprint(model):
    """A weighted sum of each kind of state, which any lost or misplaced value changes."""
    optimizer = model.optimizer
    groups = {
        "weights": model.weights,
        "inner": optimizer.inner_optimizer.variables,
        "scale": [optimizer.dynamic_scale, optimizer.step_counter],
    }
    if isinstance(optimizer, kerasmp.LossScaleOptimizer):
        groups["all"] = saved_state(optimizer)
    return {key: _weighted_sum(variables) for key, variables in groups.items()}


def _weighted_sum(variables):
    flat = np.concatenate([np.ravel(v.numpy()).astype("float64") for v in variables])
    return float(flat @ np.cos(np.arange(len(flat))))


def write(model, stem):
    fit(model, *regression())
    model.save(f"{stem}.keras")
    model.save_weights(f"{stem}.weights.h5")
    return fingerprint(model)


def write_released(name, stem):
    import tensorflow as tf

    model = build(name, stock=name == "stock")
    saved = write(model, stem)
    tf.train.Checkpoint(model=model).write(f"{stem}.ckpt")
    return saved


def write_portable(_, stem):
    model = portable()
    saved = write(model, stem)
    fit(model, *regression(seed=1))
    masters = [model.optimizer.master(weight).numpy().tolist() for weight in model.weights]
    return {
        "saved": saved,
        "masters_later": masters,
        "scale_later": float(model.optimizer.scaler.scale),
    }


def fit_backed_up(model, folder, *callbacks):
    fit(model, *regression(), kerasmp.BackupAndRestore(folder, 5), *callbacks)


def write_backup(_, stem):
    model = portable()
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.suppress(ConnectionError):
            fit_backed_up(model, folder, kerasmp.LossScaleLogger(), Disconnect(5))
        shutil.copy(Folder(Path(folder)).open().path, f"{stem}.backup")
    return fingerprint(model)


def with_lora():
    keras.utils.set_random_seed(0)
    with kerasmp.Policy("mixed_float16").scope():
        stack = [keras.layers.Dense(8, name="tuned"), keras.layers.Dropout(0.5)]
        model = keras.Sequential([keras.Input((4,)), *stack, keras.layers.Dense(1)])
        stack[0].enable_lora(2)
        model.compile(kerasmp.wrap("adam"), "mse")
    return model


def write_model_entry(_, stem):
    model = kerasmp.convert(with_lora(), "mixed_float16", keep_float32="tuned")
    return write(model, stem) | {"seeds": model.layers[1].variables[0].numpy().tolist()}


def tuned_job(quantized, block_size=BLOCK_SIZE):
    """LoRA and `recompute`, on a model whose first layer overflows on `loud_rows`."""
    keras.utils.set_random_seed(0)
    kerasmp.set_global_policy("mixed_float16")
    stack = [dense(100.0, "loud"), keras.layers.LayerNormalization(name="norm")]
    with kerasmp.quantizing("int4", block_size) if quantized else contextlib.nullcontext():
        stack += [tuned := keras.layers.Dense(8, "tanh", name="tuned")]
        tuned.build((None, 4))
        tuned.set_weights([np.cos(np.arange(32)).reshape(4, 8), np.zeros(8)])
    stack += [keras.layers.Dropout(0.1, seed=1), keras.layers.Dense(1, name="out")]
    model = keras.Sequential([keras.Input((4,)), *stack])
    tuned.enable_lora(2, 6)
    model.compile(kerasmp.wrap(Adam(0.01), loss_scale=64), "mse")
    return kerasmp.recompute(model, ["tuned"])


def loud_rows():
    x, y = regression()
    x[21] *= 1e4
    return x, y


def write_tuned(name, stem):
    model, (x, y) = tuned_job(quantized="int4" in name), loud_rows()
    fit(model, x, y, epochs=3)
    saved = write(model, stem)
    notes = [[line.compute_dtype, line.note] for line in kerasmp.summary(model).lines]
    return {"saved": saved, "layers": notes, "outputs": model.predict(x, verbose=0).tolist()}


def fit_in_mid_epoch(folder, *callbacks):
    """At its last backup before a cut at batch 12, a bad batch waits for the guard's next look."""
    model, (x, y) = tuned_job(quantized=False), loud_rows()
    model.layers[3].rate = 0.0  # Each backend has its own draws.
    y[26] = np.nan
    stop = keras.callbacks.EarlyStopping("loss", patience=5)
    logs = fit(model, x, y, stop, kerasmp.BackupAndRestore(folder, 4), *callbacks, epochs=3)
    incidents = [[each.step, each.kind] for each in model.optimizer.guard.incidents]
    return {"loss": logs["loss"][-2:], "incidents": incidents, "steps": fingerprint(model)["scale"]}


def heads_job(**options):
    """Each kind of int4 kernel, under LoRA."""
    keras.utils.set_random_seed(0)
    with kerasmp.quantizing("int4", **options):
        stack = [
            keras.layers.Dense(5),
            keras.layers.EinsumDense("bd,dnhk->bhnk", (3, 2, 2)),
            keras.layers.EinsumDense("bhnk,hnkd->bd", (7,)),
            keras.layers.EinsumDense("bd,ndh->bnh", (2, 3)),
        ]
        model = keras.Sequential([keras.Input((4,)), *stack, keras.layers.Flatten()])
        model.set_weights(
            [np.cos(np.arange(np.prod(w.shape)) ** 2).reshape(w.shape) / 2 for w in model.weights]
        )
    for layer in stack:
        layer.enable_lora(2, a_initializer=keras.initializers.Constant(0.1))
    model.compile(kerasmp.wrap(Adam(0.01)), "mse")
    return model


def fit_heads(model, *callbacks):
    fit(model, x := regression()[0], np.tile(x[:, :2], 3), *callbacks, epochs=2)
    return model.predict(x, verbose=0).tolist()


def write_int4_channels(_, stem):
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.suppress(ConnectionError):
            fit_heads(heads_job(), kerasmp.BackupAndRestore(folder, 2), Disconnect(5))
        shutil.copy(Folder(Path(folder)).open().path, f"{stem}.backup")
    outputs = fit_heads(model := heads_job())
    model.save_weights(f"{stem}.weights.h5")
    return outputs


def write_mid_epoch(_, stem):
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.suppress(ConnectionError):
            fit_in_mid_epoch(folder, Disconnect(12))
        shutil.copy(Folder(Path(folder)).open().path, f"{stem}.backup")
        return fit_in_mid_epoch(f"{folder}/unbroken")


def one_line_job():
    """A float32 model with the one line, whose first layer overflows on `loud_rows`."""
    keras.utils.set_random_seed(0)
    stack = [dense(100.0, "loud"), keras.layers.LayerNormalization(name="norm")]
    stack += [keras.layers.Dense(8, "tanh", name="hidden"), keras.layers.Dense(1, name="out")]
    model = keras.Sequential([keras.Input((4,)), *stack])
    model.compile(kerasmp.wrap(Adam(0.01), policy="mixed_float16", loss_scale=64), "mse")
    return model


def write_one_line(_, stem):
    """The backup is from the third epoch, and the cure from the first."""
    x, y = loud_rows()
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.suppress(ConnectionError):
            backup = kerasmp.BackupAndRestore(folder, 4)
            fit(one_line_job(), x, y, backup, Disconnect(21), epochs=4)
        shutil.copy(Folder(Path(folder)).open().path, f"{stem}.backup")
    model = one_line_job()
    losses = fit(model, x, y, epochs=4)["loss"]
    model.save(f"{stem}.keras")
    model.save_weights(f"{stem}.weights.h5")
    saved = fingerprint(model)
    return {"saved": saved, "loss": losses, "loss_later": fit(model, x, y)["loss"]}


if __name__ == "__main__":
    writers = dict.fromkeys(RECIPES if BACKEND == "tensorflow" else (), write_released)
    writers |= {"v1_backup": write_backup, "v1_model": write_model_entry}
    int4 = "v1_tuned_int4" if KERAS < (3, 14) else "v1_tuned_int4_groups"
    writers |= {"v1_tuned": write_tuned, int4: write_tuned, "v1_mid_epoch": write_mid_epoch}
    writers |= {"v1_int4_channels": write_int4_channels} if KERAS < (3, 14) else {}
    writers |= {"v1_one_line": write_one_line}
    for name, writer in (writers | {f"v1_from_{BACKEND}": write_portable}).items():
        path = ROOT / "tests" / "fixtures" / f"{name}.json"
        if not path.exists():
            path.write_text(json.dumps(writer(name, path.with_suffix(""))) + "\n")
