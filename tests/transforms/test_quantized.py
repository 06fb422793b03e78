"""Quantized layers and LoRA, against float32 layers that hold the same weights as plain numbers."""

import gc
import json
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasmp
from tests.helpers import (
    BLOCK_SIZE,
    KERAS,
    ROOT,
    assert_close,
    assert_same,
    fit,
    gradients_of,
    numpy,
    python,
    tensor,
    values,
)
from tests.programs import make_fixtures
from tests.transforms.models import NEXT, TOKENS, VOCABULARY, assert_same_training, from_logits

pytestmark = pytest.mark.filterwarnings("ignore:.*quantize", "ignore:The use of `x.T`")
WIDTH = 160  # More than one group of int4's.
needs_tying = pytest.mark.skipif(not hasattr(layers, "ReversibleEmbedding"), reason="Keras 3.13")


def table(**options):
    return lambda: layers.ReversibleEmbedding(VOCABULARY, WIDTH, **options)


KINDS = {
    "dense": (lambda: layers.Dense(5, use_bias=False), (WIDTH,), {}),
    "heads": (lambda: layers.EinsumDense("btd,ndh->btnh", (None, 2, 3)), (1, WIDTH), {}),
    "from heads": (lambda: layers.EinsumDense("abcd,cde->abe", (None, 5)), (1, 2, WIDTH // 2), {}),
    "tied head": (table(), (WIDTH,), {"reverse": True}),
    "own head": (table(tie_weights=False), (WIDTH,), {"reverse": True}),
}


def as_keras_reads_it(layer, shape, options):
    """The matrix of a quantized layer in float32: what Keras gives for each unit vector."""
    return numpy(layer(np.eye(WIDTH, dtype="float32").reshape(WIDTH, *shape), **options)).reshape(
        WIDTH, -1
    )


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("mode", ["int8", "int4"])
@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[needs_tying] * k.endswith(" head")) for k in KINDS]
)
def test_results_and_gradients_are_those_of_the_dequantized_weights(kind, mode, policy):
    make, shape, options = KINDS[kind]
    layer, draws = make(), np.random.default_rng(0)
    layer.build((None, *shape))
    layer.quantize(mode)
    matrix = as_keras_reads_it(layer, shape, options)
    inputs = keras.Input(shape)
    model = keras.Model(inputs, layers.Identity()(layer(inputs, **options) + 0))
    integers = [numpy(w) for w in layer.weights if w.dtype == "int8"]
    kerasmp.convert(model, policy)
    # Their int8 products would be far beyond float16.
    x = keras.Variable(tensor(100 * draws.normal(size=(3, *shape))))
    upstream = draws.normal(size=(3, matrix.shape[1])).astype("float32")
    flat = lambda: ops.reshape(ops.cast(layer(x * 1, **options), "float32"), (3, -1))  # noqa: E731
    (gradient,) = gradients_of(lambda: ops.sum(flat() * tensor(upstream)), [x])
    expected = numpy(x).reshape(3, -1) @ matrix, upstream @ matrix.T
    tolerance = {"float32": 1e-5, "mixed_float16": 2e-3, "mixed_bfloat16": 2e-2}[policy]
    for found, wanted in zip((flat(), gradient), expected, strict=True):
        assert np.linalg.norm(numpy(found).reshape(3, -1) - wanted) < tolerance * np.linalg.norm(
            wanted
        )
    assert_same([w for w in layer.weights if w.dtype == "int8"], integers)


def language_model(tied=True):
    keras.utils.set_random_seed(0)
    embedding = layers.ReversibleEmbedding(VOCABULARY, 16, tie_weights=tied, logit_soft_cap=5.0)
    x = embedding(tokens := keras.Input((None,), dtype="int32"))
    x = x + layers.Dense(16, "tanh", name="dense")(layers.LayerNormalization()(x))
    heads = layers.EinsumDense("btd,ndh->btnh", (None, 2, 4), bias_axes="nh", name="heads")(x)
    x = x + layers.EinsumDense("btnh,nhd->btd", (None, 16), name="joined")(heads)
    return keras.Model(tokens, embedding(x, reverse=True))


