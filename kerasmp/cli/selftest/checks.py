"""Short tests of each feature's device code, against stock Keras or a float32 run.

They are in the package so that they can run wherever kerasmp is installed. The project's own tests
run them too. Their tolerances leave room for a GPU's TF32, and for sums in any order.
"""

import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers, ops, optimizers

import kerasmp
from kerasmp.backend import devices, hardware

CHECKS: dict[str, Callable[[], None]] = {}
F16 = "mixed_float16"
_TOKENS = 40
_CLASSES = 4


def run(name: str) -> None:
    """Runs one check from a fresh start. It raises if the check fails."""
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    CHECKS[name]()


def _check(function: Callable[[], None]) -> Callable[[], None]:
    CHECKS[function.__name__.replace("_", " ")] = function
    return function


@_check
def the_one_line_follows_float32() -> None:
    def build() -> keras.Model:
        images = keras.Input((8, 8, 3))
        x = layers.Conv2D(8, 3, activation="relu")(images)
        x = layers.Reshape((36, 8))(layers.BatchNormalization()(x))
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x))
        return keras.Model(images, layers.Dense(1)(layers.GlobalAveragePooling1D()(x)))

    data = _data(8, 8, 3)
    right = _learnt(build, optimizers.SGD(0.01), data)
    for policy in [F16] if hardware.lacks_bfloat16() else [F16, "mixed_bfloat16"]:
        optimizer = kerasmp.wrap(optimizers.SGD(0.01), policy=policy)
        _require_close(_learnt(build, optimizer, data), right, 0.1)
        _require(not optimizer.guard.incidents, f"The guard has changed a healthy {policy} run.")


@_check
def the_fast_layers_follow_float32() -> None:
    def build() -> keras.Model:
        sequences = keras.Input((6, 8))
        x = layers.Dense(16, "gelu")(sequences)
        x = layers.GroupNormalization(2)(layers.BatchNormalization(trainable=False)(x))
        # cuDNN has no kernel for this activation, so kerasmp's own loop runs on a GPU too.
        x = layers.RMSNormalization()(layers.GRU(8, "softsign", return_sequences=True)(x))
        x = layers.MultiHeadAttention(2, 8, dropout=1e-6)(x, x, use_causal_mask=True)
        return keras.Model(sequences, layers.Dense(1)(layers.Flatten()(x)))

    data = _data(6, 8)
    optimizer = kerasmp.wrap(optimizers.SGD(0.01), policy=F16)
    _require_close(_learnt(build, optimizer, data), _learnt(build, optimizers.SGD(0.01), data), 0.1)


@_check
def long_attention_is_that_of_stock_keras() -> None:
    def build() -> keras.Model:
        x = keras.Input((1030, 4))
        h = layers.MultiHeadAttention(1, 8)(x, x, use_causal_mask=True)
        h = layers.MultiHeadAttention(1, 8, dropout=1e-9)(h, x)
        return keras.Model(x, layers.Dense(1)(layers.GlobalAveragePooling1D()(h)))

    x, y = _data(1030, 4)
    found = _learnt(build, kerasmp.wrap(optimizers.SGD(0.1)), (x[:2], y[:2]))
    _require_close(found, _learnt(build, optimizers.SGD(0.1), (x[:2], y[:2])), 0.01)


@_check
def the_update_is_that_of_the_bare_optimizer() -> None:
    def adam() -> optimizers.Optimizer:
        return optimizers.AdamW(0.01, epsilon=1e-3, global_clipnorm=0.5, use_ema=True)

    for make in adam, lambda: optimizers.SGD(0.01, 0.9), lambda: optimizers.RMSprop(epsilon=1e-3):
        wrapped = kerasmp.wrap(make(), loss_scale="dynamic", guard=False)
        _require_close(_learnt(_wide, wrapped, _data(8)), _learnt(_wide, make(), _data(8)), 0.01)


@_check
def a_bad_batch_changes_nothing_and_is_logged() -> None:
    model = _mlp(layers.BatchNormalization())
    logger = kerasmp.LossScaleLogger()
    x, y = _data(8)
    model.compile(kerasmp.wrap("adam", policy=F16, loss_scale="logmax", skip_spikes=10.0), "mse")
    x[-1] = np.nan
    model.fit(x[:-8], y[:-8], 8, verbose=0)
    before = model.get_weights()
    model.fit(x[-8:], y[-8:], 8, verbose=0, callbacks=[logger])
    _require_close(_flat(model.get_weights()), _flat(before), 0)
    _require(logger.history["skipped"].tolist()[-1:] == [True], "The logger shows no skipped step.")


