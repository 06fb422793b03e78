"""Private names of Keras whose meaning no test of behaviour would pin down on its own."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from kerasmp._keras.interception import patched
from kerasmp._keras.layers import (
    attach_logits,
    build_shapes,
    casts_inputs,
    default_name,
    is_autocast,
    is_graph,
    is_saved_by_config,
    keeping_losses,
    logits_of,
    operation_nodes,
    own_attributes,
    own_statistics,
    own_weights,
    recompute_normalization,
    set_policy,
    set_symbolic_dtype,
    sublayers,
    symbolic_inputs,
    with_attachments,
)
from kerasmp._keras.optimizers import (
    accumulator_slots,
    average_slots,
    built_on,
    drop_missing_gradients,
    has_own_clipping,
    has_replaced_methods,
    inherit_decay_exclusion,
    is_decayed,
    micro_batches,
    overrides,
    schedule_of,
    slot_index,
    slots_of,
    without_accumulation,
)
from kerasmp._keras.saving import saved_name
from kerasmp._keras.trainer import compiled_afresh, compiled_loss, replace_optimizer
from kerasmp.sandbox.batches import Batch
from tests.helpers import mlp
from tests.plan import zoo

Adam = keras.optimizers.Adam


def test_patching_is_undone():
    adam = Adam(clipnorm=1.0)
    with patched(adam, clipnorm=None, apply=print):
        assert (adam.clipnorm, adam.apply) == (None, print)
        assert overrides(adam, "apply") and has_replaced_methods(adam)
        assert has_own_clipping(adam)
    assert adam.clipnorm == 1
    assert not (has_replaced_methods(adam) or has_own_clipping(adam))


def test_an_optimizers_state():
    a, b, c = (keras.Variable([0.0] * n) for n in (1, 2, 3))
    schedule = keras.optimizers.schedules.PolynomialDecay(8.0, 8, 0.0)
    adam = Adam(
        schedule, amsgrad=True, weight_decay=0.1, use_ema=True, gradient_accumulation_steps=2
    )
    adam.exclude_from_weight_decay([c])
    inherit_decay_exclusion(adam, c, b)
    adam.build([a, b])
    assert [is_decayed(adam, v) for v in built_on(adam)] == [True, False]
    assert slot_index(adam, b) == 1
    slots = [
        average_slots(adam)[1],
        accumulator_slots(adam)[1],
        *slots_of(adam, b),
    ]
    kinds = "average", "accumulator", "momentum", "velocity", "velocity_hat"
    assert all(s.shape == (2,) and s.name.endswith(k) for s, k in zip(slots, kinds, strict=True))

    micro_batches(adam).assign(5)
    assert (int(adam.iterations), schedule_of(adam)) == (2, schedule)
    with without_accumulation(adam):
        micro_batches(adam).assign(1)
        assert (int(adam.iterations), float(adam.learning_rate)) == (1, 3)
    with pytest.warns(UserWarning, match="do not exist"):
        assert drop_missing_gradients(adam, [None, 1], [a, b])[0] == [1]


def test_saving(tmp_path):
    model, names = mlp(keras.optimizers.LossScaleOptimizer(Adam(name="mine"))), []
    model.save_weights(tmp_path / "m.weights.h5")
    load = lambda store: names.append(saved_name(store, "inner_optimizer"))  # noqa: E731
    with patched(model.optimizer, load_own_variables=load):
        model.load_weights(tmp_path / "m.weights.h5")
    assert names == ["mine"]


def test_a_models_structure():
    model, _ = zoo.nested_and_shared()
    inner, block = (layer for layer in sublayers(model) if sublayers(layer))
    assert [is_graph(x) for x in (model, inner, block)] == [True, True, False]
    assert [is_saved_by_config(x) for x in (model, inner, block)] == [
        True,
        True,
        False,
    ]
    assert [casts_inputs(x) for x in (model, inner, block)] == [False, False, True]
    assert len(sublayers(inner)) == 3
    assert "Square" in [type(node).__name__ for node in operation_nodes(model)]
    assert set(symbolic_inputs(model)) == {"a", "b"}
    holders = {k for k, v in own_attributes(block).items() if v in (block.norm, block.parts)}
    assert holders == {"norm", "parts"}
    assert build_shapes(block) == {"shape": (None, 8)}
    assert default_name(layers.LayerNormalization) == "layer_normalization"


def test_a_layers_state():
    norm = layers.BatchNormalization(activity_regularizer="l2")
    norm(ops.ones((2, 2)))
    norm.gamma.trainable = False
    assert [v.name for v in own_statistics(norm)] == [
        "moving_mean",
        "moving_variance",
    ]
    assert list(map(is_autocast, own_weights(norm))) == [False] * 4
    with keeping_losses(norm):
        assert norm.losses == []
    assert len(norm.losses) == 1
    set_policy(norm, keras.DTypePolicy("mixed_float16"))
    assert keras.backend.standardize_dtype(norm(ops.ones((2, 2))).dtype) == "float16"

    model = keras.Sequential([layers.Normalization(dtype="mixed_float16")])
    model(ops.ones((1, 2)))
    set_symbolic_dtype(model.inputs[0], "float32")
    set_policy(model.layers[0], keras.DTypePolicy("float32"))
    recompute_normalization(model.layers[0])
    assert float(model(ops.full((1, 2), 2049.0))[0, 0]) == 2049


@pytest.mark.backends("tensorflow")
def test_cross_entropy_reads_the_logits_that_are_attached():
    x = ops.array([[1.0, 2.0]])
    assert logits_of(with_attachments(x + 0, keras.activations.softmax(x))) is x
    attach_logits(even := ops.array([[0.5, 0.5]]), ops.array([[10.0, -10.0]]))
    assert float(ops.sparse_categorical_crossentropy(np.array([1]), even)[0]) == 20


def test_compiled_state():
    model = mlp("sgd", loss_weights=3.0)
    ones = ops.ones((1, 1))
    for loss, expected in [(None, 12), ("mae", 2)]:
        with patched(model, **compiled_afresh(model, loss)):
            found = compiled_loss(model, Batch((ones, ones)), 3 * ones, False)
        assert (float(found), model._compile_loss.built) == (expected, False)
    replace_optimizer(model, "optimizer", Adam())
    assert model.get_compile_config()["optimizer"]["class_name"] == "Adam"
