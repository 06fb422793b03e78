"""Each private name that kerasmp leans on. A new Keras or TensorFlow should fail here first."""

import inspect
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from kerasmp import _keras
from tests.helpers import fit, mlp, regression
from tests.models import zoo

Adam = keras.optimizers.Adam


def test_every_function_is_used_in_this_file():
    used = set(re.findall(r"_keras\.(\w+)", Path(__file__).read_text()))
    functions = inspect.getmembers(_keras, inspect.isfunction)
    assert {name for name, f in functions if f.__module__ == _keras.__name__} - used == set()


def test_patching_is_undone():
    adam = Adam(clipnorm=1.0)
    with _keras.patched(adam, clipnorm=None, apply=print):
        assert (adam.clipnorm, adam.apply) == (None, print)
        assert _keras.overrides(adam, "apply") and _keras.has_replaced_methods(adam)
        assert _keras.has_own_clipping(adam)
    assert adam.clipnorm == 1
    assert not (_keras.has_replaced_methods(adam) or _keras.has_own_clipping(adam))


def test_variables():
    kernel, other = mlp().layers[0].kernel, keras.Variable([[1.0], [2.0]])
    _keras.name_like(other, kernel)
    assert (other.name, _keras.path_of(other)) == ("kernel", kernel.path)
    assert other.value.name == kernel.value.name
    assert _keras.slot_name(tf.Variable(0.0, name="a/b"), "m") == "a_b_0_m"
    _keras.replace_storage(other, storage := tf.Variable([[3.0], [4.0]]))
    assert _keras.tf_variable(other) is storage
    _keras.scatter(tf.raw_ops.ResourceScatterAdd, other, tf.constant([1, 1]), tf.ones((2, 1)))
    assert other.numpy().tolist() == [[3], [6]]
    assert len({_keras.tensor_id(tf.ones(2) * i) for i in range(5)}) == 5


def test_an_optimizers_state():
    a, b, c = (keras.Variable([0.0] * n) for n in (1, 2, 3))
    schedule = keras.optimizers.schedules.PolynomialDecay(8.0, 8, 0.0)
    adam = Adam(
        schedule, amsgrad=True, weight_decay=0.1, use_ema=True, gradient_accumulation_steps=2
    )
    adam.exclude_from_weight_decay([c])
    _keras.inherit_decay_exclusion(adam, c, b)
    adam.build([a, b])
    assert [_keras.decays(adam, v) for v in _keras.built_on(adam)] == [True, False]
    assert _keras.variable_key(adam, b) == _keras.variable_key(adam, b.value)
    assert _keras.slot_index(adam, b) == 1
    slots = [_keras.averages(adam)[1], _keras.accumulators(adam)[1], *_keras.adam_moments(adam, b)]
    kinds = "average", "accumulator", "momentum", "velocity", "velocity_hat"
    assert all(s.shape == (2,) and s.name.endswith(k) for s, k in zip(slots, kinds, strict=True))
    _keras.replace_averages(adam, "other")
    assert _keras.averages(adam) == "other"

    _keras.micro_batches(adam).assign(5)
    assert (int(adam.iterations), _keras.schedule_of(adam)) == (2, schedule)
    with _keras.without_accumulation(adam):
        _keras.micro_batches(adam).assign(1)
        assert (adam.iterations.numpy(), float(adam.learning_rate)) == (1, 3)
    with pytest.warns(UserWarning, match="do not exist"):
        assert _keras.drop_missing_gradients(adam, [None, 1], [a, b])[0] == [1]


def test_saving(tmp_path):
    model, names = mlp(keras.optimizers.LossScaleOptimizer(Adam(name="mine"))), []
    _keras.checkpoint_as(model.optimizer, "extra", keras.Variable(1.0))
    path = tf.train.Checkpoint(o=model.optimizer).write(str(tmp_path / "c"))
    assert any(name.startswith("o/extra/") for name, _ in tf.train.list_variables(path))
    model.save_weights(tmp_path / "m.weights.h5")
    load = lambda store: names.append(_keras.saved_name(store, "inner_optimizer"))  # noqa: E731
    with _keras.patched(model.optimizer, load_own_variables=load):
        model.load_weights(tmp_path / "m.weights.h5")
    assert names == ["mine"]


def test_replicas(strategy):
    with strategy.scope():
        weight, sgd = keras.Variable(0.0), keras.optimizers.SGD(1.0)
        sgd.build([weight])
    assert _keras.strategy_of(sgd) is strategy
    assert _keras.is_default_strategy(_keras.strategy_of(Adam()))
    devices = strategy.run(lambda: _keras.local(weight).device).values
    assert [device[-5:] for device in devices] == ["CPU:0", "CPU:1"]
    assert float(strategy.reduce("SUM", _keras.per_replica([tf.ones(())] * 2), None)) == 2
    with _keras.strategy_scope(sgd), _keras.without_merge_call(strategy):
        sgd.apply([_keras.mirrored([tf.ones(())] * 2)], [weight])
    assert weight.numpy() == -1


