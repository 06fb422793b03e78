"""Real models. Run them with the `hub` extra: `pytest -m download`."""

import fnmatch
import time

import keras
import numpy as np
import pytest

import kerasmp
from kerasmp._keras.layer_tree import layer_paths
from tests.helpers import BACKEND, numpy

pytestmark = [
    pytest.mark.download,
    # KerasHub's own code causes these.
    pytest.mark.filterwarnings(
        "ignore:.*was passed an input with a mask",
        "ignore:`shuffle=True`",
        "ignore:Skipping variable loading",
        "ignore:overflow encountered in cast",
    ),
]

PAIRS = [
    ("translate English to German: The house is wonderful.", "Das Haus ist wunderbar."),
    ("translate English to German: I like to read books.", "Ich lese gerne Bücher."),
    ("Answer the question: What is the capital of France?", "Paris"),
    ("Is this review positive or negative? I loved every minute of this film.", "positive"),
]


def flan_t5(dropout=0.1):
    """KerasHub has the architecture, but no converter for these weights."""
    import huggingface_hub
    import keras_hub
    import safetensors.numpy
    import tokenizers

    def fetch(name):
        return huggingface_hub.hf_hub_download("google/flan-t5-small", name)

    weights = safetensors.numpy.load_file(fetch("model.safetensors"))
    t5 = keras_hub.models.T5Backbone(
        32128,
        8,
        6,
        512,
        1024,
        64,
        dropout,
        activation=gelu_tanh,
        tie_embedding_weights=True,
        name="t5",
    )
    head = keras.layers.Dense(32128, use_bias=False, name="lm_head")
    model = keras.Model(t5.input, head(t5(t5.input)["decoder_sequence_output"]), name="flan_t5")

    def load(variable, key):
        is_kernel = variable.name == "kernel"
        variable.assign(weights[f"{key}.weight"].T if is_kernel else weights[f"{key}.weight"])

    load(t5.token_embedding.embeddings, "shared")
    load(head.kernel, "lm_head")
    for side in ("encoder", "decoder"):
        load(getattr(t5, f"{side}_layer_norm").weight, f"{side}.final_layer_norm")
        for i, block in enumerate(getattr(t5, f"{side}_transformer_layers")):
            stem, kinds = f"{side}.block.{i}.layer", {"self": "Self", "cross": "EncDec"}
            kinds = list(kinds.items())[: 1 + (side == "decoder")]
            for n, (ours, theirs) in enumerate(kinds):
                load(
                    getattr(block, f"{ours}_attention_layer_norm").weight, f"{stem}.{n}.layer_norm"
                )
                for part in ("query", "key", "value", "output"):
                    dense = getattr(getattr(block, f"{ours}_attention"), f"{part}_projector")
                    load(dense.kernel, f"{stem}.{n}.{theirs}Attention.{part[0]}")
            if i == 0:
                bias = block.self_attention.relative_attention_bias
                load(bias, f"{stem}.0.SelfAttention.relative_attention_bias")
            load(block.layer_norm.weight, f"{stem}.{len(kinds)}.layer_norm")
            for ours, theirs in {"input": "wi_0", "gate": "wi_1", "output": "wo"}.items():
                dense = getattr(block, f"{ours}_projector")
                load(dense.kernel, f"{stem}.{len(kinds)}.DenseReluDense.{theirs}")

    tokenizer = tokenizers.Tokenizer.from_file(fetch("tokenizer.json"))
    tokenizer.enable_padding()
    source, target = (
        np.array([text.ids for text in tokenizer.encode_batch(list(texts))], "int32")
        for texts in zip(*PAIRS, strict=True)
    )
    x = {
        "encoder_token_ids": source,
        "encoder_padding_mask": (source > 0).astype("int32"),
        "decoder_token_ids": np.pad(target[:, :-1], ((0, 0), (1, 0))),
        "decoder_padding_mask": (target > 0).astype("int32"),
    }
    return model, x, target


def gelu_tanh(x):
    return keras.ops.gelu(x, approximate=True)


def test_flan_t5_is_cured_by_one_call():
    model, x, y = flan_t5()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
    expected = float(numpy(loss(y, model(x))))
    assert expected < 2  # The weights are in their right places.
    assert not numpy(loss(y, kerasmp.convert(model, "mixed_float16")(x))) < 2 * expected
    kerasmp.convert(model, "float32")

    start = time.perf_counter()
    report = kerasmp.diagnose(model, x, y, loss=loss)
    print(report, f"\n{time.perf_counter() - start:.0f} s")
    causes = [f"{f.layer} {f.op}" for f in report.findings]
    # Its norms' squares would overflow too, but the planner leaves those layers in float32.
    patterns = ["*encoder_layer_0/self_attention *", "*_projector MatMul"]
    # PyTorch multiplies by a Python number without rounding it first, so the mask does no harm.
    patterns = patterns[BACKEND == "torch" :]
    assert len(causes) >= len(patterns)
    assert all(map(fnmatch.fnmatch, causes, patterns))

    kerasmp.convert(model, "mixed_float16", keep_float32=report.keep_float32)
    dense = [
        layer for layer in layer_paths(model).values() if isinstance(layer, keras.layers.Dense)
    ]
    narrow = sum(layer.compute_dtype == "float16" for layer in dense)
    found = float(numpy(loss(y, model(x))))
    print(f"loss {found:.4f} against {expected:.4f}; {narrow} of {len(dense)} Dense in float16")
    assert found == pytest.approx(expected, rel=0.01)
    assert narrow >= 140