def with_lora(model):
    for layer in model.layers:
        if hasattr(layer, "enable_lora"):
            layer.enable_lora(
                2, lora_alpha=6, b_initializer=keras.initializers.RandomNormal(seed=1)
            )
    return model


@needs_tying
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.slow_on("tensorflow", "jax")
def test_lora_in_factors_trains_as_keras_s_own_does(tied):
    def run(optimizer):
        (model := with_lora(language_model(tied))).compile(optimizer, from_logits())
        return [fit(model, TOKENS, NEXT)["loss"], *model.weights]

    assert_close(run(kerasmp.wrap(keras.optimizers.SGD(0.1))), run(keras.optimizers.SGD(0.1)), 1e-5)


def test_a_product_below_the_kernels_last_bit_is_not_rounded_away():
    layer = layers.Dense(1, use_bias=False, dtype="mixed_bfloat16")
    model = keras.Sequential([keras.Input((2,)), layer, layers.Identity()])
    layer.set_weights([np.array([[1.0], [-1.0]])])
    model.compile(kerasmp.wrap("sgd"), "mse")
    layer.enable_lora(1, a_initializer="ones", b_initializer=keras.initializers.Constant(2**-12))
    assert fit(model, np.ones((1, 2)), np.zeros(1))["loss"] == [2.0**-22]
    assert layer.compute_dtype == "bfloat16"


@needs_tying
@pytest.mark.slow_on("tensorflow", "jax")
@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_a_quantized_model_is_an_ordinary_one(mode, tmp_path):
    def build(policy):
        (model := language_model()).quantize(mode)
        with_lora(model).compile(kerasmp.wrap(keras.optimizers.Adam(0.01)), from_logits())
        kerasmp.convert(model, policy)
        return model if policy == "float32" else kerasmp.chunk_loss(kerasmp.recompute(model), 16)

    model = build("float16")
    assert model.get_layer("dense").compute_dtype == "float16"
    assert kerasmp.diagnose(model, TOKENS, NEXT).ok
    assert kerasmp.summary(model, TOKENS, NEXT).training["lora"] == 0
    expected = fit(build("float32"), TOKENS, NEXT, epochs=3)["loss"]
    assert fit(model, TOKENS, NEXT, epochs=3)["loss"] == pytest.approx(expected, rel=2e-3)
    model.save(tmp_path / "m.keras")
    again = keras.saving.load_model(tmp_path / "m.keras")
    assert fit(again, TOKENS, NEXT) == fit(model, TOKENS, NEXT)
    assert_same(again.weights, model.weights)


@needs_tying
@pytest.mark.slow_on("tensorflow")
def test_a_quantized_model_trains_as_well_recomputed_and_in_chunks():
    def build():
        (model := language_model()).quantize("int4")
        for layer in model.layers:
            layer.trainable = False
        model.get_layer("dense").trainable = True
        model.get_layer("dense").enable_lora(2, b_initializer="ones")
        return model

    assert_same_training(build, kerasmp.recompute, lambda model: kerasmp.chunk_loss(model, 16))


def test_a_large_quantized_head_keeps_its_16_bit_product():
    with kerasmp.Policy("mixed_bfloat16").scope():
        model = keras.Sequential([keras.Input((1024,)), head := layers.Dense(1024)])
    head.quantize("int8")
    model.compile(kerasmp.wrap("sgd"), "mse")
    assert (head.compute_dtype, numpy(model(np.ones((1, 1024)))).dtype) == ("bfloat16", "float32")