@pytest.mark.parametrize("xla", [False, True])
def test_xla_and_determinism(xla):
    assert bool(tf.function(lambda: tf.constant(_keras.inside_xla()), jit_compile=xla)()) == xla
    assert _keras.determinism_enabled() is False


@pytest.mark.parametrize("whole", [False, True])
def test_conds_kept_whole(whole):
    branch = tf.function(lambda x: tf.cond(x > 0, lambda: x, lambda: -x))
    with _keras.conds_kept_whole(whole):
        graph = branch.get_concrete_function(tf.TensorSpec(())).graph
    (cond,) = (op for op in graph.get_operations() if op.type.endswith("If"))
    assert cond.node_def.attr["_lower_using_switch_merge"].b != whole


def test_a_models_structure():
    model, _ = zoo.nested_and_shared()
    inner, block = (layer for layer in _keras.sublayers(model) if _keras.sublayers(layer))
    assert [_keras.is_graph(x) for x in (model, inner, block)] == [True, True, False]
    assert [_keras.is_saved_by_config(x) for x in (model, inner, block)] == [True, True, False]
    assert [_keras.casts_inputs(x) for x in (model, inner, block)] == [False, False, True]
    assert len(_keras.sublayers(inner)) == 3
    assert "Square" in [type(node).__name__ for node in _keras.operation_nodes(model)]
    assert set(_keras.symbolic_inputs(model)) == {"a", "b"}
    operation, (logits,) = _keras.producer(*_keras.symbolic_outputs(model))
    assert (type(operation).__name__, logits.shape) == ("Softmax", (None, 3))
    holders = {k for k, v in _keras.own_attributes(block).items() if v in (block.norm, block.parts)}
    assert holders == {"norm", "parts"}
    assert (_keras.build_shape(block), _keras.takes_training(block)) == ((None, 8), False)
    assert [_keras.draws_random_numbers(x) for x in (block, block.drop)] == [False, True]
    assert _keras.default_name(layers.LayerNormalization) == "layer_normalization"


def test_a_layers_state():
    norm = layers.BatchNormalization(activity_regularizer="l2")
    norm(tf.ones((2, 2)))
    norm.gamma.trainable = False
    assert [v.name for v in _keras.own_statistics(norm)] == ["moving_mean", "moving_variance"]
    assert (len(_keras.own_weights(norm)), len(_keras.own_losses(norm))) == (4, 1)
    _keras.set_policy(norm, policy := keras.DTypePolicy("mixed_float16"))
    assert (norm.compute_dtype, _keras.policy_attribute(norm)) == ("float16", policy)

    model = keras.Sequential([layers.Normalization(dtype="mixed_float16")])
    model(tf.ones((1, 2)))
    _keras.set_symbolic_dtype(model.inputs[0], "float32")
    _keras.set_policy(model.layers[0], keras.DTypePolicy("float32"))
    _keras.recompute_normalization(model.layers[0])
    assert float(model(tf.fill((1, 2), 2049.0))[0, 0]) == 2049


def test_logits_hooks_and_watching():
    x, seen = tf.constant([[1.0, 2.0]]), []
    probabilities = _keras.stand_in(tf.zeros(2), keras.activations.softmax(x))
    assert _keras.logits_of(probabilities) is x
    _keras.attach_logits(even := tf.constant([[0.5, 0.5]]), tf.constant([[10.0, -10.0]]))
    assert float(keras.ops.sparse_categorical_crossentropy(np.array([1]), even)[0]) == 20
    with tf.GradientTape() as tape, _keras.watching_ops(lambda op, *_: seen.append(op)):
        tape.watch(x)
        y = tf.square(_keras.with_gradient_hook(x, lambda grad: grad + 1))
    assert tape.gradient(y, x).numpy().tolist() == [[3, 5]]
    assert seen[-1] == "Square"


def test_an_element_reaches_callbacks_as_a_float():
    seen = {}
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.update(logs))
    element = _keras.Element(tf.constant([1.0, 2.0**40 + 1], "float64"), 1)
    keras.callbacks.CallbackList([callback]).on_epoch_end(0, {"x": element})
    assert (seen, type(seen["x"])) == ({"x": 2.0**40 + 1}, float)


def test_compiled_state():
    model = mlp("sgd", loss_weights=3.0)
    ones = tf.ones((1, 1))
    for loss, expected in [(None, 12), ("mae", 2)]:
        assert (
            float(_keras.loss_function(model, loss)(None, ones, 3 * ones, None, False)) == expected
        )
    _keras.replace_optimizer(model, Adam())
    assert model.get_compile_config()["optimizer"]["class_name"] == "Adam"

    model.make_train_function()
    step = model.train_function
    model.train_function = lambda batches: step(batches) | {"loss": -1.0, "extra": 7.0}
    _keras.keep_in_epoch_logs(model, lambda key: key == "extra")
    logs = fit(model, *regression(), epochs=2)
    assert (logs["loss"][0] > 0, logs["loss"][1], logs["extra"]) == (True, -1, [7, 7])
