import json

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasmp
from kerasmp._keras.layer_tree import layer_paths
from tests.analysis.faulty import RootMeanSquare, X, chain, dense, found
from tests.helpers import BACKEND, assert_same, fit, mlp, numpy, values, with_a_product
from tests.plan import zoo


def assert_cured(model, x, report):
    expected = numpy(kerasmp.convert(model, "float32")(x))
    kerasmp.convert(model, report.policy, keep_float32=report.keep_float32)
    assert np.linalg.norm(numpy(model(x)) - expected) <= 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("make", zoo.ALL)
@pytest.mark.slow_on("jax")
def test_a_healthy_model_is_ok(make, policy):
    model, x = make()
    report = kerasmp.diagnose(model, x, zoo.normal(16, 3), loss="mse", policy=policy)
    assert (report.ok, report.findings, report.keep_float32) == (True, [], [])
    assert report.first_nonfinite is None
    assert report.loss_scale == 1 if policy == "mixed_bfloat16" else report.loss_scale >= 256


def random_model(rng):
    inputs = x = keras.Input((4,))
    x = layers.Dense(8)(x)
    for _ in range(rng.integers(2, 5)):
        activation = rng.choice(["relu", "linear", "elu"])
        x = [
            lambda x: layers.Activation("tanh")(layers.Dense(8)(x)),
            lambda x, a=activation: x + layers.Dense(8, a)(x),
            lambda x, a=activation: keras.Sequential([layers.Dense(8, a), layers.Dropout(0.1)])(x),
            lambda x: layers.LayerNormalization()(layers.Dense(8)(x)),
            lambda x: zoo.Block()(x),
        ][rng.integers(5)](x)
    return keras.Model(inputs, layers.Dense(2, name="head")(x))


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.slow_on("jax", "tensorflow")
def test_a_planted_overflow_is_named_and_cured(seed):
    rng = np.random.default_rng(seed)
    keras.utils.set_random_seed(seed)
    model = random_model(rng)
    candidates = [
        (path, layer)
        for path, layer in layer_paths(model).items()
        if isinstance(layer, layers.Dense) and path != "head"
    ]
    path, layer = candidates[rng.integers(len(candidates))]
    # The weights fit float16, and their result does not.
    layer.kernel.assign(np.sign(layer.kernel.numpy()) * 6e4)
    report = kerasmp.diagnose(model, X * 2)
    assert (report.ok, report.first_nonfinite, report.findings[0].layer) == (False, path, path)
    assert report.findings[0].op == "MatMul"
    assert report.layers[path].activations.overflow > 0
    assert_cured(model, X * 2, report)
    assert kerasmp.diagnose(model, X * 2).ok


class Masked(keras.Layer):
    def call(self, x):
        return ops.softmax(with_a_product(x) + (1 - ops.cast(ops.arange(4) < 3, x.dtype)) * -1e9)


def test_each_fault_that_another_hides_is_found_in_order():
    model = chain(
        dense(1, "fine"),
        Masked(name="mask"),
        dense(2000, "wide"),
        RootMeanSquare(name="norm"),
        dense(5e4, "loud"),
        layers.Dropout(0.1, name="carrier"),
        layers.LayerNormalization(name="calm"),
        dense(1, "also_fine"),
    )
    report = kerasmp.diagnose(model, X)
    # PyTorch multiplies by a Python number without rounding it first, so the mask does no harm.
    start = int(BACKEND == "torch")
    assert [(f.kind, f.layer, f.op) for f in report.findings] == [
        ("constant_out_of_range", "mask", "Mul"),
        ("activation_overflow", "norm", "Square"),
        ("activation_overflow", "loud", "MatMul"),
    ][start:]
    assert "finite, but wrong" in report.findings[-2].message
    assert report.first_nonfinite == ["mask", None][start]
    assert report.keep_float32 == ["mask", "norm", "loud", "carrier", "calm"][start:]
    assert_cured(model, X, report)


def op_node_model():
    inputs = keras.Input((4,))
    large = dense(2e4, "before")(inputs)
    return keras.Model(inputs, layers.Dense(2)(ops.add(large, large)))


