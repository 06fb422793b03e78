"""Chains of stages: their order, their removal, their threads, and other libraries' patches."""

import copy
import functools
import pickle
import random
import threading

import keras
import numpy as np
import pytest
from keras import layers

import kerasmp
from kerasmp._keras.interception import Stage, chains_of, intercept, intercepting
from kerasmp._keras.layer_tree import layer_paths
from kerasmp.plan import layer_plan
from tests.helpers import assert_close, assert_same, fit, mlp, numpy, python, regression

X = np.random.default_rng(0).normal(size=(8, 8)).astype("float32")


class Echo(keras.Layer):
    def call(self, text):
        return text


def adding(letter):
    return lambda proceed, layer, text: proceed(layer, text + letter)


def test_stages_run_in_their_own_order_and_an_empty_chain_gives_the_method_back():
    layer, stages = Echo(), [Stage.WATCH, Stage.RECOMPUTE, Stage.WIDEN, Stage.PRODUCT]
    before = dict(vars(layer))
    for stage in random.Random(0).sample(stages, 4):
        intercept(layer, "call", stage, adding(stage.name[:2]))
    assert layer.call("") == "WAREWIPR"
    intercept(layer, "call", Stage.RECOMPUTE, None)
    assert layer.call("") == "WAWIPR"
    for stage in stages:
        intercept(layer, "call", stage, None)
    assert vars(layer) == before


@pytest.mark.parametrize("theirs_first", [True, False])
def test_another_librarys_patch_of_an_object_runs_once_and_outlasts_ours(theirs_first):
    layer = Echo()

    def patch():
        own = layer.call
        vars(layer)["call"] = lambda text: own(text + "t")

    steps = [patch, lambda: intercept(layer, "call", Stage.WIDEN, adding("w"))]
    for step in steps if theirs_first else reversed(steps):
        step()
    with intercepting(layer, Stage.WATCH, call=adding("o")):
        assert sorted(layer.call("")) == ["o", "t", "w"]
    intercept(layer, "call", Stage.WIDEN, None)
    assert layer.call("") == "t"


def test_a_watcher_sees_only_its_own_thread_and_a_steps_stage_sees_all():
    layer, seen = Echo(), []
    with (
        intercepting(layer, Stage.WATCH, call=adding("w")),
        intercepting(layer, Stage.UNDO, call=adding("u")),
    ):
        thread = threading.Thread(target=lambda: seen.append(layer.call("")))
        thread.start()
        thread.join()
        assert (layer.call(""), seen) == ("wu", ["u"])


def with_large_head():
    kerasmp.set_global_policy("mixed_float16")
    stack = [layers.Dense(256), layers.Dense(4096, "softmax", name="head")]
    model = keras.Sequential([keras.Input((8,)), *stack])
    model.compile(kerasmp.wrap("sgd"), "sparse_categorical_crossentropy")
    return model


def test_calls_from_several_threads_all_give_what_one_gives():
    model, results = with_large_head(), []
    assert "WIDEN" in chains_of(model.get_layer("head"))["call"]
    right = numpy(model(X))
    work = lambda: results.extend(numpy(model(X)) for _ in range(10))  # noqa: E731
    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(results, [right] * 40)
    assert model.get_layer("head").activation is keras.activations.softmax


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copys_stages_are_its_own(duplicate):
    twin = duplicate(model := with_large_head())
    right = numpy(model(X))
    model.get_layer("head").kernel.assign(np.zeros((256, 4096)))
    assert_same([twin(X)], [right])


def test_a_model_that_is_compiled_with_a_stock_optimizer_again_has_no_stage_left():
    model = mlp(kerasmp.wrap("sgd"))
    fit(model, *regression(8))
    assert "evaluate" in chains_of(model)
    model.compile("sgd", "mse")
    assert chains_of(model) == {}


@pytest.mark.slow_on("tensorflow")
@pytest.mark.process
def test_another_librarys_hook_on_fit_runs_whether_it_came_before_or_after():
    program = """
import keras, numpy as np, kerasmp
seen = []
def hook(name):
    own = keras.Model.fit
    keras.Model.fit = lambda *args, **kwargs: (seen.append(name), own(*args, **kwargs))[1]
hook("before")
for optimizer in lambda: kerasmp.wrap("sgd"), lambda: "sgd", lambda: kerasmp.wrap("sgd"):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(optimizer(), "mse")
    if not seen:
        hook("after")
    model.fit(np.ones((2, 1)), np.ones((2, 1)), verbose=0)
print(seen == ["after", "before"] * 3, model.optimizer.guard is not None)
"""
    done = python("-c", program)
    assert done.stdout == "True True\n", done.stderr


@pytest.mark.slow_on("tensorflow", "jax")
@pytest.mark.parametrize("converts", [True, False])
def test_any_order_of_the_calls_gives_the_same_chains_and_the_same_update(converts):
    calls = {
        "convert": lambda model: converts and kerasmp.convert(model, "mixed_float16"),
        "recompute": functools.partial(kerasmp.recompute, layers=[layers.Dense]),
        "chunk_loss": functools.partial(kerasmp.chunk_loss, rows=4),
        "lora": lambda model: model.get_layer("hidden").enable_lora(2, a_initializer="ones"),
        "compile": lambda model: model.compile(
            kerasmp.wrap(keras.optimizers.SGD(0.1)), "sparse_categorical_crossentropy"
        ),
    }

    def after(order):
        keras.utils.set_random_seed(0)
        kerasmp.set_global_policy("float32" if converts else "mixed_float16")
        stack = [layers.Dense(256, name="hidden"), layers.Dense(4096, "softmax", name="head")]
        model = keras.Sequential([keras.Input((8,)), *stack])
        parts = layer_paths(model)
        plain = layer_plan.plan_of(parts)
        for name in order:
            calls[name](model)
        fit(model, X, np.arange(8))
        chains, weights = {path: chains_of(x) for path, x in parts.items()}, model.get_weights()
        layer_plan.apply(parts, plain, lasting=True)
        model.compile("sgd", "mse")
        assert [chains_of(x) for x in [*parts.values(), model._functional]] == [{}] * 4
        return chains, weights

    chains, weights = after(calls)
    assert chains["hidden"]["call"] == ["RECOMPUTE", "PRODUCT"]
    assert chains["head"]["call"] == ["CHUNK_HEAD", "RECOMPUTE", "WIDEN"]
    draws = random.Random(0)
    for order in [list(calls)[::-1], *(draws.sample(list(calls), 5) for _ in range(2))]:
        found = after(order)
        assert found[0] == chains, order
        assert_close(found[1], weights, 1e-6)
