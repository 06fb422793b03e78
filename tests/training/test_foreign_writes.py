"""A check takes back what its own run wrote, and nothing that anyone else did."""

import random
import signal
import threading

import keras
import numpy as np
import pytest
from keras import layers

import kerasmp
from kerasmp.backend.errors import attempting
from kerasmp.sandbox.batches import as_batch
from kerasmp.sandbox.sandbox import Sandbox
from tests.helpers import mlp, numpy, regression

X, Y = regression(8)


class Busy(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense, self.calls, self.level, self.inbox = layers.Dense(1), 0, 0, []
        self.seen, self.knob = (keras.Variable(0.0, trainable=False) for _ in range(2))

    def call(self, x):
        self.calls += 1
        self.seen.assign_add(1.0)
        return self.dense(x) + self.knob

    def adjust(self, *_):
        self.level = 7
        self.knob.assign_add(3.0)
        self.inbox.append("news")


def in_another_thread(function):
    (thread := threading.Thread(target=function)).start()
    thread.join()


@pytest.mark.parametrize("writer", ["a thread", "a signal handler"])
def test_what_others_write_during_a_check_stays(writer, request):
    (model := Busy())(X)
    before = signal.signal(signal.SIGTERM, model.adjust)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, before))
    own = model.calls, float(numpy(model.seen))
    with (sandbox := Sandbox(model)).entered():
        sandbox.forward(as_batch((X, Y)), training=True)
        if writer == "a thread":
            in_another_thread(model.adjust)
        else:
            signal.raise_signal(signal.SIGTERM)
    assert (model.level, float(numpy(model.knob)), list(model.inbox)) == (7, 3, ["news"])
    assert (model.calls, float(numpy(model.seen))) == own


def test_a_random_function_that_is_imported_during_a_check_is_the_real_one_afterwards():
    with Sandbox(mlp()).entered():
        from random import random as draw

        from numpy.random import rand
    keras.utils.set_random_seed(5)
    assert (draw(), rand()) == (random.Random(5).random(), np.random.RandomState(5).rand())


def test_an_error_that_nobody_reads_gives_a_warning_only_if_it_is_a_slip_of_ours():
    with attempting():
        raise KeyError("the user's")
    with attempting():
        kerasmp.Policy("no such policy")
    with pytest.warns(RuntimeWarning, match="bug in kerasmp.sandbox.sandbox"), attempting():
        Sandbox(mlp()).forward(None, training=True)


GLOBAL_COUNT = None


def test_a_global_variable_that_a_layer_writes_is_put_back(monkeypatch):
    class Counting(layers.Dense):
        def call(self, x):
            GLOBAL_COUNT.assign_add(1.0)
            return super().call(x)

    monkeypatch.setitem(globals(), "GLOBAL_COUNT", keras.Variable(0.0, trainable=False))
    model = keras.Sequential([keras.Input((4,)), Counting(1)])
    before = float(numpy(GLOBAL_COUNT))
    with (sandbox := Sandbox(model)).entered():
        sandbox.forward(as_batch((X, Y)), training=True)
        assert float(numpy(GLOBAL_COUNT)) == before + 1
    assert float(numpy(GLOBAL_COUNT)) == before
