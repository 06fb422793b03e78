"""A real LoRA job is killed, and resumes in a new process. Run it with `pytest -m download`."""

import signal

import numpy as np
import pytest

from tests.helpers import assert_same, python

pytestmark = pytest.mark.download

SCRIPT = """
import os, signal, sys, keras, keras_hub, kerasmp, numpy as np, pydoc_data.topics
folder, kill_at = sys.argv[1], int(sys.argv[2])
keras.utils.set_random_seed(0)
model = keras_hub.models.CausalLM.from_preset("hf://distilbert/distilgpt2", dtype="mixed_bfloat16")
model.preprocessor.sequence_length = 8
model.backbone.enable_lora(4)
model.compile(kerasmp.wrap(keras.optimizers.AdamW(1e-3, gradient_accumulation_steps=2)))
texts = [line for line in pydoc_data.topics.topics["assignment"].splitlines() if len(line) > 50]
def die(batch, logs):
    print("batch", batch)
    if batch == kill_at:
        sys.stdout.flush()
        os.kill(os.getpid(), signal.SIGKILL)
callbacks = [kerasmp.BackupAndRestore(folder, 3)] if kill_at != -2 else []
callbacks += [keras.callbacks.LambdaCallback(on_train_batch_begin=die)]
loss = model.fit(texts[:6], batch_size=1, verbose=0, callbacks=callbacks).history["loss"]
np.savez(f"{folder}.npz", loss, *[weight.numpy() for weight in model.trainable_weights])
"""


def test_distilgpt2_with_lora_resumes_with_the_same_bits(tmp_path):
    def run(folder, kill_at):
        return python("-c", SCRIPT, tmp_path / folder, kill_at, timeout=900)

    assert (done := run("whole", -2)).returncode == 0, done.stderr
    assert run("broken", 4).returncode == -signal.SIGKILL
    size = (tmp_path / "broken" / "a.backup").stat().st_size
    done = run("broken", -1)
    assert [line for line in done.stdout.splitlines() if line.startswith("batch")] == [
        f"batch {number}" for number in (3, 4, 5)
    ], done.stderr
    whole, resumed = (np.load(tmp_path / f"{name}.npz") for name in ("whole", "broken"))
    assert_same(resumed.values(), whole.values())
    trained = sum(array.nbytes for array in whole.values())
    print(f"{size:,} bytes for {trained:,} of trainable weights")
    assert size < 1.1 * 4 * trained  # With both moments, and the window's sums.
