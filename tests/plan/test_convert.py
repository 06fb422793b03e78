import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasmp
from kerasmp._keras.layer_tree import layer_paths
from kerasmp._keras.layers import is_saved_by_config
from tests.helpers import (
    BACKEND,
    assert_close,
    assert_same,
    fit,
    mlp,
    numpy,
    regression,
    strict_add,
    values,
    with_a_product,
)
from tests.plan import zoo


def dtypes(model):
    return {path: layer.compute_dtype for path, layer in layer_paths(model).items()}


def wide(model):
    return {path for path, dtype in dtypes(model).items() if dtype == "float32"}


@pytest.mark.parametrize("make", zoo.ALL)
@pytest.mark.slow_on("jax", "tensorflow")
def test_any_model_converts_trains_reloads_and_converts_back(make, tmp_path):
    model, x = make()
    model.compile("sgd", "mse")
    weights, expected = values(model.weights), model.predict(x, verbose=0)
    assert kerasmp.convert(model, "mixed_float16") is model
    found, converted = model.predict(x, verbose=0), dtypes(model)
    assert_same(model.weights, weights)
    assert found.dtype == np.float32
    assert 0 < np.abs(found - expected).max() < 0.01

    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert isinstance(loaded.optimizer, kerasmp.LossScaleOptimizer)
    assert_close([loaded.predict(x, verbose=0)], [found], 2e-3)
    if make in (zoo.subclassed, zoo.nested_and_shared):  # Their blocks are rebuilt from code.
        kerasmp.convert(loaded, "mixed_float16")
    # Keras saves no policy for a Sequential or Functional model itself.
    plain = [path for path, layer in layer_paths(model).items() if is_saved_by_config(layer)]
    assert dtypes(loaded) | {path: converted[path] for path in plain} == converted

    assert_same([kerasmp.convert(model, "float32").predict(x, verbose=0)], [expected])
    kerasmp.convert(model, "mixed_bfloat16")
    assert np.isfinite(fit(model, x, expected + 0.1)["loss"]).all()
    assert int(model.optimizer.iterations) > 0


@pytest.mark.slow_on("tensorflow", "jax")
def test_an_application_converts_with_its_preprocessing_left_alone():
    model = keras.applications.MobileNetV3Small((32, 32, 3), weights=None, classes=5)
    kerasmp.convert(model, "mixed_float16")
    kinds = {type(layer_paths(model)[path]).__name__ for path in wide(model)}
    # Each `Multiply` is given a sigmoid that the graph computes with `keras.ops`.
    assert kinds == {"Rescaling", "Activation", "Multiply"}
    assert model.outputs[0].dtype == "float32"


def test_a_model_whose_image_size_is_open_needs_no_batch():
    stack = [layers.Conv2D(2, 7, strides=8), layers.Conv2D(2, 7, name="out")]
    model = keras.Sequential([keras.Input((None, None, 1)), *stack])
    assert wide(kerasmp.convert(model, "mixed_float16")) == {"out"}


# The user's own classes, and the norms that read their float32 sums.
WITHOUT_GAIN = {"(model)", "blocks/0", "blocks/1", "blocks/1/norm"}


def test_the_real_last_layer_of_a_subclassed_model_stays_float32():
    assert wide(kerasmp.convert(zoo.subclassed()[0], "mixed_float16")) == WITHOUT_GAIN | {"head"}


def test_a_softmax_stays_float32_through_the_layers_after_it():
    stack = [layers.Dense(4, name="a"), layers.Dense(4, "softmax", name="b")]
    stack += [layers.Dropout(0.1, name="c"), layers.Reshape((2, 2), name="d")]
    model = keras.Sequential([keras.Input((4,)), *stack])
    assert wide(kerasmp.convert(model, "mixed_float16")) == {"b", "c", "d"}


def test_convert_gives_a_float16_softmax_its_true_loss():
    kerasmp.set_global_policy("mixed_float16")
    model, x, y = zoo.confidently_wrong()
    model.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy")
    kerasmp.convert(model, "mixed_float16")
    expected = 20 if BACKEND == "tensorflow" else -np.log(1e-7)  # The others clip, in any dtype.
    assert model.evaluate(x, y, verbose=0) == pytest.approx(expected)
    assert model.outputs[0].dtype == "float32"


