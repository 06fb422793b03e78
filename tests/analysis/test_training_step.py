"""`diagnose` against what training really does."""

import random

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasmp
from kerasmp._keras.layer_tree import layer_paths
from tests.analysis import own_steps
from tests.analysis.faulty import X, chain, dense, found, wrong_backward
from tests.helpers import (
    BACKEND,
    assert_close,
    assert_same,
    numpy,
    strict_add,
    values,
    with_a_product,
)
from tests.plan import zoo

Y = X[:, :2]


def compiled(model, optimizer="sgd", **options):
    """Eager on JAX, where a compiled run would confirm every verdict, at a second each."""
    model.compile(optimizer, "mse", jit_compile=False, **options)
    return model


def apply_cure(model, report, x=None):
    return eval(report.cure or "kerasmp.convert(model, report.policy)")


def steps(model, count, *data):
    return [np.ravel(model.train_on_batch(*data))[0] for _ in range(count)]


def narrow(model):
    return {p for p, x in layer_paths(model).items() if x.weights and x.compute_dtype != "float32"}


@pytest.mark.slow_on("jax")
def test_an_overflow_that_only_dropout_causes_is_found():
    stack = [dense(5e4, "a"), layers.Dropout(0.5, name="drop"), layers.LayerNormalization()]
    model, x = compiled(chain(*stack, dense(1, "b"))), np.clip(X, -1, 1)
    report = kerasmp.diagnose(model, x, Y)
    assert found(report)[0] == ("activation_overflow", "drop")
    assert np.isfinite(steps(apply_cure(model, report), 2, x, Y)).all()


class Average(keras.Layer):
    """In 16 bits its sum overflows on large inputs, and a small step is lost in its total."""

    def __init__(self, rate, **kwargs):
        super().__init__(**kwargs)
        self.rate = rate

    def build(self, shape):
        self.total = self.add_weight(shape=shape[-1:], initializer="ones", trainable=False)

    def call(self, x, training=False):
        if training:
            self.total.assign(self.total + self.rate * ops.sum(x, 0))
        return with_a_product(x)


@pytest.mark.parametrize(("rate", "level"), [(0.5, 5e3), (1e-5, 1.0)])
def test_what_a_layer_writes_into_its_state_is_compared(rate, level):
    model = compiled(chain(Average(rate, name="average"), dense(1 / level, "a")))
    x = np.full_like(X, level)
    report = kerasmp.diagnose(model, x, Y)
    assert found(report)[0] == ("state_error", "average")
    steps(apply_cure(model, report), 1, x, Y)
    assert_close([model.layers[0].total], [np.full(4, 1 + rate * 16 * level)])


def test_a_gradient_of_the_right_norm_and_the_wrong_direction_is_found():
    model = compiled(chain(dense(1, "a"), wrong_backward(lambda g: -g), dense(1, "b")))
    report = kerasmp.diagnose(model, X, Y)
    assert (found(report), report.keep_float32) == ([("gradient_error", "a")], ["wrong"])


@pytest.mark.slow_on("jax")
def test_gradients_that_are_truly_zero_or_chaotic_raise_no_alarm():
    stack = [
        layers.Dense(8),
        layers.BatchNormalization(),
        layers.BatchNormalization(),
        layers.ReLU(),
    ]
    stack += [layers.Dense(8), layers.BatchNormalization(), layers.ReLU()]
    report = kerasmp.diagnose(
        compiled(chain(*stack)), zoo.normal(64, 4), zoo.normal(64, 2), batch_size=16
    )
    assert (report.findings, report.batches) == ([], 4)


def test_a_normalization_that_loses_the_inputs_digits_is_not_let_off_as_chaotic():
    kerasmp.set_global_policy("mixed_float16")
    model = compiled(chain(layers.BatchNormalization(name="norm"), dense(1, "a")))
    assert found(kerasmp.diagnose(model, 2015 + 2 * X, Y)) == [("precision_loss", "norm")]


