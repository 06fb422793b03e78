"""Runs `whole_job` under a backup, and is killed at a random moment of its training.

Arguments: a folder, and a seed for that moment, or 0 to run to the end.
"""

import os
import random
import signal
import sys
import threading
from pathlib import Path

import keras
import numpy as np

from tests.training.resuming import whole_job

EPOCHS = 40


class Killer(keras.callbacks.Callback):
    """Some batches after the start, it sets a timer. Much of the time goes to backups."""

    def __init__(self, seed):
        super().__init__()
        self.draws = random.Random(seed)
        self.left = self.draws.randrange(1, 12)

    def on_train_batch_end(self, batch, logs=None):
        self.left -= 1
        if not self.left:
            kill = os.getpid(), signal.SIGKILL
            threading.Timer(self.draws.uniform(0, 0.05), os.kill, kill).start()


def run(folder, seed):
    killers = [Killer(seed)] if seed else []
    np.savez(folder / "resumed.npz", *whole_job(folder / "b", *killers, epochs=EPOCHS, save_freq=1))


if __name__ == "__main__":
    run(Path(sys.argv[1]), int(sys.argv[2]))
