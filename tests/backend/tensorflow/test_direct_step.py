"""`fit` calls its trace directly while the batches keep their form."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import kerasmp
from kerasmp.backend.tensorflow.direct_step import DirectStep
from tests.helpers import assert_close


def test_it_gives_what_the_function_gives_as_the_batches_change():
    def step(batch):
        x, y = batch
        return {"sum": tf.reduce_sum(x["b"] - 2 * x["a"]) + (0.5 if y is None else y)}

    direct, draws = DirectStep(tf.function(step, reduce_retracing=True)), np.random.default_rng(0)
    forms = [("ba", 4, None), ("ab", 4, None), ("ba", 3, None), ("ba", 3, 7.0), ("ba", 4, None)]
    for keys, rows, y in (form for form in forms for _ in range(3)):
        x = {key: tf.constant(draws.random(rows, "float32")) for key in keys}
        batch = x, None if y is None else tf.constant(y)
        assert float(direct(batch)["sum"]) == pytest.approx(float(step(batch)["sum"]), abs=1e-6)


def test_a_fit_on_named_inputs_with_a_short_last_batch_follows_stock_keras():
    draws = np.random.default_rng(0)
    x, y = {name: draws.random((30, 2), "float32") for name in "za"}, draws.random((30, 1))

    def trained(optimizer):
        keras.utils.set_random_seed(0)
        inputs = {name: keras.Input((2,), name=name) for name in "za"}
        model = keras.Model(inputs, keras.layers.Dense(1)(inputs["z"] - 3 * inputs["a"]))
        model.compile(optimizer, "mse")
        model.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0)
        return model.weights

    assert_close(trained(kerasmp.wrap("sgd")), trained("sgd"))