@pytest.mark.slow_on("jax")
def test_an_optimizer_that_does_not_adapt_its_scale_is_examined_at_that_scale():
    kerasmp.set_global_policy("mixed_float16")
    model = chain(dense(1, "a"), dense(1, "b", dtype="float32"))
    compiled(model, auto_scale_loss=False, loss_weights=1e-8)
    report = kerasmp.diagnose(model, X, Y)
    assert (report.ok, report.cure) == (
        False,
        'kerasmp.convert(model, "mixed_float16", keep_float32=[\n    "b",\n])',
    )
    assert kerasmp.diagnose(apply_cure(model, report), X, Y).ok
    compiled(model, kerasmp.wrap("sgd", loss_scale=2.0**24))
    assert found(kerasmp.diagnose(model, X, Y))[0] == ("gradient_overflow", "b")


class Peak(keras.Model):
    """Its metric, and nothing else, is computed in 16 bits."""

    def __init__(self):
        super().__init__()
        self.inner, self.body, self.head = Energy(name="energy"), layers.Dense(4), layers.Dense(2)

    def call(self, x):
        return self.head(self.body(self.inner(x) / 100))


class Energy(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.mean = keras.metrics.Mean(name="energy")

    def call(self, x):
        self.mean.update_state(ops.square(x))
        return with_a_product(x)


@pytest.mark.backends("tensorflow", "torch")  # Keras drops such an update on JAX.
def test_a_metric_is_compared():
    report = kerasmp.diagnose(compiled(Peak()), X * 300, Y)
    assert found(report) == [("metric_error", None)]
    assert report.keep_float32 == ["inner"]


class DropPath(keras.Layer):
    def call(self, x, training=False):
        x = with_a_product(x)
        return strict_add(x, ops.zeros(4, "float32")) if training else x


class Autoencoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.stem, self.encode, self.decode = (layers.Dense(n) for n in (4, 2, 2))

    def call(self, x):
        z = self.encode(self.stem(x))
        self.add_loss(ops.mean(ops.square(z)))
        return self.decode(z)


def test_a_layer_that_raises_only_in_training_is_a_finding_that_convert_mends():
    make = lambda: compiled(chain(dense(1, "a"), DropPath(name="path")))  # noqa: E731
    remark = kerasmp.diagnose(make(), X, Y)
    assert (found(remark), remark.ok) == ([("dtype_error", "path")], True)
    kerasmp.set_global_policy("mixed_float16")
    report = kerasmp.diagnose(model := make(), X, Y)
    assert (found(report), report.ok) == ([("dtype_error", "path")], False)
    assert "TypeError: cannot add" in report.findings[0].message
    assert np.isfinite(steps(apply_cure(model, report), 1, X, Y)).all()


def test_a_loss_on_a_childs_output_is_computed_in_its_float32_parent():
    model = compiled(Autoencoder())
    expected = model.evaluate(X, Y, verbose=0)
    assert narrow(apply_cure(model, kerasmp.diagnose(model, X, Y))) == {"stem", "encode"}
    assert model.evaluate(X, Y, verbose=0) == pytest.approx(expected, rel=0.01)


def test_an_op_without_a_16_bit_kernel_is_in_the_cure():
    def solve(x):
        return ops.matmul(x, ops.inv(ops.matmul(ops.transpose(x), x) + ops.eye(4, dtype=x.dtype)))

    model = chain(dense(1, "a"), layers.Lambda(solve, lambda shape: shape, name="solve"))
    report = kerasmp.diagnose(compiled(model), X, Y, policy="mixed_bfloat16")
    assert found(report) == [("dtype_error", "solve")]
    assert np.isfinite(steps(apply_cure(model, report), 1, X, Y)).all()
    assert "a" in narrow(model)


class Noisy(keras.Layer):
    """Draws in its own dtype: from Keras with and without a seed, and from NumPy."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.seeds = keras.random.SeedGenerator(3)

    def call(self, x, training=False):
        if not training:
            return x
        shape, dtype = ops.shape(x), self.compute_dtype
        gate = ops.floor(0.8 + keras.random.uniform(shape, dtype=dtype, seed=self.seeds))
        return (
            x * gate + keras.random.normal(shape, dtype=dtype) + np.random.rand() + random.random()
        )


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_both_runs_draw_the_same_random_numbers_and_leave_the_generators_alone(policy):
    def draws():
        return np.random.rand(), random.random(), numpy(keras.random.dropout(ops.ones(16), 0.5))

    model = compiled(chain(dense(1, "a"), layers.Dropout(0.5), layers.GaussianNoise(1), Noisy()))
    keras.utils.set_random_seed(5)
    expected = draws()
    keras.backend.clear_session(free_memory=False)  # Keras 3.12 would keep its global generator.
    keras.utils.set_random_seed(5)
    report = kerasmp.diagnose(model, X, Y, policy=policy)
    assert (report.findings, report.notes) == ([], [])
    assert_same(draws(), expected)


@pytest.mark.backends("tensorflow")
def test_tensorflows_own_samplers_are_repeated():
    import tensorflow as tf

    def own(x):
        noise = tf.cast(tf.random.shuffle(tf.range(4)), x.dtype) + tf.random.normal(
            [4], 0, 1, x.dtype
        )
        return tf.nn.dropout(x, 0.5) + noise

    report = kerasmp.diagnose(compiled(chain(dense(1, "a"), layers.Lambda(own))), X, Y)
    assert (report.findings, report.notes) == ([], [])


def test_draws_that_no_seed_reaches_are_allowed_for_and_named():
    rng = np.random.default_rng(0)
    noise = layers.Lambda(lambda x: x + ops.cast(rng.normal(size=(16, 4)), x.dtype), lambda s: s)
    report = kerasmp.diagnose(compiled(chain(dense(1, "a"), noise)), X, Y)
    assert (report.findings, "cannot be repeated" in report.notes[0]) == ([], True)


@pytest.mark.parametrize("make", [own_steps.VAE, own_steps.WGAN, own_steps.Diffusion])
@pytest.mark.slow_on("tensorflow", "jax")
def test_a_model_with_its_own_step_is_diagnosed_converted_and_trained_like_float32(make):
    def fresh():
        keras.utils.set_random_seed(0)
        model = make()
        for layer in layer_paths(model).values():
            if isinstance(layer, layers.Dropout):  # Its mask depends on the dtype.
                layer.rate = 0
        return model

    model, x = fresh(), X + 1
    state = [*model.variables, *model.optimizer.variables]
    before = values(state)
    report = kerasmp.diagnose(model, x)
    assert (report.ok, report.notes, report.loss_scale > 1) == (True, [], True)
    assert_same([*model.variables, *model.optimizer.variables], before)
    assert any(layer.gradients.count for layer in report.layers.values())

    kerasmp.convert(model, "mixed_float16", x=x)
    assert {path for path in narrow(model) if "/" in path} >= {
        p for p in layer_paths(model) if p.endswith("first")
    }
    optimizers = [o for o in vars(model).values() if isinstance(o, keras.optimizers.Optimizer)]
    for optimizer in optimizers[:None] if BACKEND != "jax" else [model.optimizer]:
        optimizer.dynamic_scale.assign(min(report.loss_scale, 2.0**10))
    losses, expected = (
        m.fit(x, epochs=12, shuffle=False, verbose=0).history["own_loss"] for m in (model, fresh())
    )
    assert_close([losses], [expected], 0.02)
    assert losses[-1] < losses[0]


@pytest.mark.slow_on("jax")
def test_a_step_that_never_scales_its_loss_gets_an_optimizer_that_does_not_either():
    model = own_steps.Diffusion(scales=False)
    model.jit_compile = False
    report = kerasmp.diagnose(model, X)
    assert (found(report), report.ok, report.loss_scale) == (
        [("loss_not_scaled", None)],
        True,
        None,
    )
    assert float(kerasmp.convert(model, "mixed_float16", x=X).optimizer.scaler.scale) == 1
    model.compile(kerasmp.wrap("adam", loss_scale="dynamic"), jit_compile=False)
    assert not kerasmp.diagnose(model, X).ok


@pytest.mark.parametrize("scales", [False, True])
def test_without_a_batch_the_first_step_shows_whether_it_scales(scales, tmp_path):
    def update(policy):
        keras.utils.set_random_seed(0)
        model = own_steps.Diffusion(scales=scales)
        model.compile(keras.optimizers.SGD(0.1), jit_compile=False)
        before = model.get_weights()[0]
        if policy:
            assert kerasmp.convert(model, policy).optimizer.scaler.scale == 1
        model.fit(X[:8], verbose=0, shuffle=False)
        return model, model.get_weights()[0] - before

    (model, found), (_, right) = update("mixed_float16"), update(None)
    assert np.linalg.norm(found) == pytest.approx(np.linalg.norm(right), rel=0.5)
    twin = type(model.optimizer).from_config(model.optimizer.get_config())
    assert [float(each.scaler.scale) > 1 for each in (model.optimizer, twin)] == [scales] * 2


@pytest.mark.slow_on("jax")
def test_an_overflow_in_a_sub_model_is_cured_without_a_batch():
    model = own_steps.Diffusion(size=1e5)
    model.jit_compile = False
    report = kerasmp.diagnose(model, X)
    assert report.first_nonfinite == "network/first"
    assert np.isfinite(apply_cure(model, report).fit(X, verbose=0).history["own_loss"]).all()


@pytest.mark.parametrize(
    ("gain", "size", "kind"), [(1e6, 1e-2, "activation_overflow"), (1e-8, 1e4, "gradient_error")]
)
@pytest.mark.slow_on("jax")
def test_an_inner_gradient_that_no_loss_scale_protects_is_found(gain, size, kind):
    stack = [dense(size, "a"), dense(size, "b"), dense(1, "c"), dense(1, "d")]
    stack[2:2] = [layers.Lambda(lambda x: x * 1, name="between")]
    stack[1:1] = [layers.Lambda(lambda x: x - ops.stop_gradient(x), name="centered")]
    model = own_steps.WGAN(keras.Sequential([keras.Input((4,)), *stack, layers.Dense(1)]), gain)
    model.jit_compile = False
    report = kerasmp.diagnose(model, X)
    assert (report.findings[0].kind, report.findings[0].layer[:7]) == (kind, "critic/")
    assert {"critic/c", "critic/d"} <= set(report.keep_float32)


def test_a_step_that_cannot_run_on_the_data_is_said_to_be_unexamined():
    class NeedsTargets(Autoencoder):
        def train_step(self, *args):
            _, _ = args[-1]

    report = kerasmp.diagnose(compiled(NeedsTargets()), X)
    assert "`train_step` was NOT examined" in report.notes[0]


@pytest.mark.backends("tensorflow")
def test_layers_that_the_step_builds_start_fresh_and_keras_own_wrapper_is_replaced():
    kerasmp.set_global_policy("mixed_float16")
    import tensorflow as tf

    class Lazy(keras.Model):
        def __init__(self):
            super().__init__()
            self.norm, self.last = layers.BatchNormalization(), layers.Dense(1, dtype="float32")

        @tf.function
        def train_step(self, x):
            with tf.GradientTape() as tape:
                loss = ops.mean(ops.square(self.last(self.norm(x, training=True))))
            self.optimizer.apply(
                tape.gradient(loss, self.trainable_weights), self.trainable_weights
            )
            return {"square": loss}

    model = Lazy()
    model.compile("sgd", jit_compile=True)
    report = kerasmp.diagnose(model, X + 1)
    assert (found(report), report.ok) == ([("loss_not_scaled", None)], False)
    assert_same([model.norm.moving_mean], [np.zeros(4)])
    losses = apply_cure(model, report, X).fit(X, epochs=5, verbose=0).history["square"]
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.backends("torch")
def test_an_optimizer_of_pytorchs_own_is_examined_and_takes_no_step():
    import torch

    class Native(own_steps.Diffusion):
        def step(self, x):
            self.network(ops.pad(x, ((0, 0), (0, 1)))).square().mean().backward()
            self.native.step()
            return {}

    model = Native()
    model.native = torch.optim.Adam(model.network.parameters())
    before = values(model.weights)
    assert kerasmp.diagnose(model, X).layers["network/first"].gradients.count == 16 * 8
    assert_same(model.weights, before)
    assert (model.native.state, model.weights[0].value.grad) == ({}, None)


class WhenCompiled(keras.Layer):
    """Stands for a compiler whose 16-bit result differs from that of the single ops."""

    def __init__(self, eager, compiled):
        super().__init__(name="odd")
        self.factors = eager, compiled

    def call(self, x):
        is_compiled = not kerasmp.backend.inspector.has_values(x)
        x = with_a_product(x)
        return x * self.factors[is_compiled] if self.compute_dtype == "float16" else x


@pytest.mark.backends("tensorflow", "jax")
def test_where_fit_would_compile_a_compiled_run_confirms_the_verdict():
    def report(*factors, jit_compile=True):
        model = chain(dense(1, "a"), WhenCompiled(*factors))
        model.compile("sgd", "mse", jit_compile=jit_compile)
        return kerasmp.diagnose(model, X, Y)

    assert found(report(1, 2)) == [("compiled_differs", "odd")]
    assert report(1, 2, jit_compile=False).ok
    assert "Compiled, as `fit` runs it, the model is close" in report(2, 1).notes[-1]


def test_tf32_is_off_in_the_float32_run_alone():
    def is_on():
        if BACKEND == "tensorflow":
            import tensorflow as tf

            return tf.config.experimental.tensor_float_32_execution_enabled()
        if BACKEND == "torch":
            import torch

            return torch.backends.cudnn.allow_tf32
        import jax

        return jax.config.jax_default_matmul_precision != "highest"

    seen = set()
    spy = layers.Lambda(
        lambda x: seen.add((spy.compute_dtype, is_on())) or with_a_product(x), lambda s: s
    )
    kerasmp.diagnose(compiled(chain(spy, dense(1, "a"))), X)
    assert {("float32", False), ("float16", True)} <= seen
    assert is_on()


class Noise(keras.Layer):
    """Dropout and noise whose float32 draws do not depend on the policy, for two real runs."""

    def __init__(self, rate):
        super().__init__()
        self.rate, self.seeds = rate, keras.random.SeedGenerator(7)

    def call(self, x, training=False):
        if not training:
            return x
        mask = keras.random.dropout(ops.ones(ops.shape(x)), self.rate, seed=self.seeds)
        noise = keras.random.normal(ops.shape(x), stddev=0.1, seed=self.seeds)
        return x * ops.cast(mask, x.dtype) + ops.cast(noise, x.dtype)


class Penalty(keras.Layer):
    def call(self, x):
        self.add_loss(1e-2 * ops.log(1 + ops.mean(ops.square(x))))
        return x


def drawn_model(seed):
    rng = np.random.default_rng(seed)
    keras.utils.set_random_seed(seed)
    stack = []
    for _ in range(2):
        size = rng.choice([1.0, 300.0, 2e4])
        stack += [layers.Dense(4, kernel_initializer=keras.initializers.RandomNormal(0, size))]
        stack += [[Noise(0.5), Average(1e-3), Penalty()][i] for i in rng.permutation(3)[:2]]
        stack += [
            layers.BatchNormalization() if rng.random() < 0.5 else layers.LayerNormalization()
        ]
    model = chain(*stack, layers.Dense(4, "tanh"))
    model.compile(kerasmp.wrap(keras.optimizers.SGD(0.01), loss_scale=16.0), "mse")
    model.jit_compile = False
    return model


# PyTorch runs the most, since it has nothing to compile.
@pytest.mark.parametrize("seed", range(3 if BACKEND != "torch" else 12))
@pytest.mark.slow_on("tensorflow", "jax")
def test_after_the_verdict_ten_real_steps_are_close_to_float32s(seed):
    model, twin = drawn_model(seed), drawn_model(seed)
    report = kerasmp.diagnose(model, X, Y)
    tolerance = 0.15 if "bfloat16" in report.cure else 0.03
    apply_cure(model, report)
    model.jit_compile = twin.jit_compile = BACKEND == "jax"
    assert_close([steps(model, 10, X, Y)], [steps(twin, 10, X, Y)], tolerance)
    for pair in zip(model.layers, twin.layers, strict=True):
        state, expected = (np.ravel(values(layer.non_trainable_weights)) for layer in pair)
        assert np.linalg.norm(state - expected) <= 2 * tolerance * np.linalg.norm(expected)
