"""Real architectures, and a real model on real text. Run them with `pytest -m download`."""

import pydoc_data.topics

import keras
import numpy as np
import pytest

import kerasmp
from tests.helpers import BACKEND, numpy
from tests.transforms.models import from_logits

pytestmark = [
    pytest.mark.download,
    pytest.mark.filterwarnings("ignore::UserWarning:keras", "ignore:overflow encountered in cast"),
]
PRESET = "hf://distilbert/distilgpt2"
_draws = np.random.default_rng(0)
IDS = _draws.integers(1, 99, (4, 6), "int32")
TEXT = {"token_ids": IDS, "padding_mask": IDS > 9}


def small(name):
    """A model with dropout, and a batch."""
    from keras_hub import models

    options = {
        "vocabulary_size": 99,
        "num_layers": 2,
        "hidden_dim": 16,
        "intermediate_dim": 32,
        "dropout": 0.2,
    }
    heads = {"num_query_heads": 4, "num_key_value_heads": 2}
    if name == "Llama":
        return models.LlamaCausalLM(models.LlamaBackbone(**options, **heads)), TEXT, IDS
    if name == "Gemma":
        backbone = models.GemmaBackbone(**options, **heads, head_dim=4, final_logit_soft_cap=3.0)
        return models.GemmaCausalLM(backbone), TEXT, IDS
    if name == "GPT-2":
        return models.GPT2CausalLM(models.GPT2Backbone(**options, num_heads=2)), TEXT, IDS
    if name == "BERT":
        x = TEXT | {"segment_ids": IDS * 0, "mask_positions": IDS[:, :2] % 6}
        return models.BertMaskedLM(models.BertBackbone(**options, num_heads=2)), x, IDS[:, :2]
    images = np.random.default_rng(0).random((4, 32, 32, 3), "float32")
    if name == "ViT":
        backbone = models.ViTBackbone((32, 32, 3), 16, 2, 2, 16, 32, dropout_rate=0.2)
        return models.ViTImageClassifier(backbone, 99, activation=None), images, IDS[:, 0]
    resnet = keras.applications.ResNet50(
        weights=None, input_shape=(32, 32, 3), pooling="avg", include_top=False
    )
    return (
        keras.Sequential([resnet, keras.layers.Dropout(0.2), keras.layers.Dense(99)]),
        images,
        IDS[:, 0],
    )


@pytest.mark.parametrize(
    ("name", "policy"),
    [
        (n, p)
        for n in ("Llama", "Gemma", "GPT-2", "BERT", "ViT", "ResNet50")
        for p in ("float32", "mixed_float16")
    ],
)
def test_it_reaches_the_same_weights_with_each_call(name, policy):
    def change(*savings):
        keras.utils.set_random_seed(0)
        kerasmp.set_global_policy(policy)
        model, x, y = small(name)
        before = np.concatenate([numpy(w).ravel() for w in model.weights])
        # On a CPU, JAX cannot compile float16 attention without the guard's cure.
        cures = BACKEND == "jax" and name != "ResNet50"
        optimizer = kerasmp.wrap(keras.optimizers.SGD(0.01), loss_scale=0.25, guard=cures)
        model.compile(optimizer, from_logits())
        for saving in savings:
            saving(model)
        keras.utils.set_random_seed(1)
        model.fit(x, y, batch_size=4, shuffle=False, verbose=0)
        assert int(model.optimizer.scaler.skipped_steps) == 0
        return np.concatenate([numpy(w).ravel() for w in model.weights]) - before

    plain = change()
    for saving in (kerasmp.recompute, lambda model: kerasmp.chunk_loss(model, 3)):
        error = np.linalg.norm(change(saving) - plain) / np.linalg.norm(plain)
        print(name, policy, f"{error:.1e}")
        assert error < (1e-3 if policy == "float32" else 2e-2)


def fine_tuned(model, steps):
    """The validation loss before and after, on Python's language reference."""
    text = " ".join(pydoc_data.topics.topics["execmodel"].split())
    ids = numpy(model.preprocessor.tokenizer(text))
    rows = ids[: 17 * (steps + 4)].reshape(-1, 17)
    model.preprocessor = None
    parts = [
        ({"token_ids": r[:, :-1], "padding_mask": r[:, 1:] >= 0}, r[:, 1:])
        for r in (rows[4:], rows[:4])
    ]
    before = model.evaluate(*parts[1], verbose=0, return_dict=True)["loss"]
    model.fit(*parts[0], batch_size=1, shuffle=False, verbose=0)
    return before, model.evaluate(*parts[1], verbose=0, return_dict=True)["loss"]


def test_distilgpt2_fine_tunes_to_the_same_loss_with_both():
    import keras_hub

    def losses(*savings):
        keras.utils.set_random_seed(0)
        model = keras_hub.models.CausalLM.from_preset(PRESET)
        model.compile(kerasmp.wrap(keras.optimizers.Adam(5e-5)))
        for saving in savings:
            saving(model)
        return fine_tuned(model, 8)

    plain, lean = losses(), losses(kerasmp.recompute, lambda model: kerasmp.chunk_loss(model, 8))
    print(plain, lean)
    assert lean == pytest.approx(plain, rel=1e-4)
    assert plain[1] < 0.98 * plain[0]


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_quantized_distilgpt2_fine_tunes_in_float16_as_in_float32(mode):
    import keras_hub

    def losses(policy):
        with kerasmp.quantizing(mode):
            model = keras_hub.models.CausalLM.from_preset(PRESET, dtype=policy)
        keras.utils.set_random_seed(0)
        model.backbone.enable_lora(4)
        # A mask's draws depend on the dtype. At a rate of 0, Keras would use a fused attention,
        # which JAX on a CPU cannot compile in float16.
        for layer in model._flatten_layers():
            vars(layer).update(
                dict.fromkeys({"rate", "dropout", "_dropout"} & set(vars(layer)), 1e-9)
            )
        model.compile(kerasmp.wrap(keras.optimizers.Adam(2e-3), policy=policy))
        return fine_tuned(kerasmp.chunk_loss(kerasmp.recompute(model)), 6)

    wide, narrow = losses("float32"), losses("float16")
    print(mode, wide, narrow)
    assert narrow == pytest.approx(wide, rel=0.01)
    assert wide[1] < 0.99 * wide[0]
