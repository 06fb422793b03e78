"""Each private name that kerasmp leans on. A new Keras or TensorFlow should fail here first."""

import inspect
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from kerasmp._internal import keras_private
from tests.helpers import fit, mlp, regression
from tests.conversion import zoo

Adam = keras.optimizers.Adam


def test_every_function_is_used_in_this_file():
    used = set(re.findall(r"_keras\.(\w+)", Path(__file__).read_text()))
    functions = inspect.getmembers(_keras, inspect.isfunction)
    assert {name for name, f in functions if f.__module__ == keras_private.__name__} - used == set()


def test_patching_is_undone():
    adam = Adam(clipnorm=1.0)
    with keras_private.patched(adam, clipnorm=None, apply=print):
        assert (adam.clipnorm, adam.apply) == (None, print)
        assert keras_private.overrides(adam, "apply") and keras_private.has_replaced_methods(adam)
        assert keras_private.has_own_clipping(adam)
    assert adam.clipnorm == 1
    assert not (keras_private.has_replaced_methods(adam) or keras_private.has_own_clipping(adam))


def test_variables():
    kernel, other = mlp().layers[0].kernel, keras.Variable([[1.0], [2.0]])
    keras_private.name_like(other, kernel)
    assert (other.name, keras_private.path_of(other)) == ("kernel", kernel.path)
    assert other.value.name == kernel.value.name
    assert keras_private.slot_name(tf.Variable(0.0, name="a/b"), "m") == "a_b_0_m"
    keras_private.replace_storage(other, storage := tf.Variable([[3.0], [4.0]]))
    assert keras_private.tf_variable(other) is storage
    keras_private.scatter(tf.raw_ops.ResourceScatterAdd, other, tf.constant([1, 1]), tf.ones((2, 1)))
    assert other.numpy().tolist() == [[3], [6]]
    assert len({keras_private.tensor_id(tf.ones(2) * i) for i in range(5)}) == 5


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
    assert keras_private.variable_key(adam, b) == keras_private.variable_key(adam, b.value)
    assert keras_private.slot_index(adam, b) == 1
    slots = [keras_private.averages(adam)[1], keras_private.accumulators(adam)[1], *keras_private.adam_moments(adam, b)]
    kinds = "average", "accumulator", "momentum", "velocity", "velocity_hat"
    assert all(s.shape == (2,) and s.name.endswith(k) for s, k in zip(slots, kinds, strict=True))
    keras_private.replace_averages(adam, "other")
    assert keras_private.averages(adam) == "other"

    keras_private.micro_batches(adam).assign(5)
    assert (int(adam.iterations), keras_private.schedule_of(adam)) == (2, schedule)
    with keras_private.without_accumulation(adam):
        keras_private.micro_batches(adam).assign(1)
        assert (adam.iterations.numpy(), float(adam.learning_rate)) == (1, 3)
    with pytest.warns(UserWarning, match="do not exist"):
        assert keras_private.drop_missing_gradients(adam, [None, 1], [a, b])[0] == [1]


def test_saving(tmp_path):
    model, names = mlp(keras.optimizers.LossScaleOptimizer(Adam(name="mine"))), []
    keras_private.checkpoint_as(model.optimizer, "extra", keras.Variable(1.0))
    path = tf.train.Checkpoint(o=model.optimizer).write(str(tmp_path / "c"))
    assert any(name.startswith("o/extra/") for name, _ in tf.train.list_variables(path))
    model.save_weights(tmp_path / "m.weights.h5")
    load = lambda store: names.append(keras_private.saved_name(store, "inner_optimizer"))  # noqa: E731
    with keras_private.patched(model.optimizer, load_own_variables=load):
        model.load_weights(tmp_path / "m.weights.h5")
    assert names == ["mine"]


def test_replicas(strategy):
    with strategy.scope():
        weight, sgd = keras.Variable(0.0), keras.optimizers.SGD(1.0)
        sgd.build([weight])
    assert keras_private.strategy_of(sgd) is strategy
    assert keras_private.is_default_strategy(keras_private.strategy_of(Adam()))
    devices = strategy.run(lambda: keras_private.local(weight).device).values
    assert [device[-5:] for device in devices] == ["CPU:0", "CPU:1"]
    assert float(strategy.reduce("SUM", keras_private.per_replica([tf.ones(())] * 2), None)) == 2
    with keras_private.strategy_scope(sgd), keras_private.without_merge_call(strategy):
        sgd.apply([keras_private.mirrored([tf.ones(())] * 2)], [weight])
    assert weight.numpy() == -1


@pytest.mark.parametrize("xla", [False, True])
def test_xla_and_determinism(xla):
    assert bool(tf.function(lambda: tf.constant(keras_private.inside_xla()), jit_compile=xla)()) == xla
    assert keras_private.determinism_enabled() is False


