"""Real architectures, and a real model on real text. Run them with `pytest -m download`."""

import pydoc_data.topics

import keras
import numpy as np
import pytest

import kerasmp
from tests.helpers import numpy
from tests.transforms.models import from_logits

pytestmark = [
    pytest.mark.download,
    pytest.mark.filterwarnings("ignore::UserWarning:keras", "ignore:overflow encountered in cast"),
]
PRESET = "hf://distilbert/distilgpt2"
_draws = np.random.default_rng(0)
IDS = _draws.integers(1, 99, (4, 6), "int32")
IMAGES = _draws.random((4, 32, 32, 3), "float32")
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
    if name == "PaliGemma":
        vit = {"vit_patch_size": 16, "vit_num_heads": 2, "vit_hidden_dim": 8, "vit_num_layers": 1}
        backbone = models.PaliGemmaBackbone(
            image_size=32, head_dim=4, vit_intermediate_dim=8, **options, **heads, **vit
        )
        x = TEXT | {"images": IMAGES, "response_mask": IDS > 50}
        return models.PaliGemmaCausalLM(None, backbone), x, IDS
    if name == "Gemma 3n":
        kinds = ["sliding_attention", "full_attention"]
        backbone = models.Gemma3nBackbone(
            99,
            16,
            2,
            0,
            4,
            2,
            4,
            [32, 32],
            "gelu_approximate",
            kinds,
            4,
            1e4,
            32,
            99,
            2,
            2,
            1,
            final_logit_soft_cap=3.0,
        )
        return models.Gemma3nCausalLM(None, backbone), TEXT, IDS
    if name == "BERT":
        x = TEXT | {"segment_ids": IDS * 0, "mask_positions": IDS[:, :2] % 6}
        return models.BertMaskedLM(models.BertBackbone(**options, num_heads=2)), x, IDS[:, :2]
    if name == "ViT":
        backbone = models.ViTBackbone((32, 32, 3), 16, 2, 2, 16, 32, dropout_rate=0.2)
        return models.ViTImageClassifier(backbone, 99, activation=None), IMAGES, IDS[:, 0]
    resnet = keras.applications.ResNet50(
        weights=None, input_shape=(32, 32, 3), pooling="avg", include_top=False
    )
    return (
        keras.Sequential([resnet, keras.layers.Dropout(0.2), keras.layers.Dense(99)]),
        IMAGES,
        IDS[:, 0],
    )


@pytest.mark.parametrize(
    ("name", "policy"),
    [
        (n, p)
        for n in ("Llama", "Gemma", "PaliGemma", "Gemma 3n", "GPT-2", "BERT", "ViT", "ResNet50")
        for p in ("float32", "mixed_float16")
        if (n, p) != ("Gemma 3n", "mixed_float16")  # It overflows.
    ],
)
def test_it_reaches_the_same_weights_with_each_call(name, policy):
    def change(*savings):
        keras.utils.set_random_seed(0)
        kerasmp.set_global_policy(policy)
        model, x, y = small(name)
        before = np.concatenate([numpy(w).ravel() for w in model.weights])
        optimizer = kerasmp.wrap(keras.optimizers.SGD(0.01), loss_scale=0.25, guard=False)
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
        # A mask's draws depend on the dtype.
        for layer in model._flatten_layers():
            vars(layer).update(
                dict.fromkeys({"rate", "dropout", "_dropout"} & set(vars(layer)), 0.0)
            )
        model.compile(kerasmp.wrap(keras.optimizers.Adam(2e-3), policy=policy))
        return fine_tuned(kerasmp.chunk_loss(kerasmp.recompute(model)), 6)

    wide, narrow = losses("float32"), losses("float16")
    print(mode, wide, narrow)
    assert narrow == pytest.approx(wide, rel=0.01)
    assert wide[1] < 0.99 * wide[0]


def test_what_trained_on_int4_has_its_places_in_the_16_bit_base():
    """As the manual moves it: by the order of the trainable weights."""
    from keras_hub import models

    def trainable(backbone):
        backbone.enable_lora(2, ["query", "value", "feedforward_output_dense"])
        return [(w.path, tuple(w.shape)) for w in backbone.trainable_weights]

    base = models.GPT2Backbone(99, 2, 2, 16, 32)
    with kerasmp.quantizing("int4", 32, "int8"):
        (coded := models.GPT2Backbone(99, 2, 2, 16, 32)).set_weights(base.get_weights())
    ends = lambda found: [(path.split("/")[-1], shape) for path, shape in found]  # noqa: E731
    assert ends(trainable(coded)) == ends(found := trainable(base))
    assert len(found) == 2 * 3 * 3