@_check
def an_overflow_is_diagnosed_and_cured() -> None:
    def build() -> keras.Model:
        return _mlp(layers.LayerNormalization(), layers.Dense(8))

    x, y = _data(8)
    x *= 1e6
    report = kerasmp.diagnose(build(), x, y, loss="mse", max_batches=1)
    _require(not report.ok and bool(report.keep_float32), "`diagnose` has found no cure.")
    cured = _learnt(build, kerasmp.wrap(optimizers.SGD(0.01), policy=F16), (x, y))
    _require_close(cured, _learnt(build, optimizers.SGD(0.01), (x, y)), 0.05)


@_check
def train_on_batch_follows_float32() -> None:
    def losses(optimizer: optimizers.Optimizer) -> list[float]:
        keras.utils.set_random_seed(0)
        model = _mlp()
        model.compile(optimizer, "mse")
        return [float(model.train_on_batch(*_data(8))) for _ in range(3)]

    wrapped = kerasmp.wrap(optimizers.SGD(0.05), policy=F16)
    _require_close(losses(wrapped), losses(optimizers.SGD(0.05)), 0.01)


@_check
def accumulation_gives_the_larger_batch() -> None:
    optimizer = kerasmp.wrap(optimizers.SGD(0.1, gradient_accumulation_steps=4), policy=F16)
    right = _learnt(_language_model, optimizers.SGD(0.1), _text(), batch_size=32)
    _require_close(_learnt(_language_model, optimizer, _text()), right, 0.02)


@_check
def weights_in_16_bits_follow_float32() -> None:
    right = _learnt(_wide, optimizers.SGD(0.02), _data(8))
    for has_masters, limit in (True, 0.02), (False, 0.5):
        optimizer = kerasmp.wrap(optimizers.SGD(0.02), policy="float16", master_weights=has_masters)
        _require_close(_learnt(_wide, optimizer, _data(8)), right, limit)


@_check
def the_compact_optimizers_train() -> None:
    right = _learnt(_wide, optimizers.Adam(epsilon=1e-4), _data(8))
    for bits, limit in (16, 0.02), (8, 0.2):
        optimizer = kerasmp.wrap(kerasmp.CompactAdam(epsilon=1e-4, bits=bits), guard=False)
        _require_close(_learnt(_wide, optimizer, _data(8)), right, limit)
    # With a single batch and small steps, the loss must fall.
    model = _wide()
    model.compile(kerasmp.wrap(kerasmp.HybridAdafactor(1e-5), guard=False), "mse")
    first, *_, last = model.fit(*_data(8), 32, 4, verbose=0).history["loss"]
    _require(last < first, f"With `HybridAdafactor`, the loss went from {first} to {last}.")


@_check
def saving_memory_changes_no_result() -> None:
    def save_memory(model: keras.Model) -> None:
        kerasmp.chunk_loss(kerasmp.recompute(model, ["block"]), rows=16)

    optimizer = kerasmp.wrap(optimizers.SGD(0.1), policy=F16)
    found = _learnt(_language_model, optimizer, _text(), change=save_memory)
    _require_close(found, _learnt(_language_model, optimizers.SGD(0.1), _text()), 0.02)


@_check
def lora_trains_on_quantized_weights_and_merges() -> None:
    source = _language_model()
    x, y = _text()
    for mode, limit in ("int8", 0.05), ("int4", 0.4):
        with kerasmp.quantizing(mode, block_size=None):
            model = _language_model()
            model.set_weights(source.get_weights())
        _require_close(model.predict(x, verbose=0), source.predict(x, verbose=0), limit)
        model.layers[-1].enable_lora(2)
        model.compile(kerasmp.wrap(optimizers.Adam(0.02), policy=F16), _loss_for(y))
        first, *_, last = model.fit(x, y, 8, 3, verbose=0).history["loss"]
        _require(last < first, f"With LoRA on {mode}, the loss went from {first} to {last}.")
        trained = model.predict(x, verbose=0)
        _require_close(kerasmp.merge(model).predict(x, verbose=0), trained, 0.01)


