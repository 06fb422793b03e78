"""Private names of Keras whose meaning no test of behaviour would pin down on its own."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from kerasmp._internal import keras_private
from kerasmp.conversion.batches import Batch
from tests.conversion import zoo
from tests.helpers import fit, mlp, regression

Adam = keras.optimizers.Adam


def test_patching_is_undone():
    adam = Adam(clipnorm=1.0)
    with keras_private.patched(adam, clipnorm=None, apply=print):
        assert (adam.clipnorm, adam.apply) == (None, print)
        assert keras_private.overrides(adam, "apply") and keras_private.has_replaced_methods(adam)
        assert keras_private.has_own_clipping(adam)
    assert adam.clipnorm == 1
    assert not (keras_private.has_replaced_methods(adam) or keras_private.has_own_clipping(adam))


def test_an_optimizers_state():
    a, b, c = (keras.Variable([0.0] * n) for n in (1, 2, 3))
    schedule = keras.optimizers.schedules.PolynomialDecay(8.0, 8, 0.0)
    adam = Adam(
        schedule, amsgrad=True, weight_decay=0.1, use_ema=True, gradient_accumulation_steps=2
    )
    adam.exclude_from_weight_decay([c])
    keras_private.inherit_decay_exclusion(adam, c, b)
    adam.build([a, b])
    assert [keras_private.decays(adam, v) for v in keras_private.built_on(adam)] == [True, False]
    assert keras_private.slot_index(adam, b) == 1
    slots = [
        keras_private.averages(adam)[1],
        keras_private.accumulators(adam)[1],
        *keras_private.slots_of(adam, b),
    ]
    kinds = "average", "accumulator", "momentum", "velocity", "velocity_hat"
    assert all(s.shape == (2,) and s.name.endswith(k) for s, k in zip(slots, kinds, strict=True))

    keras_private.micro_batches(adam).assign(5)
    assert (int(adam.iterations), keras_private.schedule_of(adam)) == (2, schedule)
    with keras_private.without_accumulation(adam):
        keras_private.micro_batches(adam).assign(1)
        assert (int(adam.iterations), float(adam.learning_rate)) == (1, 3)
    with pytest.warns(UserWarning, match="do not exist"):
        assert keras_private.drop_missing_gradients(adam, [None, 1], [a, b])[0] == [1]


def test_saving(tmp_path):
    model, names = mlp(keras.optimizers.LossScaleOptimizer(Adam(name="mine"))), []
    model.save_weights(tmp_path / "m.weights.h5")
    load = lambda store: names.append(keras_private.saved_name(store, "inner_optimizer"))  # noqa: E731
    with keras_private.patched(model.optimizer, load_own_variables=load):
        model.load_weights(tmp_path / "m.weights.h5")
    assert names == ["mine"]


def test_a_models_structure():
    model, _ = zoo.nested_and_shared()
    inner, block = (
        layer for layer in keras_private.sublayers(model) if keras_private.sublayers(layer)
    )
    assert [keras_private.is_graph(x) for x in (model, inner, block)] == [True, True, False]
    assert [keras_private.is_saved_by_config(x) for x in (model, inner, block)] == [
        True,
        True,
        False,
    ]
    assert [keras_private.casts_inputs(x) for x in (model, inner, block)] == [False, False, True]
    assert len(keras_private.sublayers(inner)) == 3
    assert "Square" in [type(node).__name__ for node in keras_private.operation_nodes(model)]
    assert set(keras_private.symbolic_inputs(model)) == {"a", "b"}
    holders = {
        k for k, v in keras_private.own_attributes(block).items() if v in (block.norm, block.parts)
    }
    assert holders == {"norm", "parts"}
    assert keras_private.build_shapes(block) == {"shape": (None, 8)}
    assert keras_private.default_name(layers.LayerNormalization) == "layer_normalization"


def test_a_layers_state():
    norm = layers.BatchNormalization(activity_regularizer="l2")
    norm(ops.ones((2, 2)))
    norm.gamma.trainable = False
    assert [v.name for v in keras_private.own_statistics(norm)] == [
        "moving_mean",
        "moving_variance",
    ]
    assert list(map(keras_private.is_autocast, keras_private.own_weights(norm))) == [False] * 4
    with keras_private.keeping_losses(norm):
        assert norm.losses == []
    assert len(norm.losses) == 1
    keras_private.set_policy(norm, keras.DTypePolicy("mixed_float16"))
    assert keras.backend.standardize_dtype(norm(ops.ones((2, 2))).dtype) == "float16"

    model = keras.Sequential([layers.Normalization(dtype="mixed_float16")])
    model(ops.ones((1, 2)))
    keras_private.set_symbolic_dtype(model.inputs[0], "float32")
    keras_private.set_policy(model.layers[0], keras.DTypePolicy("float32"))
    keras_private.recompute_normalization(model.layers[0])
    assert float(model(ops.full((1, 2), 2049.0))[0, 0]) == 2049


@pytest.mark.backends("tensorflow")
def test_cross_entropy_reads_the_logits_that_are_attached():
    x = ops.array([[1.0, 2.0]])
    assert keras_private.logits_of(keras_private.stand_in(x + 0, keras.activations.softmax(x))) is x
    keras_private.attach_logits(even := ops.array([[0.5, 0.5]]), ops.array([[10.0, -10.0]]))
    assert float(ops.sparse_categorical_crossentropy(np.array([1]), even)[0]) == 20


def test_the_running_fit_is_known_only_inside_it():
    model, seen = mlp("sgd"), []
    look = lambda *_: seen.append(keras_private.running_fit().f_locals["self"])  # noqa: E731
    fit(model, *regression(8), keras.callbacks.LambdaCallback(on_epoch_end=look))
    assert (seen, keras_private.running_fit()) == ([model], None)


def test_compiled_state():
    model = mlp("sgd", loss_weights=3.0)
    ones = ops.ones((1, 1))
    for loss, expected in [(None, 12), ("mae", 2)]:
        with keras_private.patched(model, **keras_private.compiled_afresh(model, loss)):
            found = keras_private.compute_loss(model, Batch((ones, ones)), 3 * ones, False)
        assert (float(found), model._compile_loss.built) == (expected, False)
    keras_private.replace_optimizer(model, "optimizer", Adam())
    assert model.get_compile_config()["optimizer"]["class_name"] == "Adam"