@pytest.mark.parametrize(
    ("make", "x", "expected"),
    [
        (lambda: chain(dense(1e5, "w"), dense(1, "b")), X / 1e3, ("weight_out_of_range", "w")),
        (
            lambda: chain(dense(1e-3, "a"), dense(1, "b")),
            X * 1e5,
            ("input_out_of_range", "a"),
        ),
        (
            lambda: chain(dense(1, "a"), RootMeanSquare(1e-12, name="n")),
            X * (np.arange(16) > 0)[:, None],
            ("constant_out_of_range", "n"),
        ),
        (op_node_model, X, ("activation_overflow", "add")),
        (
            lambda: chain(
                dense(1, "up", bias_initializer=keras.initializers.Constant(3000.0)),
                layers.LayerNormalization(name="n"),
                dense(1, "b"),
            ),
            X,
            ("precision_loss", "n"),
        ),
    ],
)
@pytest.mark.slow_on("jax")
def test_causes_are_told_apart_and_cured(make, x, expected):
    model = make()
    report = kerasmp.diagnose(model, x)
    assert (report.ok, found(report)[0]) == (False, expected)
    assert "b" not in report.keep_float32
    assert_cured(model, x.astype("float32"), report)


def test_bad_data_is_blamed_on_no_layer_and_does_not_hide_the_next_fault():
    x = X * 10
    x[5, 1] = np.nan
    report = kerasmp.diagnose(chain(dense(5e4, "loud"), dense(1e-4, "a"), dense(1, "b")), x)
    assert found(report) == [("bad_input", None), ("activation_overflow", "loud")]
    assert "sample 5" in report.findings[0].message
    assert found(kerasmp.diagnose(mlp(), X * np.nan)) == [("bad_input", None)]


def test_a_nan_that_float32_has_too_gets_no_cure():
    report = kerasmp.diagnose(chain(dense(1e5, "a"), layers.Lambda(ops.log, name="log")), X)
    assert [(f.kind, f.layer, f.op) for f in report.findings] == [("float32_nan", "log", "Log")]
    assert (report.first_nonfinite, report.keep_float32) == ("log", [])


def test_a_logarithm_of_zero_is_no_mask():
    model = keras.Sequential([keras.Input((4,)), dense(0, "a"), layers.Lambda(ops.log, name="log")])
    assert found(kerasmp.diagnose(model, X)) == [("float32_nan", "log")]


def test_an_infinite_derivative_is_traced_to_its_layer():
    model = chain(dense(0, "a"), layers.Lambda(ops.sqrt, name="root"))
    report = kerasmp.diagnose(model, X, X[:, :2], loss="mse")
    assert (found(report), report.first_nonfinite) == ([("float32_nan", "root")], None)


def test_gradients_that_need_a_large_scale_or_a_small_one():
    model, y = chain(dense(1, "a")), X[:, :2]
    tiny = kerasmp.diagnose(model, X, y, loss=lambda y, p: 1e-8 * ops.mean(ops.square(y - p)))
    assert (found(tiny), tiny.ok, tiny.loss_scale) == ([("gradient_underflow", "a")], True, 2**24)
    assert tiny.layers["a"].gradients.underflow == 1
    huge = kerasmp.diagnose(model, X, y * 1e7, loss="mse")
    assert (found(huge), huge.ok) == ([("gradient_overflow", "a")], False)
    assert huge.loss_scale * huge.layers["a"].gradients.peak < 65504


@pytest.mark.parametrize(("size", "matters"), [(1e4, True), (1e-5, False)])
def test_a_gradient_that_no_scale_saves_is_cured_if_adam_would_follow_it(size, matters):
    shrink = layers.Lambda(lambda x: x * 1e-4 * 1e-4, name="shrink")
    model = chain(dense(1, "a"), shrink, dense(1e-4, "b", bias_initializer="ones"))
    report = kerasmp.diagnose(model, X * size, X[:, :2] * 1e3, loss="mse")
    lost = [f.layer for f in report.findings if f.blocking and f.kind.startswith("gradient")]
    assert (lost, "a" in report.keep_float32) == (["a"] * matters, matters)


def test_a_loss_in_16_bits_is_found():
    loss = keras.losses.MeanSquaredError(dtype="float16")
    report = kerasmp.diagnose(mlp(), X, X[:, :1] * 1000, loss=loss)
    assert (found(report), report.ok) == ([("loss_in_16_bits", "(loss)")], False)
    kerasmp.set_global_policy("mixed_float16")
    model, x, y = zoo.confidently_wrong()
    report = kerasmp.diagnose(model, x, y, loss="sparse_categorical_crossentropy")
    # Only on TensorFlow does float32 read the logits. Elsewhere it clips the probability too.
    assert (found(report), report.ok) == ([("loss_in_16_bits", "head")], BACKEND != "tensorflow")


