"""Long attention holds no whole scores in a model that kerasmp serves, and only there."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasmp
from kerasmp._keras import attention as stock
from kerasmp.fast_layers import attention_blocks
from tests.helpers import BACKEND, fit, values

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
LENGTH = 13
DRAWS = np.random.default_rng(0)
IDS = DRAWS.integers(1, 30, (2, LENGTH), "int32")
IMAGES = DRAWS.random((2, 12, 16, 3), "float32")
PADDING = np.arange(LENGTH) >= np.array([[0], [3]])  # So some queries see no key at all.


@pytest.fixture
def loops(monkeypatch, short_blocks):
    """The list of the loops over blocks that have been run or traced."""
    found, own = [], attention_blocks.in_blocks
    monkeypatch.setattr(attention_blocks, "in_blocks", lambda *a: found.append(1) or own(*a))
    return found


def language_model(attention):
    keras.utils.set_random_seed(0)
    ids = keras.Input((None,), dtype="int32")
    x = layers.Embedding(30, 8, mask_zero=True)(ids)
    return keras.Model(ids, layers.Dense(30)(attention(x, x, use_causal_mask=True)))


def compiled(model, optimizer):
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


@pytest.mark.backends("tensorflow", "jax")
@pytest.mark.parametrize("is_recomputed", [False, True])
def test_it_serves_fit_and_evaluate_and_nothing_else(is_recomputed, loops):
    function = stock.function_module().dot_product_attention
    ids = IDS * PADDING
    plain = compiled(language_model(layers.GroupQueryAttention(4, 4, 2)), "sgd")
    right = fit(plain, ids, IDS)["loss"], plain.evaluate(ids, IDS, verbose=0)
    model = compiled(language_model(layers.GroupQueryAttention(4, 4, 2)), kerasmp.wrap("sgd"))
    if is_recomputed:
        kerasmp.recompute(model, [model.layers[-2]])
    model.predict_on_batch(ids)
    assert not loops

    np.testing.assert_allclose(fit(model, ids, IDS)["loss"], right[0], rtol=1e-5)
    assert loops
    loops.clear()
    assert model.evaluate(ids, IDS, verbose=0) == pytest.approx(right[1], rel=1e-5)
    assert loops
    for found, expected in zip(values(model.weights), values(plain.weights), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)

    loops.clear()
    compiled(model, "sgd").test_on_batch(ids, IDS)
    assert not loops
    assert stock.function_module().dot_product_attention is function


def test_a_long_float16_run_with_dropout_is_not_taken_for_a_fault(loops):
    model = language_model(layers.MultiHeadAttention(2, 4, dropout=0.5))
    compiled(model, kerasmp.wrap("sgd", policy="mixed_float16"))
    assert np.isfinite(fit(model, IDS, IDS)["loss"]).all()
    assert loops and not model.optimizer.guard.incidents


class SpelledOut(keras.Layer):
    def call(self, x):
        return ops.matmul(ops.softmax(ops.matmul(x, ops.swapaxes(x, 1, 2))), x)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_summary_names_what_stays_quadratic_and_forecasts_the_rest_as_linear(dropout):
    def summary(length, optimizer, is_spelled_out=False):
        x = keras.Input((None, 8))
        h = layers.MultiHeadAttention(4, 4, dropout=dropout, name="served")(x, x)
        model = keras.Model(x, SpelledOut(name="own")(h) if is_spelled_out else h)
        model.compile(optimizer, "mse")
        data = np.zeros((1, length, 8), "float32")
        return kerasmp.summary(model, data, data, batch_size=1)

    def quadratic(found):
        return [line.path for line in found.lines if "quadratic" in line.note]

    long = summary(8192, kerasmp.wrap("sgd"))
    assert long.peak_bytes < 4 * 8192**2  # One head's scores.
    assert quadratic(long) == []
    assert quadratic(both := summary(1100, kerasmp.wrap("sgd"), True)) == ["own"]
    assert "own" in both.advice[-1]
    if BACKEND != "torch" or dropout:
        assert quadratic(summary(1100, "sgd")) == ["served"]


def tiny(family):
    from keras_hub import models

    keras.utils.set_random_seed(0)
    sizes = {"num_layers": 1, "hidden_dim": 16, "intermediate_dim": 16}
    text = {"vocabulary_size": 30, **sizes}
    heads = {"num_query_heads": 4, "num_key_value_heads": 2}
    x = {"token_ids": IDS, "padding_mask": PADDING}
    if family == "ViT":
        backbone = models.ViTBackbone((12, 16, 3), 4, 1, 2, 16, 16, attention_dropout=1e-9)
        model = models.ViTImageClassifier(backbone, 30)
        return model, IMAGES, IDS[:, 0]
    if family == "Bert":
        backbone = models.BertBackbone(**text, num_heads=2, dropout=1e-9)
        model = models.BertTextClassifier(backbone, 30, dropout=0.0)
        return model, x | {"segment_ids": IDS * 0}, IDS[:, 0]
    window = {"use_sliding_window_attention": True, "sliding_window_size": 4}
    options = {
        "GPT2": {"num_heads": 2, "dropout": 1e-9},
        "Mistral": heads | {"sliding_window": 4},
        "Qwen3": heads | {"head_dim": 4},
        "Gemma": heads | {"head_dim": 4, "num_key_value_heads": 1} | window,
        "Gemma3": heads | {"head_dim": 4, "image_size": None} | window,
        "Qwen with a window": heads | window,
        "Gemma with a cap": heads | {"head_dim": 4, "attention_logit_soft_cap": 0.01},
    }.get(family, heads)
    name = family.split()[0]
    backbone = getattr(models, f"{name}Backbone")(**text, **options)
    return getattr(models, f"{name}CausalLM")(backbone=backbone, preprocessor=None), x, IDS


FAMILIES = ["Llama", "Mistral", "Qwen", "Qwen3", "Phi3", "Gemma", "Gemma3", "GPT2", "Bert", "ViT"]


@pytest.mark.download
@pytest.mark.filterwarnings("ignore::UserWarning:keras")
@pytest.mark.parametrize("family", [*FAMILIES, "Qwen with a window", "Gemma with a cap"])
def test_keras_hub_s_models_have_their_own_results_and_no_whole_scores(family, short_blocks):
    def run(optimizer):
        model, x, y = tiny(family)
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        start = values(model.trainable_weights)
        loss = model.train_on_batch(x, y, return_dict=True)["loss"]
        moved = zip(values(model.trainable_weights), start, strict=True)
        steps = np.concatenate([(new - old).ravel() for new, old in moved])
        return model, x, y, loss, steps

    plain, x, y, right_loss, right_steps = run(keras.optimizers.SGD(1.0))
    model, _, _, loss, steps = run(kerasmp.wrap(keras.optimizers.SGD(1.0)))
    assert loss == pytest.approx(right_loss, rel=1e-5)
    assert np.linalg.norm(steps - right_steps) < 1e-4 * np.linalg.norm(right_steps)
    if hasattr(model, "generate") and family in ("Llama", "Gemma", "GPT2"):
        prompt = {"token_ids": IDS, "padding_mask": IDS * 0 + np.arange(LENGTH) < 9}
        for each in plain, model:
            each.compile(each.optimizer, sampler="greedy")
        found, right = (
            m.generate(prompt, stop_token_ids=None)["token_ids"] for m in (model, plain)
        )
        np.testing.assert_array_equal(found, right)

    lines = kerasmp.summary(model, x, y, batch_size=2).lines
    is_quadratic = any("quadratic" in line.note for line in lines)
    stays = family == "Gemma with a cap" or (
        family == "Qwen with a window" and BACKEND == "tensorflow"
    )
    assert is_quadratic == stays