@pytest.mark.parametrize("built_under", ["float32", "mixed_float16"])
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_a_float_id_reaches_its_own_row(policy, built_under):
    kerasmp.set_global_policy(built_under)
    model, x = zoo.float_ids()
    assert numpy(kerasmp.convert(model, policy)(x))[0, 0] == 2909 % 16


def test_a_model_built_in_16_bits_converts_to_true_float32():
    x = 1e3 + zoo.normal(8, 3)

    def make():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([layers.Normalization(mean=1000.3, variance=0.7), layers.Dense(2)])
        model(x)
        return model

    expected = make()(x)
    with kerasmp.Policy().scope():
        model = make()
    assert_same([kerasmp.convert(model, "float32")(x)], [expected])


def test_paths_come_from_the_structure_and_not_from_numbered_names():
    first, second = (list(layer_paths(zoo.subclassed()[0])) for _ in range(2))
    assert first == second
    assert first[:5] == ["(model)", "head", "stem", "stem/dense", "stem/named"]
    assert "blocks/1/parts/0" in first


@pytest.mark.parametrize(
    ("entry", "kept"),
    [
        # The norm after it then reads float32 too.
        ("named", {"stem/named", "blocks/0/norm"}),
        ("blocks/0/norm", {"blocks/0/norm"}),
        ("blocks/*/parts/0", {"blocks/0/parts/0", "blocks/1/parts/0"}),
        (layers.Dropout, {"blocks/0/drop", "blocks/1/drop"}),
        ("stem/dense", {"stem/dense"}),
    ],
)
def test_keep_float32_takes_names_paths_patterns_and_classes(entry, kept):
    model, x = zoo.subclassed()
    kerasmp.convert(model, "mixed_float16", keep_float32=[entry], x=x)
    assert wide(model) == kept | WITHOUT_GAIN | {"head"}
    assert np.isfinite(numpy(model(x, training=True))).all()


class Caching(keras.Layer):
    def build(self, shape):
        self.offset = ops.ones(shape[-1], self.compute_dtype)

    def call(self, x):
        return strict_add(with_a_product(x), self.offset)


def test_layers_that_cannot_run_in_16_bits_stay_float32():
    penalised = layers.Dense(4, activity_regularizer="l2", name="penalised")
    stack = [layers.Dense(4), Caching(name="caching"), penalised, layers.Dense(1, name="out")]
    model = keras.Sequential([keras.Input((4,)), *stack])
    model.compile("sgd", "mse")
    assert wide(kerasmp.convert(model, "mixed_float16")) == {"caching", "out"}
    assert np.isfinite(fit(model, *regression())["loss"]).all()


class Fussy(keras.Layer):
    def call(self, x):
        if self.compute_dtype != "float32":
            raise KeyboardInterrupt
        return with_a_product(x)


def test_a_conversion_that_fails_leaves_the_model_as_it_was():
    first = layers.Dense(4, dtype="mixed_bfloat16")
    model = keras.Sequential([keras.Input((4,)), first, Fussy(), layers.Dense(1, name="out")])
    model.compile("sgd", "mse")
    before, optimizer = dtypes(model), model.optimizer
    with pytest.raises(KeyboardInterrupt):
        kerasmp.convert(model, "mixed_float16")
    with pytest.raises(ValueError, match='Did you mean "out"'):
        kerasmp.convert(model, "mixed_float16", keep_float32=["outt"])
    with pytest.raises(ValueError, match="`cast_frozen` must be"):
        kerasmp.convert(model, "mixed_float16", cast_frozen="yes")
    assert (dtypes(model), model.optimizer) == (before, optimizer)
    assert not any("call" in vars(layer) for layer in model.layers)


