"""Times whole training steps in a real `fit`, in the way that `compare` does."""

import importlib.util
import statistics
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

from kerasmp.analysis import footprint
from kerasmp.analysis.comparison import stopwatch
from kerasmp.backend import hardware, memory
from kerasmp.cli.bench.timing import Contender, Result, race
from kerasmp.cli.bench.work import Framework
from kerasmp.optimizers.compact_adam import CompactAdam
from kerasmp.policy import Policy
from kerasmp.sandbox import batches
from kerasmp.wrap import wrap

Adam = keras.optimizers.Adam
_DISTILBERT = "hf://distilbert/distilbert-base-uncased"


def distilbert(framework: Framework, rounds: int, shrink: int) -> list[Result]:
    """Times a fine-tuning step in the policy that is fastest on this machine.

    A format that the hardware emulates would hide the optimizer's share of the time.
    """
    title = "Fine-tuning distilbert: 4 x 32 tokens, AdamW with clipping"
    if shrink > 1 or importlib.util.find_spec("keras_hub") is None:
        return [Result(title, {}, notes=["It needs the extra kerasmp[hub], and no --quick."])]
    policy = Policy(hardware.fastest_policy()[0])
    wrappers = {
        "kerasmp": lambda inner: wrap(inner, loss_scale="dynamic"),
        "stock": keras.optimizers.LossScaleOptimizer,
        "bare AdamW": lambda inner: inner,
    }
    contenders = {}
    for name, wrapper in wrappers.items():
        with policy.scope():
            optimizer = wrapper(keras.optimizers.AdamW(1e-7, global_clipnorm=1.0))
            contenders[name] = _contender(*distilbert_with(optimizer))
    result = race(f"{title}, in {policy.name}", contenders, min(rounds, 7))
    result.compare("kerasmp", "stock", framework.targets["distilbert"]["stock"])
    result.compare("kerasmp", "bare AdamW")
    return [result]


def distilbert_with(optimizer: keras.optimizers.Optimizer) -> tuple[keras.Model, Any]:
    """Returns a compiled classifier under the global policy, and a batch."""
    import keras_hub

    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.Backbone.from_preset(
        _DISTILBERT, dtype=keras.config.dtype_policy().name
    )
    model = keras_hub.models.DistilBertTextClassifier(backbone, 2)
    model.compile(optimizer, metrics=None)
    ids = np.random.default_rng(0).integers(999, 30522, (4, 32), "int32")
    x = {"token_ids": ids, "padding_mask": np.ones((4, 32), "int32")}
    return model, (x, np.array([0, 1, 0, 1], "int32"))


def whole_steps(framework: Framework, rounds: int, shrink: int) -> list[Result]:
    native = hardware.fastest_policy()[0].removeprefix("mixed_")
    emulated = "float16" if framework.has_float16_attention else "bfloat16"
    dtype = emulated if native == "float32" else native
    recipes: dict[str, tuple[str, Callable[..., Any]]] = {"float32": ("float32", Adam)}
    for each in dict.fromkeys(["float16", dtype]):
        # Under mixed_float16, `compile` wraps a bare optimizer in Keras's own loss scaling.
        recipes[f"stock, mixed_{each}"] = f"mixed_{each}", Adam
        recipes[f"kerasmp, mixed_{each}"] = f"mixed_{each}", lambda **o: wrap(Adam(**o))
    recipes[f"kerasmp, {dtype} with masters"] = dtype, lambda **o: wrap(Adam(**o))
    recipes[f"kerasmp, mixed_{dtype}, CompactAdam"] = (
        f"mixed_{dtype}",
        lambda **o: wrap(CompactAdam(**o)),
    )

    results = []
    for title, build, shape in [
        (
            "a transformer block of width 512",
            _transformer,
            (max(8 // shrink, 1), 128 // shrink, 512),
        ),
        ("a small CNN", _cnn, (max(32 // shrink, 1), 32, 32, 3)),
    ]:
        contenders = {}
        for name, (policy, make) in recipes.items():
            is_float16 = keras.DTypePolicy(policy).compute_dtype == "float16"
            if framework.has_float16_attention or not (is_float16 and build is _transformer):
                contenders[name] = _training_step(build, shape, policy, make)
        result = race(f"Training step: {title}, batch {shape}", contenders, min(rounds, 7))
        for name in contenders:
            if name.startswith("kerasmp, mixed") and "Compact" not in name:
                result.compare(name, name.replace("kerasmp", "stock"))
            if name.startswith("kerasmp"):
                result.compare(name, "float32")
        results.append(result)
    return results


def _training_step(
    build: Callable[[Any], Any],
    shape: tuple[int, ...],
    policy: str,
    make: Callable[..., Any],
) -> Contender:
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape, "float32")
    y = rng.integers(10, size=shape[0])
    keras.utils.set_random_seed(0)
    with Policy(policy).scope():
        inputs = keras.Input(shape[1:])
        model = keras.Model(inputs, layers.Dense(10, "softmax", dtype="float32")(build(inputs)))
        # The rate is so small that the model does not learn its one batch, which would shrink its
        # gradients to nothing.
        optimizer = make(learning_rate=1e-6, global_clipnorm=1.0)
        model.compile(optimizer, "sparse_categorical_crossentropy")

    return _contender(model, (x, y))


def _transformer(x: Any) -> Any:
    h = layers.LayerNormalization()(x)
    x = layers.Add()([x, layers.MultiHeadAttention(8, 64)(h, h)])
    h = layers.Dense(2048, "relu")(layers.LayerNormalization()(x))
    return layers.GlobalAveragePooling1D()(layers.Add()([x, layers.Dense(512)(h)]))


def _cnn(x: Any) -> Any:
    for width in (32, 64, 128):
        x = layers.Conv2D(width, 3, strides=2, padding="same", activation="relu")(x)
    return layers.Dense(256, "relu")(layers.Flatten()(x))


def _contender(model: keras.Model, batch: Any) -> Contender:
    data = [batches.as_batch(batch).data]

    def step() -> float:
        return statistics.median(stopwatch.seconds_a_step(model, data, 3))

    def peak_bytes() -> int | None:
        """Returns what the model's variables hold, plus what a step adds.

        The process's own peak would include the other contenders.
        """
        meter = memory.MemoryMeter(idle=0)
        meter.begin_peak()
        before = memory.peak_bytes()
        _ = step()
        peak = meter.peak()
        held = footprint.bytes_of([*model.variables, *model.optimizer.variables])
        return held + peak - before if peak and before else None

    return Contender(step, times_itself=True, peak_bytes=peak_bytes)
