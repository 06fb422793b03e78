"""A large model's graph takes a minute to trace, and gigabytes of the host's memory."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import kerasmp
from kerasmp.backend.tensorflow.feed import TensorFlowFeed
from tests.helpers import assert_close, regression


def model_that_notes(note):
    class Noting(keras.Layer):
        def call(self, x):
            note()
            return keras.ops.silu(x)

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(4), Noting(), keras.layers.Dense(1)]
    return keras.Sequential([keras.Input((4,)), *layers])


@pytest.mark.parametrize("steps_per_execution", [1, 3])
def test_to_look_at_a_first_batch_costs_no_further_trace(steps_per_execution, tmp_path):
    def trained(optimizer, *callbacks):
        traces = []
        model = model_that_notes(lambda: traces.append(not tf.executing_eagerly()))
        model.compile(optimizer, "mse", steps_per_execution=steps_per_execution)
        traces.clear()
        data = tf.data.Dataset.from_tensor_slices(regression(48)).batch(8)  # Of any size.
        model.fit(data, epochs=2, shuffle=False, verbose=0, callbacks=list(callbacks))
        return sum(traces), model.weights

    count, weights = trained(kerasmp.wrap("adam"), kerasmp.BackupAndRestore(tmp_path))
    expected_count, expected = trained("adam")
    assert 0 < count <= expected_count
    assert_close(weights, expected)


def test_the_graphs_that_plan_and_forecast_are_freed():
    graphs = []

    def note():
        graph = tf.compat.v1.get_default_graph()
        if graph.building_function and not graph.name.startswith("scratch"):  # That is Keras's.
            graphs.append(weakref.ref(graph))

    model = model_that_notes(note)
    graphs.clear()
    model.compile(kerasmp.wrap("sgd", policy="mixed_float16"), "mse")
    kerasmp.summary(model, *regression(8))
    gc.collect()
    assert len(graphs) > 1
    assert not any(graph() for graph in graphs)
    # The step's own gradients are still there.
    assert np.isfinite(model.fit(*regression(8), verbose=0).history["loss"]).all()


@pytest.mark.parametrize("kind", ["ragged", "sparse", "text"])
def test_such_a_batch_comes_back_whole_whatever_its_tensors(kind):
    x, y = regression(20)
    leaf, dense = {
        "ragged": (tf.RaggedTensor.from_tensor(x, 1 + np.arange(20) % 4), lambda t: t.to_tensor()),
        "sparse": (tf.sparse.from_dense(x * (x > 0)), tf.sparse.to_dense),
        "text": (tf.strings.as_string(x), tf.strings.to_number),
    }[kind]
    data = tf.data.Dataset.from_tensor_slices(({"x": leaf}, y)).batch(8)
    source, feed = iter(data.map(lambda x, y: (x, y, None))), TensorFlowFeed(keras.Model())
    taken = list(source)
    again = feed.again(source, taken)
    assert again.element_spec == source.element_spec
    for (x, y, weights), expected in zip(again, taken, strict=True):
        assert_close([dense(x["x"]), y], [dense(expected[0]["x"]), expected[1]], 0)
        assert weights is None