@pytest.mark.parametrize("is_global", [False, True])
def test_flan_t5_fine_tunes_with_the_one_line_as_in_float32(is_global):
    losses = []
    for policy in ("float32", "mixed_float16"):
        kerasmp.set_global_policy(policy if is_global else "float32")
        model, x, y = flan_t5(dropout=0.0)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
        model.compile(kerasmp.wrap(keras.optimizers.Adam(1e-5), policy=policy), loss)
        losses.append(model.fit(x, y, epochs=5, verbose=0).history["loss"])
    print(kerasmp.summary(model).narrow_share)
    print(losses)
    np.testing.assert_allclose(losses[1], losses[0], rtol=0.02)
    assert losses[0][-1] < 0.9 * losses[0][0]


def test_distilbert_is_healthy_converts_fine_tunes_and_reloads(tmp_path):
    import keras_hub

    preset = "hf://distilbert/distilbert-base-uncased"
    model = keras_hub.models.TextClassifier.from_preset(preset, num_classes=2)
    model.preprocessor.sequence_length = 8
    texts = ["a wonderful film", "dull and far too long", "i loved it", "a waste of time"]
    x, y = texts, np.array([1, 0, 1, 0])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(2e-5), loss)

    report = kerasmp.diagnose(model, x, y)
    print(report)
    assert (report.ok, report.findings, report.keep_float32) == (True, [], [])
    before = model.evaluate(x, y, verbose=0, return_dict=True)["loss"]
    kerasmp.convert(model, "mixed_float16")
    logs = model.fit(x, y, epochs=6, verbose=0, callbacks=[kerasmp.LossScaleLogger()]).history
    assert logs["skipped_steps"][-1] < 4
    assert model.evaluate(x, y, verbose=0, return_dict=True)["loss"] < 0.9 * before

    model.save(tmp_path / "m.keras")
    loaded = kerasmp.convert(
        keras.saving.load_model(tmp_path / "m.keras", compile=False), "mixed_float16"
    )
    assert list(layer_paths(loaded.backbone)) == list(layer_paths(model.backbone))
    x = model.preprocessor(x)
    np.testing.assert_array_equal(numpy(loaded(x)), numpy(model(x)))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_a_resnet_is_healthy_on_photographs_that_its_preprocessor_scales(policy):
    import keras_hub
    import sklearn.datasets

    model = keras_hub.models.ImageClassifier.from_preset("hf://timm/resnet18.a1_in1k")
    photos = sklearn.datasets.load_sample_images().images
    x = np.stack([photo[100:324, left : left + 224] for photo in photos for left in (50, 250)])
    report = kerasmp.diagnose(model, x, np.array([663, 663, 985, 985]), policy=policy)
    print(report)
    assert (report.ok, report.keep_float32) == (True, [])
    assert report.loss_scale is not None


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_nearly_all_of_a_transformers_multiplications_are_16_bit(family):
    from keras_hub import models

    x = {"token_ids": np.arange(32).reshape(2, 16), "padding_mask": np.ones((2, 16), "int32")}
    if family == "bert":
        model = models.BertTextClassifier(models.BertBackbone(500, 2, 2, 64, 128), 2)
        x, y = x | {"segment_ids": np.zeros((2, 16), "int32")}, np.arange(2)
    else:
        model, y = models.LlamaCausalLM(models.LlamaBackbone(500, 2, 4, 64, 128, 2)), x["token_ids"]
    expected = numpy(model(x))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(kerasmp.wrap(keras.optimizers.SGD(0.0), policy="mixed_bfloat16"), loss)
    model.fit(x, y, verbose=0)
    print(found := kerasmp.summary(model))
    assert (found.narrow_share >= 0.95, model.optimizer.guard.incidents) == (True, [])
    np.testing.assert_array_equal(numpy(model(x)), expected)


@pytest.mark.parametrize("policy", ["mixed_float16", "float16"])
def test_a_converted_llama_generates_what_float32_does(policy):
    from keras_hub import models

    model = models.LlamaCausalLM(models.LlamaBackbone(50, 2, 4, 32, 64, 2))
    model.compile(sampler="greedy")
    prompt = {"token_ids": np.array([[5, 9, 0, 0, 0]]), "padding_mask": np.arange(5)[None] < 2}
    expected = model.generate(prompt, stop_token_ids=None)["token_ids"]
    found = kerasmp.convert(model, policy).generate(prompt, stop_token_ids=None)["token_ids"]
    np.testing.assert_array_equal(found, expected)