@pytest.mark.slow_on("tensorflow", "jax")
def test_the_guard_cures_a_quantized_layer(capsys):
    stack = [
        layers.Dense(4, kernel_initializer=keras.initializers.Identity(1e3)),
        layers.LayerNormalization(),
    ]
    model = keras.Sequential([keras.Input((4,)), *stack, layers.Dense(1)])
    stack[0].quantize("int8")
    model.compile(kerasmp.wrap("sgd"), "mse")
    x = np.arange(32.0).reshape(8, 4) ** 2
    assert np.isfinite(fit(kerasmp.convert(model, "mixed_float16"), x, np.ones(8))["loss"])
    assert (stack[0].compute_dtype, stack[0].quantization_mode) == ("float32", "int8")
    assert "overflowed float16" in capsys.readouterr().out


@needs_tying
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("mode", ["int8", "int4"])
@pytest.mark.slow_on("tensorflow")
def test_loading_layer_by_layer_gives_what_keras_s_quantize_gives(
    mode, tied, tmp_path, monkeypatch
):
    monkeypatch.setattr(kerasmp.plan.quantized_loading, "_ELEMENTS_AT_ONCE", 16 * 20)
    (source := language_model(tied)).save_weights(path := tmp_path / "m.weights.h5")
    own = keras.Layer.add_weight
    with kerasmp.quantizing(mode, BLOCK_SIZE), kerasmp.Policy("mixed_float16").scope():
        model = language_model(tied)
        head = layers.Dense(3)
        head.build((None, 4))
        model.load_weights(path)
    source.quantize(mode)
    assert_same(model.weights, values(source.weights))
    assert model.get_layer("dense").compute_dtype == "float16"
    assert_close([model(TOKENS)], [kerasmp.convert(source, "float32")(TOKENS)], 2e-3)
    assert (head.quantization_mode, numpy(head.kernel).all()) == (None, True)
    assert keras.Layer.add_weight is own


def test_a_second_load_and_a_wrong_mode_are_refused():
    with pytest.raises(ValueError, match="assigned again"), kerasmp.quantizing("int8"):
        (layer := layers.Dense(1, use_bias=False)).build((None, 2))
        for _ in range(2):
            layer.kernel.assign(np.ones((2, 1)))
    with (
        pytest.raises(ValueError, match='`mode` must be "int8" or "int4"'),
        kerasmp.quantizing("nf4"),
    ):
        pass


@keras.saving.register_keras_serializable("tests")
class Rebuilt(keras.Model):
    """As in KerasHub, its config says nothing of LoRA."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(16, use_bias=False)
        self.dense.build((None, WIDTH))
        self.dense.quantize("int8")

    def call(self, x):
        return self.dense(x)


def lightly_tuned(kind):
    draws = np.random.default_rng(0)
    x = draws.normal(size=(32, WIDTH)).astype("float32")
    if kind == "rebuilt":
        model = Rebuilt()
    else:
        with kerasmp.quantizing(kind, BLOCK_SIZE):
            model = keras.Sequential([keras.Input((WIDTH,)), layers.Dense(16, use_bias=False)])
            model.set_weights([draws.normal(size=(WIDTH, 16)) / 8])
    before = model.predict(x, verbose=0)
    model.layers[0].enable_lora(2, lora_alpha=4)
    model.compile(kerasmp.wrap(keras.optimizers.Adam(1e-3)), "mse")
    fit(model, x, before + 0.1 * x[:, :1])
    return model, x


@pytest.mark.parametrize("kind", ["int4", "int8", "rebuilt"])
def test_a_light_run_on_quantized_weights_comes_back_without_its_optimizer(kind, tmp_path):
    model, x = lightly_tuned(kind)
    loaded = model
    for _ in range(2):  # What was loaded can be saved again.
        loaded.save(tmp_path / "m.keras")
        loaded = keras.saving.load_model(tmp_path / "m.keras", compile=False)
    assert_close([loaded.predict(x, verbose=0)], [model.predict(x, verbose=0)], 1e-6)
    assert "load_own_variables" not in vars(keras.Model)


def test_a_quantized_run_of_another_rank_is_refused_and_nothing_changes(tmp_path):
    lightly_tuned("int8")[0].save_weights(tmp_path / "m.weights.h5")
    model = keras.Sequential([keras.Input((WIDTH,)), layers.Dense(16, use_bias=False)])
    model.quantize("int8")
    model.layers[0].enable_lora(3)
    model.compile(kerasmp.wrap("adam"), "mse")
    before = model.get_weights()
    with pytest.raises(ValueError, match="LoRA of rank 2"):
        model.load_weights(tmp_path / "m.weights.h5")
    assert_same(model.weights, before)


@pytest.mark.slow_on("jax", "torch")
@pytest.mark.process
def test_without_kerasmp_such_a_run_fails_to_load_rather_than_come_back_untrained(tmp_path):
    model, _ = lightly_tuned("int8")
    model.save(tmp_path / "m.keras")
    model.save_weights(tmp_path / "m.weights.h5")
    program = f"""
