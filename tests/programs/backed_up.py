"""Trains under BackupAndRestore. Arguments: a folder, and the step at which to be killed."""

import os
import signal
import sys

import keras
import numpy as np

import kerasmp
from tests.helpers import fit, mlp, regression, saved_state, values

folder, kill_at = sys.argv[1], int(sys.argv[2])
scaler = kerasmp.DynamicScaler(2**19, growth_steps=3)
kerasmp.set_global_policy(kerasmp.Policy("float16", loss_scale=scaler))
inner = keras.optimizers.Adam(0.01, use_ema=True, gradient_accumulation_steps=3)
model = mlp(kerasmp.wrap(inner))


def maybe_die(batch, logs):
    if int(scaler.steps) == kill_at:
        os.kill(os.getpid(), signal.SIGKILL)


watch = keras.callbacks.LambdaCallback(
    on_train_batch_end=maybe_die, on_epoch_begin=lambda epoch, _: print(epoch)
)
callbacks = kerasmp.LossScaleLogger(), keras.callbacks.BackupAndRestore(folder), watch
fit(model, *regression(), *callbacks, epochs=4)
np.savez(f"{folder}.npz", *values([*model.weights, *saved_state(model.optimizer)]))
