"""Models whose weights are 16-bit, or become so."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasmp
from tests.helpers import (
    assert_close,
    assert_same,
    fit,
    mlp,
    numpy,
    regression,
    values,
    with_a_product,
)

Adam = keras.optimizers.Adam
X = np.arange(24).reshape(8, 3) % 20
Y = np.random.default_rng(0).normal(size=(8, 3, 2)).astype("float32")


def backbone(policy="float32"):
    keras.utils.set_random_seed(0)
    with kerasmp.Policy(policy).scope():
        parts = [layers.Embedding(20, 8), layers.Dense(8, "tanh"), layers.BatchNormalization()]
        return keras.Sequential(
            [keras.Input((3,), dtype="int32"), *parts, layers.Dense(8), layers.Dense(2)]
        )


def stored(model):
    return [{weight.dtype for weight in layer.weights} for layer in model.layers]


def outputs(model):
    return numpy(model(X))


def loud(policy):
    with kerasmp.Policy(policy).scope():
        model = mlp()
    model.layers[0].kernel.assign(np.full((4, 8), 2.0**17))
    return model


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_pure_policy_computes_as_the_mixed_one_does_and_reloads(dtype, tmp_path):
    model = kerasmp.convert(backbone(), dtype)
    assert stored(model) == [{dtype}, {dtype}, {"float32"}, {dtype}, {"float32"}]
    assert_same([outputs(model)], [outputs(kerasmp.convert(backbone(), f"mixed_{dtype}"))])
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert stored(loaded) == stored(model)
    assert_same([outputs(loaded)], [outputs(model)])


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "float16"])
def test_a_model_that_arrives_in_bfloat16_ends_as_one_built_in_float32(policy):
    model, twin = backbone("bfloat16"), backbone()
    twin.set_weights([weight.astype("float32") for weight in model.get_weights()])
    for each in (model, twin):
        kerasmp.convert(each, policy)
    assert stored(model) == stored(twin)
    assert_same([outputs(model), *model.weights], [outputs(twin), *twin.weights])


@pytest.mark.parametrize("policy", ["float32", "bfloat16"])
def test_a_weight_that_would_not_fit_is_refused_and_nothing_changes(policy):
    model = loud(policy)
    before = values(model.weights)
    with pytest.raises(ValueError, match=r"hidden do not fit float16.*131072.*keep_float32"):
        kerasmp.convert(model, "float16")
    assert {layer.dtype_policy.name for layer in model.layers} == {policy}
    assert {weight.dtype for weight in model.weights} == {policy}
    assert_same(model.weights, before)
    assert kerasmp.convert(model, "float16", keep_float32="hidden").weights[0].dtype == "float32"


def with_lora(policy="float32"):
    model = backbone(policy)
    for layer in model.layers[:3]:
        layer.trainable = False
    model.layers[3].enable_lora(2)
    model.layers[3].lora_kernel_b.assign(np.ones((2, 8)))
    return model


def test_frozen_weights_are_halved_with_the_same_outputs_and_unfreeze_to_masters():
    model = kerasmp.convert(with_lora(), "mixed_bfloat16", cast_frozen=True)
    assert_same([outputs(model)], [outputs(kerasmp.convert(with_lora(), "mixed_bfloat16"))])
    assert stored(model)[:3] == [{"bfloat16"}, {"bfloat16"}, {"float32"}]
    assert model.layers[3]._kernel.dtype == "bfloat16"
    assert {weight.dtype for weight in model.trainable_weights} == {"float32"}

    model.layers[1].trainable = True
    model.compile(kerasmp.wrap(Adam(1e-5)), "mse")
    start = numpy(kernel := model.layers[1].kernel).astype("float32")
    fit(model, X, Y)
    assert np.abs(numpy(model.optimizer.master(kernel)) - start).max() == pytest.approx(1e-5, 0.02)


class Odd(keras.Layer):
    """Each of its first three weights has a reason to stay float32."""

    def build(self, shape):
        self.exact = self.add_weight((4,), initializer="ones", autocast=False)
        self.written = self.add_weight((4,), initializer="ones")
        self.penalised = self.add_weight((4,), initializer="ones", regularizer="l2")
        self.plain = self.add_weight((4,), initializer="ones")

    def call(self, x, training=False):
        if training:
            self.written.assign(ops.stop_gradient(ops.mean(x, 0)))
        x = with_a_product(x)
        return x * ops.cast(self.exact, x.dtype) * self.written * self.penalised * self.plain


class Tied(keras.Model):
    def __init__(self):
        super().__init__()
        self.table, self.mix = layers.Embedding(20, 8), layers.Dense(8)

    def call(self, ids):
        return ops.matmul(self.mix(self.table(ids)), ops.transpose(self.table.embeddings))


def test_only_weights_that_keras_casts_and_no_layer_writes_are_halved():
    model = keras.Sequential([keras.Input((4,)), Odd(), layers.Dense(1)])
    model.trainable = False
    kerasmp.convert(model, "mixed_float16", cast_frozen=True)
    assert [w.dtype for w in model.weights[:4]] == ["float32"] * 3 + ["float16"]

    tied = Tied()
    tied(X)
    assert kerasmp.convert(tied, "bfloat16", x=X).table.embeddings.dtype == "float32"


@pytest.mark.skipif(not hasattr(layers, "ReversibleEmbedding"), reason="It came with Keras 3.13.")
@pytest.mark.parametrize("policy", ["bfloat16", "mixed_bfloat16"])
def test_a_tied_embedding_is_16_bit_with_float32_logits(policy):
    ids, table = keras.Input((3,), dtype="int32"), layers.ReversibleEmbedding(20, 8)
    hidden = layers.Dense(8)(table(ids))
    model, inside = keras.Model(ids, table(hidden, reverse=True)), keras.Model(ids, hidden)
    table.trainable = False
    kerasmp.convert(model, policy, cast_frozen=True)
    assert table.embeddings.dtype == "bfloat16"
    wide = [numpy(x).astype("float32") for x in (inside(X), table.embeddings)]
    assert outputs(model).dtype == "float32"
    assert_close([outputs(model)], [wide[0] @ wide[1].T])
    assert kerasmp.diagnose(model, X, policy=policy).ok


@pytest.mark.parametrize("inner", ["AdamW", "Nadam"])
@pytest.mark.slow_on("jax", "tensorflow")
def test_a_run_goes_on_through_conversions_with_its_slots_and_its_precision(inner):
    def make():
        optimizer = getattr(keras.optimizers, inner)(
            1e-3, weight_decay=5.0, use_ema=True, ema_momentum=0.0
        )
        model = mlp(kerasmp.wrap(optimizer))
        optimizer.exclude_from_weight_decay([model.layers[0].kernel])
        fit(model, *regression())
        return model

    model, twin = make(), make()
    kerasmp.convert(model, "float16")
    assert_same(map(model.optimizer.master, model.weights), twin.weights)
    for policy in ("float16", "bfloat16", "float32"):
        kerasmp.convert(model, policy)
        model.optimizer.dynamic_scale.assign(64)
        for each in (model, twin):
            fit(each, *regression())
    assert_close(model.weights, twin.weights, 1e-3)
    assert int(model.optimizer.iterations) == 32
    assert len(model.optimizer.inner_optimizer.variables) == len(
        twin.optimizer.inner_optimizer.variables
    )


@pytest.mark.parametrize("policy", ["bfloat16", "float32"])
def test_a_stock_optimizer_with_16_bit_slots_is_taken_over(policy):
    with kerasmp.Policy("bfloat16").scope():
        model = mlp(inner := Adam(1e-5))
    fit(model, *regression())
    slots, kernel = values(inner.variables), model.layers[0].kernel
    kerasmp.convert(model, policy)
    assert_same(inner.variables, slots)
    assert {slot.dtype for slot in inner.variables[1:]} == {"float32"}
    start = numpy(kernel).astype("float32")
    fit(model, *regression())
    trained = model.optimizer.master(kernel) if policy == "bfloat16" else kernel
    assert 1e-5 < np.abs(numpy(trained) - start).max() < 2e-4


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("policies", [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_a_checkpoint_after_a_conversion_resumes_a_model_built_that_way(policies, tmp_path):
    import tensorflow as tf

    def make(policy):
        return kerasmp.convert(mlp(kerasmp.wrap("adam", loss_scale=1)), policy)

    fit(model := make(policies[0]), *regression())
    path = tf.train.Checkpoint(model=kerasmp.convert(model, policies[1])).write(f"{tmp_path}/c")
    tf.train.Checkpoint(model=(resumed := make(policies[1]))).read(path).expect_partial()
    for each in (model, resumed):
        fit(each, *regression(seed=1))
    assert_same(resumed.weights, model.weights)


@pytest.mark.backends("tensorflow")
def test_a_mirrored_model_changes_its_weights_on_every_replica(strategy):
    with strategy.scope():
        model = mlp(Adam(0.01))
    twin = mlp(Adam(0.01))
    for each in (model, twin):
        fit(each, *regression())
        kerasmp.convert(each, "bfloat16")
        fit(each, *regression())
    assert_same(*([copy.numpy()] for copy in model.weights[0].value.values))
    assert_close(model.weights, twin.weights, 0.02)


def lost(report):
    return [finding for finding in report.findings if finding.kind == "update_lost"]


def test_diagnose_says_how_many_updates_stock_keras_loses_and_leaves_the_model():
    with kerasmp.Policy("bfloat16").scope():
        model = mlp(keras.optimizers.Lion(1e-4), width=256)
    before, (x, y) = values(model.weights), regression(8)
    report = kerasmp.diagnose(model, x, y, policy="bfloat16")
    assert_same(model.weights, before)
    assert {w.dtype for w in model.weights} | {model.layers[0].dtype_policy.name} == {"bfloat16"}
    assert report.cure == 'kerasmp.convert(model, "bfloat16")'

    fit(model, x, y)
    still = np.concatenate(
        [np.ravel(a == b) for a, b in zip(values(model.weights), before, strict=True)]
    )
    (finding,) = lost(report)
    share = float(finding.message.split("about ")[1].split("%")[0]) / 100
    assert finding.blocking
    assert share == pytest.approx(still.mean(), abs=0.05)
    assert kerasmp.diagnose(kerasmp.convert(model, "bfloat16"), x, y, policy="bfloat16").ok


def test_diagnose_finds_an_overflow_in_a_float16_model_and_its_cure_keeps_the_policy():
    with kerasmp.Policy("float16").scope():
        model = keras.Sequential([keras.Input((4,)), *(layers.Dense(4, name=n) for n in "abc")])
    model.layers[1].kernel.assign(np.full((4, 4), 3e4))
    report = kerasmp.diagnose(model, x := np.full((2, 4), 50.0), policy="float16")
    assert report.first_nonfinite == "b"
    eval(report.cure)
    assert stored(model) == [{"float16"}, {"float32"}, {"float32"}]
    assert np.isfinite(numpy(model(x))).all()


@pytest.mark.parametrize("masters", [True, False])
def test_the_guard_cures_a_float16_model_in_the_middle_of_a_run(masters):
    with kerasmp.Policy("float16").scope():
        parts = layers.Dense(4, name="a"), layers.Dense(4, name="b")
        model = keras.Sequential([keras.Input((4,)), *parts, layers.Dense(1, dtype="float32")])
    model.layers[1].kernel.assign(np.full((4, 4), 300))
    model.layers[2].kernel.assign(np.full((4, 1), 1e-6))
    model.compile(kerasmp.wrap(Adam(1e-9), loss_scale=64, master_weights=masters), "mse")
    x, y = regression()
    x[32:] *= 1000
    history = fit(model, x, y, guard := kerasmp.NumericsGuard(cure=True), batch_size=8)
    assert [(i.step, i.layer) for i in guard.incidents] == [(4, "b")]
    assert (model.layers[0].kernel.dtype, model.layers[1].kernel.dtype) == ("float16", "float32")
    assert np.isfinite(history["loss"]).all()
    assert int(model.optimizer.iterations) == 8


@pytest.mark.parametrize(
    "make",
    [
        lambda: kerasmp.wrap(Adam(use_ema=True, gradient_accumulation_steps=2)),
        lambda: kerasmp.wrap(kerasmp.CompactAdam(bits=8), master_weights=False),
        lambda: kerasmp.wrap("hybrid_adafactor"),
        lambda: keras.optimizers.Lion(),
    ],
)
@pytest.mark.slow_on("tensorflow")
def test_summary_counts_what_the_optimizer_will_hold_without_building_it(make):
    with kerasmp.Policy("bfloat16").scope():
        model = mlp(make(), width=4096)
    found = kerasmp.summary(model)
    assert not model.optimizer.built
    model.optimizer.build(model.trainable_variables)
    held = [v for v in model.optimizer.variables if v.ndim and "step_log" not in v.name]
    weights = sum(numpy(weight).nbytes for weight in model.weights)
    expected = 2 * weights + sum(numpy(v).nbytes for v in held)
    assert sum(found.training.values()) == expected
    assert f"Training holds {expected:,} bytes" in str(found)
    assert kerasmp.summary(model).training == found.training