import sys
sys.modules["kerasmp"] = None
import keras
model = keras.Sequential([keras.Input(({WIDTH},)), keras.layers.Dense(16, use_bias=False)])
model.quantize("int8")
whole = lambda: keras.saving.load_model("m.keras", compile=False)
for load in whole, lambda: model.load_weights("m.weights.h5"):
    try:
        load()
    except (TypeError, AttributeError, ValueError) as error:
        print(isinstance(error, ValueError))
"""
    assert python("-c", program, cwd=tmp_path).stdout.endswith("False\nTrue\n")


def test_a_trained_quantized_model_is_freed():
    model, _ = lightly_tuned("int4")
    gone = [weakref.ref(model), weakref.ref(model.layers[0])]
    del model
    keras.backend.clear_session()
    gc.collect()
    assert [each() for each in gone] == [None, None]


@pytest.mark.slow_on("jax")
@pytest.mark.parametrize("policy", ["float32", "float16"])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("mode", ["int8", "int4", None])
@needs_tying
def test_a_merged_model_is_a_plain_one_that_computes_the_same(mode, tied, policy, tmp_path):
    model, plain = language_model(tied), language_model(tied)
    if mode:
        model.quantize(mode)
    for layer in model._flatten_layers():
        if isinstance(layer, layers.Dense | layers.EinsumDense | layers.Embedding):
            layer.enable_lora(2, 3, b_initializer="random_normal")
    model.compile(kerasmp.wrap("adam"), from_logits())
    fit(model, TOKENS, NEXT)
    right = numpy(model(TOKENS))
    kerasmp.merge(model, policy).save(tmp_path / "m.keras")
    plain.set_weights(model.get_weights())
    again = keras.saving.load_model(tmp_path / "m.keras")
    assert_close(
        [each(TOKENS) for each in (model, plain, again)],
        [right] * 3,
        1e-5 if policy == "float32" else 1e-2,
    )
    assert (model.get_layer("dense").kernel.dtype, len(model.trainable_weights)) == (
        policy,
        len(plain.weights),
    )
    assert np.isfinite(fit(model, TOKENS, NEXT)["loss"][0])


def test_a_quantized_model_can_be_converted_after_its_policies_have_lost_their_names():
    model, x = lightly_tuned("int4")
    right, policies = numpy(model(x)), keras.dtype_policies.DTypePolicyMap()
    policies["dense"] = model.layers[0].dtype_policy
    policies.get_config()  # As KerasHub's `get_config` does.
    assert kerasmp.diagnose(model, x, right).ok
    assert_close([kerasmp.convert(model, "mixed_bfloat16")(x)], [right], 0.05)


def test_loading_collects_no_garbage(monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda *_: pytest.fail("That takes most of the time."))
    with kerasmp.quantizing("int8"):
        (layer := layers.Dense(1, use_bias=False)).build((None, 2))
        layer.kernel.assign(np.ones((2, 1)))
    assert layer.quantization_mode == "int8"


@pytest.mark.skipif(KERAS < (3, 14), reason="Groups")
def test_blocks_and_tables_get_their_own_formats_and_survive_a_file(tmp_path):
    def build():
        stack = [layers.Embedding(90, 64), layers.Dense(64), layers.Dense(90)]
        return keras.Sequential([keras.Input((3,), dtype="int32"), *stack])

    source = build()
    with kerasmp.quantizing("int4", block_size=32, embeddings="int8"):
        (model := build()).set_weights(source.get_weights())
    source.layers[0].quantize("int8")
    source.layers[1].quantize(config=keras.quantizers.Int4QuantizationConfig(block_size=32))
    source.layers[2].quantize("int8")
    assert_same(model.weights, values(source.weights))
    model.save(tmp_path / "m.keras")
    assert_same(keras.saving.load_model(tmp_path / "m.keras").weights, values(source.weights))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 0}, "block_size=0"),
        ({"block_size": "32"}, "block_size='32'"),
        ({"embeddings": "int16"}, 'Did you mean "int8"'),
        ({}, r'pip install "keras>=3.15.*block_size=None'),
    ],
)
def test_wrong_options_and_groups_on_a_keras_without_them_are_refused(
    options, message, monkeypatch
):
    if KERAS >= (3, 14):
        monkeypatch.setattr("kerasmp._keras.int4_layouts.HAS_GROUPS", False)
    with pytest.raises(ValueError, match=message), kerasmp.quantizing("int4", **options):
        pass


@pytest.mark.parametrize("suffix", [".weights.h5", ".backup"])
def test_a_released_run_with_one_scale_for_each_channel_opens_on_any_keras(suffix, tmp_path):
    stem = ROOT / "tests" / "fixtures" / "v1_int4_channels"
    model = make_fixtures.heads_job(block_size=None)
    if suffix == ".backup":
        shutil.copy(f"{stem}.backup", tmp_path / "latest.backup")
        batches = []
        counter = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda n, logs: batches.append(n)
        )
        found = make_fixtures.fit_heads(model, kerasmp.BackupAndRestore(tmp_path, 2), counter)
        assert batches[0] == 4
    else:
        for weight in model.weights:
            weight.assign(np.ones(weight.shape, weight.dtype))
        model.load_weights(f"{stem}{suffix}")
        found = model.predict(make_fixtures.regression()[0], verbose=0)
    assert_close([found], [json.loads(stem.with_suffix(".json").read_text())], 1e-4)


@pytest.mark.skipif(KERAS < (3, 14), reason="Groups")
def test_such_a_run_names_the_upgrade_step_to_a_model_with_groups():
    with pytest.raises(ValueError, match="block_size=None"):
        make_fixtures.heads_job().load_weights(ROOT / "tests/fixtures/v1_int4_channels.weights.h5")


def test_a_layer_whose_kernel_its_parent_reads_stays_float():
    class Tied(keras.Layer):
        def build(self, shape):
            self.table, self.dense = layers.Embedding(9, 8), layers.Dense(8, use_bias=False)
            self.table.build(shape)
            self.dense.build((None, 8))

        def call(self, x):
            x = self.dense(self.table(x)) / self.dense.kernel.shape[0]
            return ops.matmul(x, ops.transpose(self.table.embeddings))

    def build():
        return keras.Sequential([keras.Input((3,), dtype="int32"), Tied()])

    source, x = build(), np.arange(6).reshape(2, 3)
    with kerasmp.quantizing("int8"):
        (model := build()).set_weights(source.get_weights())
    tied = model.layers[0]
    assert (tied.table.quantization_mode, tied.dense.quantization_mode) == (None, "int8")
    assert_close([model(x)], [source(x)], 1e-4)


@keras.saving.register_keras_serializable("tests")
class Mixture(keras.Layer):
    """It reads its experts' kernels, and is not called while the model is built."""

    def __init__(self, parts, **options):
        super().__init__(**options)
        *self.experts, self.table = keras.saving.deserialize_keras_object(parts)

    def get_config(self):
        parts = keras.saving.serialize_keras_object([*self.experts, self.table])
        return super().get_config() | {"parts": parts}

    def build(self, shape):
        for layer in (each for each in (*self.experts, self.table) if not each.built):
            layer.build(shape)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        tables = [*(expert.kernel for expert in self.experts), self.table.embeddings]
        return sum(ops.matmul(x, table) for table in tables)


