"""A real fine-tuning run. It needs the `hub` extra: `pytest -m download`."""

import pydoc_data.topics

import keras
import numpy as np
import pytest

import kerasmp
from kerasmp.step import rounding
from tests.helpers import fit

PRESET, RATE, STEPS, BATCH, LENGTH = "hf://distilbert/distilgpt2", 2e-5, 120, 2, 64


def python_reference(tokenizer):
    """Python's own language reference, in shuffled pieces: 32 to validate on, and the rest."""
    text = " ".join(dict.fromkeys(" ".join(pydoc_data.topics.topics.values()).split("\n\n")))
    ids = np.array(tokenizer(" ".join(text.split())[:150_000]))
    rows = ids[: len(ids) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)
    rows = np.random.default_rng(0).permutation(rows)
    return [
        ({"token_ids": r[:, :-1], "padding_mask": np.ones_like(r[:, 1:], bool)}, r[:, 1:])
        for r in (rows[:32], rows[32 : 32 + STEPS * BATCH])
    ]


@pytest.mark.download
@pytest.mark.backends("tensorflow")
@pytest.mark.filterwarnings("ignore:.*was passed an input with a mask")
def test_distilgpt2_in_8_bits_without_masters_ends_where_float32_adam_does(monkeypatch):
    import keras_hub

    validation, training = python_reference(keras_hub.tokenizers.Tokenizer.from_preset(PRESET))

    def losses(policy, optimizer):
        """On the validation set, before and after."""
        backbone = keras_hub.models.Backbone.from_preset(PRESET, dropout=0.0)
        model = keras_hub.models.GPT2CausalLM(backbone)
        # On a CPU, XLA holds float32 copies for its 16-bit products, and compiles for minutes.
        model.compile(optimizer, weighted_metrics=None, jit_compile=False)
        if policy != "float32":
            kerasmp.convert(model, policy)
            assert backbone.token_embedding.embeddings.dtype == policy
        before = model.evaluate(*validation, batch_size=4, verbose=0, return_dict=True)["loss"]
        fit(model, *training, batch_size=BATCH)
        after = model.evaluate(*validation, batch_size=4, verbose=0, return_dict=True)["loss"]
        print(f"{policy}: {before:.4f} -> {after:.4f}", kerasmp.summary(model).training, flush=True)
        return before, after

    def lean(inner):
        return kerasmp.wrap(inner, master_weights=False, policy="bfloat16")

    _, ours = losses("bfloat16", lean(kerasmp.CompactAdam(RATE, global_clipnorm=1.0, bits=8)))
    start, expected = losses("float32", keras.optimizers.Adam(RATE, global_clipnorm=1.0))
    monkeypatch.setattr(rounding, "to_16_bits", lambda x, dtype, _: keras.ops.cast(x, dtype))
    _, nearest = losses("bfloat16", lean(keras.optimizers.Adam(RATE, global_clipnorm=1.0)))
    assert expected < 0.9 * start
    assert ours == pytest.approx(expected, rel=0.01)
    assert nearest > 1.05 * expected