def test_converting_to_float32_on_purpose_gets_no_advice_to_go_back():
    kerasmp.set_global_policy("mixed_float16")
    model = kerasmp.convert(mlp(kerasmp.wrap("sgd")), "float32")
    found = kerasmp.summary(model)
    assert (found.policy, found.advice, "MISSED" in str(found)) == ("float32", [], False)
    fit(model, *regression(), kerasmp.LossScaleLogger())  # A warning would be an error.


def test_fit_computes_under_the_new_policy_even_if_the_old_function_is_still_held():
    model = mlp(kerasmp.wrap(keras.optimizers.SGD(0.0), loss_scale=1))
    before, held = fit(model, *regression()), model.train_function
    after = fit(kerasmp.convert(model, "mixed_bfloat16"), *regression())
    assert after != before
    assert held is not model.train_function


def test_float8_layers_are_refused():
    model = mlp()
    model.layers[0].quantize("float8")
    with pytest.raises(ValueError, match=r"only int8 and int4.*hidden"):
        kerasmp.convert(model, "mixed_float16")


def test_a_subclassed_model_that_cannot_take_zeros_asks_for_x():
    class Lookup(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        def call(self, ids):
            return self.dense(ops.take(ops.eye(4), ops.bitwise_and(ids, 3), axis=0))

    model, ids = Lookup(), np.array([1, 2, 3])
    with pytest.raises(ValueError, match="not built"):
        kerasmp.convert(model, "mixed_float16")
    model(ids)
    with pytest.raises(ValueError, match="x=batch"):
        kerasmp.convert(model, "mixed_float16")
    assert wide(kerasmp.convert(model, "mixed_float16", x=ids)) == {"(model)", "dense"}


def test_layers_that_are_built_by_the_conversion_start_as_new():
    class Late(keras.Model):
        def __init__(self):
            super().__init__()
            self.norm, self.head = layers.BatchNormalization(), layers.Dense(1)

        def build(self, shape):
            """It leaves its children to their first call."""

        def call(self, x):
            return self.head(self.norm(x + 1))

    model = Late()
    model.build((None, 2))
    kerasmp.convert(model, "mixed_float16")
    assert_same(model.norm.non_trainable_weights, [[0, 0], [1, 1]])


def test_the_compiled_optimizer_keeps_its_slots_and_gets_the_scaler_that_the_policy_needs():
    model = mlp("adam")
    fit(model, *regression())
    adam, policy = model.optimizer, kerasmp.Policy("mixed_float16")
    kerasmp.convert(model, "mixed_bfloat16")
    assert float(model.optimizer.scaler.scale) == 1
    kerasmp.convert(model, policy)
    assert (model.optimizer.inner_optimizer, model.optimizer.scaler) == (adam, policy.scaler)
    assert int(model.optimizer.iterations) == 8
    assert keras.config.dtype_policy().name == "float32"


def test_summary_marks_what_missed_the_policy_and_keeps_names_as_text():
    early = layers.Dense(4, name="<b>&early")
    kerasmp.set_global_policy("mixed_float16")
    penalised = layers.Dense(4, activity_regularizer="l2", name="penalised")
    stack = [early, penalised, layers.Dense(1, name="out", dtype="float32")]
    summary = kerasmp.summary(keras.Sequential([keras.Input((4,)), *stack]))
    assert [line.split() for line in str(summary).splitlines()[3:6]] == [
        ["<b>&early", "Dense", "float32", "float32", "80", "MISSED", "THE", "POLICY"],
        ["penalised", "Dense", "float16", "float32", "80"],
        ["out", "Dense", "float32", "float32", "20", "output"],
    ]
    assert "Float32Regularizer" in str(summary)
    assert "&lt;b&gt;&amp;early" in summary._repr_html_()


def test_summary_warns_of_a_policy_set_after_building():
    model = mlp()
    kerasmp.set_global_policy("mixed_float16")
    with pytest.warns(UserWarning, match="kerasmp.convert"):
        assert str(kerasmp.summary(model)).count("MISSED") == 3
    kerasmp.convert(model, "mixed_float16", keep_float32=["tanh"])
    assert [line.note for line in kerasmp.summary(model).lines] == ["", "", "kept", "output"]