def mixture():
    parts = [layers.Dense(8), layers.EinsumDense("ab,bc->ac", 8), layers.Embedding(8, 8)]
    return keras.Sequential(
        [keras.Input((8,)), Mixture(keras.saving.serialize_keras_object(parts))]
    )


@pytest.mark.parametrize(("mode", "limit"), [("int8", 0.03), ("int4", 0.5)])
def test_code_that_first_reads_a_kernel_later_gets_it_dequantized(mode, limit, tmp_path):
    source, x = mixture(), np.eye(8, dtype="float32")
    with kerasmp.quantizing(mode, BLOCK_SIZE):
        (model := mixture()).set_weights(source.get_weights())
    assert model.layers[0].experts[0].quantization_mode == mode
    found = model.predict(x, verbose=0)
    assert np.abs(found - numpy(source(x))).max() < limit
    model.save(tmp_path / "m.keras")
    assert_close([keras.saving.load_model(tmp_path / "m.keras").predict(x, verbose=0)], [found])


def test_a_model_that_another_thread_builds_meanwhile_stays_float():
    def build():
        model = keras.Sequential([keras.Input((2,)), layers.Dense(2)])
        model.set_weights([np.eye(2), np.ones(2)])
        return model

    with kerasmp.quantizing("int8"), ThreadPoolExecutor(1) as pool:
        models = pool.submit(build).result(), build()
    assert [model.layers[0].quantization_mode for model in models] == [None, "int8"]


