"""The fine-tuning job of the sixth notebook, to its end. Run it with `pytest -m download`."""

import pydoc_data.topics
from pathlib import Path

import nbformat
import numpy as np
import pytest

import kerasmp
from tests.helpers import ROOT, numpy, python

pytestmark = [pytest.mark.download, pytest.mark.filterwarnings("ignore::UserWarning:keras")]
PRESET = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
# In a process of its own: PyTorch's libraries and TensorFlow's may not share one.
WITH_TRANSFORMERS = """
import numpy as np, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("tuned")
np.save("logits.npy", model(torch.tensor(np.load("tokens.npy"))).logits.detach().numpy())
chat = transformers.pipeline("text-generation", "tuned")
# Without the template's own system prompt, as in training.
chat.tokenizer.chat_template = chat.tokenizer.chat_template.replace("loop.first", "false")
said = chat([{"role": "user", "content": "garden"}], max_new_tokens=60, do_sample=False)
assert said[0]["generated_text"][-1]["content"] == '{"word": "garden"}', said
assert (model.config.rms_norm_eps, model.config.eos_token_id) == (1e-5, 2)
"""


def test_the_job_is_cut_off_resumes_learns_its_format_and_goes_to_transformers(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    notebook = nbformat.read(ROOT / "notebooks" / "6_fine_tune_with_keras_hub.ipynb", 4)
    job = {"Path": Path}
    for cell in [cell for cell in notebook.cells if cell.cell_type == "code"][2:]:  # No installs.
        exec(cell.source, job)
    said = capsys.readouterr().out
    print(job["before"], job["after"], job["answer"])
    assert said.index("Starting afresh") < said.index("Disconnected") < said.index("Resuming")
    assert job["logger"].history["step"].tolist() == list(range(12))
    assert job["after"] < job["before"] / 4
    assert job["answer"] == '{"word": "garden"}'
    x = {name: part[:1, :12] for name, part in job["held_out"][0].items()}
    np.save("tokens.npy", x["token_ids"])
    assert (done := python("-c", WITH_TRANSFORMERS, cwd=tmp_path)).returncode == 0, done.stderr
    np.testing.assert_allclose(np.load("logits.npy"), numpy(job["model"](x)), atol=2e-3)


def test_blocks_of_32_with_int8_tables_lose_no_more_than_nf4_does():
    from keras_hub import models, tokenizers

    text = "\n".join(pydoc_data.topics.topics.values())[:20_000]
    ids = np.asarray(tokenizers.Tokenizer.from_preset(PRESET)(text))[:1536].reshape(3, -1)

    def loss(model):
        model.compile(kerasmp.wrap("sgd"))
        x = {"token_ids": ids[:, :-1], "padding_mask": ids[:, :-1] >= 0}
        return model.evaluate(x, ids[:, 1:], 1, verbose=0, return_dict=True)["loss"]

    with kerasmp.quantizing("int4", block_size=32, embeddings="int8"):
        model = models.CausalLM.from_preset(PRESET, preprocessor=None)
    rise = loss(model) - loss(models.CausalLM.from_preset(PRESET, preprocessor=None))
    print(rise)
    assert 0 < rise <= 0.25