@pytest.mark.parametrize("whole", [False, True])
def test_conds_kept_whole(whole):
    branch = tf.function(lambda x: tf.cond(x > 0, lambda: x, lambda: -x))
    with keras_private.conds_kept_whole(whole):
        graph = branch.get_concrete_function(tf.TensorSpec(())).graph
    (cond,) = (op for op in graph.get_operations() if op.type.endswith("If"))
    assert cond.node_def.attr["_lower_using_switch_merge"].b != whole


def test_a_models_structure():
    model, _ = zoo.nested_and_shared()
    inner, block = (layer for layer in keras_private.sublayers(model) if keras_private.sublayers(layer))
    assert [keras_private.is_graph(x) for x in (model, inner, block)] == [True, True, False]
    assert [keras_private.is_saved_by_config(x) for x in (model, inner, block)] == [True, True, False]
    assert [keras_private.casts_inputs(x) for x in (model, inner, block)] == [False, False, True]
    assert len(keras_private.sublayers(inner)) == 3
    assert "Square" in [type(node).__name__ for node in keras_private.operation_nodes(model)]
    assert set(keras_private.symbolic_inputs(model)) == {"a", "b"}
    operation, (logits,) = keras_private.producer(*keras_private.symbolic_outputs(model))
    assert (type(operation).__name__, logits.shape) == ("Softmax", (None, 3))
    holders = {k for k, v in keras_private.own_attributes(block).items() if v in (block.norm, block.parts)}
    assert holders == {"norm", "parts"}
    assert (keras_private.build_shape(block), keras_private.takes_training(block)) == ((None, 8), False)
    assert [keras_private.draws_random_numbers(x) for x in (block, block.drop)] == [False, True]
    assert keras_private.default_name(layers.LayerNormalization) == "layer_normalization"


def test_a_layers_state():
    norm = layers.BatchNormalization(activity_regularizer="l2")
    norm(tf.ones((2, 2)))
    norm.gamma.trainable = False
    assert [v.name for v in keras_private.own_statistics(norm)] == ["moving_mean", "moving_variance"]
    assert (len(keras_private.own_weights(norm)), len(keras_private.own_losses(norm))) == (4, 1)
    keras_private.set_policy(norm, policy := keras.DTypePolicy("mixed_float16"))
    assert (norm.compute_dtype, keras_private.policy_attribute(norm)) == ("float16", policy)

    model = keras.Sequential([layers.Normalization(dtype="mixed_float16")])
    model(tf.ones((1, 2)))
    keras_private.set_symbolic_dtype(model.inputs[0], "float32")
    keras_private.set_policy(model.layers[0], keras.DTypePolicy("float32"))
    keras_private.recompute_normalization(model.layers[0])
    assert float(model(tf.fill((1, 2), 2049.0))[0, 0]) == 2049


def test_logits_hooks_and_watching():
    x, seen = tf.constant([[1.0, 2.0]]), []
    probabilities = keras_private.stand_in(tf.zeros(2), keras.activations.softmax(x))
    assert keras_private.logits_of(probabilities) is x
    keras_private.attach_logits(even := tf.constant([[0.5, 0.5]]), tf.constant([[10.0, -10.0]]))
    assert float(keras.ops.sparse_categorical_crossentropy(np.array([1]), even)[0]) == 20
    with tf.GradientTape() as tape, keras_private.watching_ops(lambda op, *_: seen.append(op)):
        tape.watch(x)
        y = tf.square(keras_private.with_gradient_hook(x, lambda grad: grad + 1))
    assert tape.gradient(y, x).numpy().tolist() == [[3, 5]]
    assert seen[-1] == "Square"


def test_an_element_reaches_callbacks_as_a_float():
    seen = {}
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.update(logs))
    element = keras_private.Element(tf.constant([1.0, 2.0**40 + 1], "float64"), 1)
    keras.callbacks.CallbackList([callback]).on_epoch_end(0, {"x": element})
    assert (seen, type(seen["x"])) == ({"x": 2.0**40 + 1}, float)


def test_compiled_state():
    model = mlp("sgd", loss_weights=3.0)
    ones = tf.ones((1, 1))
    for loss, expected in [(None, 12), ("mae", 2)]:
        assert (
            float(keras_private.loss_function(model, loss)(None, ones, 3 * ones, None, False)) == expected
        )
    keras_private.replace_optimizer(model, Adam())
    assert model.get_compile_config()["optimizer"]["class_name"] == "Adam"

    model.make_train_function()
    step = model.train_function
    model.train_function = lambda batches: step(batches) | {"loss": -1.0, "extra": 7.0}
    keras_private.keep_in_epoch_logs(model, lambda key: key == "extra")
    logs = fit(model, *regression(), epochs=2)
    assert (logs["loss"][0] > 0, logs["loss"][1], logs["extra"]) == (True, -1, [7, 7])