def test_trained_lora_names_its_remedy_to_a_layer_that_keras_alone_has_quantized(tmp_path):
    def build():
        model = keras.Sequential([keras.Input((8,)), layers.Dense(8)])
        model.quantize("int8")
        return model

    (model := build()).layers[0].enable_lora(2, b_initializer="ones")
    model.compile(kerasmp.wrap("sgd"), "mse")
    model.save_weights(path := tmp_path / "run.weights.h5")
    with pytest.raises(ValueError, match=r"with trained LoRA.*`kerasmp\.wrap`"):
        (other := build()).load_weights(path)
    other.compile(kerasmp.wrap("sgd"), "mse")
    other.load_weights(path)
    assert_close([other(np.eye(8))], [model(np.eye(8))])


@pytest.mark.parametrize("one_line", [True, False])
def test_merge_keeps_the_layers_of_a_cure_in_float32(one_line):
    stack = [layers.Dense(8, name="first"), layers.LayerNormalization(), layers.Dense(8)]
    model = keras.Sequential([keras.Input((4,)), *stack, layers.Dense(1)])
    stack[2].enable_lora(2)
    if not one_line:
        kerasmp.convert(model, "mixed_float16")
    model.compile(kerasmp.wrap("sgd", policy="mixed_float16"), "mse")
    x = np.random.default_rng(0).normal(0, 1e6, (8, 4)).astype("float32")
    fit(model, x, np.ones(8))
    expected = numpy(model(x))
    assert_close([kerasmp.merge(model, "float16")(x)], [expected], 0.02)
    assert [layer.compute_dtype for layer in stack[::2]] == ["float32", "float16"]


def test_a_table_whose_variable_another_layer_keeps_stays_float():
    with kerasmp.quantizing("int8"):
        (table := layers.Embedding(3, 2)).build()
        (holder := keras.Layer()).table = table.embeddings
        table.set_weights([np.full((3, 2), 0.3)])
    assert_close([holder.table], [np.full((3, 2), 0.3)])
