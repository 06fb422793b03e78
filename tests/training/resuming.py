"""A script that has every kind of state, and ways to cut it off."""

import keras
import numpy as np
import pytest
from keras import layers

import kerasmp
from tests.analysis.faulty import dense
from tests.helpers import regression, saved_state, values

X, Y = regression(44)


class Disconnect(keras.callbacks.Callback):
    """Raises before that batch, counted over the epochs, and notes where the run is."""

    def __init__(self, before=None):
        super().__init__()
        self.before, self.epoch, self.places = before, None, []

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        if len(self.places) == self.before:
            raise ConnectionError
        self.places.append((self.epoch, batch))


def small(optimizer="adam", width=8, seed=0, **options):
    keras.utils.set_random_seed(seed)
    stack = [layers.Dense(width, "tanh"), layers.Dropout(0.3), layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *stack])
    model.compile(kerasmp.wrap(optimizer), "mse", metrics=["mae"], **options)
    return model


def state_of(model):
    return values([*model.variables, *saved_state(model.optimizer)])


def whole_job(folder, *callbacks, epochs=4, save_freq=3):
    """With dropout, shuffling, accumulation, 8-bit state, LoRA, and a fault in epoch 2."""
    keras.utils.set_random_seed(0)
    with kerasmp.Policy("float16").scope():
        stack = [dense(100.0, "loud"), layers.LayerNormalization(), layers.Dense(512, "tanh")]
        stack += [layers.Dropout(0.2), layers.Dense(16, "tanh"), layers.Dense(1)]
        model = keras.Sequential([keras.Input((4,)), *stack])
        stack[4].enable_lora(8)
        inner = kerasmp.CompactAdam(1e-3, bits=8, gradient_accumulation_steps=3)
        model.compile(kerasmp.wrap(inner, loss_scale=64), "mse", metrics=["mae"])
    x = X.copy()
    x[::6] *= 2000  # These rows overflow in the first layer.
    data = Rows(np.concatenate([X, x]), np.concatenate([Y, Y]))
    logger = kerasmp.LossScaleLogger()
    backup = [kerasmp.BackupAndRestore(folder, save_freq)] if folder else []
    history = model.fit(data, epochs=epochs, verbose=0, callbacks=[logger, *backup, *callbacks])
    columns = [np.nan_to_num(column) for column in logger.history.values()]
    steps = [incident.step for incident in model.optimizer.guard.incidents]
    assert stack[0].compute_dtype == "float32"
    return [*state_of(model), *columns, steps, history.history["mae"][-1]]


class Rows(keras.utils.PyDataset):
    """It reshuffles in place from the global generator. Of two halves of the rows, it has the first
    in the first epoch and then the second."""

    def __init__(self, x, y, **options):
        super().__init__(**options)
        self.x, self.y, self.order, self.ends = x, y, np.arange(len(X)), 0

    def __len__(self):
        return len(self.order) // 4

    def __getitem__(self, index):
        rows = (self.order[4 * index : 4 * index + 4] + len(X) * (self.ends > 1)) % len(self.x)
        return self.x[rows], self.y[rows]

    def on_epoch_end(self):
        self.ends += 1
        np.random.shuffle(self.order)


def cut_off(script, *stops):
    """Runs the script until each stop, and then to its end."""
    for before in stops:
        with pytest.raises(ConnectionError):
            script(Disconnect(before))
    return script(Disconnect())