@_check
def a_run_resumes_and_its_file_loads() -> None:
    def script(folder: Path, cut_at: int | None) -> keras.Model:
        def cut(batch: int, logs: Any) -> None:
            if batch == cut_at:
                raise ConnectionError

        keras.utils.set_random_seed(0)
        model = _mlp()
        model.compile(kerasmp.wrap(optimizers.Adam(0.01), policy=F16), "mse")
        cutting = keras.callbacks.LambdaCallback(on_train_batch_begin=cut)
        with contextlib.suppress(ConnectionError):
            backup = kerasmp.BackupAndRestore(folder, save_freq=1)
            model.fit(*_data(8), 8, verbose=0, callbacks=[backup, cutting])
        return model

    with tempfile.TemporaryDirectory() as name:
        whole = script(Path(name, "whole"), None)
        script(Path(name, "cut"), 2)
        _require(Path(name, "cut", "a.backup").exists(), "No backup was written.")
        script(Path(name, "cut"), None).save(Path(name, "model.keras"))
        loaded = keras.saving.load_model(Path(name, "model.keras"))
    _require_close(_flat(loaded.get_weights()), _flat(whole.get_weights()), 1e-3)
    _require(int(loaded.optimizer.scaler.steps) == 4, "The scaler has not come back.")


@_check
def a_model_is_forecast_and_compared() -> None:
    model = _mlp()
    model.compile("adam", "mse")
    peak = kerasmp.summary(model, *_data(8)).peak_bytes
    _require(bool(peak and peak > 4 * model.count_params()), f"`summary` gives {peak} bytes.")
    found = kerasmp.compare(model, *_data(8), policies=["float32", F16], batch_size=8, steps=2)
    # `compare` leaves out a format that a CPU emulates too slowly.
    policy = F16 if devices.accelerators() else "float32"
    _require(found.results[policy].ok, f"`compare` gives: {found}")


def _mlp(*middle: keras.Layer, width: int = 16) -> keras.Model:
    first = [keras.Input((8,)), layers.Dense(width), *middle]
    return keras.Sequential([*first, layers.Dense(width, "tanh"), layers.Dense(1)])


def _wide() -> keras.Model:
    """Returns a model whose largest kernel is large enough to be updated in slices."""
    return _mlp(width=512)


def _language_model() -> keras.Model:
    block = keras.Sequential([layers.Dense(32, "gelu"), layers.Dense(16)], name="block")
    tokens = keras.Input((6,), dtype="int32")
    x = layers.Embedding(_TOKENS, 16)(tokens)
    return keras.Model(tokens, layers.Dense(_TOKENS)(block(layers.LayerNormalization()(x))))


def _data(*shape: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).standard_normal((32, *shape), "float32")
    return x, np.tanh(x.reshape(32, -1)[:, :1])


def _text() -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).integers(_TOKENS, size=(32, 6), dtype="int32")
    return x, x % _CLASSES


def _loss_for(y: np.ndarray) -> Any:
    is_text = y.dtype.kind == "i"
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True) if is_text else "mse"


def _learnt(
    build: Callable[[], keras.Model],
    optimizer: optimizers.Optimizer,
    data: tuple[np.ndarray, np.ndarray],
    *,
    batch_size: int = 8,
    change: Callable[[keras.Model], None] = lambda _: None,
) -> np.ndarray:
    """Returns how far one epoch moves each trainable weight."""
    keras.utils.set_random_seed(0)
    model = build()
    before = _flat(model.trainable_weights)
    model.compile(optimizer, _loss_for(data[1]))
    change(model)
    model.fit(*data, batch_size, shuffle=False, verbose=0)
    if any(weight.dtype != "float32" for weight in model.trainable_weights):
        kerasmp.convert(model, "float32")
    return _flat(model.trainable_weights) - before


def _flat(values: Any) -> np.ndarray:
    return np.concatenate([np.ravel(ops.convert_to_numpy(value)) for value in values])


def _require_close(found: Any, right: Any, limit: float) -> None:
    error = np.linalg.norm(np.subtract(found, right)) / np.linalg.norm(right)
    _require(bool(error <= limit), f"It is {error:.3g} off the reference, and may be {limit}.")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)
