"""Trains on handwritten digits in float32 and in mixed precision, side by side."""

import time
from typing import Any

import keras
from absl import flags

from kerasmp._internal import files, plotting, tables, validation
from kerasmp.callbacks.logger import LossScaleLogger
from kerasmp.cli import digits
from kerasmp.optimizers.loss_scale_optimizer import wrap
from kerasmp.policy import NAMES, Policy

ARGUMENTS = ()


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("policy", "mixed_float16", "The policy to compare.", flag_values=values)
    flags.DEFINE_integer("epochs", 20, "Passes over the data.", flag_values=values)
    flags.DEFINE_string("plot", "kerasmp_demo.png", "Where to save the plot.", flag_values=values)


def run(values: flags.FlagValues) -> int:
    epochs = validation.count("epochs", values.epochs)
    policy = Policy(validation.one_of("policy", values.policy, NAMES))
    data = digits.load()
    plotting.require("`kerasmp demo`")
    with files.replacing(values.plot) as draft:
        plotting.require_format(draft)
        logger = LossScaleLogger()
        plain = _train(Policy("float32"), data, epochs, None)
        mixed = _train(policy, data, epochs, logger)
        logger.plot().savefig(draft, dpi=110)
    skipped = f"{int(policy.scaler.skipped_steps)} of {int(policy.scaler.steps)}"
    rows = [["float32", *plain, "-"], [f"{policy.name} (kerasmp)", *mixed, skipped]]
    header = ["Policy", "Test accuracy", "Time", "Skipped steps"]
    print(f"\n{tables.as_text(header, rows, right=(1, 2, 3))}\n")
    print(f"The loss scale and the gradient norm are plotted in {values.plot}.")
    return 0


def _train(
    policy: Policy, data: tuple[digits.Split, ...], epochs: int, logger: LossScaleLogger | None
) -> list[str]:
    keras.utils.set_random_seed(0)
    with policy.scope():
        hidden = [keras.layers.Dense(128, "relu") for _ in range(2)]
        head = keras.layers.Dense(10, "softmax", dtype="float32")
        model = keras.Sequential([keras.Input((64,)), *hidden, head])
        adam = keras.optimizers.Adam(2e-3, global_clipnorm=1.0)
        loss = "sparse_categorical_crossentropy"
        model.compile(wrap(adam) if logger else adam, loss, metrics=["accuracy"])

    def show(epoch: int, logs: dict[str, Any]) -> None:
        line = f"{policy.name}: epoch {epoch + 1}/{epochs}, loss {logs['loss']:.4f}"
        print(f"\r{line}", end="\n" if epoch + 1 == epochs else "", flush=True)

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=show), *([logger] if logger else [])]
    start = time.perf_counter()
    model.fit(*data[0], epochs=epochs, verbose=0, callbacks=callbacks)
    seconds = time.perf_counter() - start
    return [f"{model.evaluate(*data[1], verbose=0)[1]:.2%}", f"{seconds:.1f} s"]