@pytest.mark.parametrize("built_under", ["float32", "mixed_float16"])
def test_rounded_ids_and_plain_regularizers_are_reported(built_under):
    kerasmp.set_global_policy(built_under)
    report = kerasmp.diagnose(*zoo.float_ids())
    assert (found(report), report.ok) == ([("ids_rounded", "flat")], built_under == "float32")
    assert "2909 into 2908" in report.findings[0].message
    model = chain(dense(1, "a", activity_regularizer="l2"))
    report = kerasmp.diagnose(model, X, X[:, :2], loss="mse")
    assert (found(report), report.ok) == ([("regularizer", "a")], built_under == "float32")
    assert "Float32Regularizer" in str(report)


def test_it_says_when_only_bfloat16_helps():
    model = chain(dense(1e5, "a"), dense(1, "b"))
    assert found(kerasmp.diagnose(model, X))[-1] == ("needs_bfloat16", None)
    assert kerasmp.diagnose(model, X, policy="mixed_bfloat16").ok


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_goes_to_stderr_on_a_terminal(is_terminal, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    kerasmp.diagnose(mlp(), X, max_batches=1, batch_size=8)
    printed = capsys.readouterr()
    assert ("diagnose: batch 1" in printed.err, printed.out) == (is_terminal, "")


def test_the_statistics_are_those_of_numpy():
    x = np.float32([[0, 1e-9, -3, 1e5], [1, 1.5, 0.25, 2e-8]])
    statistics = kerasmp.diagnose(chain(dense(1, "a")), x).layers["a"].activations
    assert (statistics.min, statistics.max) == (-3, 1e5)
    assert statistics.histogram == {-30: 1, -26: 1, -2: 1, 0: 2, 1: 1, 16: 1}
    assert (statistics.overflow, statistics.underflow) == (1 / 8, 2 / 7)


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.slow_on("tensorflow")
def test_the_model_is_left_as_it_was(raises):
    def make():
        keras.utils.set_random_seed(0)
        model, _ = zoo.sequential()
        model.layers[0].dtype_policy = "mixed_bfloat16"
        model.compile("adam", "mse", metrics=["mae"])
        fit(model, X, X[:, :3])
        return model

    def loss(y, predicted):
        calls.append(1)
        return ops.mean(ops.square(y - predicted)) / (1 // (len(calls) < 3 or not raises))

    expected, calls = fit(make(), X, X[:, :3]), []
    model = make()
    function, state = model.train_function, [*model.variables, *model.metrics_variables]
    before = values(state)
    try:
        kerasmp.diagnose(model, X * 1e5, X[:, :3], loss=loss)
    except ZeroDivisionError:
        assert raises
    else:
        assert not raises
    assert_same(state, before)
    assert model.train_function is function
    assert model.get_config()["layers"][1]["config"]["dtype"]["config"]["name"] == "mixed_bfloat16"
    assert not any("call" in vars(layer) for layer in layer_paths(model).values())
    model.train_function = None
    assert fit(model, X, X[:, :3]) == expected


def test_the_report_has_a_form_for_every_reader():
    name = "<img src=x>&$^$\x1b"
    model = chain(dense(5e4, name), dense(1e-4, "a"), dense(1, "b"))
    report = kerasmp.diagnose(model, X, X[:, :2], loss="mse")
    plain = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (plain["ok"], plain["first_nonfinite"]) == (False, name)
    assert "activation_overflow in <img src=x>&$^$\\x1b (MatMul)" in str(report)
    assert "<img" not in report._repr_html_()
    figure = report.plot()
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert [axes.images[0].get_array().shape[0] for axes in figure.axes] == [5, 5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kerasmp.diagnose("model.keras", X), "load_model"),
        (lambda: kerasmp.diagnose(mlp(), X[:, :3]), r"shape \(None, 4\)"),
        (lambda: kerasmp.diagnose(mlp(), X[:0]), "empty"),
        (lambda: kerasmp.diagnose(mlp(), "data.npz"), "an array of samples"),
        (lambda: kerasmp.diagnose(mlp(), X, X[:3]), "same number of samples"),
        (lambda: kerasmp.diagnose(mlp(), X, loss="mse"), "needs targets"),
        (lambda: kerasmp.diagnose(mlp(), iter([X]), X), "must be None"),
        (lambda: kerasmp.diagnose(zoo.nested_and_shared()[0], {"a": X}), r"lacks the inputs \['b'"),
    ],
)
def test_bad_arguments_get_the_remedy(call, message):
    with pytest.raises(ValueError, match=message):
        call()
